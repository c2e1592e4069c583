"""The tracebacks and error messages among one process's lines."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis import failures, stacks
from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.diagnosis.known_errors import ANY_BUILD_ADVICE
from lit_gpuguard.diagnosis.signatures import recognise
from lit_gpuguard.postmortem.logs import frames, lines
from lit_gpuguard.postmortem.logs.facts import CUT_OFF, Kind, LogFacts, LoggedError

_DEEPEST = 200
_MESSAGE_LINES = 30
_OPENING = re.compile(r"traceback \(most recent call last\)|fatal python error: (.*)", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?:\w+\.)*([A-Z]\w*)(?::\s*(.*)|$)")
_EXCEPTION_NAME = re.compile(r"(error|exception|interrupt|exit)$", re.IGNORECASE)
_LONE_EXCEPTION = re.compile(r'(?:"message": ")?(?:\w+\.)*([A-Z]\w+(?:Error|Exception)): (.*)')
"""An exception with no traceback, or in the JSON that torchrun records."""
_CPP_EXCEPTION = re.compile(r"(?:what\(\):|thread terminated with exception:)\s*(.+)")
_ANOTHER_MESSAGE = re.compile(
    r"\[?[EWFI]\d{3,4} |\[[EWFI] |terminate called|frame #\d|Exception raised from|.*(%\||\] NCCL INFO |NCCL WARN )"
    r"|(srun|slurmstepd|wandb): |\[?(INFO|WARNING)\b"
)
_WARNING = re.compile(r"\bW\d{3,4} |\[W |(?<!NCCL )\bWARN(ING)?\b|[Ww]arning\b|\bINFO\b|\bDEBUG\b")
_LOOKS_LIKE_ERROR = re.compile(
    r"\b(ERROR|FATAL|CRITICAL|NCCL WARN)\b|\[[EF]\d* |(?i:error ?[:!]|\b(?<!no )(?<!0 )(error|fatal|failed|panic)\b)"
    r"|(?i:caught signal|double free|invalid pointer|corrupted|command not found|permission denied|no such file)"
    r"|non-zero exit code"
)
_OF_CLEAN_UP = re.compile(r"can only (test|join) a child process|resource busy: '\S*\.nfs")
"""Several workers print these at once, which scrambles the frames that would show them to be finalizers'."""
_WRAPPERS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "SignalException")
"""A launcher's exceptions, which only pass on a rank's failure."""
_LAUNCHER_FILES = ("/accelerate/commands/launch.py", "/torch/distributed/launch.py")
_IN_LAUNCHER = re.compile(
    r"/bin/(torchrun|accelerate|deepspeed)$|/torch/distributed/(run|launch|launcher/api)\.py$|/deepspeed/launcher/"
)
_USUAL_MOST_PROCESSES = 8
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_IN_BACKGROUND = ("_bootstrap_inner", "_feed", "_serve", "_worker_loop", "_pin_memory_loop")
_IN_CLEAN_UP = ("_run_finalizers", "__del__", "_exitfunc")


