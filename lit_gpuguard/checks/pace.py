"""Keeping a check's cost to a small share of the training's time."""

from __future__ import annotations

import math
import time

_MOST_BATCHES = 4096


class Pace:
    """Turns a gap in seconds into one in batches, which a step can test without reading the clock."""

    def __init__(self) -> None:
        self._batch, self._at, self._gap = 0, math.inf, 1

    def find_next(self, batch: int, gap_s: float) -> int:
        """The gap at most doubles, so that the first steps, where most goes wrong, are looked at closely."""
        now = time.monotonic()
        if batch > self._batch and now > self._at:
            batch_s = (now - self._at) / (batch - self._batch)
            self._gap = max(1, min(int(gap_s / batch_s), 2 * self._gap, _MOST_BATCHES))
        self._batch, self._at = batch, now
        return batch + self._gap
