"""Telling a user who gives Fabric one of the Trainer's classes what to write instead."""

from __future__ import annotations

import functools
from typing import Any, Callable

from lit_gpuguard.errors import SettingError
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import after_import, wrap
from lit_gpuguard.system.terminal import say_once

_RIGHT_SPELLING = "Import lit_gpuguard.fabric, and write Fabric(strategy=lit_gpuguard.fabric.SafeDDP())."


@contained
@functools.cache
def check_fabrics() -> None:
    for namespace in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{namespace}.fabric", lambda module: wrap(module.Fabric, "__init__", _init_fabric))


def _init_fabric(init: Callable[..., None], fabric: Any, /, *args: Any, **options: Any) -> None:
    if _is_for_trainer(options.get("strategy")):
        raise SettingError(f"This SafeDDP is for a Trainer. {_RIGHT_SPELLING}")
    callbacks = options.get("callbacks")
    if any(map(_is_for_trainer, callbacks if isinstance(callbacks, list) else [callbacks])):
        say_once(f"HangWatchdog is for a Trainer, and does not guard Fabric. {_RIGHT_SPELLING}")
    init(fabric, *args, **options)


def _is_for_trainer(part: object) -> bool:
    return getattr(type(part), "is_for_trainer", False)
