"""The files that a process has open. Only ``/proc`` is read, since asking a dead file server would never return."""

from __future__ import annotations

import os
import re

from lit_gpuguard.system import procfs
from lit_gpuguard.system.procfs import read_open_flags

_NO_FILE = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|.* \(deleted\)$")
_LOG_OR_LOCK = re.compile(r"\.(log|wandb)$|\.tfevents\.|(?<![a-z])lock$")


def list_files(pid: int) -> dict[int, str]:
    """By descriptor, the paths of files and folders. Pipes, sockets and devices are left out."""
    return {fd: path for fd, path in procfs.open_files(pid).items() if path[:1] == "/" and not _NO_FILE.match(path)}


def list_writable(pid: int) -> dict[int, str]:
    return {fd: path for fd, path in list_files(pid).items() if read_open_flags(pid, fd) & os.O_ACCMODE}


def list_outputs(pid: int) -> set[str]:
    """The files that are whole only once they are closed. A log is whole after each line, and a lock holds nothing."""
    files = list_writable(pid).items()
    return {path for fd, path in files if not (read_open_flags(pid, fd) & os.O_APPEND or _LOG_OR_LOCK.search(path))}
