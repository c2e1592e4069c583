"""Our own build lock. The kernel holds it, so it cannot go stale, and it lives outside the build folder.

It is a ``lockf`` lock, because a forked child would keep an ``flock`` after its owner's death. The file is never
deleted, since two processes could then lock two different files. It names the builder until the build is over.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from lit_gpuguard.errors import BuildLockError
from lit_gpuguard.jit.reminder import Reminder
from lit_gpuguard.system import log
from lit_gpuguard.system.descriptors import move_aside
from lit_gpuguard.system.terminal import say_once

_POLL_EVERY_S = 0.05
_thread_locks: dict[tuple[int, Path], threading.RLock] = {}
_held: set[tuple[int, Path]] = set()


def path_for(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.gpuguard-lock"


def this_builder() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Held:
    """The lock, as its outermost holder has it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_signed = False
        self.killed_builder = _read_builder(fd)
        """Who was killed in the middle of a build, if anyone."""

    def sign(self) -> None:
        """Record this process as the builder, once the folder is ours.

        Until then, a kill leaves nothing of ours in it.
        """
        self._is_signed = True
        _write_builder(self._fd, this_builder())

    def sign_off(self) -> None:
        if self._is_signed:
            _write_builder(self._fd, "")


@contextlib.contextmanager
def holding(folder: Path, wait: bool = True) -> Iterator[Held | None]:
    """Hold the lock of a build folder. Yields ``None`` if it is held already, further up this thread's stack."""
    key = (os.getpid(), folder)  # a forked child holds nothing
    with _thread_locks.setdefault(key, threading.RLock()):
        if key in _held:
            yield None
            return
        fd = _acquire(folder, wait)
        _held.add(key)
        held = Held(fd)
        try:
            yield held
            held.sign_off()
        except Exception as error:
            log.ignored(error)
            held.sign_off()  # the compiler has finished; after Ctrl-C it may not have
            raise
        finally:
            _held.discard(key)
            os.close(fd)


def is_held(folder: Path) -> bool:
    """Whether another process holds the lock. Do not ask of one's own: closing the file would drop it."""
    with log.ignoring(OSError), open(path_for(folder), "r+b") as file:
        return not _try_lock(file.fileno())
    return False


def _acquire(folder: Path, wait: bool) -> int:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        return _lock(path_for(folder), folder, wait)
    except OSError as error:
        say_once(f"cannot lock in {folder.parent} ({error.strerror}). Builds there take turns on this machine only.")
    name = f"gpuguard-{os.geteuid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.lock"
    return _lock(Path(tempfile.gettempdir(), name), folder, wait)


def _lock(path: Path, folder: Path, wait: bool) -> int:
    fd = move_aside(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
    reminder = Reminder()
    try:
        while not _try_lock(fd):
            builder = _read_builder(fd) or "another process"
            if not wait:
                raise BuildLockError(f"{builder} is building {folder.name}")
            reminder.say(f"waiting for {builder}, which builds {folder.name}")
            time.sleep(_POLL_EVERY_S)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _try_lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


def _read_builder(fd: int) -> str:
    return "".join(filter(str.isprintable, os.pread(fd, 300, 0).decode(errors="replace")))


def _write_builder(fd: int, builder: str) -> None:
    with log.ignoring(OSError):  # a full disk must not fail a warm load
        os.ftruncate(fd, os.pwrite(fd, builder.encode(), 0))
