"""Pickling state with the tensors' memory left out, so that each tensor is copied just once, straight into a slot."""

from __future__ import annotations

import importlib
import io
import logging
import marshal
import math
import pickle
import sys
import threading
import types
from typing import Any, Callable

import torch

from lit_gpuguard import upstream
from lit_gpuguard.recovery import fingerprints, objects, random_state
from lit_gpuguard.recovery.object_graph import ObjectGraph, Path
from lit_gpuguard.system import log

_PLAIN = {type(None), bool, float, str, bytes, list, tuple, dict}
_MADE_WITH_CLASS = ("__dict__", "__weakref__", "_abc_impl")
_SMALLEST_ID = 1 << 20
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class ResourceError(pickle.PicklingError):
    """The value holds a file, a thread or the like."""


class TooLargeError(pickle.PicklingError):
    """The value's pickle and tensors exceed the limit."""


class Storages:
    """The memory that some pickles refer to, each by its index. Tied weights share theirs."""

    def __init__(self) -> None:
        self.all: list[torch.UntypedStorage] = []
        self.kept_whole: set[int] = set()
        """The addresses of storages whose views are never copied one by one, as gradients in DDP's buckets."""
        self._indices: dict[object, int] = {}

    def add(self, storage: torch.UntypedStorage, kind: type) -> int:
        index = self._indices.setdefault((storage.device, storage.data_ptr(), storage.nbytes(), kind), len(self.all))
        if index == len(self.all):
            self.all.append(storage)
        return index


def dump_checkpoint(checkpoint: object, storages: Storages) -> bytes:
    """The ``data.pkl`` of ``torch.save``'s archive."""
    return _CheckpointPickler(storages).dumps(checkpoint)


def dump_state(state: object, storages: Storages, graph: ObjectGraph | None) -> bytes:
    """Objects that the graph knows are stored as their paths."""
    return _StatePickler(storages, graph).dumps(state)


def try_dumping(value: object, graph: ObjectGraph, most_bytes: float = math.inf) -> None:
    """Raise what ``dump_state`` would, or ``TooLargeError``."""
    _TrialPickler(graph, most_bytes).dumps(value)


class _CheckpointPickler(pickle.Pickler):
    """Refers to storages as ``_save`` does, in https://github.com/pytorch/pytorch/blob/main/torch/serialization.py"""

    def __init__(self, storages: Storages, protocol: int = torch.serialization.DEFAULT_PROTOCOL) -> None:
        self._file, self._storages = io.BytesIO(), storages
        super().__init__(self._file, protocol)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, torch.storage.TypedStorage):
            storage, length = upstream.UNTYPED_STORAGE.of(value), upstream.STORAGE_SIZE.of(value)()
            kind = getattr(torch, upstream.STORAGE_TYPE_NAME.of(value)())
        elif isinstance(value, torch.UntypedStorage):
            storage, length, kind = value, value.nbytes(), torch.UntypedStorage
        else:
            return None
        return "storage", kind, str(self._storages.add(storage, kind)), "cpu", length


