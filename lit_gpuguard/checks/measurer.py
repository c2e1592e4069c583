"""A rank's side of the checks for silent faults: it measures, and ``comparison`` compares. No collective."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, TypeVar

from lit_gpuguard.checks.digests import Digests
from lit_gpuguard.checks.glances import Glances
from lit_gpuguard.checks.measurements import Measurements, Reduction
from lit_gpuguard.diagnosis.evidence import Frame

T = TypeVar("T")
_MOST_UNSENT_REDUCTIONS = 20_000
_calls = itertools.count(1)


class Measurer:
    """The training thread adds to the queues, and the reporter thread empties them."""

    def __init__(self, rank: int, world_size: int, device: Any) -> None:
        self.digests, self.glances = Digests(), Glances()
        self._uses_gpu = device.type == "cuda"
        self._sender = (rank, world_size, next(_calls))
        self._reductions: deque[Reduction] = deque(maxlen=_MOST_UNSENT_REDUCTIONS)
        self._numbers = itertools.count()
        self._lines: dict[str, Frame] = {}

    def note_reduction(self, key: str, line: Frame | None, step: int) -> None:
        if line is not None:
            self._lines[key] = line
        self._reductions.append(Reduction(next(self._numbers), key, step))

    def take(self) -> Measurements:
        reductions = _drain(self._reductions)
        lines = {key: self._lines[key] for key in {reduction.key for reduction in reductions} if key in self._lines}
        digests, glances = _drain(self.digests.done), _drain(self.glances.done)
        return Measurements(*self._sender, reductions, lines, digests, glances, self._uses_gpu)


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
