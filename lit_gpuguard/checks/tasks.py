"""When a rank takes its digests and times its steps, in any framework."""

from __future__ import annotations

import math
from typing import Any, Protocol

from lit_gpuguard.checks.digests import Digests
from lit_gpuguard.checks.measurements import AFTER_TRAINING
from lit_gpuguard.checks.step_timer import WARM_UP_STEPS, StepTimer
from lit_gpuguard.rank.call import Task
from lit_gpuguard.system.boundary import contained

_MOST_BATCHES_IN_STEP = 256


class CheckedLoop(Protocol):
    """What the checks need to know of a training loop."""

    @property
    def step(self) -> int: ...

    @property
    def is_between_steps(self) -> bool:
        """Whether no accumulated gradients wait for their step."""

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


class TimingTask(Task):
    """Times a step now and then. A step is all batches up to the optimizer's next step."""

    def __init__(self, loop: CheckedLoop, timer: StepTimer) -> None:
        self._loop, self.timer = loop, timer
        self._first_batch = 0

    def start(self, batch: int) -> None:
        self.due = batch + WARM_UP_STEPS

    @contained
    def before_batch(self, batch: int) -> None:
        loop, timer = self._loop, self.timer
        self.due = math.inf  # in case this fails
        batches = batch - self._first_batch
        if timer.step is not None and (timer.step.number != loop.step or batches > _MOST_BATCHES_IN_STEP):
            untimed_steps = timer.end()
            if untimed_steps:
                self.due = batch + untimed_steps * batches
                return
        if timer.step is None and loop.is_between_steps:
            timer.begin(loop.step)
            self._first_batch = batch
        self.due = batch + 1
