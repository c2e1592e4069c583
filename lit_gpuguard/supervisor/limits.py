"""How long a job may stand still. The two tables at the end are the manual's "When a run is ended"."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Optional

from lit_gpuguard.diagnosis import departures, policy, stacks, stalls
from lit_gpuguard.diagnosis.evidence import Evidence, GpuLoad, Rank
from lit_gpuguard.diagnosis.wait_graph import WaitGraph, is_stuck_behind_nccl
from lit_gpuguard.diagnosis.words import duration
from lit_gpuguard.settings import Settings

OWN_CODE = "the script's own code"


class Standstill(NamedTuple):
    evidence: Evidence
    waits: WaitGraph
    settings: Settings
    waiters: list[Rank]
    awaited: list[Rank]
    """The ranks that the waiters lack. There are none where all have issued the same collective."""


class Limit(NamedTuple):
    words: str
    """How the verdict names it. The braces take the allowed time."""
    elapsed_s: Callable[[Standstill], Optional[float]]
    """``None`` where the job is not in this situation."""
    allowed_s: Callable[[Standstill], Optional[float]]
    """``None`` for a setting that the user has not set."""
    replaced_by: tuple[str, ...] = ()
    """The settings that take the place of this default, also where they allow more."""


def find_expired(evidence: Evidence, waits: WaitGraph, settings: Settings) -> str | None:
    """The limit that the job has passed, in words. The timers in the evidence already leave pauses out."""
    if not any(rank.trainer_call for rank in evidence.living):
        return None
    for rank in evidence.living:
        if rank.overdue:
            return rank.overdue
    if reason_to_pause(evidence, waits):
        return None
    standstill = _describe(evidence, waits, settings)
    for limit in _AT_RENDEZVOUS if evidence.at_rendezvous else _AFTER_RENDEZVOUS:
        if any(getattr(settings, name) is not None for name in limit.replaced_by):
            continue
        elapsed_s, allowed_s = limit.elapsed_s(standstill), limit.allowed_s(standstill)
        if elapsed_s is not None and allowed_s is not None and elapsed_s >= allowed_s:
            return limit.words.format(duration(allowed_s))
    return None


def reason_to_pause(evidence: Evidence, waits: WaitGraph) -> str | None:
    """Why the timers stand still, if they do."""
    alive = [rank for rank in evidence.living if rank.pid]
    if all(rank.stopped for rank in alive):
        return "the whole job is suspended"
    for rank in alive:
        if rank.pause:
            return rank.pause
        if stacks.in_debugger(rank) or any(map(stacks.in_debugger, rank.children)):
            return "a debugger"
        if stacks.prepares_data(rank):
            return "prepare_data"
    outside = [rank for rank in alive if rank.trainer_call and not rank.in_trainer_call]
    at_work = [rank for rank in outside if not departures.has_left(rank) and rank.rank not in waits.held_by]
    if at_work or len(outside) == len(alive):
        return OWN_CODE
    return None


def notice_after_s(evidence: Evidence) -> float:
    """How long a job may stand still before that is worth a notice."""
    return max(policy.NOTICE_AFTER_S, policy.NOTICE_AFTER_STEPS * max(rank.step_s for rank in evidence.ranks))


def _describe(evidence: Evidence, waits: WaitGraph, settings: Settings) -> Standstill:
    if evidence.at_rendezvous:
        missing = [rank for rank in evidence.living if not rank.trainer_call]
        return Standstill(evidence, waits, settings, evidence.at_rendezvous, missing)
    waiters = [waits.ranks[rank] for rank in waits.held_by]
    awaited = [waits.ranks[rank] for rank in waits.roots() if rank in waits.ranks]
    if not awaited:  # a stopped rank can have issued the collective that it keeps from finishing
        waiters += [waits.ranks[rank] for collective in waits.in_flight for rank in collective.pending]
        awaited = [rank for rank in evidence.living if rank.stopped]
    return Standstill(evidence, waits, settings, waiters, awaited)


def _no_progress_s(job: Standstill) -> float:
    return min(rank.stalled_s for rank in job.evidence.living)


def _longest_wait_s(job: Standstill) -> float | None:
    return max((rank.waiting_s for rank in job.waiters), default=None)


def _wait_for_idle_rank_s(job: Standstill) -> float | None:
    if not job.waiters or not job.awaited:
        return None
    return min(max(rank.waiting_s for rank in job.waiters), max(rank.idle_s for rank in job.awaited))


def _wait_for_leftover_s(job: Standstill) -> float | None:
    """A rank counts as idle only while the holder of its lock is idle too."""
    waiting = [rank for rank in job.evidence.living if stalls.advise_on_leftover(rank)]
    return max((min(rank.idle_s, rank.stalled_s) for rank in waiting), default=None)


def _idle_in_cycle_s(job: Standstill) -> float | None:
    """A cycle that is no proof, since a side thread might break it. Under NCCL, a rank spins instead of idling."""

    def idle_s(rank: Rank) -> float:
        only_spins = is_stuck_behind_nccl(rank, job.evidence) and rank.gpu_load is not GpuLoad.COMPUTING
        return rank.spinning_s if only_spins else rank.idle_s

    cycle = [job.waits.ranks[rank] for rank in job.waits.cycle()]
    return min((min(rank.waiting_s, idle_s(rank)) for rank in cycle), default=None)


def _wait_for_silent_node_s(job: Standstill) -> float | None:
    return min(job.evidence.cut_off_s, _no_progress_s(job)) if job.waits.held_by else None


def _connecting_s(job: Standstill) -> float | None:
    return min(rank.waiting_s for rank in job.waiters) if job.evidence.is_connecting else None


def _first_collective_s(job: Standstill) -> float | None:
    waits = job.waits
    if any(rank in waits.ranks for rank in waits.roots()):
        return None
    first = [collective for collective in waits.in_flight if waits.is_next(collective) and waits.is_first(collective)]
    return min((waits.ranks[rank].waiting_s for collective in first for rank in collective.pending), default=None)


def _all_idle_s(job: Standstill) -> float | None:
    if job.waiters:
        return None
    staying = [rank for rank in job.evidence.living if not rank.tearing_down] or job.evidence.living
    return min(min(rank.idle_s, rank.stalled_s) for rank in staying)


def _nearest_group_timeout(job: Standstill) -> tuple[float, float] | None:
    """The wait that is nearest to its group's timeout, and that timeout. The wait counts the margin in."""
    found = []
    if job.evidence.at_rendezvous and not job.evidence.is_connecting:
        return None  # the store raises at its timeout, and the script may catch that
    for rank in job.waiters:
        groups = [job.evidence.groups[call.group] for call in job.evidence.unfinished_calls(rank, "nccl")]
        # gloo raises at its timeout, and the script may catch that. `torch_timeout` keeps the evidence in case not.
        if not groups and job.evidence.unfinished_calls(rank):
            continue
        # Where torch would let the ranks wait for one that works, the run may yet finish.
        if job.awaited and groups and not any(group.enforces_timeout for group in groups):
            continue
        joined = job.evidence.rendezvous
        usual_s = (joined and joined.timeout_s) or policy.DEFAULT_GROUP_TIMEOUT_S
        timeout_s = min((group.timeout_s or math.inf for group in groups), default=usual_s)
        found.append((rank.waiting_s + min(policy.BEFORE_GROUP_TIMEOUT_S, timeout_s / 10), timeout_s))
    return min(found, key=lambda wait: wait[1] - wait[0], default=None)


