"""The checkpoints that Fabric and transformers save, from which ``--resume-args`` lets a job go on."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.rank.session import session
from lit_gpuguard.system.patching import after_import, wrap


@functools.cache
def follow() -> None:
    for name in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        after_import(name, lambda module: wrap(module.Fabric, "save", _save_with_fabric))
    after_import("transformers.trainer", _patch_transformers)


def _patch_transformers(module: ModuleType) -> None:
    wrap(module.Trainer, upstream.TRANSFORMERS_SAVE, _save_with_transformers)
    wrap(module, "get_last_checkpoint", _find_last_whole)


def _save_with_fabric(save: Callable[..., None], fabric: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(path, (str, os.PathLike)):
        return save(fabric, path, *args, **kwargs)
    with session.saving(os.fspath(path), session.training.position()[1] or 0, "fabric.load({!r}, state)"):
        save(fabric, path, *args, **kwargs)


def _save_with_transformers(save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    step = trainer.state.global_step
    path = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
    if trainer.hp_search_backend is not None or getattr(trainer.args, "save_only_model", False):
        return save(trainer, *args, **kwargs)  # it goes to another folder, or has no optimizer
    with session.saving(path, step, "trainer.train(resume_from_checkpoint={!r})"):
        save(trainer, *args, **kwargs)


def _find_last_whole(find: Callable[[Any], str | None], folder: Any) -> str | None:
    """transformers takes the folder with the highest number, even if the kill has cut it short."""
    found, whole = find(folder), os.environ.get("GPUGUARD_CHECKPOINT", "")
    is_same_run = os.path.dirname(whole) == os.path.abspath(folder) and os.path.isdir(whole)
    return whole if is_same_run and not session.training.has_stepped else found
