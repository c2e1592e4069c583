"""Keeping ``notify``'s URLs out of what threestudio saves: ``parsed.yaml``, ``raw.yaml`` and ``cmd.txt``."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any, Callable

from lit_gpuguard.system.patching import after_import, wrap

_ON_COMMAND_LINE = "gpuguard.notify="


def keep_out_of_saved_files(config: Any, urls: tuple[str, ...]) -> None:
    config.gpuguard = {key: value for key, value in config.gpuguard.items() if key != "notify"}
    if any(argument.startswith(_ON_COMMAND_LINE) for argument in sys.argv):
        sys.argv[:] = [argument for argument in sys.argv if not argument.startswith(_ON_COMMAND_LINE)]
        os.environ["GPUGUARD_NOTIFY"] = " ".join(urls)  # Lightning starts the other ranks with that command line
    save = functools.partial(_save_without, urls)
    after_import("threestudio.utils.callbacks", lambda m: wrap(m.ConfigSnapshotCallback, "save_config_snapshot", save))


def _save_without(urls: tuple[str, ...], save: Callable[[Any], None], callback: Any) -> None:
    """``raw.yaml`` is a copy of the user's own file."""
    save(callback)
    raw = Path(callback.savedir, "raw.yaml")
    if raw.exists() and any(url.encode() in raw.read_bytes() for url in urls):
        raw.write_bytes(functools.reduce(lambda text, url: text.replace(url.encode(), b""), urls, raw.read_bytes()))
