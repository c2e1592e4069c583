"""A Trainer's progress: a heartbeat for each batch, and the batch counts that show uneven inputs."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import traceback
from collections import Counter, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Frame, Loop, Stack, TrainingRecord
from lit_gpuguard.link.heartbeat import STAGES
from lit_gpuguard.rank.training import KEPT_STEPS_WITHOUT_GRADIENTS, Training, has_gradients
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.files import source_line

if TYPE_CHECKING:
    from lit_gpuguard.checks.measurer import Measurer
    from lit_gpuguard.frameworks.trainer.call import TrainerCall
    from lit_gpuguard.rank.session import Session

_KEPT_EPOCHS = 64
_KEPT_EVALUATIONS = 4
_STEPS_VALUE = upstream.STEPS_VALUE.name
_TRAINING = STAGES.index("training")


@dataclass
class _Pass:
    """One epoch of training, as far as it has come."""

    epoch: int = -1
    last_index: int = -1
    cut_at: Frame | None = None


class _PublicCounter:
    """Stands in for one of ``upstream.find_step_counters`` where Lightning has moved those. It is slower."""

    def __init__(self, trainer: Any, name: str) -> None:
        self._trainer, self._name = trainer, name

    @property
    def completed(self) -> int:
        return getattr(self._trainer, self._name)


class Progress(Training):
    """A Trainer's loops. Its methods for batches run in every step.

    It does nothing outside a guarded Trainer call.
    """

    is_framework = makes_group = True

    def __init__(self) -> None:
        self.trainer: Any = None
        self.call: TrainerCall | None = None
        self._heartbeat: Any = None
        self._losses: list[Any] | None = None
        self._logged: Any = None
        self._steps: Any = None
        self._epochs: Any = None
        self._first_epoch: int | None = None
        self._pass = _Pass()
        self._earlier_passes: deque[_Pass] = deque(maxlen=_KEPT_EPOCHS)
        self._evaluations: Counter[str] = Counter()
        self._earlier_evaluations: deque[Loop] = deque(maxlen=_KEPT_EVALUATIONS)
        self._stage = ""
        self._evaluation_batches = 0
        self._evaluation_cut_at: Frame | None = None
        self._samples: int | None = None
        self._steps_without_gradients: deque[int] = deque(maxlen=KEPT_STEPS_WITHOUT_GRADIENTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, ()

    def attach(self, trainer: Any, heartbeat: Any, session: Session) -> None:
        self._first_epoch, self._pass, self._stage = None, _Pass(), ""
        for past in (self._earlier_passes, self._evaluations, self._earlier_evaluations, self._steps_without_gradients):
            past.clear()
        self.trainer, self._heartbeat, self._session = trainer, heartbeat, session

    def detach(self) -> None:
        self.trainer = self.call = self._heartbeat = self._steps = self._epochs = None
        self._losses = self._logged = self.nan_stop = None

    @boundary.contained
    def train_start(self) -> None:
        if self.trainer is None:
            return
        self._first_epoch = self.trainer.current_epoch
        self._session.note_device()  # on one device, CUDA starts only after the call has begun
        self._steps = _PublicCounter(self.trainer, "global_step")
        self._epochs = _PublicCounter(self.trainer, "current_epoch")
        with log.ignoring(AttributeError):
            self._steps, self._epochs = upstream.find_step_counters(self.trainer)
        if self.measurer is not None:
            self._losses = self.measurer.finite.losses
            self._logged = upstream.LOGGED_VALUES.of(self.trainer.fit_loop.epoch_loop)
        last_step = self.call.last_step if self.call else math.inf
        self._session.note_run(_name_logged_run(self.trainer), int(last_step) if last_step < math.inf else None)
        self.batch_size = _find_batch_size(self.trainer)
        self._samples = _count_shared_samples(getattr(self.trainer, "train_dataloader", None))

    def train_batch(self, batch_index: int) -> None:
        if self._steps is None:
            return
        try:  # a decorator would double the cost of a step
            self._heartbeat.record_step(self._steps.completed, _TRAINING)
            if self._logged and self._losses:
                self._keep_logged_values(self._losses[-1][2])
            if self._epochs.completed != self._pass.epoch:
                self._earlier_passes.append(self._pass)
                self._pass = _Pass(self._epochs.completed)
        except Exception as error:
            self._steps = None
            boundary.absorb(error)
        self._pass.last_index = batch_index
        if self._stage:
            self._leave_evaluation()

    def keep_loss(self, loss: Any) -> None:
        if self._losses is not None and self._steps is not None:
            self._losses.append((self._steps.completed, loss, []))

    def _keep_logged_values(self, terms: list[tuple[str, Any]]) -> None:
        """Lightning makes a new tensor for each, so these stay as the last batch has logged them."""
        if not terms:
            terms += [(logged.meta.name, getattr(logged, _STEPS_VALUE)) for logged in self._logged.values()]

    def follow(self, undoing: contextlib.ExitStack) -> None:
        call = self.call
        if call is not None and call.replay is not None:
            from lit_gpuguard.non_finite.stop import NanStop

            self.nan_stop = NanStop(call, call.replay, call.trainer.global_rank, call.trainer.world_size)
            undoing.enter_context(self.nan_stop.checking())

    def run_backward(self, roots: list[Any], backward: Callable[[], None]) -> None:
        super().run_backward(roots, backward)
        is_loss = all(root.numel() == 1 for root in roots)  # activation checkpointing runs passes of its own
        if self.call is not None and self.call.replay is not None and is_loss:
            self.call.replay.note_backward()

    @boundary.contained
    def evaluation_start(self, stage: str) -> None:
        if self._stage:
            self._leave_evaluation()
        if self.trainer is not None and not self._evaluations:
            self._session.note_device()
        self._evaluations[stage] += 1
        self._stage, self._evaluation_batches, self._evaluation_cut_at = stage, 0, None

    @boundary.contained
    def evaluation_batch(self) -> None:
        if self.trainer is not None:
            self._heartbeat.record_step(self.trainer.global_step, STAGES.index(self._stage))
            self._evaluation_batches += 1
            if self._evaluation_batches <= 2:  # the start hooks, or the first batch, may have opened a file of results
                self._session.note_lasting_files()

    def note_optimizer_step(self, optimizer: Any) -> None:
        if not has_gradients(optimizer) and self._steps is not None:
            self._steps_without_gradients.append(self._steps.completed)

    @boundary.contained
    def note_stop(self, stop: StopIteration) -> None:
        """Remember the user's line, if that and not the end of the data has stopped a loop."""
        raised = [(frame.f_code, line) for frame, line in traceback.walk_tb(stop.__traceback__)]
        own = [Frame(code.co_filename, line, code.co_name) for code, line in raised]
        line = next((frame for frame in reversed(own) if stacks.is_user_file(frame.file)), None)
        if line is None or any(frame.function == "__next__" and stacks.is_user_file(frame.file) for frame in own):
            return
        line = line._replace(code=source_line(line.file, line.line))
        if self._stage and self.trainer is not None and not self.trainer.training:
            self._evaluation_cut_at = line
        else:
            self._pass.cut_at = line

    def list_loggers(self) -> list[Any]:
        return list(self.trainer.loggers) if self.trainer is not None else []

    @property
    def measurer(self) -> Measurer | None:
        call = self.call
        return call.measurer if call else None

    def record(self, stack: Stack) -> TrainingRecord | None:
        call = self.call
        record = call.record(stack) if call else TrainingRecord()
        return record._replace(steps_without_gradients=tuple(self._steps_without_gradients.copy()))

    def position(self) -> tuple[str | None, int | None]:
        trainer = self.trainer
        if trainer is None or trainer.lightning_module is None:
            return None, None
        return upstream.CURRENT_HOOK.find(trainer.lightning_module), trainer.global_step

    def loops(self, stack: Stack) -> list[Loop]:
        """The one that the rank is in comes last."""
        found = [*self._earlier_evaluations.copy(), *self._training_loops(stack)]
        if self._stage:
            found.append(self._evaluation(self._has_left_evaluation(stack)))
        return found

    def _has_left_evaluation(self, stack: Stack) -> bool:
        if stacks.runs(stack, upstream.LOADER_END):  # after each loader, and so also after the last
            fetcher = upstream.LOOPS_FETCHER.find(upstream.ACTIVE_LOOP.find(self.trainer))
            return getattr(fetcher, "done", False)
        is_inside = stacks.runs(stack, upstream.EVALUATION_LOOP, upstream.PREDICTION_LOOP)
        return not is_inside or stacks.runs(stack, upstream.LOOP_END)

    def _evaluation(self, has_ended: bool) -> Loop:
        number = self._evaluations[self._stage] - 1
        return Loop(self._stage, number, self._evaluation_batches, has_ended, cut_at=self._evaluation_cut_at)

    def _leave_evaluation(self) -> None:
        """Keep its count. A rank that has left too early can pair some more calls before anything hangs."""
        self._earlier_evaluations.append(self._evaluation(has_ended=True))
        self._stage = ""

    def _training_loops(self, stack: Stack) -> list[Loop]:
        trainer, first_epoch = self.trainer, self._first_epoch
        if trainer is None or first_epoch is None:
            return []
        passes = (*self._earlier_passes.copy(), self._pass)
        batches = {done.epoch: done.last_index + 1 for done in passes if done.epoch >= 0}
        now, counts = trainer.current_epoch, upstream.find_batch_counter(trainer)
        is_stopping = _is_true(trainer.should_stop)
        is_between_batches = counts.current.completed >= counts.current.ready
        was_last = is_between_batches and (bool(counts.is_last_batch) or is_stopping)
        is_inside = stacks.runs(stack, upstream.TRAINING_LOOP)
        last_epoch = now if is_inside else max(batches, default=now)
        cuts, has_ended = {done.epoch: done.cut_at for done in passes}, was_last or not is_inside
        return [
            Loop(
                "train",
                epoch,
                batches.get(epoch, 0),
                epoch < now or has_ended,
                is_stopping,
                cuts.get(epoch),
                self._samples,
            )
            for epoch in range(max(first_epoch, now - _KEPT_EPOCHS + 1), last_epoch + 1)
        ]


