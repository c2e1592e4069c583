"""Checksums of a DDP model's parameters."""

from __future__ import annotations

import functools
import math
import sys
from collections import deque
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import CheckedLoop, list_trained
from lit_gpuguard.checks.measurements import AFTER_TRAINING, Digest
from lit_gpuguard.checks.model_state import name_parameters
from lit_gpuguard.checks.readings import Readings
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.rank.call import Task
from lit_gpuguard.system.boundary import contained

_LONGEST_GAP = 4096


class DigestTask(Task):
    """Takes one before the first batch, after 1, 2, 4, 8 batches and so on, and then at even distances."""

    def __init__(self, loop: CheckedLoop, readings: Readings) -> None:
        self.done: deque[Digest] = deque(maxlen=64)
        self._loop, self._readings = loop, readings
        self._first_batch = self._point = 0
        wrappers.follow()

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
        optimizers = self._loop.list_optimizers()
        found = [wrapper for model in self._loop.list_replicas() if (wrapper := wrappers.find(model))]
        found = [wrapper for wrapper in found if not _differs_on_purpose(wrapper, optimizers)]
        if not found:
            return
        is_trainer = hasattr(self._loop, "trainer")
        digest = Digest(point, self._loop.step, {}, [], [], 0, _list_settings(optimizers), is_trainer)
        trained, parameters = set(map(id, list_trained(optimizers))), {}
        for number, wrapper in enumerate(found):
            for name, parameter in name_parameters(wrapper.find_ddp()).items():
                # A network that is added later and not trained, perhaps by one rank alone, is no part of the model.
                if _is_plain(parameter) and (wrapper.knows(parameter) or id(parameter) in trained):
                    name = f"{name} of model {number + 1}" if number else name
                    parameters[name], digest.values[name] = parameter, str(list(parameter.shape))
                    digest.unsynced.extend([name] * (parameter.requires_grad and not wrapper.reduces(parameter)))
                    digest.moved.extend([name] * (id(parameter) in wrapper.moved))
            digest.unsynced.extend(wrapper.changed_apart)
        keep = functools.partial(self._keep, digest._replace(reductions=sum(wrapper.reductions for wrapper in found)))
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


def _list_settings(optimizers: list[Any]) -> dict[str, float]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    numbered = ((f"{number} {name}", value) for number, group in enumerate(groups) for name, value in group.items())
    return {name: float(value) for name, value in numbered if isinstance(value, float)}


def _differs_on_purpose(wrapper: wrappers.Wrapper, optimizers: list[Any]) -> bool:
    """Local SGD averages the parameters only now and then, and ``join`` lets ranks stop early."""
    is_local_sgd = any(hasattr(optimizer, "averager") for optimizer in optimizers)
    is_local_sgd |= any(
        hasattr(part, "start_localSGD_iter") for _, args, kwargs in wrapper.hooks for part in (*args, *kwargs.values())
    )
    return is_local_sgd or not wrapper.is_of_all or upstream.JOIN_CONFIG.of(wrapper.find_ddp()).enable
