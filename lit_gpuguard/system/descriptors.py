"""File descriptors that the guard keeps for the life of a process."""

import contextlib
import ctypes
import fcntl
import os
from collections.abc import Iterator

_CLOSE_ON_EXEC = 1


def move_above_stdio(fd: int) -> int:
    """Move a descriptor out of the place of a closed standard stream, where stray output would land in it."""
    if fd > 2:
        return fd
    lifted = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return lifted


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
    return move_above_stdio(fd)
