"""Following one fit's checkpoints: those that it loads, those that it saves, and its rescue."""

from __future__ import annotations

import inspect
import os
import sys
import types
from typing import Any, Callable

from lit_gpuguard import launchers, upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.frameworks.trainer.rescue.copying import Copying
from lit_gpuguard.frameworks.trainer.rescue.position import Position
from lit_gpuguard.frameworks.trainer.rescue.resuming import Resuming
from lit_gpuguard.frameworks.trainer.schedule import Schedule, Task
from lit_gpuguard.link import messages
from lit_gpuguard.rank import frames
from lit_gpuguard.rank.session import session
from lit_gpuguard.recovery import notes
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap


class Checkpoints(Task):
    """Tells the sentinel from where the training could go on."""

    running: Checkpoints | None = None

    def __init__(self, trainer: Any, fit_name: str, rescues: bool) -> None:
        """``fit_name`` tells this fit from the script's others, and is the same after a restart."""
        self.trainer = trainer
        fit = repr([sys.argv, fit_name, type(trainer.lightning_module).__qualname__])
        restarts = {notes.name(job, fit): count for job, count in launchers.count_restarts().items() if rescues}
        position = Position(trainer)
        self.resuming = Resuming(trainer, position, restarts)  # a rescued checkpoint may also be given by hand
        self.copying = Copying(trainer, position, list(restarts)) if rescues else None
        self.tasks = [self, self.resuming, *([position, self.copying] if self.copying else [])]

    def begin(self) -> None:
        wrap(upstream.find_owner(self.trainer, upstream.RUN_STAGE), "save_checkpoint", _save_checkpoint)
        wrap(type(upstream.CHECKPOINT_CONNECTOR.of(self.trainer)), "resume_start", _resume_start, is_hot=True)
        Checkpoints.running = self

    def end(self) -> None:
        Checkpoints.running = None
        if self.copying is not None:
            self.copying.close()

    @contained
    def start(self, batch: int) -> None:
        if session.reporter is not None and session.reporter.state.checkpoint is not None:
            session.reporter.send(messages.RescueSlots(0, []))  # those of the fit before
        session.note_checkpoint(self.resuming.path, self.trainer.global_step)


def _find_fit(trainer: Any) -> Checkpoints | None:
    running = Checkpoints.running
    return running if running is not None and running.trainer is trainer and trainer.state.fn == "fit" else None


def _resume_start(load: Callable[..., None], connector: Any, /, *args: Any, **kwargs: Any) -> None:
    """It runs outside the boundary, since its collectives fail with the job."""
    running = _find_fit(connector.trainer)
    if running is None or running.resuming.has_loaded or not args:
        return load(connector, *args, **kwargs)
    running.resuming.load(types.MethodType(load, connector), *args, **kwargs)


def _save_checkpoint(save: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    save(trainer, *args, **kwargs)
    running, given = _find_fit(trainer), inspect.signature(save).bind(trainer, *args, **kwargs).arguments
    if running is None or given.get("weights_only"):
        return
    if isinstance(given["filepath"], (str, os.PathLike)):
        session.note_checkpoint(os.fspath(given["filepath"]), trainer.global_step)
    # Only the callback is sure to save on every rank.
    if running.copying and Schedule.running and stacks.runs(frames.stack_of(sys._getframe()), upstream.CALLBACK_SAVE):
        running.copying.hurry()
        Schedule.running.update()
