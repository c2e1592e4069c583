"""One call of a Trainer, such as ``fit``, with all that the guard has attached to it."""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from lit_gpuguard import upstream
from lit_gpuguard.checks import model_state
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Stack, TrainingRecord
from lit_gpuguard.rank.call import GuardedCall
from lit_gpuguard.system import log

if TYPE_CHECKING:
    from lit_gpuguard.checks.measurer import Measurer
    from lit_gpuguard.frameworks.trainer.lockstep import Lockstep
    from lit_gpuguard.frameworks.trainer.logged_values import LoggedValues
    from lit_gpuguard.frameworks.trainer.progress import Progress
    from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery
    from lit_gpuguard.frameworks.trainer.replay import Replay
    from lit_gpuguard.rank.peers import Peers

current: ContextVar[TrainerCall | None] = ContextVar("gpuguard_trainer_call", default=None)
"""The innermost call that this thread is in. A Trainer inside another's hook gets a call with nothing attached."""


class TrainerCall(GuardedCall):
    """``patches`` passes the events of Lightning's loops to it. Each part is ``None`` where it is not in use.

    It needs no sentinel, since a rank that has lost its own must still take part in its peers' collectives.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer = trainer
        self.outer = current.get()
        self.batches = upstream.find_batch_counter(trainer).total
        self.progress: Progress | None = None
        self.recovery: FitRecovery | None = None
        self.measurer: Measurer | None = None
        self.logged: LoggedValues | None = None
        self.lockstep: Lockstep | None = None
        self.replay: Replay | None = None

    @classmethod
    def open(cls, trainer: Any) -> TrainerCall:
        """The call that this Trainer is in, which begins now unless it has begun."""
        call = current.get()
        if call is None or call.trainer is not trainer:
            call = cls(trainer)
            current.set(call)
        return call

    def close(self) -> None:
        if current.get() is self:
            current.set(self.outer)
            if self.recovery is not None:
                self.recovery.close()

    @property
    def is_inside_guarded_call(self) -> bool:
        outer = self.outer
        return outer is not None and (outer.progress is not None or outer.is_inside_guarded_call)

    @property
    def is_fit(self) -> bool:
        return self.trainer.state.fn == "fit"

    @property
    def peers(self) -> Peers:
        from lit_gpuguard.rank.peers import Peers  # which imports torch

        trainer = self.trainer
        is_first = trainer.local_rank == 0 or trainer.world_size == 1
        return Peers(trainer.global_rank, trainer.world_size, trainer.node_rank, is_first, trainer.strategy.root_device)

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def is_between_steps(self) -> bool:
        """Whether Lightning holds no accumulated gradients. Of manual optimization it knows nothing."""
        return upstream.find_batch_counter(self.trainer).current.ready % self.trainer.accumulate_grad_batches == 0

    @property
    def steps_in_epoch(self) -> int:
        batches = self.trainer.num_training_batches
        return math.ceil(batches / self.trainer.accumulate_grad_batches) if math.isfinite(batches) else 0

    @property
    def last_step(self) -> float:
        """``estimated_stepping_batches`` may set up the loaders, which is a collective."""
        trainer, limits = self.trainer, [math.inf]
        if trainer.max_steps > 0:
            limits.append(trainer.max_steps)
        if (trainer.max_epochs or 0) > 0 and self.steps_in_epoch:
            steps_in_batch = 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers)
            limits.append(trainer.max_epochs * self.steps_in_epoch * steps_in_batch)
        return min(limits)

    def list_optimizers(self) -> list[Any]:
        return self.trainer.optimizers

    def note_optimizer(self, optimizer: Any) -> None:
        """The Trainer knows its own."""

    def list_owners(self) -> dict[str, Any]:
        trainer = self.trainer
        callbacks = {type(callback).__name__: callback for callback in trainer.callbacks}
        dataset = getattr(trainer.train_dataloader, "dataset", None)
        return {"": trainer.lightning_module, **callbacks, "datamodule": trainer.datamodule, "dataset": dataset}

    def list_replicas(self) -> list[Any]:
        strategy = self.trainer.strategy
        is_local_sgd = upstream.MODEL_AVERAGER.find(strategy) is not None  # Lightning's own
        return [] if is_local_sgd else [strategy.model]

    @property
    def passes(self) -> int:
        return self.batches.completed

    @property
    def may_be_training(self) -> bool:
        return not (self.trainer.evaluating or self.trainer.sanity_checking or self.trainer.predicting)

    def record(self, stack: Stack) -> TrainingRecord:
        """What the rank has logged and left unused. The reporter thread asks for it."""
        if self.logged is None:
            return TrainingRecord()
        record = TrainingRecord(self.logged.describe(), self.logged.last_reduced)
        with log.ignoring(RuntimeError):  # the training thread may change the model meanwhile
            record = record._replace(unused_metrics=model_state.find_unused_metrics(self.trainer.lightning_module))
            record = record._replace(listed_metrics=model_state.find_listed_states(self.trainer.lightning_module))
            if not stacks.in_backward(stack):
                unused = model_state.find_unused_parameters(self.trainer.strategy.model)
                record = record._replace(unused_parameters=unused)
        return record
