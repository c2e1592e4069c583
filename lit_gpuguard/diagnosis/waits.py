"""Who waits for whom, from the histories of collectives.

Stacks cannot tell: under NCCL the CPU runs ahead, and a waiting rank stands at some later ``.item()``.
Everything here is linear in the size of the evidence.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Evidence, Rank

_ANSWER = {"send": "recv", "recv": "send"}


@dataclass(eq=False)
class Meeting:
    """One collective, seen from all of its members."""

    group: str
    seq: int
    backend: str
    pending: dict[int, Collective] = field(default_factory=dict)
    """The members that issued it and have not finished."""
    absent: list[int] = field(default_factory=list)
    """The members known not to have issued it."""
    unknown: list[int] = field(default_factory=list)
    """The members whose history is missing."""
    passed: list[int] = field(default_factory=list)
    """The members that finished it."""

    @property
    def awaited(self) -> list[int]:
        return self.absent + self.unknown

    @property
    def conflicting(self) -> bool:
        return in_conflict(list(self.pending.values()), self.backend)


def in_conflict(calls: list[Collective], backend: str) -> bool:
    """Whether calls that share a sequence number can never complete one another."""
    # NCCL's barrier is an all-reduce of one float, and pairs with any other.
    forms = {("all_reduce", 4) if backend == "nccl" and c.op == "barrier" else (c.op, c.size_bytes) for c in calls}
    operations = {op for op, _ in forms} - {"unknown"}
    return len(operations) > 1 or len({size for _, size in forms} - {None}) > 1


class Waits:
    """The wait-for graph. Ranks point to the meetings that hold them, and meetings to the ranks that they lack."""

    def __init__(self, evidence: Evidence) -> None:
        self.ranks = {rank.rank: rank for rank in evidence.ranks}
        self._groups = evidence.groups
        self._pending: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
        self._meetings: dict[tuple[str, int], Meeting] = {}
        self._overtaken: set[tuple[str, int]] = set()
        self.held_by: dict[int, list[Meeting]] = {}
        """For each waiting rank, the meetings that cannot go ahead."""
        self.in_flight: list[Meeting] = []
        """Meetings that every member issued and none has finished."""
        self._unfinished = _unfinished_calls(evidence)
        for number, calls in self._unfinished.items():
            for call in calls:
                if call.peer is None:
                    self._pending[call.group, call.seq].setdefault(number, call)
        for rank in evidence.ranks:
            if (meetings := self._holding(rank)) and not self._lags(rank):
                self.held_by[rank.rank] = meetings
        self.blocked = list(dict.fromkeys(meeting for held in self.held_by.values() for meeting in held))

    def conflict(self) -> Meeting | None:
        """Without numbers, different calls may be successive ones, unless no member is left to move them on."""
        sure = (m for m in self.blocked if m.conflicting and (m.seq != UNNUMBERED or not m.awaited))
        return min(sure, key=lambda m: m.seq, default=None)

    def roots(self) -> list[int]:
        """The ranks that are waited for and wait for nobody. A missing history is blamed only for want of better."""
        known = {rank for meeting in self.blocked for rank in meeting.absent if rank not in self.held_by}
        unknown = {rank for meeting in self.blocked for rank in meeting.unknown if rank not in self.held_by}
        # A rank that is behind a collective in flight waits too, though for no rank.
        in_flight = {rank for meeting in self.in_flight for rank in meeting.pending}
        return sorted((known - in_flight) or (unknown - in_flight))

    def cycle(self) -> list[int]:
        """The ranks that wait only for one another, without those that just wait for them."""
        awaited_in: dict[int, list[Meeting]] = defaultdict(list)
        waiters: dict[Meeting, list[int]] = defaultdict(list)
        for meeting in self.blocked:
            for rank in meeting.awaited:
                awaited_in[rank].append(meeting)
        for rank, meetings in self.held_by.items():
            for meeting in meetings:
                waiters[meeting].append(rank)
        may_move = {rank for rank in awaited_in if rank not in self.held_by}
        queue = list(may_move)
        while queue:
            for meeting in awaited_in[queue.pop()]:
                freed = set(waiters.pop(meeting, ())) - may_move
                may_move |= freed
                queue.extend(freed)
        return self._without_bystanders(set(self.held_by) - may_move, waiters)

    def _without_bystanders(self, stuck: set[int], waiters: dict[Meeting, list[int]]) -> list[int]:
        waiting = {meeting: len(stuck.intersection(ranks)) for meeting, ranks in waiters.items()}
        needed_by = dict.fromkeys(stuck, 0)
        for meeting in (meeting for meeting, number in waiting.items() if number):
            for rank in meeting.awaited:
                needed_by[rank] += 1
        queue = [rank for rank, number in needed_by.items() if not number]
        while queue:
            for meeting in self.held_by[queue.pop()]:
                waiting[meeting] -= 1
                for rank in () if waiting[meeting] else meeting.awaited:
                    needed_by[rank] -= 1
                    if not needed_by[rank]:
                        queue.append(rank)
        return sorted(rank for rank, number in needed_by.items() if number)

    def _lags(self, rank: Rank) -> bool:
        """Whether its GPU is stuck on a call that other members have finished. Its later calls only queue there."""
        on_gpu = (call for call in self._unfinished[rank.rank] if self._groups[call.group].backend == "nccl")
        return any((call.group, call.seq) in self._overtaken for call in on_gpu)

    def _holding(self, rank: Rank) -> list[Meeting]:
        """In each group, the first of the rank's calls that cannot go ahead."""
        held: dict[tuple[str, int | None], Meeting] = {}
        for call in self._unfinished[rank.rank]:
            if (call.group, call.peer) in held:
                continue
            meeting = self._collective(call) if call.peer is None else self._transfer(rank, call, call.peer)
            if meeting is not None:
                held[call.group, call.peer] = meeting
        return list(held.values())

    def _collective(self, call: Collective) -> Meeting | None:
        """The call's meeting, if that cannot go ahead."""
        key = (call.group, call.seq)
        if key in self._pending:
            meeting = self._gather(*key, self._pending.pop(key))
            # An entry that the other members finished says that this rank lags, not that it waits.
            if meeting.absent or meeting.conflicting or (meeting.unknown and not meeting.passed):
                self._meetings[key] = meeting
            elif not meeting.passed:
                self.in_flight.append(meeting)
            else:
                self._overtaken.add(key)
        return self._meetings.get(key)

    def _gather(self, name: str, seq: int, pending: dict[int, Collective]) -> Meeting:
        group = self._groups[name]
        meeting = Meeting(name, seq, group.backend, pending)
        for member in (member for member in group.members if member not in pending):
            issued = self.ranks[member].issued.get(name) if member in self.ranks else None
            if issued is None:
                meeting.unknown.append(member)
            elif seq == UNNUMBERED or issued < seq:
                meeting.absent.append(member)
            else:
                meeting.passed.append(member)
        return meeting

    def _transfer(self, rank: Rank, call: Collective, peer: int) -> Meeting | None:
        meeting = Meeting(call.group, UNNUMBERED, self._groups[call.group].backend, {rank.rank: call})
        if peer not in self.ranks or not self.ranks[peer].issued:
            meeting.unknown.append(peer)
            return meeting
        answer = (call.group, _ANSWER.get(call.op), rank.rank)
        if any((theirs.group, theirs.op, theirs.peer) == answer for theirs in self._unfinished[peer]):
            return None
        meeting.absent.append(peer)
        return meeting


def _unfinished_calls(evidence: Evidence) -> dict[int, list[Collective]]:
    """Numbers can be compared only if every member of the group has them."""
    calls = {
        rank.rank: [
            call for call in rank.collectives if rank.alive and not call.finished and call.group in evidence.groups
        ]
        for rank in evidence.ranks
    }
    unnumbered = {
        call.group
        for rank in evidence.ranks
        for call in rank.collectives
        if call.seq == UNNUMBERED and call.peer is None
    }
    return {
        rank: [call._replace(seq=UNNUMBERED) if call.group in unnumbered else call for call in unfinished]
        for rank, unfinished in calls.items()
    }
