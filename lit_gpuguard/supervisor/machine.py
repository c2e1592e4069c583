"""The state machine that decides whether a job is ended. ``docs/architecture.md`` draws its phases.

Each step runs the timers, reacts to what can happen in any phase, and then applies the present phase's rule.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from lit_gpuguard.diagnosis import departures, policy
from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.supervisor import cluster_view, ending, limits, node_view, watching
from lit_gpuguard.supervisor.actions import Action, AnswerStatus, GrantExit, Print, Publish
from lit_gpuguard.supervisor.observation import Depth, ExitRequest, Observation
from lit_gpuguard.supervisor.state import Phase, State, Trigger, Turn
from lit_gpuguard.system import log

_RULES: dict[Phase, Callable[[Turn], None]] = {
    Phase.DISCOVERING: watching.discover,
    Phase.WATCHING: watching.watch,
    Phase.SETTLING: watching.settle,
    Phase.CONFIRMING: watching.confirm,
    Phase.FREEZING: watching.finish_freezing,
    Phase.WARNED: watching.watch_after_warning,
    Phase.DRAINING: ending.drain,
    Phase.TEARDOWN: ending.drain,
    Phase.UNWINDING: ending.unwind,
    Phase.ENDED: ending.drain,
}
"""The other phases only wait for an event."""

_QUIET = {Phase.DISCOVERING, Phase.WATCHING, Phase.WARNED}
_UNDECIDED = {*_QUIET, Phase.SETTLING, Phase.CONFIRMING}
_BUSY = {Phase.SETTLING, Phase.CONFIRMING, Phase.FREEZING, Phase.REPORTING}
"""In these, a process that has asked for leave to exit is kept waiting, and so is the sentinel's own end."""
_WINDING_DOWN = {Phase.DRAINING, Phase.TEARDOWN, Phase.UNWINDING, Phase.ENDED}


def step(state: State, observation: Observation, now: float) -> tuple[State, list[Action]]:
    """Decide what to do about an observation. It changes none of its arguments."""
    elapsed_s = 0.0 if state.observed_at is None else now - state.observed_at
    timers = node_view.run_timers(state.timers, observation, elapsed_s, state.paused is not None, now)
    state = replace(state, timers=timers, observed_at=now)
    if observation.depth >= Depth.BRIEF:
        state.sampled_at = now
    local = node_view.describe(observation, timers)
    turn = Turn(state, observation, cluster_view.join(local, observation), now)
    if state.paused:
        state.paused_at = now
    # While the job is suspended so is its store, and no node can be heard.
    turn.evidence.cut_off_s = min(turn.evidence.cut_off_s, now - state.paused_at)
    turn.actions += map(Print, observation.crash_stacks)

    if observation.readings:
        _decide(turn)
        ending.rescue_if_taken_down(turn)
    if not _is_busy(turn):
        _answer_exit_requests(turn)
        if not observation.is_running:
            _finish(turn)
    _answer_status_query(turn)
    _keep_in_touch(turn, local)
    return state, turn.actions


def _decide(turn: Turn) -> None:
    try:
        turn.state.paused = _reason_to_pause(turn)
        if not _react_to_event(turn) and turn.state.phase in _RULES:
            _RULES[turn.state.phase](turn)
    except Exception as error:
        log.ignored(error)
        watching.go_on_without_rules(turn, error)


def _reason_to_pause(turn: Turn) -> str | None:
    cluster = turn.observation.cluster
    if turn.state.phase in (Phase.DRAINING, Phase.TEARDOWN):
        return ending.CLEAN_UP if ending.waits_for_clean_up(turn) else None
    if turn.state.phase not in _UNDECIDED or turn.state.phase is Phase.DISCOVERING:
        return None
    if cluster and not cluster_view.decides_here(turn.observation):
        return cluster.paused
    return limits.reason_to_pause(turn.evidence, turn.waits)


