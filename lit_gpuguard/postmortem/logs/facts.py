"""What a log can tell: its errors, deaths and timeouts, who took part, and how far the run came."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from lit_gpuguard.diagnosis import failures
from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Exit, Failure, FailureKind, Frame
from lit_gpuguard.diagnosis.known_errors import Signature
from lit_gpuguard.diagnosis.signatures import recognise
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.postmortem.logs.progress import Progress

CUT_OFF = "an exception whose message is cut off"
WINDOWS_CRASH = "the Windows exception"
MOST_KEPT = 2048
"""Of each kind of fact, so that memory does not grow with the log."""
RERUN_ADVICE = "Run it again under `gpuguard run -- ...`, which names the rank and the line."
_LOST_STORE = re.compile(r"Broken pipe|Connection timed out|Connection refused|connect\(\) timed out.*")
"""torch's store passes on the system's bare words when its host has gone."""
_TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout"


class Kind(Enum):
    UNCAUGHT = "an exception, Python's or C++'s, that ended its process"
    PRINTED = "a traceback that the program may have printed and handled"
    BACKGROUND = "a traceback of a side thread or a loader worker, which the rank outlives"
    HARMLESS = "a traceback of a finalizer or inside a warning"
    CRASH = "the stack that faulthandler prints for a fatal signal"
    MESSAGE = "a known message with no traceback"
    UNKNOWN = "a line that only looks like an error"


@dataclass(eq=False)
class LoggedError:
    kind: Kind
    rank: int | None
    progress: Progress
    """How far the run had come by then."""
    type: str = ""
    message: str = ""
    frames: list[Frame] = field(default_factory=list)
    quote: str = ""
    label: int | None = None
    """A number that may be the rank: srun's label, or the one in a process's name."""
    was_outlived: bool = False

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.type, self.message)))

    @cached_property
    def known(self) -> Signature | None:
        """Ask only once the log has been read, since the message grows until then."""
        return recognise(str(self), tuple(self.frames))

    @property
    def is_fatal(self) -> bool:
        """Whether it is an exception of a main thread, with no progress after it."""
        return self.kind in (Kind.UNCAUGHT, Kind.PRINTED) and not self.was_outlived

    @property
    def is_secondary(self) -> bool:
        """Whether it only reports a peer's trouble."""
        # The lines after the first may be other messages, but NCCL's errors put their point there.
        first_line = self.message.partition("\n")[0]
        message = self.message if self.type.startswith("Dist") or "NCCL error" in first_line else first_line
        if not self.type:
            return failures.tells_of_lost_peer(message) or _is_start_of_timeout(message)
        if self.type.startswith("Rendezvous") or "killed by signal: Terminated" in message:
            return True
        if self.frames and "/torch/distributed/" in self.frames[0].file and _LOST_STORE.fullmatch(message):
            return True
        # A pasted log may lack torch's frames, so they do not count against a message that is all torch's words.
        frames = () if failures.begins_with_lost_peer(message) else tuple(self.frames)
        return failures.describe(self.type, message, frames).kind is FailureKind.SECONDARY

    @property
    def is_about_peers(self) -> bool:
        """Whether the rank only noticed it: a peer is gone, or the network between them has failed."""
        if self.known and not self.known.is_symptom:
            return self.known.cause is Cause.TRANSPORT_STALLED
        return self.is_secondary

    @property
    def failure(self) -> Failure:
        failure = failures.describe(self.type or "an error", self.message, tuple(self.frames), 1, uncaught=True)
        if self.is_about_peers:
            return failure._replace(kind=FailureKind.SECONDARY)
        # A log's frames may be cut off, so the words of a build are enough.
        is_build = self.known is not None and self.known.cause in (Cause.JIT_LOCK, Cause.JIT_BUILD_FAILED)
        return failure._replace(kind=FailureKind.BUILD if is_build else FailureKind.ERROR)


def _is_start_of_timeout(message: str) -> bool:
    """Whether it is the watchdog's message on a timeout, cut off before the word that shows it."""
    return _TIMEOUT.startswith(re.sub(r"\d+", "0", message))


class Death(NamedTuple):
    """What a launcher or a shell said of a process that failed."""

    rank: int | None
    exit: Exit
    quote: str
    is_local: bool = False
    """The number counts from the node's first rank."""


