"""The supervisor's input: what the sentinel has read, with nothing judged or left out."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Optional

from lit_gpuguard.diagnosis.evidence import Evidence, GpuLoad, Group, History, Pause, Rank
from lit_gpuguard.diagnosis.verdict import RenderedVerdict
from lit_gpuguard.settings import Settings


class Depth(IntEnum):
    """How closely the sentinel looks. Each depth costs more than the one before."""

    CACHED = 0
    """Only the heartbeats are read. The rest is from the last sample."""
    BRIEF = 2
    """Every rank's stacks, its unfinished calls, and its use of CPU, disk, network and GPU."""
    FULL = 3
    """Also call sites, every child process, and the GPUs' state."""
    NATIVE = 4
    """Also the native stacks of ranks that spin and cannot answer, which pauses them for a moment."""
    FINAL = 5
    """Also what only a signal can get. It may harm, so it is for a job that will be ended."""


class Traffic(NamedTuple):
    """The bytes that a TCP socket has moved so far."""

    ports: tuple[int, int]
    sent: int
    received: int


class ThreadUsage(NamedTuple):
    """The kernel's counters for one thread."""

    name: str
    state: str
    """As ``ps`` shows it: ``R`` wants a CPU, and ``D`` waits for a disk."""
    cpu_s: float
    io_bytes: int


class ProcessUsage(NamedTuple):
    command: str
    threads: dict[int, ThreadUsage]
    sockets: dict[int, Traffic]
    """By inode."""


class Usage(NamedTuple):
    """The counters of a rank, its descendants, and whoever holds a file lock that one of them waits for."""

    processes: dict[int, ProcessUsage]
    gpu_load: Optional[GpuLoad] = None
    is_complete: bool = True
    """False if the kernel gave no counters of sockets, or NVML did not answer."""


@dataclass
class Reading:
    """One rank of this node."""

    rank: Rank
    """Its state, and the stacks of its last sample. The timers and the history are not filled in yet."""
    progress: int = 0
    """A number that changes with each step, hook and collective."""
    sampled_at: Optional[int] = None
    """The ``progress`` at which the last sample was taken."""
    history: Optional[History] = None
    """From the last sample."""
    final_history: Optional[History] = None
    """Sent unasked, at the end of a Trainer call or before an exit."""
    usage: Optional[Usage] = None
    """Only in the observation that has just measured it."""
    spins_in_cuda: Optional[bool] = None
    """Likewise."""
    pauses: list[Pause] = field(default_factory=list)
    """The ``expect_slow`` blocks that the rank and its subprocesses are in."""
    signal_age_s: float = 0.0
    can_answer: bool = True
    """False for a rank that has not registered, and for a lone process between its calls."""
    is_traced: bool = False
    """A native debugger holds it."""
    is_frozen: bool = False
    """A ``FINAL`` sample has stopped it for good."""
    is_registered: bool = True
    has_answered: bool = True
    """The last sample's stacks are its own account. Read from outside, they do not show an exception."""
    handles_ctrl_c: bool = False
    is_writing: bool = False
    """It, or a program that it has just started, has an output open that does not stay open between steps."""
    stream_busy: Optional[bool] = None
    has_unwound: bool = False


class ExitRequest(NamedTuple):
    """A process waits for leave to do something that destroys evidence."""

    pid: int
    is_launcher: bool = False
    """It is about to kill the ranks. Otherwise it is a rank, and about to exit."""
    sets_job_status: bool = False
    """It is the rank that started the others."""


@dataclass
class RemoteNode:
    """What the coordinator last heard from another node."""

    status: Evidence
    """Its ranks' states and timers."""
    sample: Evidence
    unmoved: list[int] = field(default_factory=list)
    """The ranks that have made no progress since that sample."""
    silent_s: float = 0.0
    wants_sample: bool = False
    has_finished: bool = False
    """Its ranks are all gone, so its silence is no fault."""
    is_unguarded: bool = False
    """Its guard has failed, so its silence is no fault either."""


@dataclass
class Cluster:
    """The other nodes. The node of rank 0 is the coordinator, which hears them all and decides for all."""

    is_coordinator: bool
    age_s: float = 0.0
    """Time since this sentinel began to look for the others."""
    is_connected: bool = True
    has_failed: bool = False
    """Whether the connection to the store has ever failed."""
    nodes: list[RemoteNode] = field(default_factory=list)
    coordinator_silent_s: Optional[float] = None
    """``None`` on the coordinator, and until it is first heard."""
    coordinator_is_unguarded: bool = False
    paused: Optional[str] = None
    """The coordinator's reason for stopping the timers."""
    requested: Depth = Depth.CACHED
    """The sample that the coordinator waits for."""


@dataclass
class Observation:
    readings: list[Reading]
    settings: Settings = field(default_factory=Settings)
    depth: Depth = Depth.CACHED
    rendezvous: Optional[Group] = None
    store_port: Optional[int] = None
    has_one_slurm_task_per_node: bool = False
    notes: list[str] = field(default_factory=list)
    unregistered: list[int] = field(default_factory=list)
    """The ranks of the whole job that have not registered with this sentinel."""
    local_ranks: tuple[int, ...] = ()
    """The ranks that this node should have, where the launcher tells."""
    cluster: Optional[Cluster] = None
    verdict: Optional[RenderedVerdict] = None
    """A verdict that has just been written, by this sentinel or by the coordinator."""
    exit_requests: list[ExitRequest] = field(default_factory=list)
    crash_stacks: list[str] = field(default_factory=list)
    """What ``faulthandler`` wrote for processes that have just crashed, where no verdict will stand in for it."""
    has_status_query: bool = False
    is_running: bool = True
    """Whether a rank or the launcher is still there."""
    is_orphaned: bool = False
    """Whether a rank has outlived the process that waited for it."""
    has_launcher: bool = False
    launcher_signal: Optional[str] = None
    """Whether a guarded process started the ranks with ``spawn`` or ``fork``."""
    is_wrapped: bool = False
    """Whether the job runs under ``gpuguard run``."""
    rank_is_notebook: bool = False
