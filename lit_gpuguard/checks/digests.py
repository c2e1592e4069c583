"""Checksums of a DDP model's parameters. On a GPU they are read later, so that the host never waits for them."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any, NamedTuple

from lit_gpuguard import upstream
from lit_gpuguard.checks.measurements import Digest
from lit_gpuguard.checks.model_state import as_ddp, name_parameters

_LONGEST_GAP = 4096


class _Unread(NamedTuple):
    digest: Digest
    """With each parameter's shape in place of its value."""
    sums: list[tuple[list[str], Any]]
    """For each device and width, the parameters' names and a tensor of their sums."""
    events: list[Any]


class Digests:
    def __init__(self) -> None:
        self.done: deque[Digest] = deque(maxlen=64)
        self._unread: deque[_Unread] = deque()
        self._wrapper = 0
        self._frozen: set[int] = set()

    @staticmethod
    def next_point(point: int) -> int:
        """After 1, 2, 4, 8 steps and so on, and then at even distances."""
        return point + min(max(point, 1), _LONGEST_GAP)

    @property
    def is_waiting(self) -> bool:
        return bool(self._unread)

    def take(self, model: Any, optimizers: list[Any], point: int, step: int) -> None:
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
        self._unread.append(_Unread(Digest(point, step, shapes, unsynced), *_start_sums(parameters)))
        self.collect()

    def collect(self) -> None:
        while self._unread and all(event.query() for event in self._unread[0].events):
            digest, sums, _ = self._unread.popleft()
            for names, totals in sums:
                for name, total in zip(names, totals.tolist()):
                    digest.values[name] += f" {total}"
            self.done.append(digest)


def _start_sums(parameters: dict[str, Any]) -> tuple[list[tuple[list[str], Any]], list[Any]]:
    """Add up each parameter's bits as integers. That is exact in any order, and needs no memory."""
    torch = sys.modules["torch"]
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    groups: dict[tuple[Any, Any], dict[str, Any]] = {}
    for name, parameter in parameters.items():
        if integer := integers.get(parameter.element_size()):
            total = parameter.detach().view(integer).sum(dtype=integer)
            groups.setdefault((parameter.device, integer), {})[name] = total
    sums, events = [], []
    for (device, _), totals in groups.items():
        sums.append((list(totals), torch.stack(list(totals.values())).to("cpu", non_blocking=True)))
        if device.type == "cuda":
            events.append(torch.cuda.current_stream(device).record_event())
    return sums, events


def _is_plain(parameter: Any) -> bool:
    """Not sharded, quantised, sparse or lazy."""
    torch = sys.modules["torch"]
    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return is_dense and not parameter.is_quantized and parameter.device.type in ("cpu", "cuda")


def _differs_on_purpose(ddp: Any, optimizers: list[Any]) -> bool:
    """Local SGD averages the parameters only now and then, and a smaller group has only some ranks as its replicas."""
    is_local_sgd = any(hasattr(optimizer, "averager") for optimizer in optimizers)
    return is_local_sgd or ddp.process_group.size() != sys.modules["torch.distributed"].get_world_size()
