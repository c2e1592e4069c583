"""Ranks that reduce logged values under different keys. Lightning pairs them by their order alone."""

from __future__ import annotations

from collections import defaultdict

from lit_gpuguard.checks.measurements import Gathering, Measurements, Reduction, SilentFault
from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.diagnosis.words import name_ranks, name_some, place

_MOST_OPEN_REDUCTIONS = 20_000
_ADVICE = (
    "Every rank must log the same keys in the same order. "
    "Log each of them on every rank, or drop sync_dist=True for those that only some ranks have."
)


class MixedMetrics:
    def __init__(self) -> None:
        self._reductions: Gathering[Reduction] = Gathering(_MOST_OPEN_REDUCTIONS)
        self._lines: dict[str, Frame] = {}

    def add(self, measurements: Measurements) -> SilentFault | None:
        self._lines |= measurements.lines
        for reduction in measurements.reductions:
            by_rank = self._reductions.add(reduction.number, measurements, reduction)
            if by_rank and any(other.key != reduction.key for other in by_rank.values()):
                return self._describe(by_rank)
        return None

    def _describe(self, by_rank: dict[int, Reduction]) -> SilentFault:
        ranks_by_key: dict[str, list[int]] = defaultdict(list)
        for rank, reduction in sorted(by_rank.items()):
            ranks_by_key[reduction.key].append(rank)
        details = []
        for key, ranks in list(ranks_by_key.items())[:6]:
            line = self._lines.get(key)
            details.append(f"{name_ranks(ranks)}: `{key}`" + (f", logged at {place(line)}" if line else ""))
            details += [f"  {line.code}"] if line and line.code else []
        step = min(reduction.step for reduction in by_rank.values())
        summary = f"The ranks reduced {name_some(list(ranks_by_key))} as one value in step {step}, so each is wrong."
        return SilentFault("mixed metrics", summary, details, _ADVICE)
