"""File descriptors that the guard keeps for the life of a process."""

import contextlib
import ctypes
import fcntl
import os
import resource
from collections.abc import Iterator

from lit_gpuguard.system import log

_CLOSE_ON_EXEC = 1
_FIRST_NUMBER = 768
_inodes: dict[int, int] = {}


def move_aside(fd: int) -> int:
    """Give a descriptor a high number.

    A script may close its standard streams, or all of its descriptors. The files that it opens next get the lowest free
    numbers, and neither side must write into the other's.
    """
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(_FIRST_NUMBER, allowed * 3 // 4))
    os.close(fd)
    _inodes[moved] = os.fstat(moved).st_ino
    return moved


def is_own(fd: int) -> bool:
    """Whether the descriptor is still the one that ``move_aside`` has returned."""
    with log.ignoring(OSError):
        return os.fstat(fd).st_ino == _inodes.get(fd)
    return False


def close_own(fd: int) -> None:
    if is_own(fd):
        os.close(fd)


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """Drop what native code prints, for a moment."""
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        inheritable = os.get_inheritable(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2, inheritable)


def anonymous_file(name: str) -> int:
    """A file that needs no folder and leaves nothing behind. Its name shows in ``/proc/PID/fd``."""
    # Not os.memfd_create, which conda's Python lacks since it is built for an old C library.
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return move_aside(fd)
