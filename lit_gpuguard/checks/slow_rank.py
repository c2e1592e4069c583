"""A rank that keeps the others waiting, step after step.

DDP waits at the end of the backward pass. So a slow rank's peers are found there, or in a collective, more often than
it is. Each step counts once, so that rank 0's long steps, in which it saves or logs, weigh little.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import mean, median, variance

from lit_gpuguard.checks.measurements import Glance, Measurements, Place, SilentFault
from lit_gpuguard.diagnosis.words import name_ranks, ranks_do

_KEPT_GLANCES, _KEPT_READINGS = 800, 40
_FEWEST_STEPS, _FEWEST_STEPS_AT_END, _FEWEST_READINGS = 24, 16, 10
_SHORTEST_SPAN_S = 10.0
"""While the run goes on, so that a slow start does not count."""
_LEAST_SHARE_OF_STEP = 0.12
_LEAST_STANDARD_ERRORS = 5.0
_LEAST_DELAY_S, _LEAST_DELAY_OF_RANK_0_S = 0.002, 0.005
"""Rank 0 draws the progress bar and writes the logs, which takes it milliseconds."""
_LONG_STEP = 2.0
"""A step that takes this many times the average is no usual one."""
_ALMOST_ALWAYS = 0.85
_BUSY_GPU_PERCENT = 90
_ADVICE = {
    Place.LOADER: "Give that loader more workers, and look at that rank's share of the data and at its disk.",
    Place.HOST: "Look for work that only that rank does, and for other programs on its CPUs.",
}
_GPU_ADVICE = "Compare that GPU with the others in nvidia-smi: its clocks, its temperature and its cooling."


@dataclass
class _Pace:
    """What is known of one rank's recent steps."""

    glances: deque[Glance] = field(default_factory=lambda: deque(maxlen=_KEPT_GLANCES))
    uses_gpu: bool = False
    utilisation: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_READINGS))
    throttle_reasons: deque[list[str]] = field(default_factory=lambda: deque(maxlen=_KEPT_READINGS))

    @property
    def span_s(self) -> float:
        return self.glances[-1].at_s - self.glances[0].at_s

    @property
    def step_s(self) -> float:
        return self.span_s / max(1, self.glances[-1].step - self.glances[0].step)

    def list_shares(self, place: Place) -> list[float]:
        """For each usual step that was glanced at, the share of its time in that place."""
        steps = [list(group) for _, group in itertools.groupby(self.glances, lambda glance: glance.step)]
        usual = [step for step in steps if step[-1].at_s - step[0].at_s <= _LONG_STEP * self.step_s]
        return [sum(glance.place is place for glance in step) / len(step) for step in usual]


