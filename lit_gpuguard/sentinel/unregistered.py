"""Finding the processes of ranks that never registered, among the children of whatever started the others."""

from __future__ import annotations

import os

from lit_gpuguard.launchers import slurm
from lit_gpuguard.link import journal
from lit_gpuguard.link.messages import JobSpec, State
from lit_gpuguard.sentinel import exits
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import Role, TrackedProcess
from lit_gpuguard.system import procfs
from lit_gpuguard.system.procfs import Identity


def find_unregistered_ranks(table: ProcessTable, spec: JobSpec) -> None:
    missing = table.unregistered.intersection(spec.local_ranks or range(spec.world_size))
    if not missing:
        return
    found = _by_order_of_start(table, spec) | _by_environment(table, spec)
    for rank in missing:
        known = table.ranks.pop(rank, None)
        if known and (not known.alive or known.identity == found.get(rank)):
            process = known
        elif rank in found:
            process = TrackedProcess(found[rank], Role.UNREGISTERED_RANK, table.clock)
            process.ancestors = procfs.ancestors(process.pid)
        else:
            continue
        ended = exits.read_exit(process.identity, None)
        if ended and ended.is_failure and process.alive:
            process.hear(State(failure=journal.find_failure(process.pid)))
            process.notice_exit()
        if not (ended and process.alive):  # one that has exited cleanly perhaps never was a rank
            table.ranks[rank] = process


def _by_environment(table: ProcessTable, spec: JobSpec) -> dict[int, Identity]:
    """The ranks that torchrun, SLURM or Lightning's own launcher started. Their variables give their numbers."""
    registered = {process.pid for process in table.registered.values()}
    starters = registered | {spec.owner_pid}
    if slurm.is_task():
        starters |= {process.ancestors[0] for process in table.registered.values()}
    found = {}
    for pid in (child for starter in starters if starter for child in procfs.children(starter)):
        environment = procfs.environment(pid)
        local = environment.get("LOCAL_RANK", "")
        # torchrun's RANK is always right, while its --virtual-local-rank makes every LOCAL_RANK 0.
        if not spec.under_torchrun and spec.local_ranks and local.isdigit() and int(local) < len(spec.local_ranks):
            number = str(spec.local_ranks[int(local)])
        else:
            number = environment.get("RANK") or environment.get("SLURM_PROCID", "")
        is_same_step = environment.get("SLURM_STEP_ID") == os.environ.get("SLURM_STEP_ID")
        if number.isdigit() and pid not in registered and is_same_step:
            found[int(number)] = Identity.of(pid)
    return found


def _by_order_of_start(table: ProcessTable, spec: JobSpec) -> dict[int, Identity]:
    """The ranks that ``multiprocessing`` started. The guess stands only if it fits every rank that has registered."""
    if spec.owner_pid is None or spec.under_torchrun or not table.registered:
        return {}
    ranks = spec.local_ranks or range(spec.world_size)
    pids = [pid for pid in procfs.children(spec.owner_pid) if "resource_tracker" not in procfs.command(pid)]
    children = sorted((Identity.of(pid) for pid in pids if pid != os.getpid()), key=lambda p: (p.started, p.pid))
    if len(children) < len(ranks):
        return {}
    guess = dict(zip(ranks, children[-len(ranks) :]))
    return guess if all(guess.get(rank) == process.identity for rank, process in table.registered.items()) else {}
