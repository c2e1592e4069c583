"""The answer: cause, rank, line, fix."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Optional

from lit_gpuguard.diagnosis.evidence import Frame


class Cause(str, Enum):
    RANK_STALLED = "rank_stalled"
    DATALOADER_STALLED = "dataloader_stalled"
    RANK_STOPPED = "rank_stopped"
    RANK_KILLED = "rank_killed"
    RANK_EXITED = "rank_exited"
    RANK_EXCEPTION = "rank_exception"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    UNEVEN_INPUTS = "uneven_inputs"
    RENDEZVOUS_INCOMPLETE = "rendezvous_incomplete"
    TRANSPORT_STALLED = "transport_stalled"
    NODE_UNREACHABLE = "node_unreachable"
    JIT_LOCK = "jit_lock"
    JIT_BUILD_FAILED = "jit_build_failed"
    NON_FINITE = "non_finite"
    UNKNOWN = "unknown"


@dataclass
class Verdict:
    cause: Cause
    culprit_ranks: list[int]
    summary: str
    advice: list[str]
    location: Optional[Frame] = None
    details: list[str] = field(default_factory=list)
    """Further facts, a line each."""
    divergence: Optional[tuple[str, int]] = None
    """The group and sequence number at which the histories part."""
    is_transient: bool = False
    """It is an exception that comes from the machine, and a restart may not meet it again."""


class Incident(NamedTuple):
    """As much of a verdict as tells whether a later one is the same."""

    cause: Cause
    place: str
    step: Optional[int]
    fit: Optional[str] = None


class Attempt(NamedTuple):
    """One start of the command of ``gpuguard run --restarts``."""

    job: str
    allowed_restarts: int
    restarts: int = 0
    last_incident: Optional[Incident] = None
    resume_args: Optional[str] = None
    checkpoint: str = ""
    """The newest of the start before."""
    resumes_itself: bool = False
    """The guard cannot restore the job, and leaves that to the script."""
    began: float = 0.0
    """The time of the job's first start, as in a file's ``mtime``."""


class RestartDecision(NamedTuple):
    next_attempt: Optional[Attempt]
    """``None`` if the job is given up."""
    sentence: str


class RenderedVerdict(NamedTuple):
    """A verdict on its way to the user, from the sentinel that reached it to each process that may print it."""

    verdict: Verdict
    text: str
    saved: str
    """A sentence that says where the report is, or why there is none."""
    ends_job: bool
    restart: Optional[RestartDecision] = None


class Outcome(str, Enum):
    """What becomes of a node's processes after a verdict."""

    NOTHING_ENDED = "nothing ended"
    ENDED_ITSELF = "ended itself"
    """The ranks have all gone, or all fail with errors of their own."""
    ENDED = "ended"
