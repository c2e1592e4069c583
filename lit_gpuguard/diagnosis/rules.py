"""The order in which explanations are tried. The first that fits is the verdict."""

from __future__ import annotations

from dataclasses import replace

from lit_gpuguard.diagnosis import advice, deaths, departures, differences, stacks, stalls
from lit_gpuguard.diagnosis.departures import How
from lit_gpuguard.diagnosis.divergence import explain_conflict, explain_cycle, explain_shift
from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Evidence, Rank
from lit_gpuguard.diagnosis.ordering import explain_order
from lit_gpuguard.diagnosis.uneven import find_uneven_inputs
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.wait_graph import WaitGraph
from lit_gpuguard.diagnosis.words import name_ranks, name_some
from lit_gpuguard.system import log

_FIRST_CALLS = 8


def diagnose(evidence: Evidence) -> Verdict:
    """Explain a job that has failed or stands still. Whether it is time to ask is for the supervisor to say.

    It always gives a verdict, so that a fault in a rule cannot leave a hung job running.
    """
    try:
        verdict = apply_rules(evidence)
    except Exception as error:
        log.debug("a rule has failed", exc_info=error)
        summary = "The job has failed or stands still, and the guard's own rules failed to say why."
        fix = "Compare the ranks' stacks in the dumps. Please report this fault of the guard, with report.json."
        verdict = Verdict(Cause.UNKNOWN, [], summary, [fix], details=[f"The rules raised {error!r}."])
    verdict.details.extend(evidence.notes)
    return verdict


def apply_rules(evidence: Evidence) -> Verdict:
    waits = WaitGraph(evidence)
    verdict = (
        _first_departure(evidence, waits)
        or _unreachable(evidence, waits)
        or _disagreement(evidence, waits)
        or _exit(evidence, waits)
        or _rendezvous(evidence)
        or _stall(evidence, waits)
    )
    has_finished_early = verdict.cause is Cause.RANK_EXITED and not any(map(departures.has_failed, evidence.ranks))
    if verdict.cause is Cause.COLLECTIVE_MISMATCH or has_finished_early:
        verdict = differences.refine(verdict, evidence, waits.conflict() or departures.last_calls_conflict(evidence))
    return _note_changed_parameters(verdict, evidence)


def _note_changed_parameters(verdict: Verdict, evidence: Evidence) -> Verdict:
    """DDP then misses their gradients. Its own advice, find_unused_parameters, would hide that the ranks differ."""
    names = [name for rank in evidence.ranks if rank.record for name in rank.record.changed_apart]
    failures = [rank.failure for rank in evidence.ranks if rank.failure]
    is_ddps = any(stacks.in_torch_call(failure.frames) or deaths.is_ddps_error(failure) for failure in failures)
    if not names or not (is_ddps or verdict.cause is Cause.COLLECTIVE_MISMATCH):
        return verdict
    detail = f"Before that, the ranks did not all change {name_some(list(dict.fromkeys(names)))} in the same way."
    return replace(verdict, details=[detail], advice=[advice.CHANGE_ALIKE])


def _first_departure(evidence: Evidence, waits: WaitGraph) -> Verdict | None:
    primary = [departure for departure in departures.in_order(evidence, waits) if not departure.is_secondary]
    if not primary or primary[0].how is How.EXITED:
        return None  # a rank also exits because it ran out of batches, so that rule comes first
    how = primary[0].how
    ranks = [departure.rank for departure in primary if departure.how is how]
    if how is How.KILLED:
        return deaths.explain_kill(ranks)
    if how is How.SIGNALLED:
        return deaths.explain_signal(ranks)
    if all(_got_garbage_at_first(rank, evidence) for rank in ranks):
        return stalls.explain_garbage(ranks)
    return deaths.explain_exception(ranks, evidence.ranks)


def _got_garbage_at_first(rank: Rank, evidence: Evidence) -> bool:
    """Whether one of the first objects that NCCL delivered to the rank was no pickle, although the ranks agree."""
    failure = rank.failure
    if failure is None or failure.type not in ("EOFError", "UnpicklingError"):
        return False
    # An object's length is sent first. If that arrives as zero, the rank asks for no bytes, unlike its peers.
    got_no_length = any(call.size_bytes == 0 for call in rank.collectives[-1:])
    if departures.last_calls_conflict(evidence) and not got_no_length:
        return False
    counts = [rank.issued.get(name, 0) for name, group in evidence.groups.items() if group.backend == "nccl"]
    return stacks.unpickles_received_object(failure.frames) and 0 < sum(counts) <= _FIRST_CALLS


def _unreachable(evidence: Evidence, waits: WaitGraph) -> Verdict | None:
    """Blame a silent node, unless the ranks that are heard show a cause."""
    lost = [rank for rank in evidence.ranks if not rank.reachable]
    known = [rank for rank in evidence.ranks if rank.reachable and not departures.has_secondary_error(rank)]
    roots = set(waits.roots())
    has_cause = waits.conflict() or any(rank.rank in roots or departures.has_failed(rank) for rank in known)
    if not lost or has_cause:
        return None
    if killed := departures.killed_with_sentinel(evidence):
        return deaths.explain_kill_of_only_task(killed)
    return stalls.explain_unreachable(lost, departures.has_peer_hung_up(evidence))