def _name_logged_run(trainer: Any) -> str:
    """Only on rank 0, where the logger has begun. Asking a tracker's logger for its name may go over the network."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        started = upstream.EXPERIMENT.find(logger)
        kinds = {kind.__name__ for kind in type(logger).__mro__}
        if started is not None and "WandbLogger" in kinds and isinstance(started.name, str):
            return started.name
        if started is not None and kinds & {"CSVLogger", "TensorBoardLogger"}:
            project = logger.name if logger.name not in ("", "lightning_logs") else os.path.basename(sys.argv[0])
            return f"{project}/{os.path.basename(logger.log_dir)}"
    return ""


def _count_shared_samples(loader: Any) -> int | None:
    sampler = getattr(loader, "sampler", None)
    is_shared = type(sampler).__name__ in ("DistributedSampler", "DistributedSamplerWrapper")
    return len(sampler.dataset) if sampler is not None and is_shared else None


def _find_batch_size(trainer: Any) -> object:
    """threestudio's loaders have none, since its datasets make whole batches."""
    configured = getattr(getattr(trainer.datamodule, "cfg", None), "batch_size", None)
    return getattr(trainer.train_dataloader, "batch_size", None) or configured


def _is_true(flag: Any) -> bool:
    """Read a flag that the user may have set to a tensor. One on a GPU counts as false, since reading it can hang."""
    return not getattr(flag, "is_cuda", False) and bool(flag)
