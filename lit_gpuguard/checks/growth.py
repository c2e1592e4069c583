"""Whether a rank's memory grows steadily, and when it will be full."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_GROWTH = 32 << 20
_PATIENCE_S, _PATIENCE_NEAR_THE_END_S = 25.0, 2.0
"""Caches, allocators and densification grow at first, and then level off."""
_LONGEST_PATIENCE_S = 600.0
_PARTS = 4
_LEAST_PACE_OF_LAST_PART = 0.6
_HORIZON_S = 24 * 3600.0
"""Where the loop does not tell how many steps it will take."""


class Sample(NamedTuple):
    """Taken between two steps."""

    step: int
    at_s: float
    used: int


class Trend(NamedTuple):
    first: Sample
    last: Sample
    bytes_per_step: float
    earlier_s: float = 0.0
    """For how long the training had run before."""

    @property
    def growth(self) -> int:
        return self.last.used - self.first.used


def find_trend(samples: Sequence[Sample]) -> Trend | None:
    """The longest recent span that has grown in each of its quarters, and still does at about the same pace."""
    began_s = samples[0].at_s if samples else 0.0
    while len(samples) > _PARTS:
        if trend := _find_steady_growth(samples):
            return trend._replace(earlier_s=trend.first.at_s - began_s)
        samples = samples[max(1, len(samples) // 4) :]
    return None


def find_full_step(trend: Trend, room: int, last_step: float, epoch_steps: float, has_name: bool) -> int | None:
    """The step at which the memory will be full. ``None`` if the run ends before, or if it is too early to tell."""
    first, last = trend.first, trend.last
    steps_left = room / trend.bytes_per_step
    span_s = last.at_s - first.at_s
    is_near = room <= trend.growth
    # The tail of a curve that levels off looks straight over a short span.
    patience_s = max(_PATIENCE_S, min(trend.earlier_s, _LONGEST_PATIENCE_S))
    if span_s < (_PATIENCE_NEAR_THE_END_S if is_near else patience_s) or last.step + steps_left >= last_step:
        return None
    if math.isinf(last_step) and steps_left * span_s / (last.step - first.step) > _HORIZON_S:
        return None
    if not has_name and trend.growth < room / 20:
        return None
    # A cache fills in the first epoch, and a list of outputs may be emptied after each.
    if last.step - first.step < 1.2 * epoch_steps and steps_left > epoch_steps:
        return None
    return last.step + round(steps_left)


def _find_steady_growth(samples: Sequence[Sample]) -> Trend | None:
    first, last = samples[0], samples[-1]
    if last.used - first.used < _LEAST_GROWTH or last.step <= first.step:
        return None
    pace = (last.used - first.used) / (last.step - first.step)
    # What is freed later was no growth, so each level is the least that the memory has been since.
    edges = [round(part * (len(samples) - 1) / _PARTS) for part in range(_PARTS + 1)]
    levels = [(samples[edge].step, min(sample.used for sample in samples[edge:])) for edge in edges]
    paces = [(used - before) / max(1, step - earlier) for (earlier, before), (step, used) in zip(levels, levels[1:])]
    was_emptied = first.used - levels[0][1] > (last.used - first.used) / 4
    if was_emptied or min(paces) < pace / 4 or paces[-1] < _LEAST_PACE_OF_LAST_PART * pace:
        return None
    return Trend(first, last, max(pace, paces[-1]))
