"""The phases in which a job comes to its end: after a verdict, after a signal, or once its launcher has gone."""

from __future__ import annotations

from lit_gpuguard.diagnosis import departures, policy, stacks
from lit_gpuguard.diagnosis.evidence import Rank
from lit_gpuguard.diagnosis.verdict import Outcome, RenderedVerdict
from lit_gpuguard.diagnosis.wait_graph import is_stuck_behind_nccl
from lit_gpuguard.supervisor import cluster_view, limits, unwinding
from lit_gpuguard.supervisor.actions import AnnounceEnd, Deliver, QuitLauncher, Rescue, ShowVerdict, Terminate
from lit_gpuguard.supervisor.observation import Depth
from lit_gpuguard.supervisor.state import Phase, Turn

CLEAN_UP = "clean-up after a signal"


def carry_out(turn: Turn, verdict: RenderedVerdict) -> None:
    """Act on a verdict, whichever node has reached it."""
    turn.state.reported_at = turn.now
    if not verdict.ends_job:
        turn.actions.append(Deliver(verdict, Outcome.NOTHING_ENDED))
        has_failed = departures.has_certainly_failed(turn.evidence)
        turn.enter(Phase.STOOD_DOWN if has_failed else Phase.WARNED, "the guard may end nothing")
        return
    turn.state.verdict = verdict
    if not any(rank.alive for rank in turn.local_ranks):
        turn.actions.append(Deliver(verdict, Outcome.ENDED_ITSELF))
        turn.enter(Phase.ENDED, "the ranks have gone")
        return
    turn.state.has_announced_end = not all(map(unwinding.fails_by_itself, turn.local_ranks))
    turn.actions.append(Deliver(verdict, Outcome.ENDED if turn.state.has_announced_end else Outcome.ENDED_ITSELF))
    unwinding.begin(turn, "the verdict ends the job", policy.CLEAN_UP_S)


def unwind(turn: Turn) -> None:
    if unwinding.advance(turn):
        ask_to_terminate(turn, "the ranks have failed")
        turn.enter(Phase.ENDED, "every rank has cleaned up, or cannot")
    elif turn.in_phase_s >= policy.SHOW_VERDICT_WITHIN_S and not turn.state.has_shown_verdict:
        turn.state.has_shown_verdict = True
        turn.actions.append(ShowVerdict())


def drain(turn: Turn) -> None:
    """Let the ranks finish in their own way, and end them without a report only if they cannot."""
    state = turn.state
    if not any(rank.alive for rank in turn.local_ranks):
        # torch's ProcessContext.join returns, but Lightning then waits for a result that a rank never sent.
        state.left_alone = state.left_alone.extended(state.verdict and "launcher", turn.now)
        if state.left_alone.length_s(turn.now) > policy.LAUNCHER_WITHIN_S:
            turn.actions.append(QuitLauncher())
        return
    if not turn.may_end:
        return
    if state.phase is Phase.ENDED:
        return _insist(turn)
    if not turn.has_sampled(Depth.BRIEF):
        if min(turn.in_phase_s, turn.since_sample_s) >= policy.DRAIN_SAMPLE_GAP_S:
            turn.sample(Depth.BRIEF)
        return
    has_lost_main_rank = any(rank.launched_others and not rank.alive for rank in turn.evidence.ranks)
    state.left_alone = state.left_alone.extended(turn.observation.is_orphaned or has_lost_main_rank, turn.now)
    if state.paused == CLEAN_UP:
        if turn.in_phase_s >= policy.CLEAN_UP_S:
            _end_without_verdict(turn, "the ranks have had their time since the signal")
    elif state.left_alone.length_s(turn.now) >= policy.ORPHANS_WITHIN_S:
        _end_without_verdict(turn, "the process that started the ranks has gone")
    elif _is_stuck_while_draining(turn):
        _end_without_verdict(turn, "the ranks are stuck on their way out")


def rescue_if_taken_down(turn: Turn) -> None:
    """Keep the work of a job that is pre-empted, or has lost its launcher. Ctrl-C is the user's own decision."""
    state = turn.state
    is_taken_down = state.phase in (Phase.DRAINING, Phase.TEARDOWN)
    # The launcher knows best: torch sends its ranks SIGINT when it dies, and it sends them SIGTERM after Ctrl-C.
    signal = turn.observation.launcher_signal
    is_ctrl_c = signal == "SIGINT" if signal else any(rank.signal == "SIGINT" for rank in turn.evidence.ranks)
    if is_taken_down and not state.is_rescued and not is_ctrl_c:
        turn.actions.append(Rescue("the job is being stopped from outside"))
    state.is_rescued = is_taken_down


