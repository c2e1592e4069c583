"""The kinds of Python object that hold a training's state, and how to read and write each."""

from __future__ import annotations

import array
import collections
import datetime
import enum
import functools
import numbers
import pathlib
import random
import sys
import sysconfig
import types
from multiprocessing.sharedctypes import Synchronized
from typing import Any, cast

import torch

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.stacks import is_user_file
from lit_gpuguard.system import log

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_SCALARS = (
    *(type(None), str, bytes, numbers.Number, range, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.timedelta, torch.dtype, torch.device),
)
_RESOURCE_PACKAGES = {
    *("_io", "_thread", "threading", "queue", "multiprocessing", "concurrent", "subprocess", "socket", "tempfile"),
    *("logging", "tqdm", "rich", "matplotlib", "fsspec", "h5py", "sqlite3", "lmdb", "lit_gpuguard"),
    *("wandb", "tensorboard", "tensorboardX", "mlflow", "comet_ml", "neptune", "clearml", "aim", "optuna", "viser"),
}
_RESOURCE_MODULES = ("torch.utils.tensorboard", "torch.cuda.streams", "torch.cuda.graphs", "torch.profiler")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    type(functools.cache(id)): ("__wrapped__",),
}
"""These lead on to a function. What they wrap never changes."""
_CLOSED = (bytearray, array.array, collections.UserDict, collections.UserList, collections.ChainMap)
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__")
_AUTOGRAD_FIELDS = ("grad", *upstream.names(*upstream.TENSOR_HOOKS))


class Attributes:
    """Stands for some attributes of an object whose others are no state.

    Args:
        is_optional: they hold data that the framework can make again, if it is too large or cannot be pickled.
    """

    def __init__(self, target: Any, *names: str, always_saved: bool = False, is_optional: bool = False) -> None:
        self.target, self.always_saved, self.is_optional = target, always_saved, is_optional
        self.names = [name for name in names if hasattr(target, name)]


def is_scalar(value: Any) -> bool:
    return _is_scalar_class(cast(Any, type(value)))


def is_resource(value: Any) -> bool:
    """Whether it belongs to its process, as a file, a thread or a logger does. A restart makes its own."""
    return _is_resource_class(cast(Any, type(value)))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and not value.dtype.hasobject


def is_closed(value: Any) -> bool:
    """Whether it is data whose changes only its pickle shows, as a DataFrame's."""
    return _is_closed_class(cast(Any, type(value))) and not is_array(value)


def is_generator(value: Any) -> bool:
    """Whether it is a generator of random numbers that has a state."""
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and isinstance(value, (numpy_random.Generator, numpy_random.RandomState))


def is_script_scope(owner: Any) -> bool:
    """Whether the owner's fields are a script's variables, and not an object's attributes."""
    return isinstance(owner, (types.FunctionType, types.ModuleType, type))


def has_fields(value: Any) -> bool:
    """Whether state may lie behind this object. Of functions, classes and modules, only the user's own count."""
    if isinstance(value, types.FunctionType):
        return is_user_file(value.__code__.co_filename) or hasattr(value, "__wrapped__")
    if isinstance(value, types.ModuleType):
        return _is_user_module(value)
    if isinstance(value, type):
        return _is_user_module(sys.modules.get(value.__module__))
    if isinstance(value, (Attributes, types.SimpleNamespace, Synchronized, *_WRAPPERS)):
        return True
    return _instances_have_fields(cast(Any, type(value)))


def read_fields(owner: Any) -> dict[str, Any]:
    """The owner's attributes, and whatever else it keeps."""
    if isinstance(owner, Attributes):
        return {name: getattr(owner.target, name) for name in owner.names}
    if isinstance(owner, types.FunctionType):
        return _read_function(owner)
    if isinstance(owner, torch.Tensor):
        return {**vars(owner), **read_autograd_fields(owner)}
    if isinstance(owner, Synchronized):  # a `multiprocessing.Value`, in which scripts tell their workers the epoch
        return {"value": owner.get_obj().value}
    if names := _list_wrapped(cast(Any, type(owner))):
        return {name: getattr(owner, name) for name in names}
    if isinstance(owner, types.ModuleType):
        return {name: value for name, value in vars(owner).items() if not name.startswith("__")}
    if isinstance(owner, type):
        own = {name: value for name, value in vars(owner).items() if callable(value) or not name.startswith("__")}
        return {**own, "__bases__": owner.__bases__}
    in_slots = {name: getattr(owner, name) for name in _list_slots(cast(Any, type(owner))) if hasattr(owner, name)}
    fields = {**getattr(owner, "__dict__", {}), **in_slots, "__class__": type(owner)}
    if isinstance(owner, torch.utils.data.DataLoader):  # persistent workers belong to the process
        fields.pop(upstream.PERSISTENT_ITERATOR.name, None)
    return fields


