"""``on_nan="stop"``: raising before an optimizer takes a step with gradients that are not finite.

The check is as late as can be, after the user's own clipping or ``nan_to_num``. It waits for the GPU once in each step.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import CheckedLoop, list_trained, name_trained, to_local
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Origin
from lit_gpuguard.diagnosis.non_finite import explain_origins
from lit_gpuguard.errors import NonFiniteError
from lit_gpuguard.non_finite import lines
from lit_gpuguard.non_finite.tracer import Tracer, Value
from lit_gpuguard.non_finite.watch import COLLAPSED_SCALE, SPOILT_SHARE, find_scalers
from lit_gpuguard.rank import frames, slow
from lit_gpuguard.rank.store_scope import StoreScope
from lit_gpuguard.rank.training import find_is_compiling
from lit_gpuguard.system import codec, log

SEARCH_WITHIN_S = 60.0
_PEERS_STOP_WITHIN_S = 10.0
_PASSES_WITHOUT_STEP = 24
_PROBATION_STEPS = 10
"""For this long after a few weights have turned NaN, the guard can still undo that step."""
_is_compiling = find_is_compiling()


class Search:
    """A way to the origin of a step's NaN. This one traces every step, for a loop that the guard cannot run again."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None

    @contextlib.contextmanager
    def following_steps(self) -> Iterator[None]:
        self.tracer = Tracer()
        with self.tracer.tracing():
            yield

    def hold_step(self) -> Callable[[bool], Origin]:
        """Return the search for the present step, which is told whether all ranks take part."""
        assert self.tracer is not None
        origin = describe(self.tracer.find_origin(), _list_users_variables())
        return lambda _: origin

    def end_step(self) -> None:
        if self.tracer is not None:
            self.tracer.forget()


class _Probation(NamedTuple):
    """A step that has left a few weights NaN, as happens to dead Gaussians."""

    step: int
    search: Callable[[bool], Origin]
    weights: list[tuple[Any, Any]]
    """Each parameter, and its value from before."""


class NanStop:
    def __init__(self, loop: CheckedLoop, search: Search, rank: int, world_size: int) -> None:
        self._loop, self.search, self._rank, self._world_size = loop, search, rank, world_size
        self._losses: list[Any] = []
        self._passes = 0
        self._probation: _Probation | None = None
        self._is_stopping = False
        self._in_step = contextlib.ExitStack()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        with contextlib.ExitStack() as undoing:
            undoing.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            undoing.callback(register_optimizer_step_post_hook(self._after_step).remove)
            undoing.enter_context(self.search.following_steps())
            yield

    def run_backward(self, roots: list[Any], backward: Callable[[], None]) -> None:
        tracer = self.search.tracer
        with tracer.following_backward(roots) if tracer else contextlib.nullcontext():
            backward()
        if self._is_stopping:
            return
        self._losses += [root.detach() for root in roots if root.numel() == 1]
        self._passes += 1
        if self._passes >= _PASSES_WITHOUT_STEP and self._has_scaler_collapsed():
            with self._untraced():
                self._stop(
                    self._loop.step, self.search.hold_step(), "The gradient scaler has skipped every step of late."
                )

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        """Lightning gives the optimizer a closure, which runs the forward and the backward pass."""
        if _is_compiling() or self._is_stopping:
            return None
        self._loop.note_optimizer(optimizer)
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._check(optimizer)
            self._in_step.enter_context(self._untraced())
            return None

        def run_then_check() -> Any:
            loss = closure()
            self._check(optimizer)
            return loss

        return (
            ((optimizer, run_then_check, *args[2:]), kwargs)
            if args[1:]
            else (args, kwargs | {"closure": run_then_check})
        )

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not _is_compiling():
            self._in_step.close()

    def _check(self, optimizer: Any) -> None:
        with self._untraced(), torch.no_grad():
            found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer skips the step by itself
            if found_inf is not None and found_inf.item():
                return
            gradients = [_to_dense(p.grad) for p in list_trained([optimizer]) if p.grad is not None]
            losses, self._losses, self._passes = self._losses, [], 0
            if self._probation is not None and self._loop.step > self._probation.step + _PROBATION_STEPS:
                self._probation = None
            if not _are_finite(gradients):
                self._judge(gradients, losses)
            self.search.end_step()

    def _judge(self, gradients: list[Any], losses: list[Any]) -> None:
        share = max(1 - gradient.isfinite().sum().item() / max(1, gradient.numel()) for gradient in gradients)
        parameters = list_trained(self._loop.list_optimizers())
        # A regulariser over all Gaussians is NaN once one of them is, and yet the others learn on.
        if share < SPOILT_SHARE and (_are_finite(losses) or not _are_finite(parameters)):
            if share and self._probation is None:
                weights = [(parameter, parameter.detach().clone()) for parameter in parameters]
                self._probation = _Probation(self._loop.step, self.search.hold_step(), weights)
            return
        probation = self._probation
        if probation is not None and _can_undo(probation, parameters) and not _are_finite(parameters):
            self._undo(probation)
            self._stop(probation.step, probation.search, f"The weights were put back to before step {probation.step}.")
        self._stop(self._loop.step, self.search.hold_step(), "The optimizer has not taken that step.")

    def _undo(self, probation: _Probation) -> None:
        for parameter, before in probation.weights:
            parameter.copy_(before)
        for optimizer in self._loop.list_optimizers():
            for moment in (value for state in optimizer.state.values() for value in state.values()):
                if torch.is_tensor(moment) and moment.is_floating_point():
                    moment.nan_to_num_(0.0, 0.0, 0.0)

    def _stop(self, step: int, search: Callable[[bool], Origin], outcome: str) -> None:
        """All ranks have the same gradients, so they mostly come here together. They meet in the store."""
        self._is_stopping = True
        try:
            with slow.paused("looking for the NaN's line"):
                meeting = _Meeting(self._rank, self._world_size, step)
                are_all_here = len(meeting.share("stops", "", _PEERS_STOP_WITHIN_S)) == self._world_size
                own = search(are_all_here)._replace(rank=self._rank, step=step, outcome=outcome)
                own = own._replace(parameters=self._name_spoilt())
                shared = meeting.share("origin", json.dumps(codec.encode(own)), SEARCH_WITHIN_S * are_all_here)
        finally:
            self._is_stopping = False
            self.search.end_step()
        origins = tuple(codec.decode(Origin, json.loads(text)) for text in shared)
        raise NonFiniteError(explain_origins(origins).summary, origins)

    def _name_spoilt(self) -> tuple[str, ...]:
        names, parameters = name_trained(self._loop), list_trained(self._loop.list_optimizers())
        return tuple(names[id(p)] for p in parameters if p.grad is not None and not _are_finite([_to_dense(p.grad)]))

    def _has_scaler_collapsed(self) -> bool:
        return any(scaler.is_enabled() and scaler.get_scale() < COLLAPSED_SCALE for scaler in self._scalers)

    @functools.cached_property
    def _scalers(self) -> list[Any]:
        return find_scalers()

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        return self.search.tracer.paused() if self.search.tracer else contextlib.nullcontext()


