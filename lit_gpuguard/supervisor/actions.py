"""The supervisor's output. ``sentinel.executor`` carries out each, in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional, Union

from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.diagnosis.verdict import Outcome, RenderedVerdict, Verdict
from lit_gpuguard.supervisor.observation import Depth


@dataclass(frozen=True)
class Sample:
    """Make the next observation at once, and at this depth."""

    depth: Depth
    spinning_threads: dict[int, int] = field(default_factory=dict)
    """By rank, the thread that a ``NATIVE`` or ``FINAL`` sample should look into."""
    this_node_only: bool = False


@dataclass(frozen=True)
class Publish:
    """Tell the other nodes how this one stands."""

    evidence: Evidence
    unmoved: list[int]
    wants_sample: bool
    paused: Optional[str]
    is_last: bool


@dataclass(frozen=True)
class AnswerStatus:
    """Answer ``gpuguard status``."""

    evidence: Evidence
    paused: Optional[str]


@dataclass(frozen=True)
class Print:
    text: str


@dataclass(frozen=True)
class Notice:
    """Say that the job stands still, and save its stacks."""

    incident: int
    """The notices and the verdict of one incident share a folder."""
    evidence: Evidence
    standstill_s: float


@dataclass(frozen=True)
class WriteReport:
    """Save the verdict, and hand it to every node. It comes back in the next observation, here too."""

    incident: int
    verdict: Verdict
    evidence: Evidence
    limit: Optional[str]
    ends_job: bool


@dataclass(frozen=True)
class Rescue:
    """Write the copy of the training state to disk, where there is no report to go with it."""

    reason: str


@dataclass(frozen=True)
class Deliver:
    """Get the verdict onto the user's screen."""

    verdict: RenderedVerdict
    outcome: Outcome


@dataclass(frozen=True)
class ShowVerdict:
    """Print the verdict now, if it was handed to a process that prints it only after the ranks' end."""


@dataclass(frozen=True)
class Unwind:
    """Tell this node's ranks that the job is ending."""

    verdict: Optional[RenderedVerdict]
    is_hang: bool
    keeping_status: tuple[int, ...]
    """The ranks whose own failure sets their exit status."""


@dataclass(frozen=True)
class Interrupt:
    rank: int


@dataclass(frozen=True)
class EndWorkers:
    """The rank's exit waits for its multiprocessing children, which are as stuck as it was."""

    rank: int


@dataclass(frozen=True)
class Abandon:
    rank: int


@dataclass(frozen=True)
class AnnounceEnd:
    """Say that the job is being ended, where there is no verdict to say so."""

    reason: str


@dataclass(frozen=True)
class GrantExit:
    pid: int
    job_is_over: bool


@dataclass(frozen=True)
class Terminate:
    """End this node's ranks, and whatever they have started."""

    culprits: tuple[int, ...] = ()
    reason: Optional[str] = None
    """For the line that tells the user. ``None`` where the verdict has said so."""
    spares_last_s: float = 0.0
    """Programs that were started within this time are left running. Workers are not."""


@dataclass(frozen=True)
class QuitLauncher:
    """End a launcher that waits for the result of ranks that are gone."""


Action = Union[
    Sample,
    Publish,
    AnswerStatus,
    Print,
    Notice,
    WriteReport,
    Rescue,
    Deliver,
    ShowVerdict,
    Unwind,
    Interrupt,
    Abandon,
    EndWorkers,
    AnnounceEnd,
    GrantExit,
    Terminate,
    QuitLauncher,
]
