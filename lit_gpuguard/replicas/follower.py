"""Noticing that a model's trained parameters are no longer those that DDP reduces, and acting on it."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from typing import Any, Callable

import torch

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import is_lazy
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.replicas import reducer
from lit_gpuguard.replicas.agreement import Agreement, Change
from lit_gpuguard.system.patching import after_import, wrap

_PRIME = 1021
_requires_grad = operator.attrgetter("requires_grad")
_read_submodules = operator.attrgetter(upstream.SUBMODULES.name)
_prepared: dict[weakref.ref[Follower], None] = {}
"""Those whose DDP expects a backward pass. The order is that of the forward passes, and so the same on all ranks."""


def follow(ddp: Any) -> None:
    """Every rank must call it, just after it has made the wrapper."""
    wrapper = wrappers.find(ddp)
    if wrapper is not None and reducer.can_be_replaced(ddp):
        wrapper.prepare_reduction = Follower(wrapper).prepare
        wrap(torch.autograd, "backward", _backward, is_hot=True)
        _hide_from_compiler()


def _backward(backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    for reference in tuple(_prepared):
        follower = reference()
        if follower is None or follower.begin_backward(args[0] if args else kwargs.get("tensors")):
            _prepared.pop(reference, None)
    backward(*args, **kwargs)


class _Layout:
    """A model's modules and parameters. Comparing them runs no Python for each, so it can be done in every step."""

    def __init__(self, model: Any, wrapper: wrappers.Wrapper) -> None:
        registries = (upstream.PARAMETERS, upstream.SUBMODULES)
        self._views = [registry.of(module).values() for module in model.modules() for registry in registries]
        self._parts = list(itertools.chain.from_iterable(self._views))
        self._frozen = [p for p in model.parameters() if not p.requires_grad and not wrapper.reduces(p)]
        # These two make a new dict when an item is deleted.
        self._lists = [part for part in model.modules() if isinstance(part, (torch.nn.ModuleList, torch.nn.Sequential))]
        self._lengths = list(map(len, map(_read_submodules, self._lists)))

    def is_current(self) -> bool:
        if self._frozen and any(map(_requires_grad, self._frozen)):
            return False
        if self._lists and list(map(len, map(_read_submodules, self._lists))) != self._lengths:
            return False
        parts = list(itertools.chain.from_iterable(self._views))
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))


