"""Where the histories part, and which side is at fault."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.advice import advise_on_call
from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Evidence, Frame, Rank
from lit_gpuguard.diagnosis.habits import Habits, find_deviation, find_own_line
from lit_gpuguard.diagnosis.matching import in_conflict
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.wait_graph import PendingCollective, WaitGraph
from lit_gpuguard.diagnosis.words import name_ranks, place, ranks_do

_LONGEST_SHIFT = 16


@dataclass
class RankSubset:
    """Ranks that agree with one another, and the call at which they part from the rest."""

    ranks: list[int]
    call: Collective
    extra: bool = False
    """Without this call, their history lines up with the others' again."""
    has_deviated: bool = False
    """They have left their own usual order of calls, and the others have not."""
    is_shared: bool = False
    """The others have made this call too, at other times."""
    line: Frame | None = None
    """The line that only they have run, where that is further out than the call's own."""

    @property
    def suspicion(self) -> int:
        return 4 * self.extra + 2 * stacks.is_users_call(self.call.frames) + bool(self.call.rank_check)


def explain_conflict(collective: PendingCollective, ranks: dict[int, Rank]) -> Verdict:
    """The verdict on calls that share a sequence number and cannot complete one another."""
    sides = _sides(collective)
    if len(sides) == 2 and collective.seq != UNNUMBERED:
        _trace_back(sides[0], sides[1], ranks)
    verdict = explain_sides(sides)
    verdict.divergence = (collective.group, min(side.call.seq for side in sides))
    return verdict


def explain_cycle(cycle: list[int], waits: WaitGraph) -> Verdict:
    """The verdict on ranks that wait for one another in different groups, or in sends and receives."""
    collectives: dict[PendingCollective, list[int]] = defaultdict(list)
    for rank in cycle:
        collectives[waits.held_by[rank][0]].append(rank)
    # Everyone who entered a collective votes for it, also ranks that are outside the cycle.
    sides = [RankSubset(collective.arrived, collective.pending[ranks[0]]) for collective, ranks in collectives.items()]
    return explain_sides(sides, may_blame=_cycle_has_odd_one_out(list(collectives)))


def explain_shift(evidence: Evidence) -> Verdict | None:
    """The verdict on ranks that are out of step with their group's majority, wherever that has made them wait.

    An extra call that pairs with a similar one shows only later, and perhaps in another group.
    """
    histories: dict[str, dict[int, dict[int, Collective]]] = defaultdict(lambda: defaultdict(dict))
    for rank in evidence.ranks:
        for call in rank.collectives:
            if call.seq != UNNUMBERED and (call.frames or call.by_ddp):
                histories[call.group][rank.rank][call.seq] = call
    for name, by_rank in histories.items():
        usual = _usual_calls(by_rank)
        found = {rank: shift for rank, calls in by_rank.items() if (shift := _find_shift(calls, usual))}
        if len(set(found.values())) == 1 and 2 * len(found) < len(by_rank):
            seq, is_ahead = next(iter(found.values()))
            odd = RankSubset(sorted(found), by_rank[min(found)][seq], extra=is_ahead)
            odd.line = find_own_line(odd.call, Habits(by_rank[min(set(by_rank) - set(found))])) if is_ahead else None
            verdict = explain_sides(
                [odd, RankSubset(sorted(set(by_rank) - set(found)), usual[seq], extra=not is_ahead)]
            )
            verdict.divergence = (name, seq)
            return verdict
    return None


def explain_sides(sides: list[RankSubset], may_blame: bool = True) -> Verdict:
    sides = sorted(sides, key=lambda side: (-len(side.ranks), side.has_deviated, side.suspicion))
    norm, others = sides[0], sides[1:]
    details = [_describe(side) for side in sorted(sides, key=lambda side: side.ranks)[:6]]
    suspect = max(sides, key=lambda side: (side.suspicion, -len(side.ranks)))
    location = suspect.line or stacks.user_frame(suspect.call.frames) if suspect.suspicion else None
    tied = others and (len(others[0].ranks), others[0].suspicion) == (len(norm.ranks), norm.suspicion)
    if others and len(others[0].ranks) == len(norm.ranks):
        # A call that all ranks make, such as a model's own, may as well be missing as extra.
        is_of_all = _is_models_call(suspect.call) or (suspect.is_shared and not suspect.extra)
        is_guess = is_of_all and not (suspect.call.rank_check or suspect.line)
        tied = (tied or is_guess) and not others[0].has_deviated
    kinds = {(side.call.group, side.call.op, stacks.is_of_gradients(side.call)) for side in sides}
    is_one_place = len({stacks.call_site(side.call.frames, depth=4) for side in sides}) == 1
    are_branches = all(side.call.rank_check for side in sides)  # as in `if rank == 0: ... else: ...`
    same_operation = len(kinds) == 1 and not suspect.extra and (is_one_place or are_branches)
    advice = advise_on_call(suspect.call, same_operation, is_to_blame=may_blame and not tied)
    if tied or not may_blame:
        summary = "The ranks wait in different calls, and nothing shows which side is wrong."
        return Verdict(Cause.COLLECTIVE_MISMATCH, [], summary, advice, location, details)
    culprits = sorted(rank for side in others for rank in side.ranks)
    if suspect is norm and suspect.suspicion:
        what = "a backward pass that {} ran" if stacks.is_of_gradients(norm.call) else "a collective that {} called"
        summary = f"{ranks_do(culprits, 'skipped')} {what.format(name_ranks(norm.ranks))}."
    elif same_operation and suspect.call.size_bytes != norm.call.size_bytes:
        summary = f"{ranks_do(culprits, 'called')} {norm.call.op} with another size than {name_ranks(norm.ranks)}."
    else:
        summary = f"{ranks_do(culprits, 'called')} a collective that {name_ranks(norm.ranks)} did not."
    return Verdict(Cause.COLLECTIVE_MISMATCH, culprits, summary, advice, location, details)


