"""When a Trainer's rank takes its digests and times its steps."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.checks.digests import Digests
from lit_gpuguard.checks.measurements import AFTER_TRAINING
from lit_gpuguard.checks.model_state import as_ddp
from lit_gpuguard.checks.step_timer import WARM_UP_STEPS, StepTimer, stand_in
from lit_gpuguard.frameworks.trainer.schedule import Task, is_between_steps
from lit_gpuguard.system.boundary import contained

_MOST_BATCHES_IN_STEP = 256


class DigestTask(Task):
    def __init__(self, trainer: Any, digests: Digests) -> None:
        self._trainer, self._digests = trainer, digests
        self._first_batch = self._point = 0

    def start(self, batch: int) -> None:
        self.due = self._first_batch = batch

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf  # in case this fails
        if batch >= self._first_batch + self._point:
            self._take(self._point)
            self._point = self._digests.next_point(self._point)
        self._digests.collect()
        self.due = batch + 1 if self._digests.is_waiting else self._first_batch + self._point

    @contained
    def after_training(self) -> None:
        self._take(AFTER_TRAINING)

    def _take(self, point: int) -> None:
        trainer = self._trainer
        if upstream.MODEL_AVERAGER.find(trainer.strategy) is None:  # Lightning's own local SGD
            self._digests.take(trainer.strategy.model, trainer.optimizers, point, trainer.global_step)


class TimingTask(Task):
    """A step is all batches up to the optimizer's next step."""

    def __init__(self, trainer: Any, timer: StepTimer) -> None:
        self._trainer, self._timer = trainer, timer
        self._first_batch = 0
        self._stand_ins = contextlib.ExitStack()

    def start(self, batch: int) -> None:
        module = self._trainer.lightning_module
        # A compiled step that runs its own backward pass would be compiled again for each stand-in.
        is_traced = upstream.COMPILER_CONTEXT.find(module) and not module.automatic_optimization
        self.due = math.inf if is_traced else batch + WARM_UP_STEPS

    @contained
    def before_batch(self, batch: int) -> None:
        trainer, timer = self._trainer, self._timer
        self.due, batches = math.inf, batch - self._first_batch
        if timer.step is not None and (timer.step.number != trainer.global_step or batches > _MOST_BATCHES_IN_STEP):
            gap = timer.end()
            if gap:
                self.due = batch + gap * batches
                return
        if timer.step is None and is_between_steps(trainer):
            timer.begin(trainer.global_step)
            self._first_batch = batch
        if timer.step is not None:
            self._put_stand_ins()
        self.due = batch + 1

    def after_batch(self) -> None:
        self._stand_ins.close()

    def _put_stand_ins(self) -> None:
        trainer, timer, undoing = self._trainer, self._timer, self._stand_ins
        fetcher = upstream.LOOPS_FETCHER.of(trainer.fit_loop)
        stand_in(undoing, fetcher, upstream.BEFORE_FETCH.name, _followed_by(timer.before_fetch))
        stand_in(undoing, fetcher, upstream.AFTER_FETCH.name, _followed_by(timer.after_fetch))
        stand_in(undoing, trainer.fit_loop.epoch_loop, upstream.SHARE_SIGTERM.name, timer.time_wait)
        stand_in(undoing, as_ddp(trainer.strategy.model), upstream.SYNC_BUFFERS.name, timer.time_wait)
        stand_in(undoing, trainer.strategy, "backward", timer.time_backward)


def _followed_by(note: Callable[[], None]) -> Callable[..., None]:
    def call(method: Callable[[], None]) -> None:
        method()
        contained(note)()

    return call
