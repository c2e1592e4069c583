"""What is known about a job at one moment. Times are durations, so no clocks are compared across hosts."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, Optional


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str = ""


Stack = tuple[Frame, ...]
"""Innermost frame first."""

UNNUMBERED = 0
"""The sequence number of a call that was read off a stack, or is point-to-point."""


class Collective(NamedTuple):
    """One call that a rank issued."""

    group: str
    seq: int
    op: str
    finished: bool = False
    """Also true of a gloo call that failed."""
    size_bytes: Optional[int] = None
    """Given only where every member must pass the same size."""
    shape: str = ""
    peer: Optional[int] = None
    """The global rank at the other end of a send or receive."""
    frames: Stack = ()
    age_s: float = 0.0
    started: bool = False
    """The GPU is known to have reached it, which torch tells only with ``TORCH_NCCL_ENABLE_TIMING=1``."""
    by_ddp: bool = False
    """DDP issued it from C++, where there are no Python frames."""
    uncertain: bool = False
    """The rank cannot tell whether it has finished. ``completion.settle`` decides that before any rule looks."""
    transfer_seq: int = 0
    """Its number among the transfers from one rank to another, where that is known."""
    rank_check: str = ""
    """The ``if`` or the decorator in the user's code that lets only some ranks reach it, where the source shows one."""


class Group(NamedTuple):
    members: tuple[int, ...]
    backend: str = "gloo"
    timeout_s: Optional[float] = None
    enforces_timeout: bool = True
    """False where torch would wait for ever all the same."""


class Thread(NamedTuple):
    name: str
    frames: Stack
    main: bool = False
    native_id: Optional[int] = None
    is_handling: bool = False
    """It is inside an ``except`` block, or a handler of SIGINT or SIGTERM."""
    is_daemon: bool = True
    """False where Python's exit is known to wait for it."""


class FailureKind(str, Enum):
    ERROR = "error"
    BUILD = "build"
    """An error in the build of an extension."""
    SECONDARY = "secondary"
    """The process group's report of another rank's trouble, such as "Connection closed by peer"."""
    EXIT = "exit"
    """``sys.exit``."""
    INTERRUPT = "interrupt"
    """The exception that Ctrl-C or SIGTERM turns into."""


class Origin(NamedTuple):
    """Where a rank's step first had a NaN or an infinity. With no ``operation`` and no ``source``, it found none."""

    rank: int = 0
    step: int = 0
    operation: str = ""
    source: str = ""
    """The user's name for a tensor that brought it into the step."""
    is_weight: bool = False
    is_nan: bool = True
    is_gradient: bool = False
    frames: Stack = ()
    problem: str = ""
    """Why the step could not be traced to its end."""
    parameters: tuple[str, ...] = ()
    """Those whose gradient it has reached."""
    outcome: str = ""
    """What has become of the weights."""


class Failure(NamedTuple):
    """An exception that left a Trainer call or a process. ``failures.describe`` makes one."""

    type: str
    message: str
    frames: Stack = ()
    trainer_call: int = 0
    """Which of the process's Trainer calls it left. Zero for the script's own code."""
    age_s: float = 0.0
    uncaught: bool = False
    kind: FailureKind = FailureKind.ERROR
    exit_status: Optional[int] = None
    """What ``sys.exit`` was given."""
    hook: Optional[str] = None
    step: Optional[int] = None
    """Where the training stood then. The rank may have gone on to another call since."""
    origins: tuple[Origin, ...] = ()
    """Of a ``NonFiniteError``, what each rank has found."""

    @property
    def is_exit(self) -> bool:
        """Whether it asks the program to stop, as opposed to telling of an error."""
        return self.kind in (FailureKind.EXIT, FailureKind.INTERRUPT)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Exit(NamedTuple):
    """How a process ended. Both ``status`` and ``signal`` are ``None`` where the kernel no longer tells."""

    status: Optional[int] = None
    signal: Optional[str] = None
    out_of_memory: bool = False
    age_s: float = 0.0

    @property
    def is_failure(self) -> bool:
        return bool(self.status or self.signal)


class Pause(NamedTuple):
    """An open ``expect_slow`` block."""

    number: int
    label: str
    timeout_s: Optional[float] = None
    pid: int = 0
    """Each process counts its own blocks, so the number alone does not tell two workers' blocks apart."""


