"""What the guard needs to know of the loop that a rank runs. Each of the ``frameworks`` provides it."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from typing import TYPE_CHECKING, Any, Callable

from lit_gpuguard.diagnosis.evidence import Loop, Stack, TrainingRecord
from lit_gpuguard.rank.call import GuardedCall
from lit_gpuguard.system import boundary

if TYPE_CHECKING:
    from lit_gpuguard.checks.measurer import Measurer
    from lit_gpuguard.non_finite.stop import NanStop

KEPT_STEPS_WITHOUT_GRADIENTS = 4096
OWN_LOOP = "the job has a training loop of its own, whose state only its script knows"


class Training:
    """A loop of which nothing is known. The reporter thread calls these methods while training goes on."""

    is_framework = False
    """Whether a framework runs the loop, and so tells when its call is over. An exit before that is a failure."""
    makes_group = False
    """Whether a ``SafeDDP`` or a Trainer sees to the process group."""
    follows_optimizers = False
    has_stepped = False
    nan_stop: NanStop | None = None
    batch_size: object = None
    has_stepped_compiled = False
    """Set by a compiled optimizer step, which repeats the stores that its hooks made while they were traced."""

    def position(self) -> tuple[str | None, int | None]:
        """The current hook and step."""
        return None, None

    def loops(self, stack: Stack) -> list[Loop]:
        """The passes over the data so far. ``stack`` is the training thread's."""
        return []

    def record(self, stack: Stack) -> TrainingRecord | None:
        return None

    def follow(self, undoing: contextlib.ExitStack) -> None:
        """The call begins. Whatever is hooked for its length goes onto this stack."""

    def run_backward(self, roots: list[Any], backward: Callable[[], None]) -> None:
        """Stands in for ``torch.autograd.backward``, once ``step_hooks`` follows the steps."""
        if self.nan_stop is None:
            backward()
        else:
            self.nan_stop.run_backward(roots, backward)

    def list_loggers(self) -> list[Any]:
        """Lightning's loggers of this training."""
        return []

    @property
    def measurer(self) -> Measurer | None:
        """``None`` if the checks are off."""
        return None

    def note_optimizer_step(self, optimizer: Any) -> None:
        """The training thread calls this one, where the loop ``follows_optimizers``."""


class OwnLoop(Training):
    """The user's own loop, with or without Fabric. Its steps are the optimizer's, and the script's end is its end."""

    follows_optimizers = True

    def __init__(self) -> None:
        self.heartbeat: Any = None
        self.step = 0
        self.after_step = GuardedCall()
        """Its tasks count each step of any optimizer as a batch."""
        self._steps_without_gradients: deque[int] = deque(maxlen=KEPT_STEPS_WITHOUT_GRADIENTS)

    def position(self) -> tuple[str | None, int | None]:
        return None, self.step or None  # a script that has never stepped may have no optimizer

    def record(self, stack: Stack) -> TrainingRecord | None:
        return TrainingRecord(steps_without_gradients=tuple(self._steps_without_gradients.copy()))

    def note_optimizer_step(self, optimizer: Any) -> None:
        if not has_gradients(optimizer):
            self._steps_without_gradients.append(self.step)
        self._count_step()

    def run_backward(self, roots: list[Any], backward: Callable[[], None]) -> None:
        self.note_activity()
        super().run_backward(roots, backward)

    def note_activity(self) -> None:
        """Call it at what a loop still does in Python when its steps run no hook."""
        if self.has_stepped_compiled:
            self.has_stepped_compiled = False
            self._count_step()
        elif self.heartbeat is not None:
            self.heartbeat.record_work()

    def _count_step(self) -> None:
        self.step += 1
        self.has_stepped = True
        if self.heartbeat is not None:
            self.heartbeat.record_step(self.step)
        if self.step >= self.after_step.due:
            self.after_step.before_batch(self.step)
            self.after_step.after_batch()


NO_TRAINING = Training()


def has_gradients(optimizer: Any) -> bool:
    """It looks from the end, since frozen layers mostly come first."""
    for group in reversed(optimizer.param_groups):
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return True
    return False


def follow_optimizers(training: Training) -> Callable[[], None]:
    """Tell the training of each step of any optimizer. Returns the function that ends this."""
    is_compiling = find_is_compiling()

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        if is_compiling():  # a counter inside a compiled step would have it compiled again each time
            training.has_stepped_compiled = True
            return
        try:
            training.note_optimizer_step(optimizer)
        except Exception as error:
            boundary.absorb(error)

    return sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step).remove


def find_is_compiling() -> Callable[[], bool]:
    """torch's function that tells whether dynamo traces the caller. It came with torch 2.3."""
    return getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)
