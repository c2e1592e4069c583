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
from lit_gpuguard.link import channel
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.marks import VARIABLE, Mark
from lit_gpuguard.link.messages import Plan, Store
from lit_gpuguard.settings import Settings
from lit_gpuguard.system.children import python_running
from lit_gpuguard.system.procfs import Identity
from lit_gpuguard.system.terminal import in_notebook

WRAPPER_VARIABLE = "_GPUGUARD_RUN"
WATCHER_VARIABLE = "_GPUGUARD_WATCHES_RUN"
"""What the former is called in a sentinel, which is not one of the command's processes."""
# With the rendezvous address, these tell apart the jobs, attempts and nodes that may share a machine.
_NODE_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "GROUP_RANK"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID"),
)


def new_job() -> Mark:
    """For a process that runs alone, or starts the other ranks itself."""
    return Mark(f"job-{os.urandom(8).hex()}", Identity.of(os.getpid()))


def shared_job(plan: Plan, store_file: str = "") -> Mark:
    """For ranks that something else started: all those of one node arrive at the same key."""
    if plan.world_size == 1:
        return new_job()
    facts = [
        plan.store or store_file or plan.owner_pid,
        plan.world_size,
        plan.local_ranks,
        *map(os.environ.get, _NODE_VARIABLES),
    ]
    key = f"job-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    return Mark(key, Identity.of(plan.owner_pid or os.getpid()))


def make_plan(
    settings: Settings, world_size: int, local_ranks: Sequence[int] | None, store: tuple[str, int] | None = None
) -> Plan:
    if len(tasks := os.environ.get("SLURM_GTIDS", "").split(",")) == len(local_ranks or ()) > 1:
        local_ranks = [int(task) for task in tasks]  # SLURM may deal the ranks out in turns
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and world_size > 1
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing and world_size > 1 else None
    return Plan(
        settings=settings,
        world_size=world_size,
        local_ranks=tuple(local_ranks) if local_ranks else None,
        store=Store(*store) if store else None,
        owner_pid=parent.pid if parent else os.getppid() if under_torchrun else None,
        restartable=under_torchrun,
        from_notebook=in_notebook(),
        wrapper=os.environ.get(WRAPPER_VARIABLE),
    )


def with_group(plan: Plan, backend: str, timeout: timedelta | None) -> Plan:
    seconds = timeout.total_seconds() if timeout else None
    return plan._replace(group=Group(tuple(range(plan.world_size)), "nccl" if "nccl" in backend else "gloo", seconds))


def reach_sentinel(key: str) -> tuple[Channel, subprocess.Popen[bytes] | None]:
    """Connect to the job's sentinel. Whoever binds its address first starts it, and nobody waits for that."""
    for _ in range(100):
        if connected := channel.connect(key):
            return connected, None
        if listener := channel.listen(key):
            with listener:
                if connected := channel.connect(key):
                    return connected, _start_sentinel(key, listener.fileno())
        time.sleep(0.01)  # another rank has bound the address and is about to listen
    raise OSError("another user's process holds the sentinel's address")


def tell_nodes_of_lost_sentinel(store: Store) -> None:
    """Without this, the other nodes would take this one's silence for a cut link."""
    sys.modules["torch.distributed"].TCPStore(store.host, store.port).set(store.key("unguarded"), "1")


def _has_stderr() -> bool:
    """If standard error was closed, descriptor 2 may by now be some file of the program's."""
    try:
        return os.get_inheritable(2)
    except OSError:
        return False


def _start_sentinel(key: str, listener: int) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    environment[WATCHER_VARIABLE] = environment.pop(WRAPPER_VARIABLE, "")
    return subprocess.Popen(
        [*python_running("lit_gpuguard.sentinel.main"), key, str(listener)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if _has_stderr() else subprocess.DEVNULL,
        pass_fds=[listener],
        cwd="/",  # or a script's own random.py would hide the standard library's
        env=environment,
        start_new_session=True,  # out of reach of Ctrl-C, Ctrl-Z, and a launcher's signal to a rank's group
    )
