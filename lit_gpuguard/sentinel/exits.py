"""How a process ended, for a watcher that is not its parent."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import struct
from collections import deque

from lit_gpuguard.diagnosis.evidence import Exit
from lit_gpuguard.system import cgroup, log, procfs
from lit_gpuguard.system.awake_clock import AwakeClock
from lit_gpuguard.system.procfs import Identity

_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_DIES_WITHIN_S = 30.0
"""A large process takes many seconds to give its memory back, and only then is it seen to be dead."""


class OomCounter:
    """Counts the kernel's kills for lack of memory, in the cgroup that the sentinel shares with the ranks."""

    def __init__(self, clock: AwakeClock) -> None:
        self._clock = clock
        self._counts: deque[tuple[float, int]] = deque()

    def read(self) -> None:
        now, count = self._clock.now(), cgroup.count_oom_kills(os.getpid())
        if count is not None:
            self._counts.append((now, count))
        while len(self._counts) > 1 and self._counts[1][0] < now - _DIES_WITHIN_S:
            self._counts.popleft()

    def has_risen(self) -> bool:
        self.read()
        return bool(self._counts) and self._counts[-1][1] > self._counts[0][1]


def open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable at the process's death. Not every build of Python has ``os.pidfd_open``."""
    fd = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None


def read_exit(process: Identity, pidfd: int | None) -> Exit | None:
    """How the process ended, or ``None`` while it lives."""
    stat = process.stat
    if stat is not None and stat.state not in "ZX":
        return None
    wait_status = stat.wait_status if stat and not procfs.is_emulated() else _status_after_reaping(pidfd)
    if wait_status is None:
        return Exit()
    if not os.WIFSIGNALED(wait_status):
        return Exit(status=os.WEXITSTATUS(wait_status))
    number = os.WTERMSIG(wait_status)
    return Exit(signal=next((known.name for known in signal.Signals if known == number), f"signal {number}"))


def _status_after_reaping(pidfd: int | None) -> int | None:
    """The wait status of a process that its parent has reaped. Linux keeps it for a pidfd from 6.15."""
    if pidfd is None:
        return None
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
    except OSError as error:
        log.ignored(error)
        return None
    mask, status = struct.unpack("Q52xi", info)
    return status if mask & _PIDFD_INFO_EXIT else None
