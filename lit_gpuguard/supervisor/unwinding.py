"""Ending a job so that it loses nothing: each rank gets the gentlest step that will bring it to its exit.

A rank that cleans up, or writes a file, is left alone. Any other is interrupted, and so begins to clean up. One that
cannot is abandoned, and a side thread saves what it can. Only when all are through is any process ended.
"""

from __future__ import annotations

from collections.abc import Hashable

from lit_gpuguard.diagnosis import departures, policy, stacks
from lit_gpuguard.diagnosis.evidence import FailureKind, GpuLoad, Rank, Thread
from lit_gpuguard.diagnosis.verdict import Cause
from lit_gpuguard.diagnosis.wait_graph import is_stuck_behind_nccl
from lit_gpuguard.supervisor.actions import Abandon, EndWorkers, Interrupt, Unwind
from lit_gpuguard.supervisor.observation import Depth, Reading
from lit_gpuguard.supervisor.state import Exiting, Phase, Step, Turn

_FAILURES = (Cause.RANK_EXCEPTION, Cause.RANK_EXITED, Cause.RANK_KILLED, Cause.JIT_BUILD_FAILED, Cause.NON_FINITE)
"""After these, stock Lightning's ranks come to an end by themselves."""
_OWN_SHARE = ("_predict_impl", "_test_impl")


def begin(turn: Turn, reason: str, allowed_s: float) -> None:
    state, verdict = turn.state, turn.state.verdict
    culprits = verdict.verdict.culprit_ranks if verdict else []
    keeping = [rank.rank for rank in turn.local_ranks if rank.rank in culprits and departures.raised(rank)]
    if all(map(fails_by_itself, turn.local_ranks)):
        keeping = [rank.rank for rank in turn.local_ranks]
    turn.actions.append(Unwind(verdict, _is_hang(turn), tuple(keeping)))
    state.clean_up_s = allowed_s
    turn.enter(Phase.UNWINDING, reason)
    turn.sample(Depth.BRIEF, this_node_only=True)


def advance(turn: Turn) -> bool:
    """Take the next step for each rank that needs one. Return whether all are through."""
    readings = {reading.rank.rank: reading for reading in turn.observation.readings}
    ranks = [_Unwinding(turn, rank, readings[rank.rank]) for rank in turn.local_ranks]
    ranks = [rank for rank in ranks if not rank.is_through]
    if turn.has_sampled(Depth.BRIEF):
        has_working_peer = any(rank.has_work_left() for rank in ranks)
        turn.state.exiting = turn.state.exiting | {rank.number: rank.take_step(has_working_peer) for rank in ranks}
    elif ranks and turn.since_sample_s >= policy.SHORTEST_USAGE_SPAN_S:
        turn.sample(Depth.BRIEF, this_node_only=True)
    return not ranks


def fails_by_itself(rank: Rank) -> bool:
    if rank.failure is None or not rank.leaving:
        return False
    return rank.failure.kind is not FailureKind.SECONDARY and not departures.has_chosen_to_exit(rank)


def _is_hang(turn: Turn) -> bool:
    verdict = turn.state.verdict
    return verdict is None or verdict.verdict.cause not in _FAILURES


