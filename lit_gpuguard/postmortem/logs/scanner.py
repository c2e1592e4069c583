"""One pass over a log, in bounded memory. Each line that matters goes to the reader that knows its kind."""

from __future__ import annotations

import re
from typing import Optional

from lit_gpuguard.postmortem.logs import frames, lines, nccl
from lit_gpuguard.postmortem.logs.facts import MOST_KEPT, Kind, LogFacts, LoggedError
from lit_gpuguard.postmortem.logs.launchers import LauncherReader
from lit_gpuguard.postmortem.logs.printed_verdict import GuardReader
from lit_gpuguard.postmortem.logs.progress import FIRST_COLLECTIVE, Progress, follow_loss
from lit_gpuguard.postmortem.logs.tracebacks import TracebackReader

_SMALL_PIECE = 1 << 12
_LONGEST_GAP_LINES = 1000
_LAST_LINES = 3
_OPENINGS = re.compile(
    r'file \\?"|traceback|failures:|root cause|fatal python|what\(\)|last error|gpuguard: |failed collective'
)
"""After these, the next lines matter whatever they hold."""
_RESTART = re.compile(r"gpuguard: restarting|will restart worker group")
_BUILD_BEGINS = re.compile(r"emitting ninja|building extension module|setting up cuda|building wheel for")
_BUILD_ENDS = re.compile(r"loading extension module|loaded extension module|has been set up|successfully built")
_SIGN_OF_PEERS = re.compile(
    r"nccl|gloo|c10d|torch.distributed|parallel.distributed|strategies.(ddp|fsdp)|deepspeed|sigkill_handler|mpirun"
    r"|multi_gpu_launcher|multiprocessing.spawn|srun: |closing signal|raylet|\brank\b|_rank\b",
    re.IGNORECASE,
)
_NOT_A_LAST_ERROR = re.compile(r'Exception raised from|Traceback|File "|terminate called|\[?[EWFI]\d{3,4} ')

Writer = tuple[Optional[int], ...]
"""What tells processes apart in a log: the rank, srun's label and the local rank."""


