"""What the supervisor remembers between two observations, and what its rules have at hand during one step."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Optional

from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.diagnosis.verdict import RenderedVerdict
from lit_gpuguard.diagnosis.wait_graph import WaitGraph, is_stuck_behind_nccl
from lit_gpuguard.supervisor.actions import Action, Sample
from lit_gpuguard.supervisor.observation import Depth, Observation
from lit_gpuguard.supervisor.timers import Timers
from lit_gpuguard.supervisor.torch_timeout import KeptSample


class Phase(Enum):
    DISCOVERING = "the nodes' sentinels look for one another"
    WATCHING = "the job runs, or stands still within its limits"
    SETTLING = "a rank has failed, and the others get a moment to follow"
    CONFIRMING = "a closer look must show the trigger again"
    FREEZING = "signals get the stacks of processes that cannot answer"
    REPORTING = "the report is being written"
    WARNED = "a standstill has its verdict, and the job is left running"
    STOOD_DOWN = "a failure has its verdict, nothing may be ended, and nothing more is judged"
    DRAINING = "the whole job got a signal, and may finish in its own way"
    TEARDOWN = "the job's launcher has gone or is taking it down"
    UNWINDING = "the ranks clean up, each as far as it can"
    ENDED = "the job has been ended, or is ending by itself after its verdict"
    DONE = "no process is left to watch"


class Trigger(Enum):
    """What calls for a verdict."""

    FAILURE = "a rank has failed"
    DEADLOCK = "a deadlock is proved"
    LIMIT = "a limit has expired"
    LAUNCHER = "the launcher is about to kill the ranks"


class Streak(NamedTuple):
    """Since when something has had the same value."""

    value: Hashable = None
    since: float = 0.0

    def extended(self, value: Hashable, now: float) -> Streak:
        return self if value == self.value else Streak(value, now)

    def length_s(self, now: float) -> float:
        """Zero while the value is false."""
        return now - self.since if self.value else 0.0


class Step(Enum):
    """The last thing that was done to bring a rank to its exit."""

    TOLD = "it knows that the job ends"
    INTERRUPTED = "it is cut off from its peers, and an exception is raised in it"
    ABANDONED = "a side thread cleans up for it"
    GIVEN_UP = "that is stuck too"


class Exiting(NamedTuple):
    """What is remembered of a rank while the job unwinds."""

    step: Step = Step.TOLD
    standstill: Streak = Streak()
    cleans_up: bool = False
    is_gpu_free: bool = False
    """Its GPU has been seen with nothing to do, so no stuck kernel is queued there."""


class Finding(NamedTuple):
    """A confirmed trigger, with what the verdict will rest on."""

    evidence: Evidence
    limit: Optional[str] = None


@dataclass
class State:
    """Times are those given to ``step``. Containers are replaced and never changed, so a shallow copy is a copy."""

    phase: Phase = Phase.WATCHING
    entered_at: float = 0.0
    reason: str = "the sentinel has started"
    """Why it entered this phase, for the debug log."""
    observed_at: Optional[float] = None
    sampled_at: float = 0.0
    timers: dict[int, Timers] = field(default_factory=dict)
    paused: Optional[str] = None
    """Why the timers stand still."""
    paused_at: float = -math.inf
    """When they last did."""

    proof: Streak = field(default_factory=Streak)
    before_torch_timeout: Optional[KeptSample] = None
    trigger: Optional[Trigger] = None
    finding: Optional[Finding] = None
    verdict: Optional[RenderedVerdict] = None
    """The one that ends the job."""
    has_announced_end: bool = False
    """The user has been told that the guard ends the job."""

    is_rescued: bool = False
    """The present signal, or loss of the launcher, has had its ``Rescue``."""
    has_rule_failed: bool = False

    incident: int = 0
    """Counts the standstills that got a notice or a verdict."""
    reported_at: Optional[float] = None
    """When the present standstill last got one."""
    next_notice_s: float = 0.0
    noticed: dict[Hashable, float] = field(default_factory=dict)
    """For each place in the user's code, the longest standstill there that has had a notice."""

    interruption: Streak = field(default_factory=Streak)
    """Of a signal to the whole job."""
    exit_hold: Streak = field(default_factory=Streak)
    left_alone: Streak = field(default_factory=Streak)
    """Of ranks without their launcher, or of a launcher without its ranks."""
    exiting: dict[int, Exiting] = field(default_factory=dict)
    clean_up_s: float = 0.0
    """How long the ranks may unwind."""
    has_shown_verdict: bool = False


@dataclass
class Turn:
    """One step in the making. The rules change ``state``, which is a copy, and add to ``actions``."""

    state: State
    observation: Observation
    evidence: Evidence
    """About the whole job."""
    now: float
    actions: list[Action] = field(default_factory=list)

    @cached_property
    def waits(self) -> WaitGraph:
        return WaitGraph(self.evidence)

    @property
    def local_ranks(self) -> list[Rank]:
        return [rank for rank in self.evidence.ranks if rank.rank in self.state.timers]

    @property
    def in_phase_s(self) -> float:
        return self.now - self.state.entered_at

    @property
    def since_sample_s(self) -> float:
        return self.now - self.state.sampled_at

    @property
    def may_end(self) -> bool:
        """The one place where the guard asks whether it may end anything."""
        return self.observation.settings.action == "end" and not self.observation.rank_is_notebook

    def enter(self, phase: Phase, reason: str) -> None:
        self.state.phase, self.state.entered_at, self.state.reason = phase, self.now, reason

    def has_sampled(self, depth: Depth) -> bool:
        return self.observation.depth >= depth

    def sample(self, depth: Depth, this_node_only: bool = False) -> None:
        threads = {}
        for rank in self.local_ranks:
            thread = self.state.timers[rank.rank].spinning_thread
            is_wanted = depth is Depth.NATIVE or (depth is Depth.FINAL and is_stuck_behind_nccl(rank, self.evidence))
            if thread and is_wanted:
                threads[rank.rank] = thread
        self.actions.append(Sample(depth, threads, this_node_only))