def _is_models_call(call: Collective) -> bool:
    inner = stacks.library_frames(call.frames)
    return any("/fsdp/" in frame.file or frame.file.endswith("/batchnorm.py") for frame in inner)


def _cycle_has_odd_one_out(collectives: list[PendingCollective]) -> bool:
    """Whether a cycle has a minority to blame: two collectives, where the fuller one lacks just the other's ranks.

    Otherwise the groups have different members, and comparing their sizes says nothing.
    """
    largest = max(collectives, key=lambda collective: len(collective.arrived))
    outsiders = {rank for collective in collectives if collective is not largest for rank in collective.arrived}
    return len(collectives) == 2 and len(largest.arrived) >= len(largest.awaited) and outsiders <= set(largest.awaited)


def _sides(collective: PendingCollective) -> list[RankSubset]:
    sides: list[RankSubset] = []
    for rank, call in sorted(collective.calls.items()):
        side = next((side for side in sides if not in_conflict([side.call, call], collective.backend)), None)
        if side is None:
            sides.append(RankSubset([rank], call))
        else:
            side.ranks.append(rank)
    return sides


def _trace_back(one: RankSubset, other: RankSubset, ranks: dict[int, Rank]) -> None:
    """Move both sides to an earlier call that one of them made in addition, if there is such a call."""

    def history(side: RankSubset) -> dict[int, Collective]:
        in_group = (call for call in ranks[side.ranks[0]].collectives if call.group == side.call.group)
        return {call.seq: call for call in in_group if UNNUMBERED < call.seq <= side.call.seq}

    ours, theirs = history(one), history(other)
    habits = (Habits(ours), Habits(theirs))
    shift = _find_shift(ours, theirs)
    if deviation := find_deviation(*habits, one.call.seq):
        seq, is_ours = deviation
        one.call, other.call = ours[seq], theirs[seq]
        (odd, steady), own = ((one, other), habits[0]) if is_ours else ((other, one), habits[1])
        odd.has_deviated = True
        # A call that it has made before comes too early, so one was skipped. Any other is its own addition.
        is_extra = shift[1] == is_ours if shift and shift[0] == seq else not own.has_made(own.sites[seq], seq)
        (odd if is_extra else steady).extra = True
    elif shift:
        seq, is_ours = shift
        one.call, other.call = ours[seq], theirs[seq]
        (one if is_ours else other).extra = True
    for side, own, peer in ((one, *habits), (other, *habits[::-1])):
        side.is_shared = peer.has_made(own.sites.get(side.call.seq), side.call.seq)
        if side.has_deviated or side.call.rank_check:
            side.line = find_own_line(side.call, peer)


def _find_shift(ours: dict[int, Collective], theirs: dict[int, Collective]) -> tuple[int, bool] | None:
    """The number at which one history has a call more than the other, and whether it is ours that has.

    An extra barrier pairs with the next one, and the deadlock comes later. It shows as a point after which one
    history repeats the other a few places behind. A barrier reached from two lines has no such shift after it.
    """
    sites = [{seq: _site(call) for seq, call in history.items()} for history in (ours, theirs)]
    for start in sorted(seq for seq in ours if seq in theirs and sites[0][seq] != sites[1][seq]):
        for shift in range(1, _LONGEST_SHIFT + 1):
            for longer, shorter in (sites, sites[::-1]):
                later = [seq for seq in shorter if seq >= start and seq + shift in longer]
                if start in later and all(longer[seq + shift] == shorter[seq] for seq in later):
                    return start, longer is sites[0]
    return None


def _usual_calls(by_rank: dict[int, dict[int, Collective]]) -> dict[int, Collective]:
    """For each number, the call that most of the ranks that came so far made."""
    at_seq: dict[int, list[Collective]] = defaultdict(list)
    for calls in by_rank.values():
        for seq, call in calls.items():
            at_seq[seq].append(call)
    usual = {}
    for seq, made in at_seq.items():
        ((site, votes),) = Counter(map(_site, made)).most_common(1)
        if votes > max(1, len(made) / 2):
            usual[seq] = next(call for call in made if _site(call) == site)
    return usual


def _site(call: Collective) -> object:
    # Outer frames are left out: the launching rank and the ranks that it starts reach the Trainer differently.
    return call.op, call.size_bytes, stacks.user_frame(call.frames), stacks.call_site(call.frames)


def _describe(side: RankSubset) -> str:
    call = side.call
    what = " ".join(filter(None, (call.op, call.shape, f"with rank {call.peer}" if call.peer is not None else "")))
    frame = stacks.user_frame(call.frames)
    caller = stacks.public_caller(call.frames)
    if frame and stacks.is_users_call(call.frames):
        what += f" from {caller}" if caller else ""
        what += f" at {place(frame)}"
    elif stacks.is_of_gradients(call):
        what += " of gradients"
    elif caller:
        what += f" from {caller}"
    elif inside := next((frame for frame in call.frames if "lightning" in frame.file), None):
        what += f" from Lightning's {inside.function}"
    number = f"call {call.seq} of " if call.seq != UNNUMBERED else ""
    return f"{name_ranks(side.ranks)}: {what} ({number}group {call.group})"
