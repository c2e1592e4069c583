"""A rank's side of the checks for silent faults: it measures, and ``comparison`` compares. No collective."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from lit_gpuguard.checks.batches import BatchWatch
from lit_gpuguard.checks.digests import DigestTask
from lit_gpuguard.checks.glances import Glances
from lit_gpuguard.checks.loop import CheckedLoop
from lit_gpuguard.checks.measurements import Measurements, Reduction
from lit_gpuguard.checks.memory import MemoryWatch
from lit_gpuguard.checks.readings import Readings
from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.non_finite.watch import FiniteWatch
from lit_gpuguard.system.boundary import contained

T = TypeVar("T")
_MOST_UNSENT_REDUCTIONS = 20_000
_calls: dict[int, Iterator[int]] = defaultdict(lambda: itertools.count(1))
"""By the number of ranks, since one rank may also train alone between two calls of the whole job."""


class Measurer:
    """The training thread runs the tasks and adds to the queues, and the reporter thread empties them."""

    def __init__(self, loop: CheckedLoop, rank: int, world_size: int, local_ranks: Sequence[int] | None) -> None:
        self._readings = Readings()
        self.digests = DigestTask(loop, self._readings)
        self.finite = FiniteWatch(loop, self._readings)
        self.memory = MemoryWatch(loop, len(local_ranks or (rank,)))
        self.glances = Glances() if world_size > 1 else None
        self._batches = BatchWatch(loop) if world_size > 1 else None
        self._sender = (rank, world_size, next(_calls[world_size]))
        self._reductions: deque[Reduction] = deque(maxlen=_MOST_UNSENT_REDUCTIONS)
        self._numbers = itertools.count()
        self._lines: dict[str, Frame] = {}

    def note_reduction(self, key: str, line: Frame | None, step: int) -> None:
        if line is not None:
            self._lines[key] = line
        self._reductions.append(Reduction(next(self._numbers), key, step))

    @contained
    def finish(self) -> None:
        """Call it on the training thread, once a call has ended well."""
        self.finite.finish()
        self._readings.collect()

    def take(self) -> Measurements:
        reductions = _drain(self._reductions)
        lines = {key: self._lines[key] for key in {reduction.key for reduction in reductions} if key in self._lines}
        news = Measurements(*self._sender, reductions, lines, _drain(self.digests.done), spoilt=self.finite.spoilt)
        news.glances = _drain(self.glances.done) if self.glances else []
        news.memory, self.memory.latest = self.memory.latest, None
        news.data = self._batches.take() if self._batches else None
        return news


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
