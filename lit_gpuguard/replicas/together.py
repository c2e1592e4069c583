"""``same_on_all_ranks``"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lit_gpuguard.errors import SettingError
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.rank.outputs import find_instances
from lit_gpuguard.rank.peers import Peers
from lit_gpuguard.recovery.random_state import RandomState, list_default_generators


@contextlib.contextmanager
def sharing(sums: list[Any], maxima: list[Any]) -> Iterator[None]:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield
        return
    _refuse_buffers([*sums, *maxima])
    gpu = cuda.current_device()
    generators = list_default_generators(torch.device("cpu") if gpu is None else torch.device("cuda", gpu))
    peers = Peers(dist.get_rank(), dist.get_world_size())
    _check_shapes(peers, [*sums, *maxima])
    for tensors, operation in ((sums, dist.ReduceOp.SUM), (maxima, dist.ReduceOp.MAX)):
        for tensor in tensors:
            _reduce(tensor, operation)
    own = RandomState.take(generators)
    shared = peers.broadcast(own, source=0)
    shared.put(generators)
    try:
        yield
    finally:
        _find_next_state(own, shared, RandomState.take(generators)).put(generators)


def _find_next_state(own: RandomState, shared: RandomState, now: RandomState) -> RandomState:
    """A generator that was in step with rank 0's stays so. Any other goes on from where it was."""

    def choose(before: Any, lent: Any, after: Any) -> Any:
        return after if _as_text(before) == _as_text(lent) else before

    generators = list(map(choose, own.generators, [*shared.generators, None], now.generators))
    return RandomState(
        choose(own.python, shared.python, now.python), choose(own.numpy, shared.numpy, now.numpy), generators
    )


def _as_text(state: Any) -> str:
    return RandomState(state, None, []).encode()


def _check_shapes(peers: Peers, tensors: list[Any]) -> None:
    """Reducing tensors of different sizes hangs or crashes."""
    shapes = peers.gather(", ".join(f"{list(tensor.shape)} {tensor.dtype}" for tensor in tensors))
    for rank, theirs in enumerate(shapes):
        if theirs != shapes[0]:
            raise SettingError(
                f"same_on_all_ranks got {shapes[0]} on rank 0, and {theirs} on rank {rank}. "
                "The ranks have come apart before. Put each step that adds or prunes points inside such a block, "
                "and the making of the first points too."
            )


def _reduce(tensor: Any, operation: Any) -> None:
    if not tensor.numel():
        return
    is_on_cpu = dist.get_backend() == "nccl" and not tensor.is_cuda
    kind = torch.int32 if tensor.dtype is torch.bool else tensor.dtype
    sent = tensor.detach().to("cuda" if is_on_cpu else tensor.device, kind).contiguous()
    dist.all_reduce(sent, operation)
    tensor.detach().copy_(sent)


def _refuse_buffers(tensors: list[Any]) -> None:
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
    known = [wrapper.find_ddp for wrapper in wrappers.list_all()] or _find_unguarded(id(dist.group.WORLD))
    for ddp in (found() for found in known if given):
        if ddp is None or not (
            ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
        ):
            continue
        for name, buffer in ddp.module.named_buffers():
            if name not in ddp.parameters_to_ignore and buffer.untyped_storage().data_ptr() in given:
                raise SettingError(
                    f"`{name.removeprefix('_forward_module.')}` is a buffer, and DDP overwrites buffers with rank 0's "
                    "in each step. So the other ranks' views are lost before same_on_all_ranks can add them up. "
                    "Keep it in a plain attribute, or pass broadcast_buffers=False to the strategy."
                )


@functools.cache
def _find_unguarded(group: int) -> list[Any]:
    """It looks at every object, and so only once for each process group."""
    return list(map(weakref.ref, find_instances(torch.nn.parallel.DistributedDataParallel)))
