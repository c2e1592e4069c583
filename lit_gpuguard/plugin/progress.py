"""A Trainer's progress: a heartbeat for each batch, and the batch counts that show uneven inputs."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from lit_gpuguard.diagnosis.evidence import Loop, Stack
from lit_gpuguard.diagnosis.stacks import has_frame
from lit_gpuguard.link.heartbeat import STAGES

_KEPT_EPOCHS = 64
_TRAINING = STAGES.index("training")


@dataclass
class _Pass:
    """One epoch of training, as far as it has come."""

    epoch: int = -1
    last_index: int = -1


class Progress:
    """Does nothing outside a guarded Trainer call. Its methods for batches are the guard's whole cost per step."""

    def __init__(self) -> None:
        self.trainer: Any = None
        self._heartbeat: Any = None
        self._steps: Any = None
        self._epochs: Any = None
        self._first_epoch: int | None = None
        self._pass = _Pass()
        self._train_passes: deque[_Pass] = deque(maxlen=_KEPT_EPOCHS)
        self._evaluations: Counter[str] = Counter()
        self._stage = ""
        self._evaluation_batches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, ()

    def attach(self, trainer: Any, heartbeat: Any) -> None:
        self.trainer, self._heartbeat = trainer, heartbeat
        self._first_epoch, self._pass, self._stage = None, _Pass(), ""
        self._train_passes.clear()
        self._evaluations.clear()

    def detach(self) -> None:
        self.trainer = self._heartbeat = self._steps = None

    def train_start(self) -> None:
        """Find the counters behind ``global_step`` and ``current_epoch``. Those properties are slow on cold caches."""
        if (trainer := self.trainer) is None:
            return
        self._first_epoch, loop = trainer.current_epoch, trainer.fit_loop.epoch_loop
        if trainer.lightning_module.automatic_optimization:
            self._steps = loop.automatic_optimization.optim_progress.optimizer.step.total
        else:
            self._steps = loop.manual_optimization.optim_step_progress.total
        self._epochs = trainer.fit_loop.epoch_progress.current

    def train_batch(self, batch_index: int) -> None:
        if self._steps is None:
            return
        self._heartbeat.beat(self._steps.completed, _TRAINING)
        if self._epochs.processed != self._pass.epoch:
            self._pass = _Pass(self._epochs.processed)
            self._train_passes.append(self._pass)
        self._pass.last_index = batch_index
        self._stage = ""

    def evaluation_start(self, stage: str) -> None:
        self._evaluations[stage] += 1
        self._stage, self._evaluation_batches = stage, 0

    def evaluation_batch(self) -> None:
        if self.trainer is not None:
            self._heartbeat.beat(self.trainer.global_step, STAGES.index(self._stage))
            self._evaluation_batches += 1

    # The reporter thread calls these two, while training goes on.

    def position(self) -> tuple[str | None, int | None]:
        if (trainer := self.trainer) is None or (module := trainer.lightning_module) is None:
            return None, None
        return getattr(module, "_current_fx_name", None), trainer.global_step

    def loops(self, stack: Stack) -> list[Loop]:
        trainer, first_epoch = self.trainer, self._first_epoch
        batches = {done.epoch: done.last_index + 1 for done in self._train_passes.copy()}
        found = []
        if trainer is not None and first_epoch is not None:
            now, counts = trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress
            is_between_batches = counts.current.completed >= counts.current.ready
            was_last = is_between_batches and (counts.is_last_batch or trainer.should_stop)
            is_inside = has_frame(stack, "training_epoch_loop.py", "run")
            last_epoch = now if is_inside else max(batches, default=now)
            for epoch in range(max(first_epoch, now - _KEPT_EPOCHS + 1), last_epoch + 1):
                ended = epoch < now or was_last or not is_inside
                found.append(Loop("train", epoch, batches.get(epoch, 0), ended, trainer.should_stop))
        if stage := self._stage:
            is_inside = any(has_frame(stack, f"{loop}_loop.py", "run") for loop in ("evaluation", "prediction"))
            ended = not is_inside or has_frame(stack, "_loop.py", "on_run_end")
            found.append(Loop(stage, self._evaluations[stage] - 1, self._evaluation_batches, ended))
        return found