def _react_to_event(turn: Turn) -> bool:
    """Leave the present phase for something that has happened from outside. Return whether it did."""
    phase, observation = turn.state.phase, turn.observation
    is_interrupted = departures.is_interrupted(turn.evidence)
    turn.state.interruption = turn.state.interruption.extended(is_interrupted, turn.now)
    launcher_is_ending = any(request.is_launcher for request in observation.exit_requests)
    if observation.verdict and turn.state.verdict is None and phase is not Phase.UNWINDING:
        ending.carry_out(turn, observation.verdict)
    elif observation.is_orphaned and phase in (*_UNDECIDED, Phase.STOOD_DOWN, Phase.DRAINING):
        turn.enter(Phase.TEARDOWN, "the process that waited for the ranks has gone")
    elif is_interrupted and phase in _UNDECIDED:
        turn.enter(Phase.DRAINING, "the whole job got SIGINT or SIGTERM")
    elif is_interrupted and phase is Phase.STOOD_DOWN:
        turn.enter(Phase.TEARDOWN, "the whole job got SIGINT or SIGTERM")
    elif not is_interrupted and phase is Phase.DRAINING:
        turn.enter(Phase.WATCHING, "the script has handled the signal, and goes on")
        return False
    elif launcher_is_ending and phase in (Phase.DRAINING, Phase.STOOD_DOWN):
        turn.enter(Phase.TEARDOWN, Trigger.LAUNCHER.value)
    elif launcher_is_ending and phase in _QUIET and not departures.has_certainly_failed(turn.evidence):
        watching.look_closer(turn, Trigger.LAUNCHER)
    else:
        return False
    return True


def _is_busy(turn: Turn) -> bool:
    if turn.state.phase in (Phase.DISCOVERING, Phase.WATCHING):  # the next step may be the first to take it up
        return departures.has_certainly_failed(turn.evidence)
    return turn.state.phase in _BUSY


def _answer_exit_requests(turn: Turn) -> None:
    for request in turn.observation.exit_requests:
        if not _must_stay(turn, request):
            turn.actions.append(GrantExit(request.pid, job_is_over=turn.state.phase in (Phase.UNWINDING, Phase.ENDED)))


def _must_stay(turn: Turn, request: ExitRequest) -> bool:
    """Hold an exit while a peer may yet wait for it.

    The rank that started the others is held for longest, since its status is the job's. So is one on the
    coordinator's node, without which the other nodes would not learn why it has gone.
    """
    state, ranks = turn.state, turn.evidence.ranks
    if request.is_launcher or state.phase not in (Phase.DISCOVERING, Phase.WATCHING):
        return False
    staying = [rank for rank in ranks if rank.pid and rank.trainer_call and not departures.has_left(rank)]
    exits = tuple((rank.in_trainer_call, departures.is_going(rank)) for rank in ranks)
    state.exit_hold = state.exit_hold.extended(exits, turn.now)
    has_chosen_to = any(rank.pid == request.pid and departures.has_chosen_to_exit(rank) for rank in turn.local_ranks)
    has_just_left = state.exit_hold.length_s(turn.now) < policy.MISSED_WITHIN_S
    is_needed_afar = turn.observation.cluster is not None and cluster_view.is_coordinator(turn.observation)
    if request.sets_job_status or (has_chosen_to and is_needed_afar):
        return any(rank.in_trainer_call or rank.waiting or has_just_left for rank in staying)
    return has_chosen_to and any(rank.waiting or has_just_left for rank in staying)


def _finish(turn: Turn) -> None:
    """Stop watching, and clear up after a job that was ended. After a healthy run nothing is signalled."""
    if turn.state.phase in _WINDING_DOWN and turn.may_end and turn.observation.readings:
        ending.ask_to_terminate(turn, "the ranks have gone")
    turn.enter(Phase.DONE, "every rank has gone")


def _answer_status_query(turn: Turn) -> None:
    if not turn.observation.has_status_query or not turn.observation.readings:
        return
    if turn.has_sampled(Depth.FULL):
        turn.actions.append(AnswerStatus(turn.evidence, turn.state.paused))
    else:
        turn.sample(Depth.FULL)


def _keep_in_touch(turn: Turn, local: Evidence) -> None:
    observation, state = turn.observation, turn.state
    if observation.cluster is None:
        return
    if observation.cluster.requested > Depth.CACHED:
        turn.sample(observation.cluster.requested, this_node_only=True)
    unmoved = [reading.rank.rank for reading in observation.readings if node_view.is_unmoved(reading)]
    wants_sample = node_view.wants_sample(observation, state.timers, turn.since_sample_s)
    turn.actions.insert(0, Publish(local, unmoved, wants_sample, state.paused, is_last=state.phase is Phase.DONE))
