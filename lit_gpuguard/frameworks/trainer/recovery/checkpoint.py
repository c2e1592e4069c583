"""The ordinary checkpoint inside a copy, which stock Lightning can load."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.errors import ResumeError
from lit_gpuguard.frameworks.trainer.recovery import CHECKPOINT_KEY
from lit_gpuguard.recovery import archive, side_effects
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.patching import replaced

_SAVE_HOOK, _LOAD_HOOK = "on_save_checkpoint", "on_load_checkpoint"


class CheckpointMaker:
    """Makes what ``save_checkpoint`` would save. A save hook runs only as far as it has no effect outside."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._stopped: set[int] = set()
        """The owners whose hooks had to be stopped. They are not called again."""

    @property
    def has_hooks_state(self) -> bool:
        return not self._stopped

    def make(self, runs_hooks: bool) -> dict[str, Any]:
        trainer = self._trainer
        with without_hooks(trainer, _SAVE_HOOK):
            checkpoint = upstream.DUMP_CHECKPOINT.of(upstream.CHECKPOINT_CONNECTOR.of(trainer))(weights_only=False)
        for owner in _list_owners(trainer, _SAVE_HOOK) if runs_hooks else ():
            if id(owner) not in self._stopped:
                checkpoint = self._run_hook(owner, checkpoint)
        return {**checkpoint, CHECKPOINT_KEY: {"format": archive.FORMAT}}

    def _run_hook(self, owner: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
        module, changed = self._trainer.lightning_module, dict(checkpoint)
        arguments = (changed,) if owner is module else (self._trainer, module, changed)
        hook = functools.partial(owner.on_save_checkpoint, *arguments)
        try:
            if side_effects.run_harmlessly(hook, owner, [*module.parameters(), *module.buffers()]):
                return changed
        except Exception as error:  # it may count on what holds only where the script saves
            if boundary.is_from_signal_handler(error):
                raise
            log.ignored(error)
        self._stopped.add(id(owner))
        return checkpoint


def without_hooks(trainer: Any, name: str = _LOAD_HOOK) -> contextlib.ExitStack:
    """Turn off the model's and the callbacks' hooks of that name, for the length of a ``with`` block."""
    undoing = contextlib.ExitStack()
    for owner in _list_owners(trainer, name):
        undoing.enter_context(replaced(owner, name, lambda *_: None))
    return undoing


def _list_owners(trainer: Any, hook: str) -> list[Any]:
    """Those that have a hook of their own, in the order in which Lightning calls them."""
    owners = [*trainer.callbacks, trainer.lightning_module]
    inherited = (f"Callback.{hook}", f"CheckpointHooks.{hook}")
    return [owner for owner in owners if getattr(getattr(owner, hook), "__qualname__", "") not in inherited]


def restore_late(trainer: Any, path: str) -> None:
    """Load a checkpoint when the optimizers and the loaders exist already, as the Tuner does."""
    restore = upstream.RESTORE.of(upstream.CHECKPOINT_CONNECTOR.of(trainer))
    before = list(trainer.lightning_module.parameters())
    # This job wrote the file, so it can be trusted with any class.
    restore(path, **{"weights_only": False} if "weights_only" in inspect.signature(restore).parameters else {})
    if list(map(id, before)) != list(map(id, trainer.lightning_module.parameters())):
        raise ResumeError(f"Loading {path} has replaced parameters that the optimizer trains. Give it as ckpt_path.")
    setattr(trainer.fit_loop, upstream.TRAINING_LOADER.name, None)