class Loop(NamedTuple):
    """One pass over a dataloader."""

    stage: str
    epoch: int
    batches: int
    ended: bool = True
    stopped: bool = False
    """``trainer.should_stop`` was set."""
    cut_at: Optional[Frame] = None
    """The user's line that raised ``StopIteration``, which Lightning takes for the end of the data."""
    samples: Optional[int] = None
    """The length of the dataset, where a ``DistributedSampler`` shares it out and so takes all ranks' to be equal."""


class LoggedKey(NamedTuple):
    """A key that ``self.log`` was given."""

    name: str
    hook: str
    frame: Optional[Frame] = None
    is_synced: bool = False
    is_deferred: bool = False
    """It is reduced at the end of the epoch, when its line is long gone from the stack."""
    reductions: int = 0
    """How many it has caused, with one that is still to come."""
    monitored_by: str = ""
    """The callback that decides by it."""


class TrainingRecord(NamedTuple):
    """What a rank has done, in the user's terms. Its collectives alone do not show why the ranks came to differ."""

    logged: tuple[LoggedKey, ...] = ()
    last_reduced: str = ""
    """The key whose reduction it began last."""
    steps_without_gradients: tuple[int, ...] = ()
    unused_parameters: tuple[str, ...] = ()
    """Those that its last backward pass left without a gradient, where DDP expects one for each."""
    unused_metrics: tuple[str, ...] = ()
    """Those that it has not updated since they were last reset."""
    listed_metrics: tuple[str, ...] = ()
    """The metrics' states that are lists, and that torchmetrics gathers entry by entry."""
    changed_apart: tuple[str, ...] = ()
    """The parameters that it has replaced, resized or removed, and its peers not in the same way."""


class GpuLoad(str, Enum):
    IDLE = "idle"
    BUSY = "busy"
    """A kernel runs and moves no memory, as NCCL's does while it waits."""
    COMPUTING = "computing"


class Holder(NamedTuple):
    """One of the user's objects that takes ever more memory."""

    path: str
    items: int
    keeps_graph: bool = False
    is_parameter: bool = False


class Growth(NamedTuple):
    on_gpu: bool
    bytes_per_step: int
    total: int
    since_step: int
    holder: Optional[Holder] = None
    full_at: Optional[int] = None
    """The step at which the memory will be full."""


class MemoryUse(NamedTuple):
    """A rank's memory in bytes, as it last told."""

    host: int = 0
    gpu: int = 0
    """What its tensors hold."""
    gpu_peak: int = 0
    gpu_reserved: int = 0
    """What torch's allocator holds for them."""
    gpu_capacity: int = 0
    """What it could have. This and ``batch_size`` are read only once the memory has run out."""
    batch_size: Optional[int] = None
    growth: Optional[Growth] = None
    other_gpus: Optional[dict[str, int]] = None
    """The most that it has held on each GPU that is not its own."""


class GpuUser(NamedTuple):
    """Another process on a rank's GPU."""

    name: str
    taken: int
    rank: Optional[int] = None
    """Its number, if it is a rank of the same job."""


class LockWait(NamedTuple):
    path: str
    holder_pid: Optional[int] = None
    holder_command: str = ""
    is_holder_left_over: bool = False


@dataclass
class History:
    """A rank's account of the calls that it has issued. ``Rank`` explains the fields."""

    collectives: list[Collective] = field(default_factory=list)
    issued: dict[str, int] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    loops: list[Loop] = field(default_factory=list)
    record: Optional[TrainingRecord] = None
    environment: dict[str, str] = field(default_factory=dict)
    stream_busy: Optional[bool] = None
    is_final: bool = False
    """It was sent unasked, by a process that may not be able to answer later."""

    @property
    def waits_on_nccl(self) -> bool:
        return any(not call.finished and self.groups[call.group].backend == "nccl" for call in self.collectives)

    def with_training_of(self, other: "History") -> "History":
        """Fill in what a rank can tell only inside its Trainer call."""
        return replace(self, loops=self.loops or other.loops, record=self.record or other.record)


@dataclass
class Process:
    """What is known of a rank or of one of its children."""

    pid: int = 0
    """Zero where no process is known: it has not been seen, its node is silent, or there is only its dump."""
    threads: list[Thread] = field(default_factory=list)
    failure: Optional[Failure] = None
    exit: Optional[Exit] = None
    stopped: bool = False
    lock: Optional[LockWait] = None

    @property
    def stack(self) -> Stack:
        """The main thread's."""
        return next((thread.frames for thread in self.threads if thread.main), ())


