"""All that follows one Trainer call beside its heartbeat: logged values, checkpoints, and the checks."""

from __future__ import annotations

from typing import Any, Callable

from lit_gpuguard.checks import model_state
from lit_gpuguard.checks.measurer import Measurer
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Stack, TrainingRecord
from lit_gpuguard.frameworks.trainer.check_tasks import DigestTask, TimingTask
from lit_gpuguard.frameworks.trainer.checkpoints import Checkpoints
from lit_gpuguard.frameworks.trainer.logged_values import LoggedValues
from lit_gpuguard.frameworks.trainer.schedule import Schedule, Task
from lit_gpuguard.settings import Settings
from lit_gpuguard.system import log


class Following:
    """It does not depend on the sentinel: a rank that has lost that must still take part in ``rescue``."""

    def __init__(self, trainer: Any, settings: Settings, name: str, note_stop: Callable[[StopIteration], None]) -> None:
        self._trainer = trainer
        # Lightning 2.0 does not tell yet whether this call is a fit. The tasks run only in one.
        self._checkpoints = Checkpoints(trainer, name, settings.rescue)
        self._checkpoints.begin()
        has_peers, tasks = trainer.world_size > 1, list[Task](self._checkpoints.tasks)
        self.measurer = self._logged = None
        if has_peers and settings.checks:
            self.measurer = Measurer(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
            tasks += [DigestTask(trainer, self.measurer.digests), TimingTask(trainer, self.measurer.timer)]
        Schedule(trainer, tasks, note_stop).begin()
        if has_peers:
            self._logged = LoggedValues(trainer, self.measurer)
            self._logged.begin()

    def end(self) -> None:
        Schedule.running = LoggedValues.running = None
        self._checkpoints.end()

    def record(self, stack: Stack) -> TrainingRecord:
        if self._logged is None:
            return TrainingRecord()
        record = TrainingRecord(self._logged.describe(), self._logged.last_reduced)
        with log.ignoring(RuntimeError):  # the training thread may change the model meanwhile
            record = record._replace(unused_metrics=model_state.find_unused_metrics(self._trainer.lightning_module))
            if not stacks.in_backward(stack):
                unused = model_state.find_unused_parameters(self._trainer.strategy.model)
                record = record._replace(unused_parameters=unused)
        return record
