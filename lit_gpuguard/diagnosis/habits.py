"""Which of two ranks has left its own usual order of calls. With no majority, that is what shows who is wrong."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Collective, Frame

_LONGEST_CONTEXT = 8
_FURTHEST_BACK = 24


class Habits:
    """One rank's calls in one group, by number."""

    def __init__(self, calls: Mapping[int, Collective]) -> None:
        self.calls = calls
        lines = {seq: list_lines(call) for seq, call in calls.items()}
        # Ranks may reach their loop by different ways, so the lines that enclose all of a rank's calls are left out.
        outer = set.intersection(*(set(own[1:]) for own in lines.values() if own)) if any(lines.values()) else set()
        self.sites: dict[int, Hashable] = {
            seq: (call.op, call.frames[:6], tuple(line for line in lines[seq] if line not in outer))
            for seq, call in calls.items()
        }

    def is_usual(self, seq: int) -> bool | None:
        """Whether this call has followed the calls before it at some earlier time. ``None`` if nothing has."""
        earlier = [other for other in self.sites if other < seq]
        best: list[int] = []
        for length in range(1, _LONGEST_CONTEXT + 1):
            wanted = self.sites.get(seq - length)
            earlier = [other for other in earlier if wanted is not None and self.sites.get(other - length) == wanted]
            best = earlier or best
        return any(self.sites[other] == self.sites[seq] for other in best) if best else None

    def has_made(self, site: Hashable, before: int) -> bool:
        return any(seq < before and own == site for seq, own in self.sites.items())


def find_deviation(one: Habits, other: Habits, last: int) -> tuple[int, bool] | None:
    """The number at which one history left its habit while the other kept to it, and whether that is ``one``."""
    for seq in range(last - _FURTHEST_BACK, last + 1):
        if seq in one.sites and seq in other.sites and one.sites[seq] != other.sites[seq]:
            usual = (one.is_usual(seq), other.is_usual(seq))
            if usual in ((False, True), (True, False)) and not _are_in_step_again(one, other, seq, last):
                return seq, not usual[0]
    return None


def _are_in_step_again(one: Habits, other: Habits, seq: int, last: int) -> bool:
    """As after a barrier that one rank has reached from another line."""
    following = range(seq + 1, min(seq + _LONGEST_CONTEXT, last - 1) + 1)
    return bool(following) and all(one.sites.get(later) == other.sites.get(later) for later in following)


def find_own_line(call: Collective, peer: Habits) -> Frame | None:
    """The innermost line of a call that the peer has never run. The lines below it are only the model's usual ones."""
    known = {line for theirs in peer.calls.values() for line in list_lines(theirs)}
    return next((line for line in list_lines(call) if line not in known), None)


def list_lines(call: Collective) -> list[Frame]:
    return [frame for frame in call.frames if stacks.is_user_file(frame.file)]
