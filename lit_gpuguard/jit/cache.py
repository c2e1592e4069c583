"""What killed builds have left in the extension cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lit_gpuguard.errors import BuildLockError
from lit_gpuguard.jit import baton, lock, recovery
from lit_gpuguard.jit.targets import cache_root
from lit_gpuguard.system import log, packages
from lit_gpuguard.system.files import read

STALE_LOCK, HALF_FINISHED, UNJUDGED_LOCK = "stale lock", "half-finished build", "lock that cannot be judged from here"
_NINJAS_OWN = ("build.ninja", ".ninja_log", ".ninja_deps", ".ninja_lock", "lock")


class Remains(NamedTuple):
    kind: str
    path: str


def find_remains() -> list[Remains]:
    """StyleGAN3, for one, builds three levels below the cache."""
    folders = [Path(folder) for folder, _, files in os.walk(cache_root()) if {"lock", "build.ninja"} & set(files)]
    folders = [folder for folder in folders if folder != cache_root()]
    return [remains for folder in sorted(folders) if _is_torchs(folder) for remains in _inspect(folder)]


def remove(remains: Remains) -> bool:
    """Return whether it is gone. It is judged again under the lock, since a build may have begun."""
    path = Path(remains.path)
    folder = path if path.is_dir() else path.parent
    with log.ignoring(BuildLockError, OSError), lock.holding(folder, wait=False):
        if remains.kind != UNJUDGED_LOCK and baton.judge(folder) in (baton.Owner.NONE, baton.Owner.DEAD):
            recovery.recover(folder)
            if path.is_dir():
                _remove_outputs(path)
            else:
                path.unlink(missing_ok=True)
    return not (path / "build.ninja" if path.is_dir() else path).exists()


def _remove_outputs(folder: Path) -> None:
    """Delete what the build has written. The folder may also be the one in which the user keeps the sources."""
    targets = re.findall(r"^build ([^/\s:]+): ", read(folder / "build.ninja"), re.MULTILINE)
    for name in (*targets, *(f"{target}.d" for target in targets), *_NINJAS_OWN):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def _is_torchs(folder: Path) -> bool:
    """The cache may be set to a folder that other programs use too."""
    is_bare_lock = [file.name for file in folder.glob("*")] == ["lock"] and not read(folder / "lock")
    return folder == folder.resolve() and (is_bare_lock or "TORCH_EXTENSION_NAME" in read(folder / "build.ninja"))


def _inspect(folder: Path) -> Iterator[Remains]:
    owner = baton.judge(folder)
    if owner is baton.Owner.ALIVE or lock.is_held(folder):
        return
    if owner is not baton.Owner.NONE and _lock_files_block():
        yield Remains(STALE_LOCK if owner is baton.Owner.DEAD else UNJUDGED_LOCK, str(folder / "lock"))
    library, was_killed = recovery.planned_library(folder), read(lock.path_for(folder))
    if owner is not baton.Owner.UNKNOWN and library and (was_killed or not library.exists()):
        yield Remains(HALF_FINISHED, str(library if library.exists() else folder))


def _lock_files_block() -> bool:
    """Whether the installed torch takes a lock file's existence for the lock."""
    source = packages.torch_source("utils/cpp_extension.py")
    return not source or "FileBaton" in source