class Scanner:
    """Takes a log piece by piece, and collects the ``LogFacts`` of its last attempt."""

    def __init__(self) -> None:
        self._line = self._read_until_line = 0
        self._filter = lines.Filter()
        self._begin_attempt(None)

    def _begin_attempt(self, earlier: LogFacts | None) -> None:
        self._facts = LogFacts(earlier=earlier)
        self._guard, self._launchers = GuardReader(self._facts), LauncherReader(self._facts)
        self._readers: dict[Writer, TracebackReader] = {}
        self._last_line_by: tuple[int, Writer] = (0, ())
        self._last_error_by: Writer | None = None
        """Who has just printed NCCL's "Last error:". Its next line is that error."""
        self._rank_of_stack: int | None = None
        """Whose watchdog is printing the stack of its call. Those lines have no prefix."""
        self._errors_before_ending: int | None = None
        self._progress_at_build = self._progress_at_notice = Progress()

    def feed(self, piece: str) -> None:
        self._feed(piece)
        facts, tail = self._facts, [line.strip() for line in piece[-_SMALL_PIECE:].split("\n")]
        facts.last_lines = [*facts.last_lines, *filter(None, tail)][-_LAST_LINES:]
        facts.nan_since = follow_loss(facts.nan_since, piece)

    def _feed(self, piece: str) -> None:
        lowered = piece.lower()
        if self._line >= self._read_until_line and not self._filter.has_telling_line(lowered):
            self._facts.progress = self._facts.progress.after(lowered)
            return
        # Halving finds the few lines that matter without visiting the others.
        middle = piece.find("\n", len(piece) // 2, len(piece) - 1) + 1 if len(piece) > _SMALL_PIECE else 0
        if middle:
            self._feed(piece[:middle])
            self._feed(piece[middle:])
        else:
            for line in piece.split("\n"):
                self._read_line(line)

    def finish(self) -> LogFacts:
        facts = self._facts
        for writer, reader in self._readers.items():
            reader.finish(ends_in_mid_line=self._last_line_by == (self._line, writer))
        if self._errors_before_ending is not None:  # what fails once the job is being stopped is not why it was
            later = facts.errors[self._errors_before_ending :]
            facts.errors[self._errors_before_ending :] = filter(_tells_why_it_was_stopped, later)
        for error in facts.errors:
            error.was_outlived = _was_outlived(error, facts.progress)
        if facts.waits_to_join and facts.progress.is_past(facts.waits_to_join.progress):
            facts.waits_to_join = None
        if facts.progress != self._progress_at_build:
            facts.unanswered_build, facts.is_building = "", False
        if facts.progress.is_past(self._progress_at_notice):
            facts.notice = []
        return facts

    def _read_line(self, line: str) -> None:
        self._line += 1
        lowered = line.lower()
        is_worth_reading = lines.is_telling(lowered) and self._filter.is_worth_reading(lowered)
        if not is_worth_reading and self._line > self._read_until_line:
            self._facts.progress = self._facts.progress.after(lowered)
            return
        if is_worth_reading and _OPENINGS.search(lowered):
            self._read_until_line = self._line + _LONGEST_GAP_LINES
        if _RESTART.search(lowered) or ("gpu available:" in lowered and self._has_ended()):
            self._restart()
        before = self._facts.progress
        self._facts.progress = before.after(lowered)
        has_told = "gpu available:" in lowered
        for part in lines.split(line):
            if self._read_guards(part):
                self._facts.progress = before  # its steps are where the ranks stand, not where they went on to
                has_told = True
            else:
                has_told |= self._read(part)
        if is_worth_reading and not has_told:
            self._filter.note_nothing_in(lowered)
        elif is_worth_reading and "error: " in lowered:  # an exception's message can go on, and a metric's cannot
            self._read_until_line = self._line + _LONGEST_GAP_LINES

    def _has_ended(self) -> bool:
        """Whether a Trainer's banner would now be a later run's, as in the appended log of a requeued job."""
        facts = self._facts
        return bool(facts.ending or (facts.deaths and facts.progress.stage >= FIRST_COLLECTIVE))

    def _restart(self) -> None:
        if self._facts.is_empty:  # each node announces the restart
            return
        earlier = self.finish()
        earlier.earlier = None
        self._begin_attempt(earlier)

    def _read_guards(self, part: lines.Part) -> bool:
        if "gpuguard: notice" in part.text:
            self._progress_at_notice = self._facts.progress
        return bool(_RESTART.search(part.text.lower())) or self._guard.feed(part.text, part.is_indented)

    def _read(self, part: lines.Part) -> bool:
        """Return whether the text told anything that is known."""
        facts, text, writer = self._facts, part.text, (part.rank, part.label, part.local_rank)
        if writer not in self._readers:
            if len(self._readers) >= 32 * MOST_KEPT:
                return False
            self._readers[writer] = self._new_reader(part)
        reader = self._readers[writer]
        self._last_line_by = (self._line, writer)
        self._note_last_error(text, writer)
        facts.has_sign_of_peers = facts.has_sign_of_peers or bool(_SIGN_OF_PEERS.search(text))
        before, heading, _ = text.partition("Traceback (most recent call last)")
        if before and heading:  # a paste can lose its line ends
            self._launchers.feed(before.strip())
        if self._read_stack_of_call(part) or reader.read_traceback(text):
            return True
        is_of_build = self._read_build(text)
        if self._launchers.feed(text):
            if facts.ending and self._errors_before_ending is None:
                self._errors_before_ending = len(facts.errors)
        elif "resource_tracker" in text:
            facts.has_resource_tracker_warning = True
        elif not (is_of_build or nccl.read_line(facts, part.rank, text)):
            return reader.read_message(text, nccl.rank_in(text) if part.rank is None else part.rank)
        return True

    def _new_reader(self, part: lines.Part) -> TracebackReader:
        if part.rank is not None:
            self._facts.seen.add(part.rank)
        if part.local_rank is None:
            return TracebackReader(self._facts, part.rank, part.label)
        # torchrun's own prefix counts from the node's first rank.
        rank = part.local_rank + min(self._facts.joined, default=0) if part.rank is None else part.rank
        return TracebackReader(self._facts, rank, None)

    def _read_stack_of_call(self, part: lines.Part) -> bool:
        if part.text.endswith("Stack trace of the failed collective:"):
            self._rank_of_stack = part.rank
            return True
        state = None if self._rank_of_stack is None else self._facts.nccl.get(self._rank_of_stack)
        frame = frames.parse(part.text) if state and part.text.startswith("#") else None
        if state and frame and part.text.startswith(f"#{len(state.frames)} ") and len(state.frames) < MOST_KEPT:
            state.frames.append(frame)
        return frame is not None

    def _note_last_error(self, text: str, writer: Writer) -> None:
        if self._last_error_by == writer:
            self._last_error_by = None
            if not _NOT_A_LAST_ERROR.match(text):
                self._facts.nccl_last_error = self._facts.nccl_last_error or text
        elif text.endswith("Last error:"):
            self._last_error_by = writer

    def _read_build(self, text: str) -> bool:
        """torch names its extensions' folder, takes the lock, and then says that it builds or loads."""
        lowered = text.lower()
        if "as pytorch extensions root" in lowered:
            self._facts.unanswered_build = "" if self._facts.is_building else text
            self._progress_at_build = self._facts.progress
        elif _BUILD_BEGINS.search(lowered) or _BUILD_ENDS.search(lowered):
            self._facts.unanswered_build, self._facts.is_building = "", not _BUILD_ENDS.search(lowered)
            self._progress_at_build = self._facts.progress
        else:
            return False
        return True


def _tells_why_it_was_stopped(error: LoggedError) -> bool:
    """Ctrl-C shows where the run stood, and a scheduler reports a lack of memory only at the end."""
    return error.type == "KeyboardInterrupt" or (error.kind is Kind.MESSAGE and "oom" in error.message.lower())


def _was_outlived(error: LoggedError, end: Progress) -> bool:
    # A rank can have died, or a loader have lost its worker, while rank 0's progress bar still moves a little.
    if error.kind in (Kind.UNCAUGHT, Kind.BACKGROUND, Kind.CRASH):
        return end.is_far_past(error.progress)
    return end.is_past(error.progress)
