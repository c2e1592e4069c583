"""Following a NaN back to the operation that made it.

Each operation's largest value is kept, with no wait for the GPU. The way back starts at the loss, or at a parameter's
gradient, and takes only inputs that are not finite. So a mask of infinities, or a branch that ``where`` drops, is never
on it.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

from lit_gpuguard import upstream
from lit_gpuguard.non_finite import lines
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank.training import find_is_compiling
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import replaced

_MOST_OPERATIONS = 200_000
"""A long validation between two steps must not fill the memory."""
_UNINITIALISED = re.compile(r"(new_)?empty\w*")
_IN_PLACE = re.compile(r"[^_].*[^_]_|__(i(add|sub|mul|truediv|div|pow)|setitem)__")
_FILLS = re.compile(r"masked_fill_?|where|(new_)?full\w*|fill_\w*|tensor|__setitem__|pad|scatter_?")
_is_compiling = find_is_compiling()


class OutOfTime(BaseException):
    """Passes through the user's ``except Exception``."""


@dataclass(eq=False)
class Value:
    """A tensor, or a gradient on its way between two nodes."""

    largest: Any
    operation: str = ""
    """Empty if the tracer has not seen it being made."""
    lines: list[str] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    is_gradient: bool = False
    tensor: Callable[[], Any] = lambda: None
    version: int = 0

    @property
    def is_nan(self) -> bool:
        return math.isnan(self._number)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._number)

    @property
    def _number(self) -> float:
        with log.ignoring(RuntimeError):  # as for a tensor that `vmap` has made
            return float(self.largest)
        return 0.0


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_on, self.deadline = True, math.inf
        self._pid = os.getpid()
        self._values: dict[int, Value] = {}
        self._losses: list[Value] = []
        self._gradients: list[Value] = []
        """Those that have reached a parameter, before DDP has shared them."""
        self._count = 0

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with lines.kept_in_nodes(), self:
            yield

    def forget(self) -> None:
        self._values, self._losses, self._gradients, self._count = {}, [], [], 0

    def find_origin(self) -> Value | None:
        """Where the first loss that is not finite came from, or else the first such gradient."""
        value = next((value for value in (*self._losses, *self._gradients) if not value.is_finite), None)
        while value is not None and (cause := _find_cause(value)) is not None:
            value = cause
        return value

    @contextlib.contextmanager
    def following_backward(self, roots: list[Any]) -> Iterator[None]:
        if self.is_on:
            with self.paused():
                self._losses += [self._find(root) for root in roots if _is_traced(root)]
                self._hook_nodes([root.grad_fn for root in roots if root.grad_fn is not None])
        yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with replaced(self, "is_on", False):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_compiling() or not self.is_on:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        changes_input = kwargs.get("inplace") or _IN_PLACE.fullmatch(name)
        inputs = self._find_all(args, kwargs) if changes_input else None
        result = function(*args, **kwargs)
        outputs = _list_tensors(args[:1] if changes_input else [result])
        if outputs and not _UNINITIALISED.fullmatch(name) and self._may_measure():
            self._record(name, outputs, self._find_all(args, kwargs) if inputs is None else inputs, bool(changes_input))
        return result

    def _may_measure(self) -> bool:
        """A loader's worker inherits the mode from the rank that forks it."""
        return os.getpid() == self._pid and not cuda.is_capturing()

    def _record(self, name: str, outputs: list[Any], inputs: list[Value], is_in_place: bool) -> None:
        self._count += 1
        if time.monotonic() > self.deadline:
            raise OutOfTime
        if self._count > _MOST_OPERATIONS:
            self.forget()
        at = lines.take()
        for output in outputs:
            earlier = self._look_up(output)
            if earlier is None or is_in_place:  # `to` and `contiguous` may return their input
                self._keep(output, name, at, inputs)
            base = upstream.VIEWS_BASE.of(output)
            if is_in_place and base is not None:
                self._keep(base, name, at, [*filter(None, [self._values.get(id(base))]), *inputs])

    def _find_all(self, args: Any, kwargs: dict[str, Any]) -> list[Value]:
        return list(map(self._find, _list_tensors([*args, *kwargs.values()]))) if self._may_measure() else []

    def _find(self, tensor: Any) -> Value:
        """A tensor that is new here comes from the batch, the model, or a custom function's own kernel."""
        if (known := self._look_up(tensor)) is not None:
            return known
        node = tensor.grad_fn
        if node is None:
            return self._keep(tensor, "", lines.take(), [])
        saved = self._find_saved(node)
        return self._keep(tensor, _name_node(node), lines.of_node(node) or lines.take(), saved)

    def _find_saved(self, node: Any) -> list[Value]:
        """A kernel that was given a NaN did not make it."""
        with log.ignoring(RuntimeError, AttributeError):  # it is no custom function, or its graph is freed
            return list(filter(None, map(self._look_up, _list_tensors(node.saved_tensors))))
        return []

    def _look_up(self, tensor: Any) -> Value | None:
        value = self._values.get(id(tensor))
        is_current = value is not None and value.tensor() is tensor
        return value if is_current and value and value.version == upstream.TENSOR_VERSION.of(tensor) else None

    def _keep(self, tensor: Any, operation: str, at: list[str], inputs: list[Value]) -> Value:
        version = upstream.TENSOR_VERSION.of(tensor)
        value = Value(_find_largest(tensor), operation, at, inputs, tensor=weakref.ref(tensor), version=version)
        self._values[id(tensor)] = value
        return value

    def _hook_nodes(self, roots: list[Any]) -> None:
        arriving: dict[Any, list[Value]] = defaultdict(list)
        seen, waiting = set(roots), list(roots)
        while waiting:
            node = waiting.pop()
            following = [other for other, _ in node.next_functions]
            if following:
                _Node(self, node, following, arriving)
            waiting += {other for other in following if other is not None} - seen
            seen.update(following)

    def note_gradient(self, gradient: Any, operation: str, at: list[str], inputs: list[Value], is_last: bool) -> Value:
        made_inside = self._look_up(gradient)  # by the Python code of a custom function's `backward`
        inputs = [*inputs, made_inside] if made_inside and made_inside.operation else inputs
        value = Value(_find_largest(gradient), operation, at, inputs, is_gradient=True)
        if is_last:
            self._gradients.append(value)
        return value


