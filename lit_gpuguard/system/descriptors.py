"""File descriptors that the guard keeps for the life of a process."""

import fcntl
import os
import tempfile


def lift(fd: int) -> int:
    """Move a descriptor out of the place of a closed standard stream, where stray output would land in it."""
    if fd > 2:
        return fd
    lifted = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return lifted


def anonymous_file(name: str) -> int:
    """A file that needs no folder and leaves nothing behind. Its name shows in ``/proc/PID/fd``."""
    if hasattr(os, "memfd_create"):
        return lift(os.memfd_create(name))
    fd, path = tempfile.mkstemp(prefix=f"{name}.")  # Python built for an old C library
    os.unlink(path)
    return lift(fd)