def read_autograd_fields(tensor: torch.Tensor) -> dict[str, Any]:
    """A tensor's gradient and hooks, which torch leaves out of a pickle."""
    if not tensor.is_leaf:
        return {}
    fields = {hooks.name: found for hooks in upstream.TENSOR_HOOKS if (found := hooks.find(tensor)) is not None}
    gradient = tensor.grad
    if gradient is None:
        return {**fields, "grad": None} if tensor.requires_grad else fields
    # After `.data` has got another shape, the old gradient stays, and torch would refuse to take it back.
    fits = (gradient.shape, gradient.dtype, gradient.device) == (tensor.shape, tensor.dtype, tensor.device)
    return {**fields, "grad": gradient.detach() if fits else None}


def write_field(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Attributes):
        setattr(owner.target, name, value)
    elif isinstance(owner, types.FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or ()))
        if name in cells:
            cells[name].cell_contents = value
        elif name in _FUNCTION_FIELDS:
            setattr(owner, name, value)
        else:
            owner.__globals__[name] = value
    elif isinstance(owner, (type, Synchronized)) or (isinstance(owner, torch.Tensor) and name in _AUTOGRAD_FIELDS):
        setattr(owner, name, value)
    elif name == "__class__" or name in _list_slots(cast(Any, type(owner))):  # lazy modules change their class
        object.__setattr__(owner, name, value)
    elif not isinstance(owner, tuple(_WRAPPERS)):
        vars(owner)[name] = value  # past a `__setattr__`, which would register a parameter twice


def read_content(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def refill(container: Any, content: Any) -> None:
    """Change a container in place, so that all who refer to it see the new content."""
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(content)
    else:
        container.extend(content)


def is_refillable(value: Any) -> bool:
    return isinstance(value, (dict, list, set, collections.deque))


def _read_function(function: types.FunctionType) -> dict[str, Any]:
    """The variables that it closes over, the globals that it names, its default arguments and its attributes."""
    if not is_user_file(function.__code__.co_filename):  # a library's decorator, such as `torch.no_grad()`
        return {"__wrapped__": getattr(function, "__wrapped__", None)}
    fields = {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with log.ignoring(ValueError):  # it has no value yet
            fields[name] = cell.cell_contents
    return fields | {name: getattr(function, name) for name in _FUNCTION_FIELDS}


def _is_user_module(module: types.ModuleType | None) -> bool:
    if module is None:
        return False
    file = vars(module).get("__file__")
    if isinstance(file, str):
        return is_user_file(file) and not module.__name__.startswith(("torch.", "lit_gpuguard"))
    return vars(module).get("__name__") == "__main__"


@functools.lru_cache(maxsize=4096)
def _is_scalar_class(kind: type) -> bool:
    is_numpy_bool = kind.__module__ == "numpy" and kind.__name__.startswith("bool")
    return issubclass(kind, _SCALARS) or is_numpy_bool


@functools.lru_cache(maxsize=4096)
def _is_closed_class(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy":  # an array of objects, or a masked one. A memory map's content is its file's
        return issubclass(kind, sys.modules["numpy"].ndarray) and kind.__name__ != "memmap"
    return kind in _CLOSED or (package == "pandas" and kind.__name__ in ("DataFrame", "Series"))


@functools.lru_cache(maxsize=4096)
def _is_resource_class(kind: type) -> bool:
    modules = [str(base.__module__) for base in kind.__mro__]
    return any(name.partition(".")[0] in _RESOURCE_PACKAGES or name.startswith(_RESOURCE_MODULES) for name in modules)


@functools.lru_cache(maxsize=4096)
def _instances_have_fields(kind: Any) -> bool:
    if not (kind.__dictoffset__ or _list_slots(kind)) or _is_resource_class(kind):
        return False
    if kind.__module__ == "argparse":
        return kind.__name__ == "Namespace"
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not file.startswith(_STANDARD_LIBRARY) or "-packages/" in file


@functools.lru_cache(maxsize=4096)
def _list_wrapped(kind: Any) -> tuple[str, ...]:
    return next((names for wrapper, names in _WRAPPERS.items() if issubclass(kind, wrapper)), ())


@functools.lru_cache(maxsize=4096)
def _list_slots(kind: Any) -> tuple[str, ...]:
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    nested = [
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    ]
    return tuple(name for name in (*code.co_names, *nested) if not name.startswith("__"))
