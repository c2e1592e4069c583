"""One kernel lock per GPU, in a folder that all users share.

Anyone may have put anything there. So no link is followed, nothing is read from a file or written to one, and who
holds a lock is asked of the kernel. A claim is a shared lock that began as an exclusive one, so that the job's other
ranks can hold it too.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator

from lit_gpuguard.errors import ClaimError
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.descriptors import move_aside

FOLDER = "/tmp/gpuguard-claims"  # not TMPDIR, which differs between users
_TURN_WITHIN_S = 5.0


class LockFolder:
    """The folder that all users share, with a lock file for each GPU."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def take(self, uuid: str, join: bool = False) -> int | None:
        """The descriptor that holds the claim, or ``None`` if another job has it. ``join`` shares our own job's."""
        fd = self._open(uuid)
        try:
            if not join:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError as error:
            log.ignored(error)
            os.close(fd)
            return None
        return fd

    def _open(self, uuid: str) -> int:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            fd = os.open(_name(uuid), flags | os.O_CREAT | os.O_EXCL, 0o444, dir_fd=self._fd)
            os.fchmod(fd, 0o444)  # whatever the umask
        except FileExistsError as error:
            log.ignored(error)
            fd = os.open(_name(uuid), flags, dir_fd=self._fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(0, "not a plain file")
        return move_aside(fd)


def find_holder(uuid: str) -> int | None:
    """The kernel names the process that took the lock, also once only its heirs are left."""
    path = os.path.join(FOLDER, _name(uuid))
    first = procfs.lock_holder(path)
    if first is None or procfs.Identity.of(first).alive:
        return first
    return next((pid for pid in procfs.numbers_in("/proc") if path in procfs.open_files(pid).values()), None)


@contextlib.contextmanager
def take_turn() -> Iterator[LockFolder]:
    """Wait for the right to choose GPUs.

    One process chooses at a time, or two could each take half of what both need and both give up.
    """
    try:
        with log.ignoring(FileExistsError):
            os.mkdir(FOLDER)
        fd = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        raise ClaimError(f"{FOLDER} must be a folder that all can write, and not a link ({error.strerror}).") from None
    try:
        if os.fstat(fd).st_uid == os.geteuid():
            os.fchmod(fd, 0o1777)
        _lock_politely(fd)
        yield LockFolder(fd)
    finally:
        os.close(fd)


def _lock_politely(fd: int) -> None:
    """A process that keeps the turn for ever must not stop the others. Claims stay exclusive without it."""
    deadline = time.monotonic() + _TURN_WITHIN_S
    while time.monotonic() < deadline:
        with log.ignoring(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)


def _name(uuid: str) -> str:
    return re.sub(r"[^\w-]", "_", uuid) + ".lock"
