"""Which job a process belongs to, and reaching that job's sentinel."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

from lit_gpuguard.diagnosis.evidence import Group
from lit_gpuguard.launchers import slurm, torchrun, wrapper
from lit_gpuguard.link import channel, journal
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.messages import JobSpec, StoreAddress
from lit_gpuguard.link.ownership import VARIABLE, JobId
from lit_gpuguard.settings import CLAIM_VARIABLE, Settings
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.children import python_running
from lit_gpuguard.system.procfs import Identity
from lit_gpuguard.system.terminal import in_notebook

WRAPPER_VARIABLE = "_GPUGUARD_RUN"
"""Holds the key at which ``gpuguard run`` listens, in each process of its command."""
WATCHER_VARIABLE = "_GPUGUARD_WATCHES_RUN"
"""Holds that key in a sentinel, so that the wrapper does not end the sentinel with the command."""
# With the rendezvous address, these tell apart the jobs, attempts and nodes that may share a machine.
_NODE_VARIABLES = (*torchrun.NODE_VARIABLES, *slurm.NODE_VARIABLES)


def new_job() -> JobId:
    """The id for a process that runs alone, or starts the other ranks itself."""
    return JobId(f"job-{os.urandom(8).hex()}", Identity.of(os.getpid()))


def shared_job(spec: JobSpec, store_file: str = "") -> JobId:
    """The id for ranks that something else started: all those of one node and container arrive at the same key."""
    if spec.world_size == 1:
        return new_job()
    facts = [
        spec.store or store_file or spec.owner_pid,
        spec.world_size,
        spec.local_ranks,
        *map(os.environ.get, _NODE_VARIABLES),
    ]
    key = f"job-{_digest(repr(facts))}_{_digest(procfs.name_namespaces())}"
    return JobId(key, Identity.of(spec.owner_pid or os.getpid()))


def make_spec(
    settings: Settings, world_size: int, local_ranks: Sequence[int] | None, store: tuple[str, int] | None = None
) -> JobSpec:
    tasks = slurm.list_node_tasks()
    if len(tasks) == len(local_ranks or ()) > 1:
        local_ranks = tasks
    under_torchrun = torchrun.is_worker() and world_size > 1
    return JobSpec(
        settings=settings,
        world_size=world_size,
        local_ranks=tuple(local_ranks) if local_ranks else None,
        store=StoreAddress(*store) if store else None,
        owner_pid=_find_owner(under_torchrun) if world_size > 1 else None,
        under_torchrun=under_torchrun,
        under_slurm=slurm.is_task() and not under_torchrun,
        from_notebook=in_notebook(),
        wrapper=os.environ.get(WRAPPER_VARIABLE),
        attempt=next(reversed(wrapper.find_attempts()), None),
        under_threestudio="lit_gpuguard.frameworks.threestudio.attach" in sys.modules,
    )


def with_group(spec: JobSpec, backend: str, timeout: timedelta | None) -> JobSpec:
    seconds = timeout.total_seconds() if timeout else None
    return spec._replace(group=Group(tuple(range(spec.world_size)), "nccl" if "nccl" in backend else "gloo", seconds))


def reach_sentinel(job_id: JobId) -> Channel:
    """Connect to the job's sentinel. Whoever binds its address first starts it, and nobody waits for that."""
    journal.note_registration()
    for _ in range(100):
        connection = channel.connect(job_id.key)
        if connection is not None:
            return connection
        listener = channel.listen(job_id.key)
        if listener is not None:
            with listener:
                connection = channel.connect(job_id.key)
                if connection is not None:
                    _start_sentinel(job_id.key, listener.fileno())
                    return connection
        time.sleep(0.01)  # another rank has bound the address and is about to listen
    raise OSError("another user's process holds the sentinel's address")


def tell_other_nodes_of_lost_guard(spec: JobSpec, node_id: str) -> None:
    """Say in the job's store that this node is unguarded. The others would take its silence for a cut link."""
    if spec.store is None or len(spec.local_ranks or ()) == spec.world_size:
        return
    with log.ignoring(RuntimeError, OSError):
        store = sys.modules["torch.distributed"].TCPStore(*spec.store, timeout=timedelta(seconds=5))
        store.set(spec.store.unguarded(node_id), "1")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _find_owner(under_torchrun: bool) -> int | None:
    """The process that started this rank and waits for it."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    if parent is not None:
        return parent.pid
    return os.getppid() if under_torchrun else None


def _has_stderr() -> bool:
    """Whether standard error is open. If it was closed, descriptor 2 may by now be some file of the program's."""
    with log.ignoring(OSError):
        return os.get_inheritable(2)
    return False


def _start_sentinel(key: str, listener: int) -> None:
    """Start it through a shell that exits at once. It is then no child, for a script to wait for or to end."""
    environment = {name: value for name, value in os.environ.items() if name not in (VARIABLE, CLAIM_VARIABLE)}
    environment[WATCHER_VARIABLE] = environment.pop(WRAPPER_VARIABLE, "")
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *python_running("lit_gpuguard.sentinel.main"), key, str(listener)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if _has_stderr() else subprocess.DEVNULL,
        pass_fds=[listener],
        cwd="/",
        env=environment,
        start_new_session=True,  # out of reach of Ctrl-C, Ctrl-Z, and a launcher's signal to a rank's group
    )