class Ending(NamedTuple):
    """The whole job was stopped from outside."""

    summary: str
    advice: str
    cause: Cause = Cause.UNKNOWN
    quote: str = ""


@dataclass
class NcclState:
    """What one rank's NCCL watchdog said when a collective timed out, its own or another rank's."""

    quote: str
    has_timed_out: bool = False
    seq: int = UNNUMBERED
    op: str = "unknown"
    elements: int | None = None
    """Given only where every rank must pass the same number."""
    group: str | None = None
    rank_in_group: int | None = None
    enqueued: int | None = None
    completed: int | None = None
    frames: list[Frame] = field(default_factory=list)
    """Where the call was issued, which torch prints if its flight recorder is on."""


@dataclass
class PrintedVerdict:
    """The guard's own, in the log of a guarded run."""

    verdict: Verdict
    rows: list[str] = field(default_factory=list)
    ended_job: bool = True


@dataclass
class LogFacts:
    """One attempt of one job."""

    printed: PrintedVerdict | None = None
    notice: list[str] = field(default_factory=list)
    """The lines of the guard's last notice, unless the run went on after it."""
    warning: str = ""
    """The first line of the guard's last warning."""
    outcome: list[str] = field(default_factory=list)
    """The guard's other lines on the end of the job: why it was not restarted, and what was rescued."""
    errors: list[LoggedError] = field(default_factory=list)
    deaths: list[Death] = field(default_factory=list)
    """The one that the launcher saw first comes first."""
    ending: Ending | None = None
    sigterm: str = ""
    """Lightning's line on a SIGTERM, which can be a launcher's answer to another rank's death."""
    nccl: dict[int, NcclState] = field(default_factory=dict)
    nccl_last_error: str = ""
    waiters: set[int] = field(default_factory=set)
    """The ranks that are said to have given up a collective, whether or not their own timeout is in the log."""
    absent: dict[int, str] = field(default_factory=dict)
    """The ranks that torch itself says it waited for in vain, each with that line."""
    joined: set[int] = field(default_factory=set)
    """The ranks that came to Lightning's rendezvous."""
    doubled: set[int] = field(default_factory=set)
    """Those of them that more than one process claimed."""
    waits_to_join: LoggedError | None = None
    """torch's last line that it still waits for ranks at the rendezvous."""
    seen: set[int] = field(default_factory=set)
    """The ranks that torch has marked lines with."""
    world_size: int | None = None
    closed_pids: set[int] = field(default_factory=set)
    """The ranks' processes that torchrun itself ended."""
    has_torchrun: bool = False
    has_sign_of_peers: bool = False
    """Something in it belongs to a job of several processes, whether or not it names a rank."""
    is_taken_for_one_process: bool = False
    progress: Progress = field(default_factory=Progress)
    unanswered_build: str = ""
    """torch's line before it takes a build's lock, if neither a build nor anything else followed."""
    is_building: bool = False
    """A build has begun, and the log shows neither its end nor any progress after it."""
    nan_since: int | None = None
    """The step from which every loss that was printed is NaN."""
    last_lines: list[str] = field(default_factory=list)
    has_resource_tracker_warning: bool = False
    earlier: LogFacts | None = None
    """The attempt before the last restart."""

    def add_error(self, error: LoggedError) -> None:
        """Where there are very many, room is kept for those that can be the cause."""
        is_minor = error.kind in (Kind.UNKNOWN, Kind.HARMLESS, Kind.MESSAGE) or error.is_secondary
        if len(self.errors) >= 2 * MOST_KEPT:
            del self.errors[MOST_KEPT + MOST_KEPT // 2]  # the first and the last ones tell the most
        if not is_minor or len(self.errors) < MOST_KEPT:
            self.errors.append(error)

    @property
    def is_empty(self) -> bool:
        return self.progress == Progress() and not (self.errors or self.deaths or self.printed or self.ending)

    @property
    def timed_out(self) -> set[int]:
        return {rank for rank, state in self.nccl.items() if state.has_timed_out}

    @property
    def missing(self) -> list[int]:
        """The ranks that this log does not show at Lightning's rendezvous."""
        return sorted(set(range(self.world_size or 0)) - self.joined) if self.joined else []


class Finding(NamedTuple):
    verdict: Verdict
    quotes: list[str]
    """The log's lines on which the verdict rests."""
