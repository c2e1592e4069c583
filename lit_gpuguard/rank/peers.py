"""The collectives of ``rescue`` and ``EvenSteps``, which are opt-in. An error in one is the job's, not the guard's."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Peers(NamedTuple):
    """A rank's place among the ranks of the default group."""

    rank: int = 0
    world_size: int = 1
    node: int = 0
    is_first_on_node: bool = True
    device: Any = "cpu"

    def gather(self, own: T) -> list[T]:
        """Each rank's object."""
        everyones = [own] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(everyones, own)
        return everyones

    def largest(self, values: list[float]) -> list[float]:
        """Of each value, the largest that any rank has."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast(self, value: T, source: int) -> T:
        """The source's object."""
        parcel = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(parcel, source)
        return parcel[0]
