"""The line of jobs that wait for GPUs. There is no daemon: each job keeps a locked file in the folder of claims.

A ticket counts while its lock is held and its job is awake. A job that has its GPUs keeps the ticket, as its name.
Any user may have written one, so it is read as untrusted text, and decides nothing but the order.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import stat
import time
from typing import NamedTuple

from lit_gpuguard.gpu import claim_locks
from lit_gpuguard.system import codec, log, procfs
from lit_gpuguard.system.descriptors import move_aside

_FILE_NAME = re.compile(r"ticket-\d{20}-\w+")
_LARGEST_BYTES = 16 << 10
_LONGEST_NAME = 120
_ASLEEP_AFTER_S = 15.0
"""For a waiter whose state cannot be seen, as in a paused container."""


class Entry(NamedTuple):
    name: str
    wanted: int
    gpus: list[str]
    """Those that it would take, or has taken."""
    is_waiting: bool = True
    pid: int = 0
    file_name: str = ""


class Ticket:
    """This process's own. Make it while holding the turn, so that no later job misses it."""

    def __init__(self, entry: Entry) -> None:
        self.file_name = f"ticket-{time.clock_gettime_ns(time.CLOCK_BOOTTIME):020}-{os.urandom(4).hex()}"
        self._path = os.path.join(claim_locks.FOLDER, self.file_name)
        self._fd = move_aside(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o644))
        os.fchmod(self._fd, 0o644)  # whatever the umask
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        self.write(entry)

    def write(self, entry: Entry) -> None:
        """It also shows that the job is awake."""
        text = json.dumps(codec.encode(entry)).encode()
        with log.ignoring(OSError):  # a full disk costs the place in line, and no more
            os.pwrite(self._fd, text, 0)
            os.ftruncate(self._fd, len(text))

    def discard(self) -> None:
        with log.ignoring(OSError):
            os.unlink(self._path)
        os.close(self._fd)


def read_all(before: Ticket | None = None) -> list[Entry]:
    """The tickets that count, in their order of arrival."""
    entries = []
    with log.ignoring(OSError):
        for file_name in sorted(filter(_FILE_NAME.fullmatch, os.listdir(claim_locks.FOLDER))):
            if before is not None and file_name == before.file_name:
                continue
            with log.ignoring(OSError, ValueError, TypeError, KeyError, RecursionError):
                entry = _read(os.path.join(claim_locks.FOLDER, file_name))
                if entry and (before is None or not entry.is_waiting or file_name < before.file_name):
                    entries.append(entry)
    return entries


def _read(path: str) -> Entry | None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        facts = os.fstat(file.fileno())
        age_s = time.time() - facts.st_mtime
        if not stat.S_ISREG(facts.st_mode):
            return None
        with log.ignoring(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if facts.st_size:  # an empty one may be just about to be locked
                with log.ignoring(OSError):  # it is another user's
                    os.unlink(path)
            return None
        entry = codec.decode(Entry, json.loads(file.read(_LARGEST_BYTES)))
    pid = procfs.lock_holder(path) or 0
    process = procfs.stat(pid)
    is_asleep = age_s > _ASLEEP_AFTER_S or (process is not None and process.state in "Tt")
    name = "".join(filter(str.isprintable, entry.name))[:_LONGEST_NAME]
    return (
        None if entry.is_waiting and is_asleep else entry._replace(name=name, pid=pid, file_name=os.path.basename(path))
    )
