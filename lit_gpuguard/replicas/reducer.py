"""Giving DDP a reducer for other parameters, as its own ``__setstate__`` does.

A new wrapper would overwrite each rank's buffers and weights with rank 0's, and Fabric's users hold the old one.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from lit_gpuguard import upstream
from lit_gpuguard.rank.ddp import Wrapper


def can_be_replaced(ddp: Any) -> bool:
    """With these options DDP keeps further state for each parameter."""
    return not any(option.find(ddp) for option in upstream.DDP_SPECIAL_MODES)


def list_reducible(ddp: Any) -> list[Any]:
    return upstream.LIST_FOR_REDUCER.of(ddp)()[0]


def replace(wrapper: Wrapper, chosen: list[Any]) -> list[Any]:
    """Call it between a forward pass and its backward pass. It issues no collective. Return what DDP now reduces."""
    ddp: Any = wrapper.find_ddp()
    if remove_hooks := upstream.REMOVE_REDUCERS_HOOKS.find(ddp):
        remove_hooks()
    with _requiring_gradients(chosen):
        ids = set(map(id, chosen))
        found = [pair for pair in zip(*upstream.LIST_FOR_REDUCER.of(ddp)()) if id(pair[0]) in ids]
        parameters, is_sparse = [pair[0] for pair in found], [pair[1] for pair in found]
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        numbered = {number: names[id(parameter)] for number, parameter in enumerate(parameters)}
        upstream.MAKE_REDUCER.of(ddp)(parameters, is_sparse, numbered, ddp.static_graph)
        frozen = [p for p in upstream.DDP_PARAMETERS.of(ddp) if id(p) in names and not p.requires_grad]
        setattr(ddp, upstream.DDP_PARAMETERS.name, parameters + frozen)
        wrapper.note_reducer()
    if ddp.static_graph:
        ddp.static_graph = False
        upstream.SET_STATIC_GRAPH.of(ddp)()
    _register_hooks_again(wrapper, ddp)
    _begin_iteration(ddp, parameters)
    return parameters


@contextlib.contextmanager
def _requiring_gradients(parameters: list[Any]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _register_hooks_again(wrapper: Wrapper, ddp: Any) -> None:
    hooks, wrapper.hooks = wrapper.hooks, []
    setattr(ddp, upstream.COMM_HOOKS.name, [])
    for method, args, kwargs in hooks:
        getattr(ddp, method)(*args, **kwargs)
        state: Any = kwargs.get("state", next(iter(args), None))
        if hasattr(state, "start_powerSGD_iter"):  # it keeps tensors for each bucket, and those settle in two steps
            state.iter = min(state.iter, max(0, state.start_powerSGD_iter - 2))
            for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                by_bucket.clear()


def _begin_iteration(ddp: Any, parameters: list[Any]) -> None:
    """Tell the new reducer what the old one has seen of this step."""
    ddp.reducer.prepare_for_forward()
    if hasattr(ddp, "num_iterations"):  # torch 2.0
        ddp.num_iterations = 1
    with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
    if with_gradients and ddp.find_unused_parameters and not ddp.static_graph:
        _mark_as_used(with_gradients)  # they may come from an earlier, accumulated batch alone


def _mark_as_used(parameters: list[Any]) -> None:
    """Only the reducer's own hook can do that, so run a backward pass that reaches it and adds nothing.

    See ``autograd_hook`` in https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/reducer.cpp
    """
    scripts_hooks = [(hooks, dict(hooks)) for hooks in map(upstream.GRADIENT_HOOKS.of, parameters) if hooks]
    for hooks, _ in scripts_hooks:
        hooks.clear()
    try:
        with _requiring_gradients(parameters), torch.enable_grad():
            inspect.unwrap(torch.autograd.backward)(_NoGradients.apply(*parameters))  # past the guard's wrappers
    finally:
        for hooks, content in scripts_hooks:
            hooks.update(content)


class _NoGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parameters: Any) -> Any:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
