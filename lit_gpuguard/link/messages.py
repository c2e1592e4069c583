"""The messages. A process tells its ``State`` whenever that changes, and answers each ``Ask`` in two parts."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from lit_gpuguard.checks.measurements import Measurements as Measurements
from lit_gpuguard.diagnosis.evidence import Failure, Group, MemoryUse, Pause, Thread
from lit_gpuguard.diagnosis.evidence import History as History
from lit_gpuguard.diagnosis.verdict import Attempt, Outcome, RestartDecision, Verdict
from lit_gpuguard.errors import ENDED_STATUS as ENDED_STATUS
from lit_gpuguard.recovery import Place
from lit_gpuguard.settings import Settings
from lit_gpuguard.system.procfs import Identity, link


class StoreAddress(NamedTuple):
    """Where the job's own c10d store listens."""

    host: str
    port: int

    def key(self, name: str) -> str:
        return f"gpuguard/{name}"

    def unguarded(self, node_id: str) -> str:
        """The key that a node's ranks set when its guard has failed."""
        return self.key(f"unguarded/{node_id}")


class JobSpec(NamedTuple):
    """The job, as one of its processes knows it."""

    settings: Settings
    world_size: int = 1
    local_ranks: Optional[tuple[int, ...]] = None
    """The global ranks of this node, where the launcher tells."""
    store: Optional[StoreAddress] = None
    group: Optional[Group] = None
    """The process group that the rendezvous is for."""
    owner_pid: Optional[int] = None
    """The ranks must not outlive this process."""
    under_torchrun: bool = False
    under_slurm: bool = False
    from_notebook: bool = False
    wrapper: Optional[str] = None
    """The key at which ``gpuguard run`` listens."""
    attempt: Optional[Attempt] = None
    """Under ``gpuguard run --restarts``."""
    under_threestudio: bool = False


class Checkpoint(NamedTuple):
    """The latest state on disk from which a training could go on."""

    path: str
    """Empty while there is none."""
    step: int
    is_queued: bool = False
    """A thread of the rank writes it, and may not have done so yet."""
    how: str = "trainer.fit(..., ckpt_path={!r})"
    """The call that goes on from it."""


@dataclass
class State:
    """A process is a rank, the launcher that waits for the ranks, or else a rank's subprocess."""

    name: str = ""
    parent_pid: int = field(default_factory=os.getppid)
    """A subprocess may be gone before the sentinel can look this up."""
    session: int = field(default_factory=lambda: os.getsid(0))
    folder: str = field(default_factory=lambda: link("/proc/self/cwd"))
    run_name: str = ""
    total_steps: Optional[int] = None
    resumed_from: str = ""
    """The checkpoint with which its fit has begun."""
    rank: Optional[int] = None
    launcher: bool = False
    spec: Optional[JobSpec] = None
    notebook: bool = False
    wants_crash_stacks: bool = False
    """The user had turned ``faulthandler`` on, and the guard's has replaced it."""
    trainer_call: int = 0
    in_trainer_call: bool = True
    joined: bool = False
    leaving: bool = False
    tearing_down: bool = False
    has_unwound: bool = False
    """The job is ending, and this rank's clean-up is over. It waits for ``Quit``."""
    lasting_files: list[str] = field(default_factory=list)
    """The outputs that it keeps open from step to step."""
    handles_ctrl_c: bool = False
    """The program has a handler of its own for SIGINT."""
    resting: bool = False
    """It trains alone and is between calls, so it has no thread that would answer."""
    failure: Optional[Failure] = None
    memory: Optional[MemoryUse] = None
    """As it was when the memory ran out."""
    pauses: list[Pause] = field(default_factory=list)
    device: Optional[str] = None
    gpu_uuid: Optional[str] = None
    """On old torch it may be the GPU's number instead."""
    checkpoint: Optional[Checkpoint] = None
    """``None`` until the process trains."""
    saving: Optional[str] = None
    """The checkpoint that it has begun and not finished. Not ``None`` where each rank writes its part of one."""
    fit: Optional[str] = None
    """The name of the fit that it copies, or has copied last."""
    obstacle: str = ""
    """Why the guard could not restore this process's training after a restart."""
    refused_calls: int = 0
    groups: dict[str, Group] = field(default_factory=dict)
    call_ring_fd: Optional[int] = None
    recorder_server_fd: Optional[int] = None
    """With the two above, the sentinel reads the NCCL history of a rank that cannot answer."""

    @property
    def current_call(self) -> int:
        """The number of the call that the process is in, or zero in the script's own code."""
        return self.trainer_call if self.in_trainer_call else 0


class ExitRequest(NamedTuple):
    """The sender is about to destroy evidence, and waits for ``ExitGranted`` or for its end."""


class RescueSlots(NamedTuple):
    """Comes with the descriptors of the two slots into which this rank copies the state of a fit."""

    place: Place
    is_first_on_node: bool


class WriteCopy(NamedTuple):
    """Write the newest copy to disk."""

    is_final: bool
    """The fit has finished, and a restart of the job would go on from this copy."""


class Checked(NamedTuple):
    """The sentinel has compared a rank's last measurements, and printed any warning."""


class Ask(NamedTuple):
    full: bool = False
    """With call sites, which cost more."""


class Stacks(NamedTuple):
    threads: list[Thread]
    polled_lock: Optional[str] = None
    """The file that ``filelock`` waits for, which the kernel does not show."""
    stream_busy: Optional[bool] = None
    """Whether its GPU has unfinished work. It is asked only once the job is ending."""


class Welcome(NamedTuple):
    sentinel_pid: int
    node_id: str
    """The sentinel's name among those of the other nodes."""


class ExitGranted(NamedTuple):
    job_is_over: bool = False
    """There is a verdict, and the sentinel sees to whatever does not exit by itself."""


class Unwind(NamedTuple):
    """The job is ending. Go on, and hold the exit once the clean-up is over."""

    verdict: str
    """For the loggers. Empty where there is none."""
    is_hang: bool
    """Without the guard, the job would not have come to an end."""
    keeps_status: bool
    """This rank's own failure may set its exit status."""


class Interrupt(NamedTuple):
    """Leave the step or the collective, by an exception."""


class Abandon(NamedTuple):
    """The training thread is stuck for good. Clean up without it."""


class Aborting(NamedTuple):
    """A thread of the process has called ``abort``, and is held there while the final history is sent."""


class Quit(NamedTuple):
    """Exit now."""


class Detach(NamedTuple):
    """Either end stops watching, on purpose."""

    reason: str = ""
    """From a process, the guard's own error there. From the sentinel, a message for the user."""


class Ended(NamedTuple):
    """To a launcher or to ``gpuguard run``: there was an incident, and this text is theirs to print."""

    verdict: Verdict
    outcome: Outcome
    text: str
    """Empty if another process prints it."""
    brief: str = ""
    """One line, for a program that handles the failure and goes on."""
    restart: Optional[RestartDecision] = None
    ranks: tuple[Identity, ...] = ()
    gpus: tuple[str, ...] = ()
    parent: Optional[Identity] = None
    """The process that started the ranks, where it is ended with them. It may not look at how they have exited."""


class StatusQuery(NamedTuple):
    stacks: bool = False


class Status(NamedTuple):
    job: dict[str, object]
