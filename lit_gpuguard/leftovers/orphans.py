"""The proof that a process of an unguarded run has lost its job.

Having no parent proves nothing, since a job under nohup or a scheduler has none either. A process counts only if it
shows that a Python launcher has started it, that launcher is dead, and it is connected to no living job.
"""

from __future__ import annotations

import os
import re
from typing import Any

import psutil

from lit_gpuguard.link import ownership
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.files import read
from lit_gpuguard.system.procfs import Identity

_ADOPTERS = ("systemd", "init", "tini", "docker-init", "dumb-init")
_SPAWNED = re.compile(r"from multiprocessing\.(spawn import spawn_main|forkserver import main)")
_FORKED_WITHOUT_EXEC = 0x40
_SET_BY_LIGHTNING = {"LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_PORT", "PYTORCH_NVML_BASED_CUDA_CHECK"}
"""Importing Lightning sets the last. In a program's first environment, it shows that Lightning has started it."""


def explain(pid: int) -> str | None:
    """The evidence that the process has lost its job, if there is any."""
    stat = procfs.stat(pid)
    if stat is None or stat.state in "ZX" or not _is_adopted(pid, stat) or not _is_python(pid):
        return None
    variables = procfs.environment(pid)
    port = variables.get("MASTER_PORT", "")
    to_master = {link.status for link in list_connections(pid) if link.raddr and str(link.raddr.port) == port}
    if ("ESTABLISHED" in to_master and not _is_held_by_lost_fork(int(port))) or ownership.is_clean_up(Identity.of(pid)):
        return None
    is_detached = stat.session == pid
    if _SPAWNED.search(procfs.command(pid)):
        is_of_training = not is_detached and (_has_torch(pid) or any(lock.pid == pid for lock in procfs.locks()))
        return "multiprocessing has started it, and its parent is dead" if is_of_training else None
    if stat.flags & _FORKED_WITHOUT_EXEC:
        return "it is a forked worker, and its parent is dead" if _is_lost_fork(pid) else None
    rank = variables.get("LOCAL_RANK", "")
    if variables.keys() >= _SET_BY_LIGHTNING and rank != "0" and not is_detached:
        return f"Lightning has started it as local rank {rank}, and the process that did so is dead"
    if rank and to_master & {"CLOSE_WAIT", "ESTABLISHED"} and not _are_all_ranks_alive(variables):
        return f"it is local rank {rank} of a job whose launcher is dead, and whose master has gone"
    return None


def list_workers(pid: int) -> list[Identity]:
    """The forks and ``multiprocessing`` children of a leftover. Any other program of its may be finishing an upload."""

    def is_worker(child: int) -> bool:
        stat = procfs.stat(child)
        is_of_python = bool(stat and stat.flags & _FORKED_WITHOUT_EXEC) or _SPAWNED.search(procfs.command(child))
        return bool(is_of_python) and stat is not None and stat.session != child

    own = filter(is_worker, procfs.children(pid))
    return [found for child in own for found in (Identity.of(child), *list_workers(child))]


def list_connections(pid: int) -> list[Any]:
    with log.ignoring(psutil.Error):
        process = psutil.Process(pid)
        return (getattr(process, "net_connections", None) or process.connections)("tcp")  # renamed in psutil 6
    return []


def _is_adopted(pid: int, stat: procfs.Stat) -> bool:
    """A child begins in its parent's session, and can leave it only for one of its own."""
    parent = procfs.stat(stat.parent)
    if parent is None:
        return False  # it has entered the container from outside
    is_in_other_session = stat.session not in (pid, parent.session)
    if _is_python(stat.parent):
        return is_in_other_session and stat.parent == 1
    return is_in_other_session or stat.parent == 1 or parent.name in _ADOPTERS


def _is_python(pid: int) -> bool:
    return "python" in os.path.basename(procfs.link(f"/proc/{pid}/exe"))


def _has_torch(pid: int) -> bool:
    return "/libtorch" in read(f"/proc/{pid}/maps")


def _is_lost_fork(pid: int) -> bool:
    stat = procfs.stat(pid)
    if stat is None or not stat.flags & _FORKED_WITHOUT_EXEC or stat.session == pid or not _is_adopted(pid, stat):
        return False
    return _has_torch(pid) and _has_lost_parents_pipe(pid)


def _is_held_by_lost_fork(port: int) -> bool:
    """A fork of a dead master keeps its port and its connections open."""
    forks = filter(_is_lost_fork, procfs.own_processes())
    return any(link.status == "LISTEN" and link.laddr.port == port for pid in forks for link in list_connections(pid))


def _has_lost_parents_pipe(pid: int) -> bool:
    """``multiprocessing`` gives each fork a pipe whose other end its parent holds, as do its later siblings.

    A program that forks itself into the background has no such pipe, but may keep its own two ends of a finished
    child's. Those are of two pipes that were made one after the other, the one for reading first.
    """

    def list_pipes(process: int, mode: int) -> set[int]:
        pipes = ((fd, name) for fd, name in procfs.open_files(process).items() if name.startswith("pipe:"))
        return {int(name[6:-1]) for fd, name in pipes if procfs.read_open_flags(process, fd) & os.O_ACCMODE == mode}

    standard_input = procfs.link(f"/proc/{pid}/fd/0")
    reading = {inode for inode in list_pipes(pid, os.O_RDONLY) if f"pipe:[{inode}]" != standard_input}
    only_writing = list_pipes(pid, os.O_WRONLY) - reading  # libuv makes a pipe of its own just after each fork
    reading -= {inode - 1 for inode in only_writing}
    for other in procfs.own_processes():
        stat = procfs.stat(other)
        if stat and (other == pid or not (stat.flags & _FORKED_WITHOUT_EXEC and _is_adopted(other, stat))):
            reading -= list_pipes(other, os.O_WRONLY)
    return bool(reading)


def _are_all_ranks_alive(variables: dict[str, str]) -> bool:
    """They can train on without their launcher."""
    everyones = map(procfs.environment, procfs.own_processes())
    alive = {own.get("LOCAL_RANK") for own in everyones if own.get("MASTER_PORT") == variables["MASTER_PORT"]}
    size = variables.get("LOCAL_WORLD_SIZE") or variables.get("WORLD_SIZE", "")
    return size.isdigit() and len(alive - {None}) >= int(size)
