"""Whether a process that has lost its job still does something, such as writing its share of the results."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection
from typing import NamedTuple

from lit_gpuguard.system import procfs
from lit_gpuguard.system.files import read

_WATCH_FOR_S = 1.0
_LEAST_CPU_TICKS = 0.1 * _WATCH_FOR_S * os.sysconf("SC_CLK_TCK")


class _Counters(NamedTuple):
    """Of the main thread alone. torch's own threads go on polling and logging in a rank that is stuck."""

    io_bytes: int
    cpu_ticks: int
    sleeps: int


def find_working(pids: Collection[int]) -> set[int]:
    before = {pid: _read(pid) for pid in pids}
    time.sleep(_WATCH_FOR_S if pids else 0.0)
    return {pid for pid in pids if _has_worked(pid, before[pid], _read(pid))}


def _has_worked(pid: int, before: _Counters, after: _Counters) -> bool:
    # A rank that waits for its GPU uses a full core too, and never sleeps.
    is_spinning = after.sleeps == before.sleeps and "/libcuda.so" in read(f"/proc/{pid}/maps")
    has_computed = after.cpu_ticks - before.cpu_ticks >= _LEAST_CPU_TICKS and not is_spinning
    return has_computed or after.io_bytes > before.io_bytes


def _read(pid: int) -> _Counters:
    def add_up(pattern: str, file: str) -> int:
        return sum(map(int, re.findall(rf"(?m)^{pattern}:\s+(\d+)", read(f"/proc/{pid}/task/{pid}/{file}"))))

    stat = procfs.stat(pid, pid)
    return _Counters(
        add_up("[rw]char", "io"), stat.cpu_ticks if stat else 0, add_up("voluntary_ctxt_switches", "status")
    )
