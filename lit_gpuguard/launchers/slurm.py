"""SLURM, which restarts a job by requeueing it. The whole batch script then runs again, perhaps on other nodes."""

from __future__ import annotations

import os

from lit_gpuguard.launchers.start import Start

NODE_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID")


def is_in_job() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def is_task() -> bool:
    return "SLURM_PROCID" in os.environ


def list_node_tasks() -> list[int]:
    """The ranks of this node. SLURM may deal them out in turns."""
    return [int(task) for task in os.environ.get("SLURM_GTIDS", "").split(",") if task]


def find_starts() -> list[Start]:
    if not is_in_job():
        return []
    job = f"slurm {os.environ.get('SLURM_CLUSTER_NAME')} {os.environ['SLURM_JOB_ID']}"
    return [Start(job, int(os.environ.get("SLURM_RESTART_COUNT") or 0))]
