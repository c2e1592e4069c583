"""Checksums of a DDP model's parameters."""

from __future__ import annotations

import functools
import math
import sys
from collections import deque
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import CheckedLoop
from lit_gpuguard.checks.measurements import AFTER_TRAINING, Digest
from lit_gpuguard.checks.model_state import as_ddp, name_parameters
from lit_gpuguard.checks.readings import Readings
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank.call import Task
from lit_gpuguard.system.boundary import contained

_LONGEST_GAP = 4096


class DigestTask(Task):
    """Takes one before the first batch, after 1, 2, 4, 8 batches and so on, and then at even distances."""

    def __init__(self, loop: CheckedLoop, readings: Readings) -> None:
        self.done: deque[Digest] = deque(maxlen=64)
        self._loop, self._readings = loop, readings
        self._first_batch = self._point = self._wrapper = 0
        self._frozen: set[int] = set()

    def start(self, batch: int) -> None:
        self.due = self._first_batch = batch

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf  # in case this fails
        if not cuda.is_capturing():  # the sums would become a part of the user's graph
            self._take(self._point)
        self._point += min(max(self._point, 1), _LONGEST_GAP)
        self.due = self._first_batch + self._point

    @contained
    def after_training(self) -> None:
        self._take(AFTER_TRAINING)

    def _take(self, point: int) -> None:
        model, optimizers = self._loop.replica()
        ddp = as_ddp(model)
        if ddp is None or _differs_on_purpose(ddp, optimizers):
            return
        known = upstream.DDP_PARAMETERS.of(ddp)
        if id(ddp) != self._wrapper:
            self._wrapper, self._frozen = id(ddp), {id(p) for p in known if not p.requires_grad}
        synced = {id(p) for p in known if not (p.requires_grad and id(p) in self._frozen)}
        # A frozen network that is added later, perhaps by one rank alone, is no part of the training.
        parameters = {name: p for name, p in name_parameters(ddp).items() if p.requires_grad or id(p) in synced}
        parameters = {name: p for name, p in parameters.items() if _is_plain(p)}
        shapes = {name: str(list(parameter.shape)) for name, parameter in parameters.items()}
        unsynced = [name for name, parameter in parameters.items() if id(parameter) not in synced]
        keep = functools.partial(self._keep, Digest(point, self._loop.step, shapes, unsynced))
        self._readings.start(list(map(_add_up_bits, parameters.values())), keep)
        self._readings.collect()

    def _keep(self, digest: Digest, totals: list[int]) -> None:
        values = {name: f"{shape} {total}" for (name, shape), total in zip(digest.values.items(), totals)}
        self.done.append(digest._replace(values=values))


def _add_up_bits(parameter: Any) -> Any:
    """A sum of integers is exact in any order, and needs no memory."""
    torch = sys.modules["torch"]
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
    return parameter.detach().view(integer).sum(dtype=integer)


def _is_plain(parameter: Any) -> bool:
    """Not sharded, quantised, sparse or lazy."""
    torch = sys.modules["torch"]
    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    is_dense = is_dense and parameter.element_size() <= 8
    return is_dense and not parameter.is_quantized and parameter.device.type in ("cpu", "cuda")


def _differs_on_purpose(ddp: Any, optimizers: list[Any]) -> bool:
    """Local SGD averages the parameters only now and then, and a smaller group has only some ranks as its replicas."""
    is_local_sgd = any(hasattr(optimizer, "averager") for optimizer in optimizers)
    return is_local_sgd or ddp.process_group.size() != sys.modules["torch.distributed"].get_world_size()