class _Meeting:
    """Ranks tell one another things through the store, and wait only so long. A collective could hang."""

    def __init__(self, rank: int, world_size: int, step: int) -> None:
        self._rank, self._world_size, self._scope = rank, world_size, None
        if world_size > 1:
            store = upstream.DEFAULT_STORE.of(sys.modules[upstream.C10D])()
            self._scope = StoreScope(store, f"non_finite/{step}")

    def share(self, topic: str, text: str, within_s: float) -> list[str]:
        """Return the texts of the ranks that have come in time."""
        texts, deadline = {self._rank: text}, time.monotonic() + within_s
        with log.ignoring(RuntimeError):  # the store has gone with its rank
            if self._scope is not None:
                self._scope.set(f"{topic}/{self._rank}", text)
            while self._scope is not None and len(texts) < self._world_size and time.monotonic() < deadline:
                for rank in set(range(self._world_size)) - set(texts):
                    if (theirs := self._scope.get(f"{topic}/{rank}")) is not None:
                        texts[rank] = theirs
                time.sleep(0.01)
        return [texts[rank] for rank in sorted(texts)]


def describe(value: Value | None, variables: Mapping[str, Any]) -> Origin:
    """``variables`` are the user's, among which a tensor that no operation has made may be found."""
    if value is None:
        return Origin()
    origin = Origin(
        operation=value.operation, is_nan=value.is_nan, is_gradient=value.is_gradient, frames=lines.parse(value.lines)
    )
    if value.operation:
        return origin
    tensor = value.tensor()
    names = (found for name, variable in variables.items() for found in _find_paths(name, variable, tensor))
    return origin._replace(source=next(names, "a tensor"), is_weight=isinstance(tensor, torch.nn.Parameter))


def _find_paths(name: str, value: Any, tensor: Any, depth: int = 4) -> Iterator[str]:
    if value is tensor and tensor is not None:
        yield name
    elif isinstance(value, torch.nn.Module):
        parts = (*value.named_parameters(), *value.named_buffers(), *vars(value).items())
        yield from (f"{name}.{path}" for path, part in parts if part is tensor)
    elif depth and isinstance(value, (Mapping, list, tuple)) and len(value) <= 1000:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find_paths(f"{name}[{key!r}]", item, tensor, depth - 1)
    elif depth and hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__"):
        for key, item in vars(value).items():
            yield from _find_paths(f"{name}.{key}", item, tensor, depth - 1)


def _list_users_variables() -> dict[str, Any]:
    own = [frame for frame in frames.walk(sys._getframe()) if stacks.is_user_file(frame.f_code.co_filename)]
    variables: dict[str, Any] = {}
    for frame in own:  # the innermost name comes first
        variables |= {name: value for name, value in frame.f_locals.items() if name not in variables}
    return variables


def _can_undo(probation: _Probation, parameters: list[Any]) -> bool:
    """Densification may have replaced the parameters since."""
    kept = [(id(parameter), before.shape) for parameter, before in probation.weights]
    return kept == [(id(parameter), parameter.shape) for parameter in parameters]


def _to_dense(gradient: Any) -> Any:
    return gradient.coalesce().values() if gradient.is_sparse else to_local(gradient)


def _are_finite(tensors: list[Any]) -> bool:
    """A norm that overflows says no too, so count the values before acting on that."""
    tensors = [to_local(tensor) for tensor in tensors if tensor.numel()]
    if not tensors:
        return True
    norms = upstream.FOREACH_NORM.of(torch)(tensors)
    return bool(torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all())
