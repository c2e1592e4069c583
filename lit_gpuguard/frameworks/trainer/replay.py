"""Finding the line of a NaN by running the Trainer's step once more, traced. The other steps then need no tracing."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch

from lit_gpuguard import upstream
from lit_gpuguard.checks.model_state import as_ddp
from lit_gpuguard.diagnosis.evidence import Origin
from lit_gpuguard.non_finite import stop
from lit_gpuguard.non_finite.tracer import OutOfTime, Tracer
from lit_gpuguard.rank import refusal
from lit_gpuguard.recovery.random_state import RandomState, list_default_generators
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import replaced

_MOST_BATCHES = 64
"""Of one step's accumulation, the last so many are kept."""
_LARGEST_COPIED_BYTES = 64 << 20
"""A batch may refer to all of a scene's images."""


class _Done(BaseException):
    """Leaves ``training_step`` where the first run was stopped."""


@dataclass
class _Batch:
    args: Any
    kwargs: dict[str, Any]
    random_state: RandomState
    step: int
    backward_passes: int = 0


class Replay(stop.Search):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._batches: list[_Batch] = []
        self._is_step_over = False
        self._passes_left = 0

    @contextlib.contextmanager
    def following_steps(self) -> Iterator[None]:
        yield

    def note_batch(self, args: Any, kwargs: dict[str, Any]) -> None:
        if self.tracer is None:
            batch = _Batch(
                _copy_containers(args, _clone), kwargs, RandomState.take(self._generators), self._trainer.global_step
            )
            self._batches = [*([] if self._is_step_over else self._batches[-_MOST_BATCHES:]), batch]
            self._is_step_over = False

    def note_backward(self) -> None:
        """With manual optimization, the step goes on to its optimizers and to densification. The replay must not."""
        if self.tracer is not None:
            self._passes_left -= 1
            if self._passes_left <= 0:
                raise _Done
        elif self._batches:
            self._batches[-1].backward_passes += 1

    def end_step(self) -> None:
        self._is_step_over = True  # a GAN's second optimizer may yet need this batch

    def hold_step(self) -> Callable[[bool], Origin]:
        return functools.partial(self._search, [copy.copy(batch) for batch in self._batches])

    @property
    def _generators(self) -> list[Any]:
        return list_default_generators(self._trainer.strategy.root_device)

    def _search(self, batches: list[_Batch], are_all_here: bool) -> Origin:
        tracer = self.tracer = Tracer()
        tracer.deadline = time.monotonic() + stop.SEARCH_WITHIN_S
        problem = ""
        try:
            with self._without_side_effects(are_all_here), torch.enable_grad(), tracer.tracing():
                for batch in batches:
                    self._run(batch)
        except OutOfTime as error:
            log.ignored(error)
            problem = f"running the step again took more than {stop.SEARCH_WITHIN_S:.0f} s"
        except Exception as error:
            problem = f"running the step again raised {type(error).__name__}: {str(error)[:200]}"
        finally:
            self.tracer = None
        given = [{"batch": batch.args[0]} for batch in batches if batch.args]
        value, module = tracer.find_origin(), {"self": self._trainer.lightning_module}
        origins = [stop.describe(value, variables | module) for variables in given or [{}]]
        named = (origin for origin in origins if origin.source.startswith("batch"))
        return next(named, origins[0])._replace(problem=problem)

    def _run(self, batch: _Batch) -> None:
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        steps, _ = upstream.find_step_counters(self._trainer)
        batch.random_state.put(self._generators)
        self._passes_left = batch.backward_passes
        with log.ignoring(_Done), replaced(steps, "completed", batch.step):
            args = _copy_containers(batch.args)
            with strategy.precision_plugin.train_step_context():
                # Past DDP's wrapper, which would broadcast. FSDP's gathers the parameters, and is needed.
                output = (module if as_ddp(strategy.model) else strategy).training_step(*args, **batch.kwargs)
            if module.automatic_optimization and output is not None:
                (output["loss"] if isinstance(output, Mapping) else output).backward()

    @contextlib.contextmanager
    def _without_side_effects(self, may_use_collectives: bool) -> Iterator[None]:
        strategy = self._trainer.strategy
        with contextlib.ExitStack() as undoing:
            undoing.enter_context(replaced(self._trainer.lightning_module, "log", lambda *args, **kwargs: None))
            undoing.enter_context(replaced(strategy, "optimizer_step", _only_run_closure))
            if (ddp := as_ddp(strategy.model)) is not None:
                undoing.enter_context(ddp.no_sync())
            if not may_use_collectives:
                refusal.install()
                refusal.objections.append(_refuse)
                undoing.callback(refusal.objections.remove, _refuse)
            yield


def _only_run_closure(optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    return closure()


def _refuse() -> None:
    raise RuntimeError("it calls a collective, and not every rank has stopped")


def _clone(value: Any) -> Any:
    """A step may change its batch in place, and the data would then be blamed for what the step has made."""
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.requires_grad
    return value.clone() if is_plain and value.numel() * value.element_size() <= _LARGEST_COPIED_BYTES else value


def _copy_containers(value: Any, copy_item: Callable[[Any], Any] = lambda item: item) -> Any:
    """A step may add to its batch, or take from it."""
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item, copy_item) for item in value)
    if type(value) is dict:
        return {key: _copy_containers(item, copy_item) for key, item in value.items()}
    return copy_item(value)
