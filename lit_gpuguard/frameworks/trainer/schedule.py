"""Work that is done between two training batches, now and then. A step with nothing due pays for one comparison."""

from __future__ import annotations

import math
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap


class Task:
    """Batches are counted as Lightning does, over all epochs. No method may raise an error of the guard's own."""

    due: float = math.inf
    """``before_batch`` is called before each batch from this one on."""

    def start(self, batch: int) -> None:
        """The fit loop is about to run. Any checkpoint is loaded, and the Tuner's own loops are over."""

    def before_iteration(self) -> None:
        """The training loader is about to begin a pass."""

    def before_batch(self, batch: int) -> None:
        pass

    def after_batch(self) -> None:
        """It is called only after ``before_batch``, and also if the batch has failed."""

    def after_training(self) -> None:
        """The last batch is over, and no ``on_train_end`` has run."""


class Schedule:
    """The tasks of one Trainer call."""

    running: Schedule | None = None

    def __init__(self, trainer: Any, tasks: list[Task], note_stop: Callable[[StopIteration], None]) -> None:
        self.trainer, self.tasks, self.note_stop = trainer, tasks, note_stop
        self.loop = trainer.fit_loop.epoch_loop
        self.batches = upstream.find_batch_counter(trainer).total
        self.due = math.inf
        self.has_started = False

    def begin(self) -> None:
        trainer = self.trainer
        wrap(upstream.find_owner(trainer, upstream.RUN_STAGE), upstream.RUN_STAGE.name, _run_stage)
        wrap(type(self.loop), "advance", _advance, is_hot=True)
        wrap(type(trainer.fit_loop), "on_run_end", _on_run_end)
        wrap(type(self.loop.val_loop), upstream.EVALUATION_STEP.name, _evaluation_step, is_hot=True)
        wrap(upstream.FETCHER.of(upstream.find_owner(trainer, upstream.FETCHER)), "__iter__", _iterate)
        Schedule.running = self

    def update(self) -> None:
        self.due = min((task.due for task in self.tasks if self.has_started), default=math.inf)

    def run_batch(self, advance: Callable[[], None]) -> None:
        batch, begun = self.batches.completed, []
        try:
            for task in self.tasks:
                if task.due <= batch:
                    begun.append(task)
                    task.before_batch(batch)
            advance()
        finally:
            self._finish_batch(begun)

    @contained
    def _finish_batch(self, begun: list[Task]) -> None:
        for task in begun:
            task.after_batch()
        self.update()


def is_between_steps(trainer: Any) -> bool:
    """Whether Lightning holds no accumulated gradients. Of manual optimization it knows nothing."""
    return upstream.find_batch_counter(trainer).current.ready % trainer.accumulate_grad_batches == 0


def _advance(advance: Callable[..., None], loop: Any, /, *args: Any, **kwargs: Any) -> None:
    schedule = Schedule.running
    if schedule is None or schedule.loop is not loop:
        return advance(loop, *args, **kwargs)
    try:
        if schedule.batches.completed < schedule.due:
            return advance(loop, *args, **kwargs)
        schedule.run_batch(lambda: advance(loop, *args, **kwargs))
    except StopIteration as stop:
        schedule.note_stop(stop)
        raise


def _evaluation_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except StopIteration as stop:
        if Schedule.running is not None:
            Schedule.running.note_stop(stop)
        raise


def _run_stage(run: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    schedule = Schedule.running
    if schedule is not None and schedule.trainer is trainer and trainer.state.fn == "fit":
        schedule.has_started = True
        for task in schedule.tasks:
            task.start(schedule.batches.completed)
        schedule.update()
    return run(trainer, *args, **kwargs)


def _iterate(iterate: Callable[..., Any], fetcher: Any) -> Any:
    schedule = Schedule.running
    if schedule is not None and fetcher is upstream.LOOPS_FETCHER.of(schedule.trainer.fit_loop):
        for task in schedule.tasks:
            task.before_iteration()
        schedule.update()
    return iterate(fetcher)


def _on_run_end(end: Callable[..., None], loop: Any, /, *args: Any, **kwargs: Any) -> None:
    schedule = Schedule.running
    if schedule is not None and schedule.trainer.fit_loop is loop and schedule.has_started:
        for task in schedule.tasks:
            task.after_training()
    end(loop, *args, **kwargs)