class _Node:
    """Hooks one node of a backward pass. The node holds the hooks, so they must not hold the node."""

    def __init__(self, tracer: Tracer, node: Any, following: list[Any], arriving: dict[Any, list[Value]]) -> None:
        self._tracer, self._name, self._lines = tracer, _name_node(node), lines.of_node(node)
        self._inputs = arriving[node]
        self._outputs = [None if other is None else arriving[other] for other in following]
        self._are_last = [other is not None and not other.next_functions for other in following]
        self._handles = [node.register_hook(self._after)]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            _trace_custom_backward(tracer, node)

    def _after(self, gradients: Any, _: Any) -> None:
        with self._tracer.paused():
            for gradient, arriving, is_last in zip(gradients, self._outputs, self._are_last):
                if arriving is not None and _is_traced(gradient):
                    arriving.append(
                        self._tracer.note_gradient(gradient, self._name, self._lines, self._inputs, is_last)
                    )
        for handle in self._handles:
            handle.remove()


def _trace_custom_backward(tracer: Tracer, node: Any) -> None:
    """torch turns the mode off for the whole backward pass, since that is one of the calls that it sees."""
    apply, reference = type(node).apply, weakref.ref(node)

    def traced(*gradients: Any) -> Any:
        with tracer:
            return apply(reference(), *gradients)

    node.apply = traced


def _find_cause(value: Value) -> Value | None:
    """The input that has spoilt this value. An infinity that was written on purpose is not to blame for a NaN."""
    bad = [cause for cause in value.inputs if not cause.is_finite]
    if nan := next((cause for cause in bad if cause.is_nan), None):
        return nan
    return next((cause for cause in bad if not (value.is_nan and _is_mask(cause))), None)


def _is_mask(value: Value) -> bool:
    while (cause := _find_cause(value)) is not None:
        value = cause
    return bool(_FILLS.fullmatch(value.operation))


def _name_node(node: Any) -> str:
    """``SqrtBackward0`` is ``sqrt``. A custom function keeps its class's name."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return name if is_custom else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _find_largest(tensor: Any) -> Any:
    """A sum could overflow, and would turn infinities of both signs into a NaN."""
    return tensor.detach().abs().amax() if tensor.numel() else 0.0


def _is_traced(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = value.layout is torch.strided and not value.is_meta and not value.is_nested
    return is_dense and value.is_floating_point() and value.element_size() > 1 and not value.is_inference()


def _list_tensors(values: Any) -> list[Any]:
    found: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += filter(_is_traced, value)
        elif _is_traced(value):
            found.append(value)
    return found
