"""When a rank takes its digests, in any framework."""

from __future__ import annotations

import math
from typing import Any, Protocol

from lit_gpuguard.checks.digests import Digests
from lit_gpuguard.checks.measurements import AFTER_TRAINING
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank.call import Task
from lit_gpuguard.system.boundary import contained


class CheckedLoop(Protocol):
    """What the checks need to know of a training loop."""

    @property
    def step(self) -> int: ...

    def replica(self) -> tuple[Any, list[Any]]:
        """The model that all ranks should hold alike, or ``None``, and its optimizers."""


class DigestTask(Task):
    def __init__(self, loop: CheckedLoop, digests: Digests) -> None:
        self._loop, self._digests = loop, digests
        self._first_batch = self._point = 0

    def start(self, batch: int) -> None:
        self.due = self._first_batch = batch

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf  # in case this fails
        if cuda.is_capturing():  # the sums would become a part of the user's graph, and a query would spoil it
            self.due = batch + 1
            return
        if batch >= self._first_batch + self._point:
            self._digests.take(*self._loop.replica(), self._point, self._loop.step)
            self._point = self._digests.next_point(self._point)
        self._digests.collect()
        if self._digests.is_waiting:
            self.due = batch + 1
        else:
            self.due = self._first_batch + self._point

    @contained
    def after_training(self) -> None:
        self._digests.take(*self._loop.replica(), AFTER_TRAINING, self._loop.step)