@dataclass
class Child(Process):
    name: str = ""


@dataclass
class Rank(Process):
    """One rank: its state, its history of calls, and its timers."""

    rank: int = 0
    host: str = ""
    hook: Optional[str] = None
    step: Optional[int] = None
    trainer_call: int = 0
    """How many calls such as ``fit`` it has begun. Without a Trainer, the life of a process group counts as one."""
    in_trainer_call: bool = True
    joined: bool = True
    """It is past the rendezvous, or needs none."""
    leaving: bool = False
    """The interpreter is shutting down."""
    tearing_down: bool = False
    """It is destroying its process groups, in which NCCL waits for the other ranks."""
    launched_others: bool = False
    reachable: bool = True
    """False where its node's evidence is missing."""
    signal: Optional[str] = None
    """A recent SIGINT or SIGTERM."""
    children: list[Child] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    issued: dict[str, int] = field(default_factory=dict)
    """The last sequence number in each group. A group that is missing here has an unknown history."""
    refused_calls: int = 0
    """How many of its calls torch has refused with an exception. The recorder may have numbered them all the same."""
    loops: list[Loop] = field(default_factory=list)
    record: TrainingRecord = field(default_factory=TrainingRecord)
    pause: Optional[str] = None
    """The label of the ``expect_slow`` block that it is in."""
    overdue: Optional[str] = None
    """Says which ``expect_slow`` block has outlasted its timeout."""
    step_s: float = 0.0
    """How long its slower recent steps took."""
    since_progress_s: float = 0.0
    """Time since it made progress."""
    stalled_s: float = 0.0
    """The same, without the time for which the job's timers were paused. So are the next two times."""
    idle: bool = False
    """It was last measured doing no work at all."""
    idle_s: float = 0.0
    waiting: bool = False
    """It waits for other ranks, in a collective or at the rendezvous."""
    waiting_s: float = 0.0
    spinning_s: float = 0.0
    """Time for which it has used CPU on one line with no I/O, as a host does that waits for its GPU."""
    spins_in_cuda: Optional[bool] = None
    """Whether its native stack showed it inside CUDA. It is read only to confirm a cycle through a silent rank."""
    stream_busy: Optional[bool] = None
    """Whether its default CUDA stream has unfinished work. It is asked only beside an unfinished NCCL call."""
    gpu_load: Optional[GpuLoad] = None
    """``None`` where NVML does not tell, or the load may be another program's."""
    device: Optional[str] = None
    gpu: dict[str, object] = field(default_factory=dict)
    gpu_users: list[GpuUser] = field(default_factory=list)
    memory: Optional[MemoryUse] = None
    environment: dict[str, str] = field(default_factory=dict)
    nccl_warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.idle |= self.idle_s > 0
        self.waiting |= self.waiting_s > 0

    @property
    def alive(self) -> bool:
        return self.exit is None

    @property
    def at_rendezvous(self) -> bool:
        return self.alive and self.in_trainer_call and self.trainer_call > 0 and not self.joined


@dataclass
class Evidence:
    """The whole job, as the rules get it."""

    ranks: list[Rank]
    groups: dict[str, Group] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What could not be read, and why."""
    rendezvous: Optional[Group] = None
    """The group that the ranks are joining, or have joined."""
    cut_off_s: float = 0.0
    """Time since a node that had been heard fell silent."""
    has_one_slurm_task_per_node: bool = False
    """SLURM kills a node's sentinel as soon as that node's last task has died."""

    @property
    def living(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.alive]

    @property
    def at_rendezvous(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.at_rendezvous]

    @property
    def is_connecting(self) -> bool:
        """Whether every rank has come to the rendezvous of an NCCL group. Lightning has NCCL connect there."""
        group = self.rendezvous
        return group is not None and group.backend == "nccl" and len(self.at_rendezvous) == len(group.members)

    def unfinished_calls(self, rank: Rank, backend: Optional[str] = None) -> list[Collective]:
        calls = [call for call in rank.collectives if not call.finished and call.group in self.groups]
        return [call for call in calls if backend in (None, self.groups[call.group].backend)]
