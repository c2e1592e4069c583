"""Reading the counters of a rank's process tree. ``supervisor.activity`` says what they mean."""

from __future__ import annotations

import os
import re

from lit_gpuguard import leftovers
from lit_gpuguard.diagnosis.evidence import GpuLoad, LockWait, Process, Rank
from lit_gpuguard.gpu import nvml
from lit_gpuguard.supervisor.observation import ProcessUsage, ThreadUsage, Traffic, Usage
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.files import read

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def read_usage(rank: Rank, descendants: set[int], gpu: str | None, traffic: dict[int, Traffic] | None) -> Usage:
    """``traffic`` is that of every socket on the machine."""
    own = {rank.pid, *descendants}
    holders = _lock_holders([rank, *rank.children])
    processes = {pid: _read_process(pid, traffic or {}) for pid in own | holders}
    gpu_load: GpuLoad | None = None
    try:
        if rank.device and not rank.stopped:
            gpu_load = nvml.read_load(gpu, own)
    except nvml.Unavailable as error:
        log.ignored(error)
        return Usage(processes, is_complete=False)
    return Usage(processes, gpu_load, is_complete=traffic is not None and all(map(_may_read, processes)))


def find_lock_wait(pid: int, polled_path: str | None) -> LockWait | None:
    """The file lock that a process waits for, and who holds it."""
    path = os.path.join(procfs.link(f"/proc/{pid}/cwd"), polled_path) if polled_path else None
    for inode in [lock.inode for lock in procfs.locks() if lock.waiting and lock.pid == pid]:
        files = procfs.open_files(pid).items()
        path = next((name for fd, name in files if f"ino:\t{inode}\n" in read(f"/proc/{pid}/fdinfo/{fd}")), path)
    if path is None:
        return None
    holder = procfs.lock_holder(path)
    if holder is None:
        return LockWait(path)
    return LockWait(path, holder, procfs.short_command(holder), leftovers.is_leftover(holder))


def _lock_holders(waiters: list[Process]) -> set[int]:
    """The processes that hold a lock which one of these waits for, with their descendants."""
    holders = {process.lock.holder_pid for process in waiters if process.lock and process.lock.holder_pid}
    return holders | {child.pid for holder in holders for child in procfs.descendants(holder)}


def _may_read(pid: int) -> bool:
    """Linux hides the counters of a process in another user namespace, or of one that has changed its user."""
    stat = procfs.stat(pid)
    return stat is None or stat.state in "ZX" or bool(read(f"/proc/{pid}/io"))


def _read_process(pid: int, traffic: dict[int, Traffic]) -> ProcessUsage:
    threads = {}
    for thread in procfs.numbers_in(f"/proc/{pid}/task"):
        stat = procfs.stat(pid, thread)
        if stat is None:
            continue
        ticks = stat.cpu_ticks + (stat.children_cpu_ticks if thread == pid else 0)
        io_bytes = sum(map(int, re.findall(r"[rw]char: (\d+)", read(f"/proc/{pid}/task/{thread}/io"))))
        threads[thread] = ThreadUsage(stat.name, stat.state, ticks / _TICKS_PER_S, io_bytes)
    inodes = {int(name[8:-1]) for name in procfs.open_files(pid).values() if name.startswith("socket:[")}
    return ProcessUsage(
        procfs.short_command(pid), threads, {inode: traffic[inode] for inode in inodes & traffic.keys()}
    )