def waits_for_clean_up(turn: Turn) -> bool:
    """Whether a rank finishes its step, saves or uploads something after a signal, which may well leave it idle."""
    if not departures.is_interrupted(turn.evidence):
        return False
    cluster = turn.observation.cluster
    if cluster and not cluster_view.decides_here(turn.observation) and cluster.paused == CLEAN_UP:
        return True
    handlers = {reading.rank.rank for reading in turn.observation.readings if reading.handles_ctrl_c}
    for rank in turn.evidence.living:
        if not (rank.pid and rank.reachable and rank.trainer_call) or rank.stopped or _waits_for_peers(turn, rank):
            continue
        # Ctrl-C raises in the step. SIGTERM, and a handler of the program's own, let the step finish first.
        may_finish_step = rank.signal != "SIGINT" or rank.rank in handlers
        if may_finish_step or not rank.in_trainer_call or stacks.cleans_up(rank):
            return True
    return False


def ask_to_terminate(turn: Turn, reason: str) -> None:
    """What the ranks have started since a signal is their clean-up, such as an upload, and is spared."""
    state = turn.state
    culprits = tuple(state.verdict.verdict.culprit_ranks) if state.verdict else ()
    spares_last_s = 0.0
    if state.interruption.value and not state.verdict:
        spares_last_s = state.interruption.length_s(turn.now) + policy.SIGNAL_SEEN_WITHIN_S
    turn.actions.append(Terminate(culprits, None if state.has_announced_end else reason, spares_last_s))


def _waits_for_peers(turn: Turn, rank: Rank) -> bool:
    """Freeing a group or a DDP model waits for its unfinished calls too, on whatever line that happens."""
    if is_stuck_behind_nccl(rank, turn.evidence) or (rank.idle and rank.rank in turn.waits.held_by):
        return True
    if not rank.stack:
        return rank.leaving
    return stacks.waits_for_peers(rank.stack) and (rank.waiting or rank.idle or rank.tearing_down)


def _end_without_verdict(turn: Turn, reason: str) -> None:
    has_had_time = turn.state.paused == CLEAN_UP and any(
        rank.alive and (not rank.in_trainer_call or stacks.handles_exception(rank)) for rank in turn.local_ranks
    )
    turn.actions.append(AnnounceEnd(reason))
    turn.state.has_announced_end = True
    unwinding.begin(turn, reason, 0.0 if has_had_time else policy.CLEAN_UP_S)


def _insist(turn: Turn) -> None:
    """A rank that is still there may have registered late."""
    if turn.in_phase_s >= policy.STUCK_AFTER_INTERRUPT_S:
        ask_to_terminate(turn, "the job has been ended")
        turn.enter(Phase.ENDED, "a rank is still there")


def _is_stuck_while_draining(turn: Turn) -> bool:
    evidence = turn.evidence
    alive = [rank for rank in evidence.living if rank.pid and rank.reachable]
    for rank in alive:
        is_in_trainer = rank.in_trainer_call or stacks.inside_trainer(rank.stack)
        runs_own_code = not (is_in_trainer or departures.has_left(rank) or rank.rank in turn.waits.held_by)
        if runs_own_code or stacks.in_debugger(rank):
            return False
    waiting = [rank for rank in alive if stacks.at_blocking_call(rank.stack) or is_stuck_behind_nccl(rank, evidence)]
    working = [rank for rank in alive if not rank.idle and rank not in waiting]
    if any(rank.pause for rank in working) or all(rank.stopped for rank in alive):
        return False

    # Its on_exception hooks may be saving or uploading, unless Python has finished and only destructors are left.
    if any(not rank.in_trainer_call and (rank.stack or not rank.leaving) for rank in working):
        allowed_s = max(limits.notice_after_s(evidence), policy.CLEAN_UP_S)
    elif working:
        allowed_s = limits.notice_after_s(evidence)
    else:
        allowed_s = policy.STUCK_AFTER_INTERRUPT_S
    no_progress_s = min(rank.since_progress_s for rank in turn.local_ranks if rank.alive)
    return min(turn.in_phase_s, no_progress_s) >= allowed_s
