"""Running a hook of the user's only as far as it changes nothing outside.

A save hook may export the best weights, upload something, or hold a collective. The guard's copies must do none of
that. So the hook runs under a profiler, which stops it just before the first call that could.
"""

from __future__ import annotations

import copy
import functools
import sys
import sysconfig
import types
from collections.abc import Sequence
from typing import Any, Callable

import torch

from lit_gpuguard.diagnosis.stacks import is_user_file
from lit_gpuguard.recovery import fingerprints, objects
from lit_gpuguard.system import log

_HARMLESS_LIBRARIES = {"torch", "numpy", "torchmetrics", "omegaconf", "typing_extensions", "lit_gpuguard"}
_HARMLESS_LIBRARIES |= {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_ACTING_MODULES = (
    *("torch.serialization", "torch.jit._serialization", "torch.onnx", "torch.export", "torch.hub"),
    *("torch.distributed.checkpoint", "torch.utils.tensorboard", "subprocess", "threading", "queue", "concurrent"),
)
_ACTING_FUNCTIONS = {"save_checkpoint", "save", "log_metrics", "log_hyperparams"}
_HARMLESS_COLLECTIVE_MODULE_CALLS = ("get_", "_get_", "is_", "_is_", "_rank_", "default_pg", "WORLD", "pg_", "__")
_HARMLESS_NATIVE = {
    *("builtins", "torch", "numpy", "math", "time", "sys", "re", "itertools", "collections", "datetime", "posixpath"),
    *("_collections", "_operator", "_functools", "_abc", "_thread", "_sre", "_json", "_pickle", "_weakref"),
    *("_warnings", "_random", "_struct", "_hashlib", "_codecs", "_contextvars", "_stat", "_bisect", "_heapq"),
}
_HARMLESS_SYSTEM_CALLS = {"fspath", "stat", "lstat", "getcwd", "getpid", "listdir", "_path_normpath"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Stop(BaseException):
    """It passes an ``except Exception`` in the hook."""


def run_harmlessly(hook: Callable[[], None], owner: Any, weights: Sequence[torch.Tensor] = ()) -> bool:
    """Return whether the hook ran to its end. Its owner's attributes and the weights are as they were before."""
    dense = [(weight, weight.data) for weight in weights if fingerprints.is_dense(weight)]
    addresses = {data.untyped_storage().data_ptr() for _, data in dense}
    attributes = dict(vars(owner))
    contents = {name: copy.copy(value) for name, value in attributes.items() if objects.is_refillable(value)}
    profiler = sys.getprofile()
    if profiler is not None:  # the user's own, which cannot always be put back
        return False
    try:
        sys.setprofile(functools.partial(_watch, addresses))
        hook()
    except _Stop as stop:
        log.ignored(stop)
        return False
    finally:
        sys.setprofile(None)
        for weight, data in dense:
            if weight.data_ptr() != data.data_ptr():
                weight.data = data
        objects.refill(vars(owner), attributes)
        for name, content in contents.items():
            if len(content) != len(attributes[name]) or isinstance(content, dict):
                objects.refill(attributes[name], content)
    return True


def _watch(weights: set[int], frame: types.FrameType, event: str, function: Any) -> None:
    if event == "call" and _may_act(str(frame.f_globals.get("__name__")), frame.f_code):
        raise _Stop
    if event == "c_call" and _may_act_natively(function) and not _is_logging(frame):
        raise _Stop
    if event == "c_call" and _writes_to(weights, function):
        raise _Stop


def _writes_to(weights: set[int], function: Any) -> bool:
    """Such as a hook that swaps in an average, which would stay there if the hook were stopped later."""
    name, tensor = function.__name__, getattr(function, "__self__", None)
    if not name.endswith("_") or name.endswith("__"):
        return False
    if not isinstance(tensor, torch.Tensor):
        return name.startswith("_foreach_")
    return fingerprints.is_dense(tensor) and tensor.untyped_storage().data_ptr() in weights


@functools.lru_cache(maxsize=4096)
def _may_act(module: str, code: types.CodeType) -> bool:
    if module == "threading":  # logging takes its locks there
        return code.co_name == "start"
    if module.startswith(_ACTING_MODULES):
        return True
    if module.startswith("torch.distributed.distributed_c10d"):
        return not code.co_name.startswith(_HARMLESS_COLLECTIVE_MODULE_CALLS)
    if module.partition(".")[0] in _HARMLESS_LIBRARIES:
        return code.co_name in _ACTING_FUNCTIONS
    file = code.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<")) and "-packages/" not in file
    return not (is_standard or is_user_file(file) or module == "__main__")


def _may_act_natively(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if owner is sys.stdout or owner is sys.stderr:
        return False
    if isinstance(owner, (dict, list, set, tuple, str, type, torch.Tensor)):
        return False
    module = getattr(function, "__module__", None) or type(owner).__module__
    if module == "posix":
        return function.__name__ not in _HARMLESS_SYSTEM_CALLS
    return module.partition(".")[0] not in _HARMLESS_NATIVE or function.__name__ in ("tofile", "dump", "save")


def _is_logging(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("logging", "warnings", "linecache", "tokenize")
