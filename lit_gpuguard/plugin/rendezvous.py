"""What ``SafeDDP``'s ranks settle before their process group exists."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed

from lit_gpuguard.errors import PresetError
from lit_gpuguard.gpu import auto, presets
from lit_gpuguard.plugin.device_guard import DeviceGuardLogic, check_one_rank_per_gpu, identify_gpu
from lit_gpuguard.rank import life, slow
from lit_gpuguard.rank.store import Board, separate_attempts


@contextlib.contextmanager
def joining(strategy: Any) -> Iterator[None]:
    """Encloses the creation of the process group."""
    separate_attempts()
    trainer, name = strategy.lightning_module.trainer, strategy._guard_settings.nccl
    uses_nccl = strategy._get_process_group_backend() == "nccl"
    # Kept until the group exists, which then shares its server.
    open_store = functools.cache(functools.partial(_open_store, strategy))
    if name and presets.is_pending(name):
        chosen = _agree_on_presets(strategy, Board(open_store(), "nccl"), uses_nccl) if name == "auto" else None
        log_folder = life.agent.state.plan.settings.report_dir if life.agent and life.agent.state.plan else None
        presets.apply(name, chosen, log_folder, quiet=strategy.global_rank != 0)
    guards_devices = any(isinstance(callback, DeviceGuardLogic) for callback in trainer.callbacks)
    if guards_devices and uses_nccl and not torch.distributed.is_initialized():
        check_one_rank_per_gpu(Board(open_store(), "gpus"), strategy.global_rank, identify_gpu(strategy.root_device))
    yield
    if life.agent is not None:
        life.agent.update(joined=True)
        life.agent.heartbeat.beat("", trainer.global_step)
        life.note_device()


def _open_store(strategy: Any) -> Any:
    cluster = strategy.cluster_environment
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    timeout = {"timeout": strategy._timeout} if strategy._timeout else {}
    return next(torch.distributed.rendezvous("env://", strategy.global_rank, strategy.world_size, **timeout))[0]


def _agree_on_presets(strategy: Any, board: Board, uses_nccl: bool) -> list[str]:
    """One rank of each node probes that node's GPUs. Every rank then applies what any node needs."""
    if strategy.local_rank == 0:
        try:
            with slow.paused("probing NCCL"):
                answer = auto.choose([device.index for device in strategy.parallel_devices] if uses_nccl else []) or ""
        except PresetError as error:
            board.post("failed", f"On node {strategy.node_rank}: {error}")
            raise
        board.post(f"node/{strategy.node_rank}", answer)
    answers = set()
    for node in range(strategy.num_nodes):
        key, answer = board.wait_for(f"node/{node}", "failed")
        if key == "failed":
            raise PresetError(f"Another rank's probe failed. {answer}")
        answers.add(answer)
    return sorted(answers - {""})
