"""The collectives of ``rescue`` and ``EvenSteps``, which are opt-in. An error in one is the job's, not the guard's."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


def gather(trainer: Any, own: Any) -> list[Any]:
    """Each rank's object."""
    everyones = [own] * trainer.world_size
    if len(everyones) > 1:
        dist.all_gather_object(everyones, own)
    return everyones


def largest(trainer: Any, values: list[float]) -> list[float]:
    """Of each value, the largest that any rank has."""
    if trainer.world_size == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