class _Unwinding:
    """One rank at one moment."""

    def __init__(self, turn: Turn, rank: Rank, reading: Reading) -> None:
        self._turn, self._rank, self._reading = turn, rank, reading
        self.number = rank.rank
        self._before = turn.state.exiting.get(rank.rank, Exiting())
        self._is_gpu_free = self._before.is_gpu_free or reading.stream_busy is False
        self._cleans_up = self._is_cleaning_up()

    @property
    def is_through(self) -> bool:
        has_no_guard = not self._reading.is_registered
        return not self._rank.alive or self._reading.has_unwound or has_no_guard or self._before.step is Step.GIVEN_UP

    def has_work_left(self) -> bool:
        """Whether any thread does something that the job's end should wait for, and can finish it."""
        rank, turn = self._rank, self._turn
        extra_s = policy.LOGGERS_WITHIN_S if self._before.step is Step.ABANDONED else 0.0
        if rank.stopped or turn.in_phase_s >= turn.state.clean_up_s + extra_s:
            return False
        if not rank.threads:  # nothing is known of it, as when it pickles with the GIL held
            return (self._cleans_up or self._writes()) and not is_stuck_behind_nccl(rank, turn.evidence)
        free = [thread for thread in rank.threads if self._is_awaited(thread) and not self._is_held(thread)]
        if any(not stacks.joins_thread(thread.frames) for thread in free):
            return True
        has_held_thread = any(map(self._is_held, rank.threads))
        return not has_held_thread and any(not stacks.joins_all_threads(thread.frames) for thread in free)

    def take_step(self, has_working_peer: bool) -> Exiting:
        turn, step = self._turn, self._before.step
        has_work = self.has_work_left()
        if _is_hang(turn) and self._rank.idle and stacks.joins_children_at_exit(self._rank.stack):
            turn.actions.append(EndWorkers(self.number))
        standstill = self._before.standstill.extended(self._describe_standstill(has_work, has_working_peer), turn.now)
        is_stuck = standstill.length_s(turn.now) >= policy.CLEAN_UP_STUCK_S
        is_out_of_time = not has_work and turn.in_phase_s >= turn.state.clean_up_s
        if step is Step.ABANDONED:
            step = Step.GIVEN_UP if is_stuck else step
        elif (is_stuck and step is Step.INTERRUPTED) or (not has_work and self._cannot_unwind()) or is_out_of_time:
            turn.actions.append(Abandon(self.number))
            step = Step.ABANDONED
        elif is_stuck or self._may_be_interrupted():
            turn.actions.append(Interrupt(self.number))
            step = Step.INTERRUPTED
        if step is not self._before.step:
            standstill = standstill.extended(None, turn.now)
        return Exiting(step, standstill, self._cleans_up, self._is_gpu_free)

    def _describe_standstill(self, has_work: bool, has_working_peer: bool) -> Hashable:
        """A value that stays the same while the rank is stuck, and is false while it is not."""
        if has_work or (not self._cleans_up and self._has_grace()):
            return None
        if not self._cleans_up or self._turn.in_phase_s >= self._turn.state.clean_up_s:
            return True
        if has_working_peer:  # which may yet come to the collective that this rank waits in
            return None
        return (True, *(thread.frames for thread in self._rank.threads if self._is_awaited(thread)))

    def _is_cleaning_up(self) -> bool:
        rank, verdict = self._rank, self._turn.state.verdict
        if self._before.step is Step.ABANDONED:  # its side thread has taken the main one's place
            return self._reading.has_answered
        if self._reading.is_frozen:
            return False
        if rank.leaving or (rank.failure is not None and not departures.is_past_failure(rank)):
            return True
        if not self._reading.has_answered:
            return self._before.cleans_up
        # A rank may have stalled in an `except` block of its step, as in a loop that tries again for ever.
        has_stalled = _is_hang(self._turn) and verdict is not None and self.number in verdict.verdict.culprit_ranks
        if has_stalled and self._before.step is Step.TOLD:
            return False
        return stacks.handles_exception(rank)

    def _may_be_interrupted(self) -> bool:
        if self._cleans_up or self._has_grace():
            return False
        return not self._writes() or any(thread.main and self._is_held(thread) for thread in self._rank.threads)

    def _has_grace(self) -> bool:
        """After a peer's failure, a rank gets about as long as under stock to come upon it by itself."""
        is_waiting = self._rank.waiting and self._before.step is Step.TOLD
        is_early = self._turn.in_phase_s < policy.PEERS_GO_ON_FOR_S or self._would_finish_its_share()
        return is_early and not (_is_hang(self._turn) or is_waiting or self._cannot_unwind())

    def _would_finish_its_share(self) -> bool:
        """Lightning watches every rank but rank 0, and a test or prediction needs no peer before its end."""
        rank, verdict = self._rank, self._turn.state.verdict
        is_evaluating = any(frame.function in _OWN_SHARE for frame in rank.stack) and not rank.waiting
        is_unwatched = verdict is not None and verdict.verdict.culprit_ranks == [0]
        return is_evaluating and is_unwatched and rank.idle_s < policy.PEERS_GO_ON_FOR_S

    def _cannot_unwind(self) -> bool:
        is_behind_gpu = not self._cleans_up and is_stuck_behind_nccl(self._rank, self._turn.evidence)
        return self._reading.is_frozen or is_behind_gpu

    def _writes(self) -> bool:
        rank = self._rank
        has_had_its_time = rank.idle_s >= policy.CLEAN_UP_S
        return (self._reading.is_writing or stacks.writes_checkpoint(rank)) and not has_had_its_time

    def _is_awaited(self, thread: Thread) -> bool:
        if thread.main:
            has_writing_thread = any(self._is_awaited(other) for other in self._rank.threads if not other.main)
            can_write = not self._reading.is_frozen and not has_writing_thread
            return self._cleans_up or (self._writes() and (can_write or stacks.saves(thread.frames)))
        if thread.name == "MainThread" or stacks.is_parked(thread.frames):
            return False
        may_be_the_writer = self._reading.is_writing and stacks.runs_users_code(thread.frames)
        return not thread.is_daemon or may_be_the_writer or stacks.saves(thread.frames)

    def _is_held(self, thread: Thread) -> bool:
        """Whether the thread waits for other ranks, or spins for a GPU whose queue does not move."""
        if stacks.waits_for_peers(thread.frames) and self._is_at_rest():
            return True
        measurement = self._turn.state.timers[self.number].measurement
        usage = measurement.threads.get((self._rank.pid, thread.native_id or 0)) if measurement else None
        is_spinning = usage is not None and usage.state == "R" and self._rank.spinning_s > 0
        return is_spinning and self._is_gpu_blocked()

    def _is_at_rest(self) -> bool:
        rank = self._rank
        return rank.idle or rank.waiting or rank.spinning_s > 0

    def _is_gpu_blocked(self) -> bool:
        rank = self._rank
        if self._turn.evidence.unfinished_calls(rank, "nccl"):
            return self._reading.stream_busy is not False
        # A kernel that never ends looks like any long one, but only a hang can have come of it.
        is_busy = self._reading.stream_busy or rank.gpu_load in (GpuLoad.BUSY, GpuLoad.COMPUTING)
        return is_busy and _is_hang(self._turn) and not self._is_gpu_free
