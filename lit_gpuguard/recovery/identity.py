"""Telling a fit from the script's other fits, and knowing it again after a restart."""

from __future__ import annotations

from typing import NamedTuple


class Identity(NamedTuple):
    """Digests, by what they are of. An entry that only one of two identities has is no difference."""

    facts: dict[str, str]
    """A fit that differs in one of these is another fit."""
    hints: dict[str, str]
    """These may differ after a restart. But a fit is skipped as finished only if they do not."""
    ties: dict[str, str]
    """These only choose among fits that are alike otherwise."""

    def differences(self, other: Identity, with_hints: bool = False) -> list[str]:
        found = _differing(self.facts, other.facts)
        if with_hints:
            found += _differing(self.hints, other.hints)
        return found

    def distance(self, other: Identity) -> int:
        return len(_differing(self.hints, other.hints) + _differing(self.ties, other.ties))

    def __or__(self, other: Identity) -> Identity:
        return Identity(self.facts | other.facts, self.hints | other.hints, self.ties | other.ties)


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]