def _disagreement(evidence: Evidence, waits: WaitGraph) -> Verdict | None:
    conflict = waits.conflict() or departures.last_calls_conflict(evidence)
    cycle = waits.cycle()
    if not (
        conflict or cycle or departures.lost_peers(waits) or any(map(departures.has_secondary_error, evidence.ranks))
    ):
        return None
    if uneven := find_uneven_inputs(evidence.ranks):
        return uneven
    if any(rank.failure and rank.failure.is_exit for rank in evidence.ranks):
        return None
    if conflict:
        return explain_conflict(conflict, waits.ranks)
    # Dumps show a batch of sends and receives as if each were waited for, so a plain absentee is the better lead.
    if not cycle or (waits.roots() and _has_transfers(cycle, waits)):
        return None
    all_issued = all(waits.held_by[rank][0].queued for rank in cycle)
    return explain_shift(evidence) or (explain_order(waits) if all_issued else None) or explain_cycle(cycle, waits)


def _has_transfers(cycle: list[int], waits: WaitGraph) -> bool:
    collectives = [(rank, collective) for rank in cycle for collective in waits.held_by[rank]]
    return any(
        collective.backend == "nccl" and collective.pending[rank].peer is not None for rank, collective in collectives
    )


def _exit(evidence: Evidence, waits: WaitGraph) -> Verdict | None:
    suspects = [rank for rank in evidence.ranks if not departures.has_secondary_error(rank)]
    failed = [rank for rank in suspects if departures.has_failed(rank)]
    # A launcher signals the peers of a rank that has exited.
    leavers = [rank for rank in failed if not (rank.signal or (rank.exit and rank.exit.signal))] or failed
    if not leavers:
        needed = set(departures.lost_peers(waits))
        peers_noticed = len(suspects) < len(evidence.ranks)
        leavers = [rank for rank in suspects if rank.rank in needed or (peers_noticed and departures.is_going(rank))]
    return deaths.explain_exit(leavers, evidence) if leavers else None


def _rendezvous(evidence: Evidence) -> Verdict | None:
    has_timed_out = [rank for rank in evidence.ranks if not rank.joined and departures.has_secondary_error(rank)]
    waiting = evidence.at_rendezvous + has_timed_out
    if not waiting:
        return None
    if evidence.is_connecting:
        summary = "Every rank reached the rendezvous, and NCCL does not finish connecting them."
        return Verdict(Cause.TRANSPORT_STALLED, [], summary, [stalls.TRANSPORT_ADVICE, stalls.ADDRESS_ADVICE])
    return stalls.explain_rendezvous([rank for rank in evidence.ranks if not rank.trainer_call], waiting)


def _without_unrecorded_waits(roots: list[Rank], waits: WaitGraph) -> list[Rank]:
    """Before torch 2.8 gloo records nothing, so a backward pass that waits may look like one that computes."""
    unrecorded = [collective for collective in waits.blocked if collective.seq == UNNUMBERED]
    if not unrecorded:
        return roots
    silent = sorted({number for collective in unrecorded for number in collective.unknown})
    readable = [waits.ranks[number] for number in silent if number in waits.ranks and waits.ranks[number].stack]
    for ranks in (roots, [rank for rank in readable if not waits.may_wait_unseen(rank.rank)]):
        if outside := [rank for rank in ranks if not stacks.in_backward(rank.stack)]:
            return outside
    return roots


def _stall(evidence: Evidence, waits: WaitGraph) -> Verdict:
    alive = evidence.living
    if overdue := [rank for rank in alive if rank.overdue]:
        return stalls.explain_stall(overdue, others_wait=bool(waits.held_by))
    # A stopped rank can have issued the collective that it keeps from finishing.
    if stopped := [rank for rank in alive if rank.stopped]:
        return stalls.explain_stall(stopped, others_wait=bool(waits.held_by))
    if roots := waits.roots():
        if known := [waits.ranks[rank] for rank in roots if rank in waits.ranks]:
            return stalls.explain_stall(_without_unrecorded_waits(known, waits), others_wait=True)
        summary = f"The ranks wait in a collective, and the history of {name_ranks(roots)} is missing."
        return Verdict(Cause.UNKNOWN, [], summary, ["A rank that wrote no dump may have died first. Read its log."])
    if waits.in_flight:
        first = next(filter(waits.is_next, waits.in_flight), waits.in_flight[0])
        return explain_shift(evidence) or explain_order(waits) or stalls.explain_unfinished(first, waits)
    outside = [
        rank for rank in alive if rank.in_trainer_call and rank.stalled_s and not departures.has_secondary_error(rank)
    ]
    may_wait = {rank.rank for rank in outside if waits.may_wait_unseen(rank.rank) and len(evidence.ranks) > 1}
    may_wait |= {rank.rank for rank in outside if stacks.at_blocking_call(rank.stack) or rank.rank in waits.held_by}
    # With no history to tell, a rank that stands at a wait is more likely a victim than a rank that does not.
    if stuck := [rank for rank in outside if rank.rank not in may_wait]:
        return stalls.explain_stall(stuck, others_wait=len(stuck) < len(outside))
    if len(evidence.ranks) == 1 and outside:
        return stalls.explain_stall(outside, others_wait=False)
    errors = [f"rank {rank.rank}: {str(rank.failure).splitlines()[0]}" for rank in evidence.ranks if rank.failure]
    summary = "No rank is known to wait for another, so no rank is blamed."
    return Verdict(Cause.UNKNOWN, [], summary, ["Compare the ranks' stacks and logs."], details=errors[:4])
