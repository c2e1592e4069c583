"""Which of two ranks has left its own usual order of calls. With no majority, that is what shows who is wrong."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Collective, Frame

_LONGEST_CONTEXT = 48
_IN_STEP_FOR = 8
_FURTHEST_BACK = 24


class Habits:
    """One rank's calls in one group, by number."""

    def __init__(self, calls: Mapping[int, Collective]) -> None:
        self.calls = calls
        lines = {seq: list_lines(call) for seq, call in calls.items()}
        # Ranks may reach their loop by different ways, so the lines that enclose all of a rank's calls are left out.
        outer = set.intersection(*(set(own[1:]) for own in lines.values() if own)) if any(lines.values()) else set()
        self.sites: dict[int, Hashable] = {
            seq: (call.op, stacks.call_site(call.frames), tuple(line for line in lines[seq] if line not in outer))
            for seq, call in calls.items()
        }

    def has_done_before(self, seq: int, context: int) -> bool:
        """Whether this call has followed the same ``context`` calls at some earlier time."""
        wanted = [self.sites.get(seq - back) for back in range(context + 1)]
        earlier = (other for other in self.sites if other < seq)
        return None not in wanted and any(
            all(self.sites.get(other - back) == site for back, site in enumerate(wanted)) for other in earlier
        )

    def count_usual_context(self, seq: int) -> int:
        """How many of the calls before it have led up to this one before. Layers of one kind look alike."""
        unusual = (context for context in range(1, _LONGEST_CONTEXT) if not self.has_done_before(seq, context))
        return next(unusual, _LONGEST_CONTEXT) - 1

    def may_be_occasional(self, seq: int) -> bool:
        """Whether this call has been made before, and comes no sooner than it has. A peer may then have skipped it."""
        made = sorted(other for other, site in self.sites.items() if other <= seq and site == self.sites[seq])
        gaps = [later - earlier for earlier, later in zip(made, made[1:])]
        return bool(gaps) and gaps[-1] >= max(gaps[:-1], default=0)

    def has_made(self, site: Hashable, before: int) -> bool:
        return any(seq < before and own == site for seq, own in self.sites.items())


def find_deviation(one: Habits, other: Habits, last: int) -> tuple[int, bool] | None:
    """The number at which one history left its habit while the other kept to it, and whether that is ``one``."""
    for seq in range(last - _FURTHEST_BACK, last + 1):
        if seq in one.sites and seq in other.sites and one.sites[seq] != other.sites[seq]:
            contexts = (one.count_usual_context(seq), other.count_usual_context(seq))
            is_clear = max(contexts) > 2 * min(contexts) and (not min(contexts) or max(contexts) >= _IN_STEP_FOR)
            if min(contexts) and (one if contexts[0] < contexts[1] else other).may_be_occasional(seq):
                continue
            if is_clear and not _are_in_step_again(one, other, seq, last):
                return seq, contexts[0] < contexts[1]
    return None


def _are_in_step_again(one: Habits, other: Habits, seq: int, last: int) -> bool:
    """As after a barrier that one rank has reached from another line."""
    following = range(seq + 1, min(seq + _IN_STEP_FOR, last - 1) + 1)
    return bool(following) and all(one.sites.get(later) == other.sites.get(later) for later in following)


def find_own_line(call: Collective, peer: Habits) -> Frame | None:
    """The innermost line of a call that the peer has never run. The lines below it are only the model's usual ones."""
    known = {line for theirs in peer.calls.values() for line in list_lines(theirs)}
    return next((line for line in list_lines(call) if line not in known), None)


def list_lines(call: Collective) -> list[Frame]:
    return [frame for frame in call.frames if stacks.is_user_file(frame.file)]
