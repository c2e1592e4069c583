"""How a restarted job finds its checkpoints. Its folders may have new names, so the notes are in the user's cache.

A note's name comes from the engine's name for the job, which a fresh launch does not share.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lit_gpuguard.system import log
from lit_gpuguard.system.files import user_cache

_KEPT_S = 30 * 24 * 3600


def name(job: str, fit: str) -> str:
    return f"{_digest(job)}-{_digest(fit)}"


@contextlib.contextmanager
def writing(names: Sequence[str], node: int) -> Iterator[dict[str, int]]:
    """Give a dict to fill with each checkpoint's path and step. A restart that comes meanwhile waits for it."""
    checkpoints: dict[str, int] = {}
    with contextlib.ExitStack() as opened:
        files = []
        for note in names:
            with log.ignoring(OSError):
                _folder().mkdir(parents=True, exist_ok=True)
                file = opened.enter_context(open(_folder() / f"{note}-{socket.gethostname()}-{node}", "ab", 0))
                files.append(file)
                fcntl.flock(file, fcntl.LOCK_EX)
        yield checkpoints
        for file in files:
            with log.ignoring(OSError):
                file.write(f"\n{json.dumps(checkpoints)}".encode())  # appended, so a full disk spoils no earlier line
    for old in _folder().glob("*") if names else ():
        with log.ignoring(OSError):
            if time.time() - old.stat().st_mtime > _KEPT_S:
                old.unlink()


def read(note: str) -> dict[str, int]:
    """The checkpoints that earlier attempts have left, with their steps. Some may be on other nodes' disks."""
    checkpoints = {}
    for path in _folder().glob(f"{note}-*"):
        with log.ignoring(OSError), open(path, "rb") as file:
            with log.ignoring(OSError):  # not every network file system locks
                fcntl.flock(file, fcntl.LOCK_SH)
            for line in file:
                with log.ignoring(ValueError):
                    checkpoints.update(json.loads(line))
    return checkpoints


def forget(job: str) -> None:
    for path in _folder().glob(f"{_digest(job)}-*"):
        with log.ignoring(OSError):
            path.unlink()


def _folder() -> Path:
    return user_cache() / "gpuguard" / "restarts"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
