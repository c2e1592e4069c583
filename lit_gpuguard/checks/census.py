"""How much memory each of a training's objects holds, so that what grows can be named."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import is_lazy
from lit_gpuguard.diagnosis.evidence import Holder
from lit_gpuguard.system import log

_MOST_OBJECTS = 20_000
_DEEPEST = 8
_SAMPLED_ITEMS = 16
"""Of a longer container, only so many are measured."""
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lit_gpuguard", "builtins", "logging")


@dataclass
class Holding:
    """One parameter, tensor or container."""

    gpu_bytes: float = 0.0
    host_bytes: float = 0.0
    items: int = 0
    keeps_graph: bool = False
    is_parameter: bool = False
    is_bounded: bool = False
    """It is a ``deque`` with a ``maxlen``."""


def take(owners: dict[str, Any]) -> dict[str, Holding]:
    """By path. Nearer objects come first, so each is counted under its shortest name."""
    tensor_class = sys.modules["torch"].Tensor
    found: dict[str, Holding] = {}
    seen: set[int] = set()
    waiting = deque((name, owner, 0) for name, owner in owners.items())
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if issubclass(kind, (tensor_class, list, deque, dict, set)) or kind.__name__ == "ndarray":
            found[path] = _measure(value)
        if depth < _DEEPEST:
            waiting += ((part_path, part, depth + 1) for part_path, part in _list_parts(path, value))
    return found


def find_grown(before: dict[str, Holding], after: dict[str, Holding], on_gpu: bool) -> tuple[Holder, Holding] | None:
    """What has gained the most. A list of losses holds few bytes itself, and their graphs hold the rest."""

    def gain(path: str) -> tuple[float, bool, int]:
        old, new = before.get(path, Holding()), after[path]
        gained = new.gpu_bytes - old.gpu_bytes if on_gpu else new.host_bytes - old.host_bytes
        return gained, new.is_parameter, len(path)  # of a container and its one growing part, the part

    def has_more_graphs(path: str) -> bool:
        return after[path].keeps_graph and after[path].items > before.get(path, Holding()).items + 1

    path = max(after, key=gain, default=None)
    if path is None or gain(path)[0] < 1 << 20:
        path = max(filter(has_more_graphs, after), key=len, default=None)
    if path is None:
        return None
    holding = after[path]
    return Holder(path, holding.items, holding.keeps_graph, holding.is_parameter), holding


def _list_parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind, torch = type(value), sys.modules["torch"]
    if issubclass(kind, dict) and len(value) <= _SAMPLED_ITEMS:
        yield from ((f"{path}[{key!r}]", item) for key, item in list(value.items()) if isinstance(key, str))
        return
    is_module = issubclass(kind, torch.nn.Module)
    if not is_module and kind.__module__.partition(".")[0] in _LIBRARIES:
        return
    with log.ignoring(TypeError):  # it has no attributes
        attributes = dict(vars(value))
        for registry in upstream.MODULE_REGISTRIES if is_module else ():
            attributes |= attributes.pop(registry.name, {})
        for name, part in attributes.items():
            if part is not None and not (type(part).__name__ == "OrderedDict" and not part):  # a module's empty hooks
                yield f"{path}.{name}".lstrip("."), part


def _measure(value: Any) -> Holding:
    holding = Holding(is_parameter=isinstance(value, sys.modules["torch"].nn.Parameter))
    holding.items = len(value) if getattr(value, "ndim", 1) and not is_lazy(value) else 0
    holding.is_bounded = getattr(value, "maxlen", None) is not None
    _add(holding, value, 1.0, _DEEPEST // 2)
    return holding


def _add(holding: Holding, value: Any, weight: float, depth: int) -> None:
    kind = type(value)
    if issubclass(kind, sys.modules["torch"].Tensor):
        size = 0 if is_lazy(value) else weight * value.numel() * value.element_size()
        holding.gpu_bytes += size * value.is_cuda
        holding.host_bytes += size * (not value.is_cuda)
        holding.keeps_graph |= value.grad_fn is not None
    elif kind.__name__ == "ndarray":
        holding.host_bytes += weight * value.nbytes
    elif issubclass(kind, (bytes, bytearray, str)):
        holding.host_bytes += weight * len(value)
    elif depth and issubclass(kind, (list, tuple, deque, set, dict)) and value:
        items = list(value.values() if issubclass(kind, dict) else value)
        sampled = items[:: max(1, len(items) // _SAMPLED_ITEMS)]
        for item in sampled:
            _add(holding, item, weight * len(items) / len(sampled), depth - 1)
