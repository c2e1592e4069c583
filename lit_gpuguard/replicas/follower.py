"""Noticing that a model's trained parameters are no longer those that DDP reduces, and acting on it."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from typing import Any

import torch

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import is_lazy
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.replicas import reducer
from lit_gpuguard.replicas.agreement import Agreement, Change
from lit_gpuguard.system.patching import after_import

_PRIME = 1021
_requires_grad = operator.attrgetter("requires_grad")
_read_submodules = operator.attrgetter(upstream.SUBMODULES.name)


def follow(ddp: Any) -> None:
    """Every rank must call it, just after it has made the wrapper."""
    wrapper = wrappers.find(ddp)
    if wrapper is not None and reducer.can_be_replaced(ddp):
        wrapper.before_reduction = Follower(wrapper).check
        _hide_from_compiler()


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
        parts = list(itertools.chain.from_iterable(self._views))
        return (
            len(parts) == len(self._parts)
            and all(map(operator.is_, parts, self._parts))
            and not any(map(_requires_grad, self._frozen))
            and list(map(len, map(_read_submodules, self._lists))) == self._lengths
        )


class Follower:
    """A parameter that is only frozen is no change, since ``toggle_optimizer`` does that in every step."""

    def __init__(self, wrapper: wrappers.Wrapper) -> None:
        self._wrapper = weakref.proxy(wrapper)  # a cycle would keep the model until the next collection
        ddp = self._ddp
        self._agreement = Agreement(self._wrapper, ddp.process_group)
        self._own: set[str] = set()
        """The names of added parameters on which the ranks have not agreed."""
        self._members: dict[int, tuple[str, Any, Any]] = {}
        """By id, the name, the parameter and the shape of each that DDP reduces."""
        self._note_members(reducer.list_reducible(ddp))
        self._layout = _Layout(ddp.module, wrapper)

    @property
    def _ddp(self) -> Any:
        return self._wrapper.find_ddp()

    def check(self) -> None:
        if self._wrapper.was_resized or not self._layout.is_current():
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", lambda function: function)
            disable(self._follow_change)()

    def _follow_change(self) -> None:
        ddp = self._ddp
        self._layout, self._wrapper.was_resized = _Layout(ddp.module, self._wrapper), False
        present = dict(ddp.module.named_parameters())
        ids = set(map(id, present.values()))
        lost = {key: name for key, (name, p, shape) in self._members.items() if key not in ids or p.shape != shape}
        kept = self._members.keys() - lost.keys()
        gained = {name: p for name, p in present.items() if id(p) not in kept and self._is_wanted(name, p, lost)}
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
            self._wrapper.before_reduction = None
            self._agreement.withdraw()

    def _note_members(self, parameters: list[Any]) -> None:
        names = {id(parameter): name for name, parameter in self._ddp.module.named_parameters()}
        self._members = {id(p): (names[id(p)], p, p.shape) for p in parameters}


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
    after_import(upstream.EVAL_FRAME, functools.partial(call_wrappers.hide_from_compiler, [Follower, _Layout]))
