"""torch's own ``lock`` file in a build folder, and whether anyone is behind it.

Through torch 2.13 the file's existence is the lock, and its owner keeps it open. From 2.14 it is a kernel lock, and
the file stays after the build.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time
from enum import Enum
from pathlib import Path

import psutil

from lit_gpuguard.diagnosis.words import duration
from lit_gpuguard.errors import BuildLockError
from lit_gpuguard.jit.reminder import Reminder
from lit_gpuguard.system import log, procfs

UNJUDGED_WAIT_S = 600.0
"""How long a folder may stay unchanged under a lock whose owner cannot be seen."""
_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "fuse", "9p", "virtiofs", "wekafs", "panfs")


class Owner(Enum):
    NONE = "there is no lock"
    ALIVE = "alive"
    DEAD = "dead"
    UNKNOWN = "perhaps on another host"


def judge(folder: Path) -> Owner:
    path = folder / "lock"
    try:
        before = path.stat()
        shared = is_shared(folder)
        is_open = None if shared else _is_open_anywhere(path)
        if is_open or (is_open is None and opener(path)):
            return Owner.ALIVE
        if path.stat().st_ctime_ns != before.st_ctime_ns:  # released and taken again meanwhile
            return Owner.ALIVE
    except FileNotFoundError as error:
        log.ignored(error)
        return Owner.NONE
    # Root in a container gets no lease on another user's file, and does not see that user's processes either.
    sees_all_openers = is_open is not None or (not shared and os.geteuid() == before.st_uid)
    return Owner.DEAD if sees_all_openers else Owner.UNKNOWN


def wait_for_unguarded_builder(folder: Path, file_is_lock: bool, last_builder_died: bool = False) -> Owner:
    """Return ``NONE`` or ``DEAD``, once nobody is building."""
    path, reminder = folder / "lock", Reminder(first_after_s=0.0)
    while (owner := judge(folder)) not in (Owner.NONE, Owner.DEAD):
        if owner is Owner.ALIVE:
            reminder.say(f"waiting for process {opener(path) or '(unseen)'}, which builds {folder.name} unguarded")
        elif last_builder_died or not file_is_lock:
            return Owner.DEAD
        elif (unchanged_s := _unchanged_s(folder)) < UNJUDGED_WAIT_S:
            reminder.say(f"waiting for the lock {path}, whose owner may be on another host")
        else:
            raise BuildLockError(
                f"The owner of {path} cannot be seen from this machine, and nothing in that folder has changed for "
                f"{duration(unchanged_s)}. If no other host is building there, delete that file."
            )
        time.sleep(0.2)
    return owner


def is_shared(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_SHARED)


def opener(path: Path) -> int | None:
    return next((pid for pid in procfs.numbers_in("/proc") if str(path) in procfs.open_files(pid).values()), None)


def _is_open_anywhere(path: Path) -> bool | None:
    """The kernel grants a write lease only on a file that nobody has open, in any container. ``None``: it won't say."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (PermissionError, BlockingIOError) as error:
        log.ignored(error)
        return None
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # the default signal for a broken lease would kill us
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    finally:
        os.close(fd)
    return False


def _unchanged_s(folder: Path) -> float:
    changes = []
    for entry in folder.glob("*"):
        with log.ignoring(OSError):
            changes.append(entry.stat().st_mtime)
    return abs(time.time() - max(changes, default=time.time()))
