"""This process's ``DistributedDataParallel`` wrappers, and what has happened to each."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.system import boundary
from lit_gpuguard.system.patching import after_import, wrap


class Wrapper:
    """What the guard knows of one. It does not keep DDP alive."""

    def __init__(self, ddp: Any) -> None:
        self.find_ddp = weakref.ref(ddp)
        self.reductions = 0
        """The backward passes whose gradients DDP was told to reduce."""
        self.hooks: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        """The calls that have registered a communication hook."""
        self.prepare_reduction: Callable[..., None] | None = None
        """Stands in for the reducer's ``prepare_for_backward``, and may give DDP another reducer."""
        self.changed_apart: tuple[str, ...] = ()
        """The parameters that the ranks have not changed alike."""
        self.moved: set[int] = set()
        """The ids of the parameters that have been on another device, or of another type."""
        self.resized: set[int] = set()
        """The ids of those that have lost DDP's hook to a change of shape, even if that was undone."""
        self.is_of_all = ddp.process_group.size() == sys.modules["torch.distributed"].get_world_size()
        self._members: set[int] = set()
        self._ids: set[int] = set()
        self._reducer_id = 0
        self.note_reducer()

    def note_reducer(self) -> None:
        ddp = self.find_ddp()
        assert ddp is not None
        self._ids = {id(parameter) for parameter in upstream.DDP_PARAMETERS.of(ddp)}
        self._members = {id(parameter) for parameter in upstream.DDP_PARAMETERS.of(ddp) if parameter.requires_grad}
        self.moved.clear()
        _by_reducer.pop(self._reducer_id, None)
        self._reducer_id = id(ddp.reducer)
        _by_reducer[self._reducer_id] = self

    def knows(self, parameter: Any) -> bool:
        return id(parameter) in self._ids

    def reduces(self, parameter: Any) -> bool:
        return id(parameter) in self._members


_wrappers: weakref.WeakKeyDictionary[Any, Wrapper] = weakref.WeakKeyDictionary()
_by_reducer: weakref.WeakValueDictionary[int, Wrapper] = weakref.WeakValueDictionary()


def find(model: Any) -> Wrapper | None:
    return _wrappers.get(model) if model is not None else None


def list_all() -> list[Wrapper]:
    """Any thread may ask."""
    found = (reference() for reference in _by_reducer.valuerefs())
    return [wrapper for wrapper in found if wrapper is not None and wrapper.find_ddp() is not None]


@functools.cache
def follow() -> None:
    """Take note of each wrapper that is made from now on."""
    torch = sys.modules["torch"]
    ddp_class = torch.nn.parallel.DistributedDataParallel
    wrap(ddp_class, "__init__", _make)
    for name in ("register_comm_hook", upstream.REGISTER_BUILTIN_HOOK.name):
        wrap(ddp_class, name, functools.partial(_register_hook, name))
    wrap(torch.distributed.Reducer, "prepare_for_backward", _prepare_for_backward, is_hot=True)
    after_import(upstream.EVAL_FRAME, functools.partial(call_wrappers.hide_from_compiler, [sys.modules[__name__]]))
    data: Any = torch.Tensor.data
    torch.nn.Parameter.data = property(data.__get__, functools.partial(_set_data, data.__set__), data.__delete__)


def _make(init: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    init(ddp, *args, **kwargs)
    if hasattr(ddp, "reducer"):
        _wrappers[ddp] = Wrapper(ddp)


def _register_hook(name: str, register: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    register(ddp, *args, **kwargs)
    if wrapper := find(ddp):
        wrapper.hooks.append((name, args, kwargs))


def _prepare_for_backward(prepare: Callable[..., None], reducer: Any, /, *args: Any) -> None:
    """DDP calls it after its forward pass, and Lightning before a manual backward pass."""
    wrapper = _by_reducer.get(id(reducer))
    ddp = wrapper.find_ddp() if wrapper else None
    if wrapper is not None and ddp is not None and ddp.reducer is reducer:
        wrapper.reductions += 1
        if wrapper.prepare_reduction is not None:
            return wrapper.prepare_reduction(ddp, prepare, args)
    prepare(reducer, *args)


def _set_data(assign: Callable[[Any, Any], None], parameter: Any, data: Any) -> None:
    """``parameter.data = ...``, which ``Module.to`` runs too. DDP's hook hangs on the node that adds up the gradient.

    torch drops that node if the device or the type changes. If the shape does, it keeps it, and the node then refuses
    the gradient: https://github.com/pytorch/pytorch/blob/main/torch/csrc/autograd/variable.cpp (set_data)
    """
    wrapper = next((wrapper for wrapper in list_all() if wrapper.reduces(parameter)), None)
    if wrapper is None:
        return assign(parameter, data)
    shape, kind = parameter.shape, (parameter.device, parameter.dtype)
    assign(parameter, data)
    try:
        if (parameter.device, parameter.dtype) != kind:
            wrapper.moved.add(id(parameter))
        elif parameter.shape != shape and wrapper.prepare_reduction is not None:
            torch = sys.modules["torch"]
            assign(parameter, data.new_empty(0, dtype=torch.half if data.dtype is torch.float else torch.float))
            assign(parameter, data)
            wrapper.resized.add(id(parameter))
    except Exception as error:
        boundary.absorb(error)
