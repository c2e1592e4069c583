"""The user's own processes whose job is gone, whether it was guarded or not, and what each still holds."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from lit_gpuguard.diagnosis.words import duration
from lit_gpuguard.gpu import nvml
from lit_gpuguard.leftovers import orphans, work
from lit_gpuguard.link import ownership
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.files import read
from lit_gpuguard.system.procfs import Identity

ADVICE = "`gpuguard clean` lists what is left of earlier runs, and with --yes ends it."
_OF_GUARDED_JOB = "its guarded job and that job's sentinel have gone"


class Leftover(NamedTuple):
    process: Identity
    command: str
    age_s: float
    evidence: str
    holds: list[str]
    is_working: bool = False
    """It, its worker or its parent still computes or writes. ``clean`` does not end it."""

    def __str__(self) -> str:
        holds = f"It holds {', '.join(self.holds)}." if self.holds else "It holds no GPU, lock or port."
        if self.is_working:
            holds += f" It is still at work, so only `kill {self.process.pid}` ends it."
        return f"process {self.process.pid} ({self.command}), {duration(self.age_s)} old: {self.evidence}. {holds}"


def find() -> list[Leftover]:
    evidence = dict.fromkeys(ownership.leftovers(), _OF_GUARDED_JOB)
    ours = {os.getpid(), *procfs.ancestors(os.getpid())}
    for pid in set(procfs.own_processes()) - ours:
        if reason := orphans.explain(pid):
            evidence.setdefault(Identity.of(pid), reason)
            for child in orphans.list_workers(pid):
                evidence.setdefault(child, f"it works for the leftover process {pid}")
    gpus = _list_gpus() if evidence else []
    pids = {process.pid for process in evidence}
    families = {pid: pids.intersection([pid, *procfs.ancestors(pid)]) for pid in pids}
    working = {relative for pid in work.find_working(pids) for relative in families[pid]}
    return [
        _describe(process, reason, gpus)._replace(is_working=not working.isdisjoint(families[process.pid]))
        for process, reason in sorted(evidence.items())
        if process.alive
    ]


def is_leftover(pid: int) -> bool:
    """It looks at this one process and its parents, and so is cheap."""
    is_own = pid in procfs.own_processes()
    return is_own and any(
        orphans.explain(parent) and (parent == pid or Identity.of(pid) in orphans.list_workers(parent))
        for parent in (pid, *procfs.ancestors(pid))
    )


def _list_gpus() -> list[nvml.Gpu]:
    with log.ignoring(nvml.Unavailable):
        return nvml.list_gpus()
    return []


def _describe(process: Identity, evidence: str, gpus: list[nvml.Gpu]) -> Leftover:
    pid = process.pid
    holds = [
        f"GPU {gpu.index}" + (f" ({user.memory_mib} MiB)" if user.memory_mib else "")
        for gpu in gpus
        for user in gpu.users or ()
        if user.pid == pid
    ]
    files = procfs.open_files(pid).items()
    holds += [f"the lock {path}" for fd, path in files if re.search(r"^lock:", read(f"/proc/{pid}/fdinfo/{fd}"), re.M)]
    ports = {link.laddr.port for link in orphans.list_connections(pid) if link.status == "LISTEN"}
    holds += [f"port {port}" for port in sorted(ports)[:4]]
    return Leftover(process, procfs.name_command(pid), process.age_s, evidence, list(dict.fromkeys(holds)))
