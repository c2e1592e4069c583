"""torchrun, whose agent on each node starts the ranks, and starts them again after a failure or a change of nodes."""

from __future__ import annotations

import os
import socket
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.system import procfs
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap

_RUN_ID = "TORCHELASTIC_RUN_ID"
NODE_VARIABLES = (_RUN_ID, "TORCHELASTIC_RESTART_COUNT", "GROUP_RANK")


def is_worker() -> bool:
    return _RUN_ID in os.environ


def count_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)


def count_allowed_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0)


def hosts_store() -> bool:
    """Whether the agent serves the job's store, and not rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def find_starts() -> list[Start]:
    """The agent names the job, since the run id is the same in a fresh launch.

    The worker's start time numbers the start, since a restart for a node that joins is not counted. See ``_invoke_run``
    in https://github.com/pytorch/pytorch/blob/main/torch/distributed/elastic/agent/server/api.py
    """
    if not is_worker():
        return []
    worker = procfs.Identity.of(os.getpid())
    for ancestor in map(procfs.Identity.of, procfs.ancestors(os.getpid())):
        if _RUN_ID not in procfs.environment(ancestor.pid):
            return [Start(f"torchrun {socket.gethostname()} {ancestor.pid} {ancestor.started}", worker.started)]
        worker = ancestor
    return []


@contained
def separate_attempts() -> None:
    """Give this attempt its own keys in the agent's store, which still holds the addresses of the dead ranks.

    Call before the rendezvous. Each node counts its own restarts, so this acts only where the counts must agree.
    """
    is_static = os.environ.get("GROUP_WORLD_SIZE") == "1" or os.environ.get(_RUN_ID) == "none"
    if is_static and hosts_store() and count_restarts():
        wrap(sys.modules[upstream.CREATE_STORE.owner], upstream.CREATE_STORE.name, _with_prefix_of_attempt)


def _with_prefix_of_attempt(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return sys.modules["torch.distributed"].PrefixStore(f"attempt-{count_restarts()}", create(*args, **kwargs))
