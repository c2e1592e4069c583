"""The checks of a loop that the user has written, with or without Fabric."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from typing import Any, Callable

from lit_gpuguard.checks.loop import list_trained
from lit_gpuguard.checks.measurer import Measurer
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.rank import frames
from lit_gpuguard.rank.call import GuardedCall
from lit_gpuguard.rank.training import OwnLoop

_PASSES_WITHOUT_STEP = 16


class CheckedOwnLoop(OwnLoop):
    """It learns of the optimizers as they step, and of the model from the variables of the user's functions."""

    last_step = math.inf
    steps_in_epoch = 0
    epoch = None
    may_be_training = True

    def __init__(self, spec: JobSpec, rank: int) -> None:
        super().__init__()
        self._spec, self._rank, self._thread = spec, rank, threading.get_ident()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._measurer = Measurer(self, rank, spec.world_size, spec.local_ranks) if spec.settings.checks else None
        if self._measurer is not None:
            self.after_step.tasks += [self._measurer.finite, self._measurer.memory]
        self.passes = self._stepped_passes = self._step_before = self._passes_at_step = 0
        self._before_backward = GuardedCall()
        """Its tasks count each backward pass that follows a step. Only then is a sharded optimizer surely done."""
        if self._measurer is not None and spec.world_size > 1:
            self._before_backward.tasks.append(self._measurer.digests)
        self._before_backward.start(0)

    @property
    def measurer(self) -> Measurer | None:
        return self._measurer

    def follow(self, undoing: contextlib.ExitStack) -> None:
        if self._spec.settings.on_nan == "stop":
            from lit_gpuguard.non_finite.stop import NanStop, Search

            self.nan_stop = NanStop(self, Search(), self._rank, self._spec.world_size)
            undoing.enter_context(self.nan_stop.checking())

    def run_backward(self, roots: list[Any], backward: Callable[[], None]) -> None:
        if self._measurer is not None and len(roots) == 1 and roots[0].numel() == 1:
            self._measurer.finite.keep_loss(self.step, roots[0].detach())
        self.passes += 1
        if self.step != self._step_before or self.passes == 1:
            if self._stepped_passes >= self._before_backward.due:
                self._before_backward.before_batch(self._stepped_passes)
                self._before_backward.after_batch()
            self._stepped_passes, self._step_before = self._stepped_passes + 1, self.step
            self._passes_at_step = self.passes - 1
        super().run_backward(roots, backward)
        # A gradient scaler skips every step once the loss stays NaN, and the watch would wait for a step.
        if self._measurer is not None and (self.passes - self._passes_at_step) % _PASSES_WITHOUT_STEP == 0:
            self._measurer.finite.before_batch(self.step)

    def note_optimizer_step(self, optimizer: Any) -> None:
        self.note_optimizer(optimizer)
        super().note_optimizer_step(optimizer)

    def note_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer

    def list_optimizers(self) -> list[Any]:
        return list(self._optimizers.values())

    def list_owners(self) -> dict[str, Any]:
        top = sys._current_frames().get(self._thread)
        own = [frame for frame in frames.walk(top) if stacks.is_user_file(frame.f_code.co_filename)]
        scopes = [*(frame.f_globals for frame in own[:1]), *(frame.f_locals for frame in reversed(own))]
        return {name: value for scope in scopes for name, value in list(scope.items()) if not name.startswith("__")}

    def list_replicas(self) -> list[Any]:
        """A wrapper that no optimizer trains may belong to an earlier fit."""
        trained = list_trained(self.list_optimizers())
        found = [wrapper for wrapper in wrappers.list_all() if any(map(wrapper.knows, trained)) or wrapper.reductions]
        return [wrapper.find_ddp() for wrapper in found]