class _StatePickler(_CheckpointPickler):
    def __init__(self, storages: Storages, graph: ObjectGraph | None) -> None:
        super().__init__(storages, protocol=4)
        self._graph = graph

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        graph = self._graph
        if graph and objects.is_refillable(value) and (path := graph.path_of_container(value)):
            return "known", path
        if type(value) in _PLAIN:
            return None
        if type(value) is int:
            path = graph.path_of_id(value) if graph and value > _SMALLEST_ID else None
            return ("id", path) if path else None
        if graph and not _is_importable(value) and (path := graph.path_of(value)):
            return "known", path
        if graph and isinstance(value, torch.storage.TypedStorage):
            path = graph.path_of_memory(upstream.UNTYPED_STORAGE.of(value))
            if path is not None:
                return "memory", path, value.dtype
        stored = super().persistent_id(value)
        if stored is None:
            return None
        index = int(stored[2])
        return "storage", index, getattr(value, "dtype", None), self._storages.all[index].is_cuda

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if fingerprints.is_dense(value) and any(v is not None for v in objects.read_autograd_fields(value).values()):
            bare = (kind, value.detach(), value.requires_grad)
            return _make_tensor, bare, objects.read_fields(value), None, None, _write_fields
        if kind is torch.Tensor and self._is_small_view(value):
            return value.detach().clone().__reduce_ex__(4)
        if kind is torch.Generator:
            return _make_generator, (value.device, random_state.read(value))
        if kind.__name__ == "ProcessGroup" and value is torch.distributed.group.WORLD:
            return _find_default_group, ()
        if isinstance(value, torch.utils.data.DataLoader):  # persistent workers belong to the process
            return _make_empty, (kind,), {**vars(value), upstream.PERSISTENT_ITERATOR.name: None}
        if kind.__name__ == "PowerSGDState":  # its own `__getstate__` logs a warning, and drops the group
            return _make_empty, (kind,), objects.read_fields(value), None, None, _write_fields
        if kind is types.ModuleType:
            return importlib.import_module, (value.__name__,)
        if kind is types.FunctionType and not _is_importable(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            code, module = marshal.dumps(value.__code__), value.__globals__["__name__"]
            return _make_function, (code, module, value.__defaults__, value.__kwdefaults__, cells), vars(value)
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            # torch's parametrizations give a layer a class that is made on the spot.
            members = {name: member for name, member in vars(value).items() if name not in _MADE_WITH_CLASS}
            return kind, (value.__name__, value.__bases__, members)
        if kind is property:
            return property, (value.fget, value.fset, value.fdel)
        if kind in _LOCKS:
            return _make_lock, (kind is not type(threading.Lock()),)
        if objects.is_resource(value) and not isinstance(value, (tuple, logging.Logger)):  # that pickles by name
            raise ResourceError(kind.__name__)
        return NotImplemented

    def _is_small_view(self, tensor: torch.Tensor) -> bool:
        """A slice of a large tensor would bring all of that with it."""
        if not fingerprints.is_dense(tensor) or (self._graph and self._graph.path_of_memory(tensor.untyped_storage())):
            return False
        if tensor.untyped_storage().data_ptr() in self._storages.kept_whole:
            return False
        return tensor.untyped_storage().nbytes() > 2 * tensor.numel() * tensor.element_size() + (1 << 20)


class _TrialPickler(_StatePickler):
    """Stops as soon as the value proves too large. It may hold a memory map of any size, which pickling would read."""

    def __init__(self, graph: ObjectGraph, most_bytes: float) -> None:
        super().__init__(Storages(), graph)
        self._most_bytes = most_bytes

    def dumps(self, value: object) -> bytes:
        pickled = super().dumps(value)
        self._check(sum(storage.nbytes() for storage in self._storages.all))
        return pickled

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        self._check(value.nbytes if numpy and isinstance(value, numpy.ndarray) else 0)
        return super().reducer_override(value)

    def _check(self, further_bytes: int) -> None:
        if self._file.tell() + further_bytes > self._most_bytes:
            raise TooLargeError


class StateUnpickler(pickle.Unpickler):
    """Reads what ``dump_state`` wrote. Tensors that were on a GPU go to ``device``."""

    def __init__(
        self, pickled: bytes, read: Callable[[int], bytearray], follow: Callable[[Path], Any], device: torch.device
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._read, self._follow, self._device = read, follow, device
        self._storages: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, stored: tuple[Any, ...]) -> Any:
        if stored[0] == "known":
            return self._follow(stored[1])
        if stored[0] == "id":
            return id(self._follow(stored[1]))
        if stored[0] == "memory":
            return _typed(self._follow(stored[1]).untyped_storage(), stored[2])
        _, index, dtype, was_on_gpu = stored
        if index not in self._storages:
            content = self._read(index)
            memory = torch.empty(len(content), dtype=torch.uint8, device=self._device if was_on_gpu else "cpu")
            if content:
                memory.copy_(torch.frombuffer(content, dtype=torch.uint8))
            self._storages[index] = memory.untyped_storage()
        return _typed(self._storages[index], dtype or torch.uint8)


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _is_importable(value: Any) -> bool:
    return isinstance(value, (type, types.FunctionType)) and "<" not in value.__qualname__ and _has_its_name(value)


def _has_its_name(value: Any) -> bool:
    with log.ignoring(ImportError, AttributeError):
        found = importlib.import_module(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name)
        return found is value
    return False


def _make_tensor(kind: type, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return upstream.MAKE_TENSOR.of(torch.Tensor)(kind, values, requires_grad)


def _make_empty(kind: type) -> Any:
    return object.__new__(kind)


def _write_fields(owner: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        objects.write_field(owner, name, value)


def _find_default_group() -> Any:
    return torch.distributed.group.WORLD


def _make_generator(device: torch.device, state: str) -> torch.Generator:
    generator = torch.Generator(device.type)
    random_state.write(generator, state)
    return generator


def _make_function(code: bytes, module: str, defaults: Any, named_defaults: Any, values: list[Any]) -> Any:
    cells = tuple(types.CellType(value) for value in values)
    function = types.FunctionType(marshal.loads(code), vars(importlib.import_module(module)), None, defaults, cells)
    function.__kwdefaults__ = named_defaults
    return function


def _make_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()
