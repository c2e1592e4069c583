"""Which earlier fit a restarted one is. These are pure functions of the journal's records."""

from __future__ import annotations

from collections.abc import Sequence

from lit_gpuguard.launchers import is_earlier
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.recovery.journal import FitRecord


def list_open(records: Sequence[FitRecord], starts: Sequence[Start]) -> list[FitRecord]:
    """The fits of earlier starts that this start has not come to yet."""
    return [record for record in records if is_earlier(record.starts, starts)]


def find_same(records: Sequence[FitRecord], identity: Identity) -> FitRecord | None:
    """Of fits that nothing tells apart, the first to have begun is the first to be met again."""
    alike = [record for record in records if not identity.differences(record.identity, with_hints=record.is_finished)]
    return min(alike, key=lambda record: identity.distance(record.identity), default=None)


def find_interrupted(records: Sequence[FitRecord], identity: Identity) -> FitRecord | None:
    """The fit that the restart was for, if this one may be meant as that although the two differ.

    A fit with other values in the script's loops is simply the next one.
    """
    for record in records:
        is_next = any(name.startswith("loop variable") for name in identity.differences(record.identity))
        if not (record.is_finished or record.is_abandoned or is_next):
            return record
    return None
