"""Ending a job so that nothing of it is left. Only processes that are provably the job's are ever signalled."""

from __future__ import annotations

import os
import signal
from collections.abc import Container, Iterable
from typing import NamedTuple

from lit_gpuguard.gpu import nvml
from lit_gpuguard.link import messages, ownership
from lit_gpuguard.link.signals import EXIT_SIGNAL
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import TrackedProcess
from lit_gpuguard.system import open_files, procfs
from lit_gpuguard.system.procfs import Identity

_QUIT_WITHIN_S = 1.0
_FINALIZED_WITHIN_S = 10.0
_REAPED_WITHIN_S = 0.5
_DEAD_WITHIN_S = 2.0


class ChildProcesses(NamedTuple):
    """The living processes that the ranks have started."""

    own: list[Identity]
    departed: list[Identity]
    """They are not ended with the job: a tmux server, a detached upload, or a copy that is under way."""


def terminate(table: ProcessTable, culprits: Container[int], spares_last_s: float) -> None:
    """End the ranks and their child processes. The rank that started the others goes last: its status is the job's."""
    ranks = [rank for rank in table.living if not rank.state.notebook]
    leaders = [rank for rank in ranks if table.has_launched_others(rank)]
    followers = [rank for rank in ranks if rank not in leaders]
    _kill(table, child_processes(table, spares_last_s).own)
    # torch's ProcessContext.join raises the exception of the rank that it finds dead first.
    raisers = [rank for rank in followers if rank.state.rank in culprits and rank.failure]
    if table.launcher and raisers:
        _quit(table, raisers)
        table.wait_until(lambda: any(rank.identity.stat is None for rank in raisers), _REAPED_WITHIN_S)
    for group in (followers, leaders):
        _quit(table, group)
        _kill(table, child_processes(table, spares_last_s).own)


def child_processes(table: ProcessTable, spares_last_s: float = 0.0) -> ChildProcesses:
    """A process has left the job if it is in no rank's session or cgroup, unless it holds one of the job's GPUs.

    A job that a rank submits to SLURM has both of its own.
    """
    ranks = table.ranks.values()
    sessions = {rank.identity.session or rank.state.session for rank in ranks}
    cgroups = set(map(procfs.cgroups, (os.getpid(), *(rank.pid for rank in table.living))))
    cgroups |= {rank.cgroups for rank in ranks if rank.cgroups}
    workers = {process.identity for process in table.subprocesses}
    found = {p for p in _started_by_ranks(table) if p in workers or not 0 <= p.age_s < spares_last_s}
    of_clean_up = set(filter(ownership.is_clean_up, found - workers))
    departed = {p for p in found if p.session not in sessions or procfs.cgroups(p.pid) not in cgroups}
    departed |= _find_unfinished_work(table, found - workers)
    if departed:
        on_gpus = {user.pid for rank in ranks if rank.state.device for user in nvml.list_users(rank.state.gpu_uuid)}
        departed = {process for process in departed if process.pid not in on_gpus}
    departed |= of_clean_up
    # W&B's service ends with its rank.
    named = [process for process in departed if (stat := process.stat) and not stat.name.startswith("wandb-")]
    return ChildProcesses(sorted(found - departed), sorted(process for process in named if process.alive))


def is_build(process: Identity) -> bool:
    """A compiler that is left running would race with the next run's."""
    return any(procfs.short_command(pid) == "ninja" for pid in (process.pid, *procfs.ancestors(process.pid)))


def _find_unfinished_work(table: ProcessTable, programs: set[Identity]) -> set[Identity]:
    """The programs that are at work, or have a file of their own open as an upload has, with the shells around them."""
    if table.programs_at_work is not None:
        table.programs_at_work |= set(filter(_is_at_work, programs))
    shared = {path for rank in table.ranks.values() for path in (*rank.state.lasting_files, *rank.inherited_files)}
    by_pid = {process.pid: process for process in programs}
    found = set()
    for process in programs:
        files = set(open_files.list_files(process.pid).values()) - shared
        has_work = files or process in (table.programs_at_work or ())
        if has_work and not ownership.is_fork(process) and not is_build(process):
            outermost = [process, *(by_pid[pid] for pid in procfs.ancestors(process.pid) if pid in by_pid)][-1]
            found |= {outermost, *procfs.descendants(outermost.pid)}
    return found & programs


def _is_at_work(process: Identity) -> bool:
    """A shell that is still there has further commands to run."""
    stat = process.stat
    return stat is not None and (stat.state in "RD" or stat.name in ("sh", "bash", "dash"))


def _started_by_ranks(table: ProcessTable) -> set[Identity]:
    table.refresh_descendants()
    ranks = list(table.ranks.values())
    found = {process for rank in ranks for process in rank.descendants}
    found |= {process.identity for rank in ranks for process in table.subprocesses_of(rank)}
    # An earlier run with the same rendezvous had the same key, and may have left something running on purpose.
    # Once the next launch has taken the key over, a tag with that key may be of its processes too.
    start_times = [identity.started for identity in (Identity.of(os.getpid()), *(rank.identity for rank in ranks))]
    began = min(started for started in start_times if started >= 0)
    for process, tag in ownership.tagged_processes().items():
        # The tag is for orphans. Any other process may be a rank of the next launch that has yet to register.
        is_orphan = tag.job_id.main.pid not in (process.pid, *procfs.ancestors(process.pid))
        if is_orphan and tag.job_id.key == table.key and process.started >= began and not table.has_made_way:
            found.add(process)
    spared = {os.getpid(), *(rank.pid for rank in ranks), *(p.pid for p in table.connected if p.state.notebook)}
    return {process for process in found if process.alive and process.pid not in spared}


def _quit(table: ProcessTable, ranks: list[TrackedProcess]) -> None:
    """Have each rank exit with the guard's status if it can answer, and kill it if not."""
    can_answer = [rank for rank in ranks if rank.state.has_unwound or not (rank.owes_stacks or rank.sample.is_stopped)]
    told = [rank for rank in can_answer if rank.send(messages.Quit())]
    allowed_s = _FINALIZED_WITHIN_S if any(rank.state.has_unwound for rank in told) else _QUIT_WITHIN_S
    table.wait_until(lambda: not any(rank.identity.alive for rank in told), allowed_s)
    _kill(table, [rank.identity for rank in ranks])


def _kill(table: ProcessTable, processes: Iterable[Identity]) -> None:
    processes = list(processes)
    for process in processes:
        if process.pid == 1:  # a container's first process ignores SIGKILL from inside
            process.send(signal.SIGCONT)
            process.send(EXIT_SIGNAL)
        else:
            process.send(signal.SIGKILL)
    table.wait_until(lambda: not any(process.alive for process in processes), _DEAD_WITHIN_S)
