"""Which start of its job a process belongs to. Three engines restart jobs: ``gpuguard run``, torchrun and SLURM."""

from __future__ import annotations

import json
import os
import socket

from lit_gpuguard.diagnosis.verdict import Attempt
from lit_gpuguard.system import codec, procfs

_VARIABLE = "_GPUGUARD_ATTEMPT"


def as_environment(attempt: Attempt) -> dict[str, str]:
    return {_VARIABLE: json.dumps(codec.encode(attempt))}


def of_wrapper() -> Attempt | None:
    text = os.environ.get(_VARIABLE)
    return codec.decode(Attempt, json.loads(text)) if text else None


def count_restarts() -> dict[str, int]:
    """For each engine above this process, a name that only this job has, and how often it has restarted the job."""
    found = {}
    if attempt := of_wrapper():
        found[attempt.job] = attempt.restarts
    if agent := _find_torchrun():
        # Its run id is "none" by default, and the same in a fresh launch otherwise.
        name = f"torchrun {socket.gethostname()} {agent.pid} {agent.started}"
        found[name] = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"slurm {os.environ.get('SLURM_CLUSTER_NAME')} {job}"] = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    return found


def _find_torchrun() -> procfs.Identity | None:
    """Its agent is the nearest ancestor without the variables that it gives to the ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agents = (pid for pid in procfs.ancestors(os.getpid()) if "TORCHELASTIC_RUN_ID" not in procfs.environment(pid))
    return next(map(procfs.Identity.of, agents), None)
