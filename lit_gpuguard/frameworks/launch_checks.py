"""Mistakes in how a job is started, found before any of them can make it hang."""

from __future__ import annotations

import os
import socket
from typing import Any

import psutil
import torch

from lit_gpuguard import upstream
from lit_gpuguard.errors import LaunchError
from lit_gpuguard.gpu import visibility
from lit_gpuguard.launchers import torchrun


def check(strategy: Any) -> None:
    devices = strategy.parallel_devices or []
    if not devices:
        raise LaunchError("The Trainer has no device, so it would start no process. Check CUDA_VISIBLE_DEVICES.")
    if devices[0].type == "cuda":
        shares_gpus = upstream.GROUP_BACKEND.of(strategy)() != "nccl"
        check_gpus([device.index or 0 for device in devices], torch.cuda.device_count(), shares_gpus)
    cluster = strategy.cluster_environment
    if type(cluster).__name__ == "SLURMEnvironment":
        check_slurm(len(devices), strategy.num_nodes)
    if type(cluster).__name__ == "LightningEnvironment" and cluster.node_rank() >= strategy.num_nodes:
        name = "NODE_RANK" if "NODE_RANK" in os.environ else "GROUP_RANK"
        raise LaunchError(
            f"{name} is {cluster.node_rank()}, but the job has num_nodes={strategy.num_nodes}, so it would wait for "
            f"ranks that nobody starts. Run `unset {name}`, or set num_nodes."
        )
    hosts_store = strategy.global_rank == 0 and not torchrun.hosts_store()
    if hosts_store and not torch.distributed.is_initialized():
        check_port(int(cluster.main_port))


def check_gpus(indices: list[int], visible: int, may_share: bool = False) -> None:
    visibility.entries()
    if max(indices) >= visible:
        raise LaunchError(
            f"The Trainer wants GPUs {indices}, and only {visible} are visible. "
            f"Lower `devices`, or check CUDA_VISIBLE_DEVICES ({os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')})."
        )
    if len(set(indices)) < len(indices) and not may_share:
        raise LaunchError(f"The Trainer's devices {indices} name a GPU twice, and NCCL needs one GPU for each rank.")


def check_slurm(devices: int, nodes: int) -> None:
    wanted = {"SLURM_NNODES": nodes, "SLURM_NTASKS_PER_NODE": devices, "SLURM_NTASKS": devices * nodes}
    for name, value in wanted.items():
        if (given := os.environ.get(name, "")).isdigit() and int(given) != value:
            raise LaunchError(
                f"{name} is {given}, but Trainer(devices={devices}, num_nodes={nodes}) needs {value}. "
                f"Start it with `srun --nodes={nodes} --ntasks-per-node={devices}`, or change the Trainer."
            )


def check_port(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            holders = {c.pid for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr[1:2] == (port,)}
            if os.getpid() in holders:  # torch shares its own store
                return
            holder = f"process {min(filter(None, holders))}" if any(holders) else "another process"
            raise LaunchError(
                f"The master port {port} cannot be used ({error.strerror}); {holder} may hold it. "
                "Give this job its own MASTER_PORT, and look for leftover ranks with `gpuguard clean`."
            ) from None
