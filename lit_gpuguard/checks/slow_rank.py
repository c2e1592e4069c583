"""A rank that keeps the others waiting, step after step.

The ranks time different steps, so it is their distributions that are compared. A slow rank almost never waits, and its
peers almost always do. Neither holds if another rank is slow in each step, or if rank 0 logs or saves now and then.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from statistics import mean, median

from lit_gpuguard.checks.measurements import Measurements, SilentFault, StepTiming
from lit_gpuguard.diagnosis.words import name_ranks, ranks_do

_KEPT_TIMINGS = 40
_FEWEST_TIMINGS, _FEWEST_TIMINGS_AT_END = 24, 16
_SHORTEST_SPAN_S = 10.0
"""While the run goes on, so that a slow start does not count."""
_ALMOST_ALWAYS = 0.85
_LEAST_SHARE_OF_STEP = 0.1
_LEAST_DELAY_S, _LEAST_DELAY_OF_RANK_0_S = 0.002, 0.005
"""Rank 0 draws the progress bar and writes the logs, which takes it milliseconds."""
_LEAST_LOSS_S = 0.5
_BUSY_GPU_PERCENT = 90
_ADVICE = {
    "loader": "Give that loader more workers, and look at that rank's share of the data and at its disk.",
    "host code": "Look for work that only that rank does, and for other programs on its CPUs.",
    "GPU": "Compare that GPU with the others in nvidia-smi: its clocks, power limit, temperature and other users. "
    "Larger samples on that rank look the same.",
}


class SlowRank:
    def __init__(self) -> None:
        self._call = 0
        self._timings: dict[int, deque[StepTiming]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMINGS))
        self._utilisation: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMINGS))
        self._throttle_reasons: dict[int, list[str]] = {}
        self._finished: set[int] = set()

    def waiting_shares(self) -> dict[int, float]:
        """For each rank, the share of its recent steps that it spent in collectives."""
        return {
            rank: min(1.0, sum(timing.waited_s for timing in timings) / sum(timing.length_s for timing in timings))
            for rank, timings in self._timings.items()
            if timings
        }

    def add(self, measurements: Measurements) -> SilentFault | None:
        rank = measurements.rank
        if measurements.call < self._call:
            return None
        if measurements.call > self._call:
            self._call, self._finished = measurements.call, set()
            self._timings.clear()
        self._timings[rank] += measurements.timings
        if measurements.gpu_utilisation is not None and not measurements.is_last:
            self._utilisation[rank].append(measurements.gpu_utilisation)
            self._throttle_reasons[rank] = measurements.throttle_reasons
        if measurements.is_last:
            self._finished.add(rank)
        # On many ranks, once for each round of reports is enough.
        is_due = rank == 0 or len(self._finished) == measurements.world_size
        return self._judge() if is_due and self._has_seen_enough(measurements.world_size) else None

    def _has_seen_enough(self, world_size: int) -> bool:
        if len(self._timings) < world_size:
            return False
        if len(self._finished) == world_size:
            return all(len(timings) >= _FEWEST_TIMINGS_AT_END for timings in self._timings.values())
        return all(
            len(timings) >= _FEWEST_TIMINGS and timings[-1].at_s - timings[0].at_s >= _SHORTEST_SPAN_S
            for timings in self._timings.values()
        )

    def _judge(self) -> SilentFault | None:
        waits = {rank: sorted(timing.waited_s for timing in timings) for rank, timings in self._timings.items()}
        usual_most = {rank: own[int(_ALMOST_ALWAYS * len(own))] for rank, own in waits.items()}
        usual_least = {rank: own[-1 - int(_ALMOST_ALWAYS * len(own))] for rank, own in waits.items()}
        step_s = self._median(self._timings, "length_s")
        longest_wait_s = max(usual_least.values())
        least_delay_s = {rank: _LEAST_DELAY_S if rank else _LEAST_DELAY_OF_RANK_0_S for rank in waits}
        slow = [
            rank
            for rank in sorted(waits)
            if longest_wait_s - usual_most[rank] >= max(least_delay_s[rank], _LEAST_SHARE_OF_STEP * step_s)
        ]
        if not slow:
            return None
        others = [rank for rank in waits if rank not in slow]
        delay_s = self._median(others, "waited_s") - self._median(slow, "waited_s")
        timings = self._timings[slow[0]]
        if delay_s * (timings[-1].step - timings[0].step + 1) < _LEAST_LOSS_S or delay_s >= step_s:
            return None
        return self._describe(slow, others, delay_s, step_s)

    def _describe(self, slow: list[int], others: list[int], delay_s: float, step_s: float) -> SilentFault:
        part = self._find_slow_part(slow[0], others, delay_s)
        summary = (
            f"{ranks_do(slow, 'is', 'are')} {delay_s / (step_s - delay_s):.0%} slower than {name_ranks(others)}, "
            f"who wait {1000 * delay_s:.0f} ms of each {1000 * step_s:.0f} ms step (seen up to step "
            f"{self._timings[slow[0]][-1].step})."
        )
        details = [f"The time goes into rank {slow[0]}'s {part}."]
        if reasons := self._throttle_reasons.get(slow[0]):
            details.append(f"NVML says that its GPU is throttled: {', '.join(reasons)}.")
        return SilentFault("slow rank", summary, details, _ADVICE[part])

    def _find_slow_part(self, rank: int, others: list[int], delay_s: float) -> str:
        def explains_delay(part: str) -> bool:
            return self._median([rank], part) - self._median(others, part) >= delay_s / 2

        if explains_delay("loader_s"):
            return "loader"
        if self._timings[rank][-1].gpu_s is None:
            return "host code"
        if explains_delay("gpu_s") and not explains_delay("launch_s"):
            return "GPU"
        # A host that reads a result waits for its GPU, and then looks slow itself. That GPU never rests.
        utilisation = self._utilisation[rank]
        return "GPU" if utilisation and mean(utilisation) >= _BUSY_GPU_PERCENT else "host code"

    def _median(self, ranks: Iterable[int], part: str) -> float:
        return median(getattr(timing, part) or 0.0 for rank in ranks for timing in self._timings[rank])