def _wait_in_group_s(job: Standstill) -> float | None:
    nearest = _nearest_group_timeout(job)
    return nearest[0] if nearest else None


def _group_timeout_s(job: Standstill) -> float | None:
    nearest = _nearest_group_timeout(job)
    return nearest[1] if nearest else None


_STARTUP, _HANG, _BARRIER = ("startup_timeout",), ("hang_timeout",), ("barrier_timeout",)
_FIRST_COLLECTIVE = "a group's first collective gets {}"
_IDLE_RANK = "an idle rank is waited for {}"
_LEFTOVER = "an idle process of an earlier run is waited for {}"
_GROUP_TIMEOUT = "the process group's own timeout of {} is about to end the wait"

_AT_RENDEZVOUS = (
    Limit("startup_timeout is {}", _longest_wait_s, lambda job: job.settings.startup_timeout),
    Limit(_FIRST_COLLECTIVE, _connecting_s, lambda _: policy.FIRST_COLLECTIVE_S, _STARTUP),
    Limit(_LEFTOVER, _wait_for_leftover_s, lambda _: policy.IDLE_LEFTOVER_S, _STARTUP),
    Limit(_IDLE_RANK, _wait_for_idle_rank_s, lambda _: policy.IDLE_CULPRIT_S, _STARTUP),
    Limit(_GROUP_TIMEOUT, _wait_in_group_s, _group_timeout_s, _STARTUP),
)
_AFTER_RENDEZVOUS = (
    Limit("hang_timeout is {}", _no_progress_s, lambda job: job.settings.hang_timeout),
    Limit("barrier_timeout is {}", _longest_wait_s, lambda job: job.settings.barrier_timeout),
    Limit("a silent node is waited for {}", _wait_for_silent_node_s, lambda _: policy.CUT_OFF_S, _HANG + _BARRIER),
    Limit(_FIRST_COLLECTIVE, _first_collective_s, lambda _: policy.FIRST_COLLECTIVE_S, _HANG + _BARRIER),
    Limit(_LEFTOVER, _wait_for_leftover_s, lambda _: policy.IDLE_LEFTOVER_S, _HANG + _BARRIER),
    Limit(_IDLE_RANK, _wait_for_idle_rank_s, lambda _: policy.IDLE_CULPRIT_S, _HANG + _BARRIER),
    Limit(_IDLE_RANK, _idle_in_cycle_s, lambda _: policy.IDLE_CULPRIT_S, _HANG + _BARRIER),
    Limit(_GROUP_TIMEOUT, _wait_in_group_s, _group_timeout_s, _BARRIER),
    Limit("a job whose ranks are all idle gets {}", _all_idle_s, lambda _: policy.ALL_IDLE_S, _HANG),
)