class Follower:
    """A parameter that is only frozen is no change, since ``toggle_optimizer`` does that in every step.

    A change is seen after the forward pass, and acted on once the backward pass begins. Only then is it known which
    parameters the loss depends on.
    """

    def __init__(self, wrapper: wrappers.Wrapper) -> None:
        self._wrapper = weakref.proxy(wrapper)  # a cycle would keep the model until the next collection
        self._reference = weakref.ref(self)
        ddp = self._ddp
        self._agreement = Agreement(ddp.process_group)
        self._own: set[str] = set()
        """The names of added parameters on which the ranks have not agreed."""
        self._unused: set[int] = set()
        """The ids of added parameters that no loss has used, as in a moving average. DDP would wait for them."""
        self._members: dict[int, tuple[str, Any, Any]] = {}
        """By id, the name, the parameter and the shape of each that DDP reduces."""
        self._put_off: tuple[Callable[..., None], tuple[Any, ...]] | None = None
        self._note_members(reducer.list_reducible(ddp))
        self._layout = _Layout(ddp.module, wrapper)

    @property
    def _ddp(self) -> Any:
        return self._wrapper.find_ddp()

    @property
    def _has_changed(self) -> bool:
        return bool(self._wrapper.resized) or not self._layout.is_current()

    def prepare(self, ddp: Any, prepare: Callable[..., None], args: tuple[Any, ...]) -> None:
        _prepared[self._reference] = self._put_off = None
        if self._unused or self._has_changed:
            if not ddp.static_graph:
                self._put_off = (prepare, args)
                return
            _uncompiled(self._follow_change)(None)  # its first pass needs a node that DDP is about to add to the graph
        prepare(ddp.reducer, *args)

    def begin_backward(self, roots: Any) -> bool:
        """Return false for another model's pass, which may come between this one's forward and backward passes."""
        if self._put_off is not None and not _uncompiled(self._prepare_at_last)(roots):
            return False
        self._agreement.reductions += 1
        return True

    def _prepare_at_last(self, roots: Any) -> bool:
        assert self._put_off is not None
        used = _find_used_parameters(roots)
        if used is not None and used.isdisjoint(self._members) and used.isdisjoint(map(id, self._ddp.parameters())):
            return False
        if used is None or self._has_changed or not used.isdisjoint(self._unused):
            self._follow_change(used)
        (prepare, args), self._put_off = self._put_off, None
        prepare(self._ddp.reducer, *args)
        return True

    def _follow_change(self, used: set[int] | None) -> None:
        ddp, resized = self._ddp, self._wrapper.resized
        present = dict(ddp.module.named_parameters())
        ids = set(map(id, present.values()))
        lost = {
            key: name
            for key, (name, parameter, shape) in self._members.items()
            if key not in ids or key in resized or parameter.shape != shape
        }
        kept = self._members.keys() - lost.keys()
        gained = {name: p for name, p in present.items() if id(p) not in kept and self._is_wanted(name, p, lost)}
        if used is not None and used & (lost.keys() - ids) and used.isdisjoint(map(id, gained.values())):
            return  # the change came after the loss, so this pass is still the old reducer's
        self._unused = set()
        if used is not None and not ddp.find_unused_parameters:
            self._unused = {id(p) for name, p in gained.items() if name not in lost.values()} - used
            gained = {name: p for name, p in gained.items() if id(p) not in self._unused}
        resized.clear()
        self._layout = _Layout(ddp.module, self._wrapper)
        if not (lost or gained) or upstream.JOIN_CONFIG.of(ddp).enable:
            return
        own = Change(sorted(lost.values()), {name: _describe(parameter) for name, parameter in gained.items()})
        agreed = self._agreement.find_agreed(own)
        if agreed is None or not (agreed or lost):
            self._stay_apart(own, gives_up=bool(lost))
            return
        self._own |= gained.keys() - agreed
        chosen = [p for name, p in present.items() if name in agreed or (id(p) in kept and _stays(ddp, p))]
        if chosen:
            self._note_members(reducer.replace(self._wrapper, chosen))
            self._layout = _Layout(ddp.module, self._wrapper)

    def _is_wanted(self, name: str, parameter: Any, lost: dict[int, str]) -> bool:
        ddp = self._ddp
        is_ignored = name in ddp.parameters_to_ignore or f".{name}" in ddp.parameters_to_ignore
        if is_ignored or name in self._own or is_lazy(parameter) or parameter.layout is not torch.strided:
            return False
        is_trained = parameter.requires_grad or (name in lost.values() and _stays(ddp, parameter))
        return is_trained and parameter.device.type == ddp.device.type

    def _stay_apart(self, own: Change, gives_up: bool) -> None:
        """DDP keeps its reducer. Once the ranks have lost different parameters, it cannot get another."""
        names = (name.removeprefix("_forward_module.") for name in (*own.lost, *own.gained))
        self._own.update(own.gained)
        if gives_up:
            self._wrapper.changed_apart = tuple(dict.fromkeys(names))
            self._wrapper.prepare_reduction = None
            self._agreement.withdraw()

    def _note_members(self, parameters: list[Any]) -> None:
        names = {id(parameter): name for name, parameter in self._ddp.module.named_parameters()}
        self._members = {id(p): (names[id(p)], p, p.shape) for p in parameters}


def _find_used_parameters(roots: Any) -> set[int] | None:
    """The ids of the leaves of the loss's graph. ``None`` if reentrant checkpointing hides a part of it."""
    roots = roots if isinstance(roots, (list, tuple)) else [roots]
    unvisited = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
    nodes = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                unvisited.append(node)
    if any("Checkpoint" in kind.__name__ for kind in set(map(type, nodes))):
        return None
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo else function


def _stays(ddp: Any, parameter: Any) -> bool:
    """One that is frozen for the moment may be trained in the next pass, if DDP can do without its gradient."""
    return parameter.requires_grad or (ddp.find_unused_parameters and parameter.is_floating_point())


def _describe(parameter: Any) -> str:
    """Equal only for equal values in the same order. The sums are of integers, and so are exact on any device."""
    flat = parameter.detach().contiguous().view(-1)
    bits = flat.view(torch.int32 if flat.element_size() % 4 == 0 else torch.int8)
    whole = len(bits) // _PRIME * _PRIME
    table = bits[:whole].view(-1, _PRIME)
    sums = [table.sum(dimension, dtype=bits.dtype) for dimension in (0, 1)]
    checksum = hash(tuple(torch.cat([*sums, bits[whole:]]).tolist()))
    return f"{list(parameter.shape)} {parameter.stride()} {parameter.dtype} {checksum}"


@functools.cache
def _hide_from_compiler() -> None:
    after_import(
        upstream.EVAL_FRAME,
        functools.partial(call_wrappers.hide_from_compiler, [sys.modules[__name__], Follower, _Layout]),
    )