class TracebackReader:
    """Reads the lines of one rank, or those that name no rank. Indentation may be lost, so it is not relied on."""

    def __init__(self, facts: LogFacts, rank: int | None, label: int | None) -> None:
        self._facts, self._rank, self._label = facts, rank, label
        self._open: LoggedError | None = None
        self._has_heading = False
        self._wants_code = False
        self._line_before = ""
        self._prefix = re.compile("")
        """What a logger or a container puts before each line of the traceback."""
        self._last: LoggedError | None = None
        self._message_lines_left = 0
        self._is_chained = False
        self._is_ignored = False
        self._announced: list[int | None] = []
        """The numbers of the processes whose tracebacks are about to come."""

    def read_traceback(self, text: str) -> bool:
        """Return whether the line belongs to a traceback, and has nothing more to tell."""
        if opening := _OPENING.search(text):
            self._begin(opening)
            return True
        start = frames.OF_PYTHON.search(text)
        if start and start["function"] and not self._prefix.match(text):  # the heading's began with a progress bar
            self._note_prefix(text[: start.start()].strip())
        text = self._without_prefix(text)
        if frames.is_unfinished(self._line_before) and not text.startswith("File "):
            joined = self._line_before + text
            text = joined if frames.OF_PYTHON.match(joined) else text
        line_before, self._line_before = self._line_before, text
        if self._open is None and (start := frames.OF_PYTHON.search(text)) and (start["function"] or not start.start()):
            self._begin_in_the_middle(text[: start.start()].strip())
        if self._open is None:
            return self._read_announcement(text)
        if frame := frames.parse(text, line_before):
            self._add_frame(self._open, frame)
            return True
        if self._open.kind is Kind.CRASH:
            return self._continue_crash(self._open, text)
        return self._continue(self._open, text) or self._read_announcement(text)

    def read_message(self, text: str, rank: int | None) -> bool:
        """Take any other line: more of an exception's message, or an error of its own. Return whether it is known."""
        text = self._without_prefix(text)
        if self._last and self._last.quote == text:
            return True
        if thrown := _CPP_EXCEPTION.search(text):
            self._keep_line(Kind.UNCAUGHT, rank, text, message=thrown[1])
            return True
        is_more = self._message_lines_left > 0 and not _ANOTHER_MESSAGE.match(text)
        if not is_more and (raised := _LONE_EXCEPTION.match(text)) and raised[1] not in _WRAPPERS:
            self._keep_line(Kind.PRINTED, rank, text, raised[1], raised[2])
            return True
        self._message_lines_left = self._message_lines_left - 1 if is_more else 0
        if is_more and self._last:
            self._last.message += f"\n{text}"
        if not lines.is_telling(text):
            return is_more
        known = recognise(text)
        if is_more and not (known and known.explains):
            return True
        if "Waiting in store based barrier" in text:
            self._facts.waits_to_join = self._new(Kind.MESSAGE, rank, message=text, quote=text)
        elif known or failures.tells_of_lost_peer(text):
            self._facts.add_error(self._new(Kind.MESSAGE, rank, message=text, quote=text))
        else:
            if _LOOKS_LIKE_ERROR.search(text) and not _WARNING.search(text):
                self._facts.add_error(self._new(Kind.UNKNOWN, rank, message=text, quote=text))
            return False
        return True

    def finish(self, ends_in_mid_line: bool) -> None:
        error, last = self._open, self._last
        if error and (error.kind is Kind.CRASH or (error.frames and self._has_heading)):
            error.type = error.type or CUT_OFF
            self._keep(error)
        elif last and ends_in_mid_line and self._message_lines_left == _MESSAGE_LINES:
            # The rest of the line might have shown that a collective only lost its peer.
            in_collective = stacks.operation(tuple(last.frames)) != "unknown"
            if in_collective and not recognise(last.message) and not last.is_secondary:
                last.type = CUT_OFF

    def _new(self, kind: Kind, rank: int | None = None, message: str = "", quote: str = "") -> LoggedError:
        rank = self._rank if rank is None else rank
        return LoggedError(kind, rank, self._facts.progress, message=message, quote=quote, label=self._label)

    def _without_prefix(self, text: str) -> str:
        prefix = self._prefix.match(text)
        return text[prefix.end() :].strip() if prefix else text

    def _begin(self, opening: re.Match[str]) -> None:
        if self._open and self._open.kind is Kind.CRASH:
            self._keep(self._open)
        before = opening.string[: opening.start()].strip()
        if before.lower().endswith("original"):  # a loader worker's traceback, inside the rank's
            self._is_chained = True
        elif not _EXCEPTION.fullmatch(before):  # IPython's heading begins with the exception's name
            self._note_prefix(before)
        error = self._new(Kind.PRINTED)
        if self._is_chained and self._last:
            error.label = self._last.label
        elif self._announced:
            error.label = self._announced.pop(0)
        if opening[1]:
            error.kind, error.type, error.quote = Kind.CRASH, opening[1], opening.string
        self._open, self._has_heading, self._wants_code, self._message_lines_left = error, True, False, 0

    def _begin_in_the_middle(self, before: str) -> None:
        """A pasted log can lack the heading, and interleaved tracebacks part from theirs."""
        if before:
            self._note_prefix(before)
        self._open, self._has_heading, self._message_lines_left = self._new(Kind.PRINTED), False, 0

    def _note_prefix(self, before: str) -> None:
        self._prefix = re.compile(re.sub(r"\d+", r"\\d+", re.escape(before)))
        self._is_ignored |= bool(_WARNING.search(before))

    def _add_frame(self, error: LoggedError, frame: Frame) -> None:
        # faulthandler prints the innermost frame first, and a traceback last.
        error.frames.insert(len(error.frames) if error.kind is Kind.CRASH else 0, frame)
        del error.frames[_DEEPEST:]
        self._wants_code = True

    def _continue_crash(self, error: LoggedError, text: str) -> bool:
        if text.lower().startswith("current thread 0x"):  # Python 3.14 adds "Current thread's C stack trace"
            error.frames.clear()
            error.message = text
        elif not text.lower().startswith("thread 0x") or error.message:
            self._keep(error)
            return False
        return True

    def _continue(self, error: LoggedError, text: str) -> bool:
        raised = _EXCEPTION.match(text)
        if raised and (_EXCEPTION_NAME.search(raised[1]) or (not self._wants_code and _looks_like_a_class(text))):
            error.type, error.message, error.quote = raised[1], raised[2] or "", text
            self._keep(error)
            return False  # its message may be a launcher's or NCCL's
        code = frames.marked_code(text)
        if code is None and frames.is_other_code(text):
            return True
        if frames.is_unfinished(text):
            return True
        if self._wants_code and not _ANOTHER_MESSAGE.match(text):
            error.frames[0], self._wants_code = error.frames[0]._replace(code=code or text), False
            return True
        return not text.strip("^~ ")

    def _keep(self, error: LoggedError) -> None:
        errors, earlier = self._facts.errors, self._last
        is_launchers = _only_passes_on(error)
        if error.kind is not Kind.CRASH:
            error.kind = self._kind_of(error)
        if self._is_chained and earlier in errors and not is_launchers:
            assert earlier is not None
            if earlier.kind is Kind.UNCAUGHT or error.kind is Kind.UNCAUGHT:
                earlier.kind = error.kind = Kind.UNCAUGHT
            if _hides(error, earlier):
                errors.append(error)
            else:
                errors[errors.index(earlier)] = error
        elif not is_launchers:
            self._facts.add_error(error)
        self._open, self._last, self._is_chained, self._is_ignored = None, error, False, False
        self._message_lines_left = _MESSAGE_LINES

    def _keep_line(self, kind: Kind, rank: int | None, text: str, type: str = "", message: str = "") -> None:
        is_harmless = self._is_ignored or _OF_CLEAN_UP.search(message) or self._repeats_harmless(text)
        self._last = self._new(Kind.HARMLESS if is_harmless else kind, rank, message=message, quote=text)
        self._last.type, self._is_ignored = type, False
        self._facts.add_error(self._last)
        self._message_lines_left = _MESSAGE_LINES

    def _repeats_harmless(self, quote: str) -> bool:
        return self._last is not None and self._last.kind is Kind.HARMLESS and self._last.quote == quote

    def _kind_of(self, error: LoggedError) -> Kind:
        functions = [frame.function for frame in error.frames]
        outermost = functions[-1] if functions else ""
        continues = self._last.kind if self._is_chained and self._last else None
        if self._is_ignored or outermost in _IN_CLEAN_UP or continues is Kind.HARMLESS:
            return Kind.HARMLESS
        if continues in (None, Kind.BACKGROUND) and any(function in _IN_BACKGROUND for function in functions):
            error.label = self._label  # a loader worker's process has a number too
            return Kind.BACKGROUND
        # torch marks a traceback with its rank in the hook for uncaught exceptions. A handler's begins at the handler.
        is_import = outermost == "<module>" and error.frames[-1].file.endswith("__init__.py")
        if self._rank is not None or (outermost in _ENTRY_POINTS and not is_import):
            return Kind.UNCAUGHT
        if _OF_CLEAN_UP.search(error.message) or (not self._has_heading and self._repeats_harmless(error.quote)):
            return Kind.HARMLESS
        return Kind.PRINTED

    def _read_announcement(self, text: str) -> bool:
        """A line that says what the next traceback is."""
        if re.match(r"During handling of the above|The above exception was the direct", text, re.IGNORECASE):
            self._is_chained = True
        elif re.match(r"Exception ignored |--- Logging error|Error in atexit", text, re.IGNORECASE):
            self._is_ignored = True
        elif child := re.search(r"Process \w*Process-(\d{1,6}):$", text, re.IGNORECASE):
            self._announced = [*self._announced[-8:], self._rank_by_name(int(child[1]))]
        elif child := re.search(r"-- Process (\d{1,6}) terminated with the following error", text, re.IGNORECASE):
            self._announced = [int(child[1])]
        else:
            return False
        self._message_lines_left = 0
        return True

    def _rank_by_name(self, number: int) -> int | None:
        """multiprocessing counts every process that a program has ever started, so a large number is no rank."""
        return number - 1 if number <= (self._facts.world_size or _USUAL_MOST_PROCESSES) else None


def _only_passes_on(error: LoggedError) -> bool:
    """Whether it is the traceback with which a launcher reports a rank's failure."""
    if error.type == CUT_OFF:
        return any(_IN_LAUNCHER.search(frame.file) for frame in error.frames)
    if error.type == "CalledProcessError" and any("/deepspeed/launcher/" in frame.file for frame in error.frames):
        return True
    return error.type in _WRAPPERS or any(frame.file.endswith(_LAUNCHER_FILES) for frame in error.frames[:3])


def _hides(later: LoggedError, earlier: LoggedError) -> bool:
    """Whether an exception that was raised while handling another tells less than that one."""
    if later.is_secondary or later.type == CUT_OFF:
        return True
    known = recognise(str(earlier), tuple(earlier.frames))
    own = recognise(str(later))
    is_vague = own is None or own.advice == ANY_BUILD_ADVICE
    return known is not None and not known.is_symptom and is_vague and "Caught " not in earlier.message


def _looks_like_a_class(text: str) -> bool:
    """``pkg.Pruned: ...`` or ``StopIteration``, and not ``Training: 5%``."""
    name = text.partition(":")[0]
    return "." in name or (sum(map(str.isupper, name)) > 1 and not name.isupper())
