"""What ``SafeDDP``'s ranks settle before their process group exists."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Callable

import torch.distributed

from lit_gpuguard import upstream
from lit_gpuguard.api.device_guard import DeviceGuardLogic, check_one_rank_per_gpu, identify_gpu
from lit_gpuguard.errors import DeviceError, GPUGuardError, PresetError
from lit_gpuguard.gpu import auto, presets
from lit_gpuguard.launchers.torchrun import separate_attempts
from lit_gpuguard.rank import slow
from lit_gpuguard.rank.session import session
from lit_gpuguard.rank.store_scope import StoreScope
from lit_gpuguard.system import boundary


def join(strategy: Any, make_group: Callable[[], None]) -> None:
    boundary.around(functools.partial(_join_guarded, strategy), make_group)


def _join_guarded(strategy: Any, make_group: Callable[[], None]) -> None:
    separate_attempts()
    trainer = strategy.lightning_module.trainer if hasattr(strategy, "lightning_module") else None  # Fabric has none
    name = strategy._guard_settings.nccl
    uses_nccl = upstream.GROUP_BACKEND.of(strategy)() == "nccl"
    if uses_nccl:
        presets.avoid_known_failures()
    cluster, rank, size = strategy.cluster_environment, strategy.global_rank, strategy.world_size
    timeout = upstream.STRATEGY_TIMEOUT.of(strategy)
    store = functools.cache(lambda: open_store(cluster.main_address, cluster.main_port, rank, size, timeout))
    if name and presets.is_pending(name):
        chosen = None
        if name == "auto":
            gpus = [device.index for device in strategy.parallel_devices] if uses_nccl else []
            with store_errors_as(PresetError):
                chosen = agree_on_presets(store(), strategy.node_rank, size, gpus)
        presets.apply(name, chosen, session.spec.settings.report_dir if session.spec else None, quiet=rank != 0)
    guards_devices = trainer and any(isinstance(callback, DeviceGuardLogic) for callback in trainer.callbacks)
    if guards_devices and uses_nccl and not torch.distributed.is_initialized():
        gpu = identify_gpu(strategy.root_device)
        with store_errors_as(DeviceError):
            check_one_rank_per_gpu(StoreScope(store(), "gpus"), rank, gpu)
    make_group()
    session.note_joined(trainer.global_step if trainer else None)


@contextlib.contextmanager
def store_errors_as(kind: type[GPUGuardError]) -> Iterator[None]:
    """Let a lost or late peer's error through the boundary. It is the job's failure, and not the guard's."""
    try:
        yield
    except (RuntimeError, TimeoutError) as error:
        if isinstance(error, GPUGuardError):
            raise
        raise kind(f"The ranks could not meet before their rendezvous: {error}") from error


def open_store(host: str, port: int, rank: int, world_size: int, timeout: timedelta | None) -> Any:
    """The store that the process group is about to use. Keep it until the group exists and shares its server."""
    address = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
    return next(torch.distributed.rendezvous(address, rank, world_size, **{"timeout": timeout} if timeout else {}))[0]


def agree_on_presets(store: Any, node: object, world_size: int, gpus: list[int]) -> list[str]:
    """The first rank of each node probes that node's GPUs. Every rank then gets what any node needs."""
    scope = StoreScope(store, "nccl")
    if scope.increment(f"node/{node}") == 1:
        try:
            with slow.paused("probing NCCL"):
                scope.set(f"needed/{auto.choose(gpus)}", "")
        except PresetError as error:
            scope.set("failed", f"On node {node}: {error}")
            raise
    if scope.increment("ready") >= world_size:
        scope.set("all", "")
    key, text = scope.wait_for("all", "failed")
    if key == "failed":
        raise PresetError(f"Another rank's probe failed. {text}")
    return [name for name in auto.CANDIDATES if name and scope.get(f"needed/{name}") is not None]
