"""The checkpoints that Fabric and transformers save, from which ``--resume-args`` lets a job go on."""

from __future__ import annotations

import functools
import os
import time
from types import ModuleType
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.launchers import wrapper
from lit_gpuguard.rank import resume_points
from lit_gpuguard.rank.session import session
from lit_gpuguard.system.patching import after_import, wrap

_STARTED = time.time()
_RESUME_TRANSFORMERS = "trainer.train(resume_from_checkpoint={!r})"


@functools.cache
def follow() -> None:
    for name in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        after_import(name, lambda module: wrap(module.Fabric, "save", _save_with_fabric))
    after_import("transformers.trainer_utils", lambda module: wrap(module, "get_last_checkpoint", _find_last_whole))
    after_import("transformers.trainer", _patch_transformers)


def _patch_transformers(module: ModuleType) -> None:
    wrap(module.Trainer, upstream.TRANSFORMERS_SAVE, _save_with_transformers)
    wrap(module.Trainer, upstream.TRANSFORMERS_LOAD, _load_with_transformers)


def _save_with_fabric(save: Callable[..., None], fabric: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(path, (str, os.PathLike)):
        return save(fabric, path, *args, **kwargs)
    with resume_points.saving(os.fspath(path), session.training.position()[1] or 0, "fabric.load({!r}, state)"):
        save(fabric, path, *args, **kwargs)


def _save_with_transformers(save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    step = trainer.state.global_step
    path = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
    if trainer.hp_search_backend is not None or getattr(trainer.args, "save_only_model", False):
        return save(trainer, *args, **kwargs)  # it goes to another folder, or has no optimizer
    with resume_points.saving(path, step, _RESUME_TRANSFORMERS):
        save(trainer, *args, **kwargs)


def _load_with_transformers(load: Callable[..., None], trainer: Any, checkpoint: Any) -> None:
    """The checkpoint that a job begins from is its own, until it has saved one."""
    load(trainer, checkpoint)
    if checkpoint and (step := str(checkpoint).rstrip("/").rpartition("-")[2]).isdigit():
        resume_points.note_checkpoint(str(checkpoint), int(step), how=_RESUME_TRANSFORMERS)


def _find_last_whole(find: Callable[[Any], str | None], folder: Any) -> str | None:
    """transformers takes the folder with the highest number, even if it was cut short, or is an earlier run's."""
    found, restarted = find(folder), [attempt for attempt in wrapper.find_attempts() if attempt.restarts]
    if found is None or not restarted:
        return found
    last_file, whole = os.path.join(found, "trainer_state.json"), restarted[-1].checkpoint
    saved_at = os.path.getmtime(last_file) if os.path.exists(last_file) else 0.0
    if saved_at < _STARTED and os.path.dirname(whole) == os.path.abspath(folder) and os.path.isdir(whole):
        return whole
    return found if saved_at > restarted[0].began else None
