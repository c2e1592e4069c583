"""Keeping a fit's loggers and checkpoints in the folders of its first start."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.system import log

_KINDS = ("CSVLogger", "TensorBoardLogger", "WandbLogger")


def describe(trainer: Any) -> dict[str, str]:
    """Where the fit writes. Call it once the loggers have begun."""
    found: dict[str, Any] = {"root": os.fspath(trainer.default_root_dir)}
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        found[f"checkpoints {number}"] = getattr(callback, "dirpath", None)
    for name, logger in list_loggers(trainer):
        if name.startswith("WandbLogger"):
            found[name] = logger.version
        else:
            found[name] = {
                attribute: getattr(logger, attribute, None) for attribute in upstream.names(*upstream.LOGGER_PLACE)
            }
    return {name: json.dumps(value, default=os.fspath) for name, value in found.items() if value is not None}


def pin(trainer: Any, outputs: dict[str, str]) -> None:
    """Have the fit write where it did before."""
    pinned = {name: json.loads(text) for name, text in outputs.items()}
    setattr(trainer, upstream.ROOT_FOLDER.name, pinned["root"])
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        if f"checkpoints {number}" in pinned:
            callback.dirpath = pinned[f"checkpoints {number}"]
    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            callback.overwrite = True  # LightningCLI refuses a folder that has its config already
    for name, logger in list_loggers(trainer):
        if name.startswith("WandbLogger") and name in pinned:
            _move_to_run(logger, pinned[name])
        elif name in pinned:
            _move(logger, pinned[name])


def list_folders(outputs: dict[str, str]) -> list[str]:
    """Those that checkpoints go to."""
    pinned = {name: json.loads(text) for name, text in outputs.items()}
    return [os.path.abspath(value) for name, value in pinned.items() if name.startswith(("root", "checkpoints"))]


def share_a_logger(outputs: dict[str, str], others: dict[str, str]) -> bool:
    return any(name.startswith(_KINDS) and others.get(name) == place for name, place in outputs.items())


def list_loggers(trainer: Any) -> Iterator[tuple[str, Any]]:
    """The loggers that the guard knows, each with a name that begins with its kind."""
    for number, logger in enumerate(trainer.loggers):
        kind = next((base.__name__ for base in type(logger).__mro__ if base.__name__ in _KINDS), None)
        if kind is not None:
            yield f"{kind} {number}", logger


def _move(logger: Any, place: dict[str, Any]) -> None:
    """The logger may have begun in a new folder already, since many scripts log their settings before ``fit``."""
    before, begun = logger.log_dir, upstream.EXPERIMENT.of(logger)
    for attribute, value in place.items():
        if value is not None:
            setattr(logger, attribute, value)
    if begun is None or logger.log_dir == before:
        return
    setattr(logger, upstream.EXPERIMENT.name, None)
    if hasattr(begun, "log_hparams"):
        logger.experiment.log_hparams(begun.hparams)
    else:
        begun.close()
    with log.ignoring(OSError):
        files = list(Path(before).iterdir())
        if all(file.name == "hparams.yaml" or f".{os.getpid()}." in file.name for file in files):
            shutil.rmtree(before)


def _move_to_run(logger: Any, run_id: str) -> None:
    upstream.WANDB_OPTIONS.of(logger).update(id=run_id, resume="allow")
    begun = upstream.EXPERIMENT.of(logger)
    if begun is not None and begun.id != run_id:
        begun.finish()
        setattr(logger, upstream.EXPERIMENT.name, None)