class SlowRank:
    def __init__(self) -> None:
        self._call = 0
        self._paces: dict[int, _Pace] = defaultdict(_Pace)
        self._finished: set[int] = set()

    def waiting_shares(self) -> dict[int, float]:
        """For each rank, the share of its recent steps that it spent in collectives and in the backward pass."""
        shares = {rank: pace.list_shares(Place.WAITING) for rank, pace in self._paces.items()}
        return {rank: mean(own) for rank, own in shares.items() if own}

    def add(self, measurements: Measurements) -> SilentFault | None:
        if measurements.call < self._call or measurements.world_size == 1:
            return None
        if measurements.call > self._call:
            self._call, self._finished = measurements.call, set()
            self._paces.clear()
        pace = self._paces[measurements.rank]
        pace.glances += measurements.glances
        pace.uses_gpu = measurements.gpu is not None
        if measurements.gpu_utilisation is not None and not measurements.is_last:
            pace.utilisation.append(measurements.gpu_utilisation)
            pace.throttle_reasons.append(measurements.throttle_reasons)
        if measurements.is_last:
            self._finished.add(measurements.rank)
        has_ended = len(self._finished) == measurements.world_size
        # On many ranks, once for each round of reports is enough.
        if len(self._paces) < measurements.world_size or not (measurements.rank == 0 or has_ended):
            return None
        return self._find_slow_hosts(has_ended) or self._find_throttled_gpus()

    def _find_slow_hosts(self, has_ended: bool) -> SilentFault | None:
        waits = {rank: pace.list_shares(Place.WAITING) for rank, pace in self._paces.items()}
        if min(map(len, waits.values())) < (_FEWEST_STEPS_AT_END if has_ended else _FEWEST_STEPS):
            return None
        if not has_ended and min(pace.span_s for pace in self._paces.values()) < _SHORTEST_SPAN_S:
            return None
        most_waiting = max(waits, key=lambda rank: mean(waits[rank]))
        slow = [rank for rank in sorted(waits) if self._keeps_waiting(rank, most_waiting, waits)]
        if not slow:
            return None
        others = [rank for rank in waits if rank not in slow]
        share = min(0.99, self._compare(others, slow, Place.WAITING))
        pace = self._paces[slow[0]]
        summary = (
            f"{ranks_do(slow, 'is', 'are')} about {share / (1 - share):.0%} slower than {name_ranks(others)}, who wait "
            f"{1000 * share * pace.step_s:.0f} ms of each {1000 * pace.step_s:.0f} ms step "
            f"(seen up to step {pace.glances[-1].step})."
        )
        place = Place.LOADER if self._compare(slow[:1], others, Place.LOADER) >= share / 2 else Place.HOST
        return SilentFault(
            "slow rank", summary, [f"The time goes into rank {slow[0]}'s {place.value}."], _ADVICE[place]
        )

    def _keeps_waiting(self, rank: int, peer: int, waits: dict[int, list[float]]) -> bool:
        own, theirs, pace = waits[rank], waits[peer], self._paces[rank]
        share = mean(theirs) - mean(own)
        standard_error = math.sqrt(variance(own) / len(own) + variance(theirs) / len(theirs))
        if share < max(_LEAST_SHARE_OF_STEP, _LEAST_STANDARD_ERRORS * standard_error):
            return False
        if share * pace.step_s < (_LEAST_DELAY_S if rank else _LEAST_DELAY_OF_RANK_0_S):
            return False
        if mean(theirs[-len(theirs) // 4 :]) - mean(own[-len(own) // 4 :]) < share / 2:  # it was slow only at first
            return False
        if not pace.uses_gpu:
            return True
        # A GPU's work can hide a slow host. It does not if that GPU rests at times.
        return bool(pace.utilisation) and mean(pace.utilisation) < _BUSY_GPU_PERCENT

    def _find_throttled_gpus(self) -> SilentFault | None:
        """A slow GPU and one that waits for it are equally busy, and so are their hosts. Only NVML tells them apart."""
        if any(len(pace.throttle_reasons) < _FEWEST_READINGS for pace in self._paces.values()):
            return None
        throttled = {rank: mean(map(bool, pace.throttle_reasons)) for rank, pace in self._paces.items()}
        others = [rank for rank, share in throttled.items() if share <= 1 - _ALMOST_ALWAYS]
        slow = [rank for rank in sorted(throttled) if throttled[rank] >= _ALMOST_ALWAYS]
        slow = [rank for rank in slow if mean(self._paces[rank].utilisation) >= _BUSY_GPU_PERCENT]
        if not slow or not others:
            return None
        reasons = max(self._paces[slow[0]].throttle_reasons, key=len)
        summary = f"{ranks_do(slow, 'is', 'are')} held back by the GPU's clocks, unlike {name_ranks(others)}."
        details = [f"NVML says that rank {slow[0]}'s GPU is fully loaded, and throttled by {', '.join(reasons)}."]
        return SilentFault("slow rank", summary, details, _GPU_ADVICE)

    def _compare(self, ranks: list[int], others: list[int], place: Place) -> float:
        """By how much of a step these ranks are longer in that place than the others."""
        own, theirs = ([mean(self._paces[rank].list_shares(place)) for rank in side] for side in (ranks, others))
        return median(own) - median(theirs)
