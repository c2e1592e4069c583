"""The checkpoints that the script itself saves during a fit."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.rank import frames, resume_points
from lit_gpuguard.recovery.journal import Save

_KEPT_SAVES = 256


class Saves:
    """Tells the sentinel and the journal of each.

    Args:
        on_change: called when ``all`` has changed.
        on_common_save: called after a save that every rank has made.
    """

    def __init__(self, trainer: Any, on_change: Callable[[], None], on_common_save: Callable[[], None]) -> None:
        self.all: list[Save] = []
        self._trainer, self._on_change, self._on_common_save = trainer, on_change, on_common_save
        self._superseded: set[str] = set()

    def continue_from(self, earlier: list[Save], known: list[str]) -> None:
        """Take over an earlier start's saves. Those that the resumed state does not know of will be saved again."""
        self.all = list(earlier)
        self._superseded = {save.path for save in earlier} - set(known)

    def is_superseded(self, path: Any) -> bool:
        return _absolute(path) in self._superseded

    def save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Stands in for ``Trainer.save_checkpoint``."""
        trainer = self._trainer
        given = inspect.signature(save).bind(trainer, *args, **kwargs).arguments
        if not isinstance(given["filepath"], (str, os.PathLike)):
            return save(trainer, *args, **kwargs)
        path = _absolute(given["filepath"])
        self._note(Save(path, trainer.global_step))
        save(trainer, *args, **kwargs)
        self._superseded.discard(path)
        if not given.get("weights_only"):
            self._note(Save(path, trainer.global_step, can_resume=True))
            resume_points.note_checkpoint(path, trainer.global_step, _saves_in_background(trainer))
        if trainer.world_size == 1 or stacks.runs(frames.stack_of(sys._getframe()), upstream.CALLBACK_SAVE):
            self._on_common_save()

    def _note(self, save: Save) -> None:
        self.all = [*(other for other in self.all[-_KEPT_SAVES:] if other.path != save.path), save]
        self._on_change()


def _saves_in_background(trainer: Any) -> bool:
    return any(kind.__name__ == "AsyncCheckpointIO" for kind in type(trainer.strategy.checkpoint_io).__mro__)


def _absolute(path: Any) -> str:
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(text)
