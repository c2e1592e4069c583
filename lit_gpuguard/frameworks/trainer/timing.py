"""Where in a Trainer's batch the step timer takes its marks."""

from __future__ import annotations

import contextlib
import math
from typing import Callable

from lit_gpuguard import upstream
from lit_gpuguard.checks.model_state import as_ddp
from lit_gpuguard.checks.step_timer import StepTimer, stand_in
from lit_gpuguard.checks.tasks import TimingTask
from lit_gpuguard.frameworks.trainer.call import TrainerCall
from lit_gpuguard.system.boundary import contained


class TrainerTimingTask(TimingTask):
    def __init__(self, call: TrainerCall, timer: StepTimer) -> None:
        super().__init__(call, timer)
        self._trainer = call.trainer
        self._stand_ins = contextlib.ExitStack()

    def start(self, batch: int) -> None:
        super().start(batch)
        module = self._trainer.lightning_module
        # A compiled step that runs its own backward pass would be compiled again for each stand-in.
        if upstream.COMPILER_CONTEXT.find(module) and not module.automatic_optimization:
            self.due = math.inf

    @contained
    def before_batch(self, batch: int) -> None:
        super().before_batch(batch)
        trainer, timer, undoing = self._trainer, self.timer, self._stand_ins
        if timer.step is None:
            return
        fetcher = upstream.LOOPS_FETCHER.of(trainer.fit_loop)
        stand_in(undoing, fetcher, upstream.BEFORE_FETCH.name, _followed_by(timer.before_fetch))
        stand_in(undoing, fetcher, upstream.AFTER_FETCH.name, _followed_by(timer.after_fetch))
        stand_in(undoing, trainer.fit_loop.epoch_loop, upstream.SHARE_SIGTERM.name, timer.time_wait)
        stand_in(undoing, as_ddp(trainer.strategy.model), upstream.SYNC_BUFFERS.name, timer.time_wait)
        stand_in(undoing, trainer.strategy, "backward", timer.time_backward)

    def after_batch(self) -> None:
        self._stand_ins.close()


def _followed_by(note: Callable[[], None]) -> Callable[..., None]:
    def call(method: Callable[[], None]) -> None:
        method()
        contained(note)()

    return call
