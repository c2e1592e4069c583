"""The guard's code that runs in every step, beside what stock Lightning runs in its place, inside a fit."""

import math
import statistics
import time
from typing import Any, Callable

import lightning.pytorch as pl
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from lit_gpuguard.frameworks.trainer import patches
from lit_gpuguard.frameworks.trainer.call import current
from lit_gpuguard.rank.training import follow_optimizers
from lit_gpuguard.system.patching import wrap

Action = Callable[[], object]


class Loop:
    def advance(self, fetcher: object) -> None:
        pass


def unwrapped(function: Any) -> Any:
    return getattr(function, "__wrapped__", function)


def extra_us(guarded: Action, stock: Action) -> dict[str, float]:
    """The difference of the medians. The two take turns, so that both see the same machine."""
    found = {}
    for name, pause_s, pairs in (("back to back", 0.0, 5000), ("one per 5 ms", 0.005, 600)):
        times: dict[Action, list[int]] = {guarded: [], stock: []}
        for _ in range(pairs):
            for action, taken in times.items():
                if pause_s:
                    time.sleep(pause_s)
                began = time.perf_counter_ns()
                action()
                taken.append(time.perf_counter_ns() - began)
        found[name] = (statistics.median(times[guarded]) - statistics.median(times[stock])) / 1e3
    return found


def of_step(trainer: Any) -> dict[str, float]:
    """Call it after a backward pass. The fit runs no task afterwards."""
    strategy, loop, optimizer = trainer.strategy, Loop(), trainer.optimizers[0]
    loss = torch.ones((), requires_grad=True)
    wrap(Loop, "advance", patches._run_batch, is_hot=True)
    current.get().due = math.inf
    follow_optimizers(strategy._progress)  # as with several ranks
    *_, after_step = _global_optimizer_post_hooks.values()

    def step(advance: Any, hook: Any, backward: Any, optimizer_hooks: list[Any]) -> Action:
        def run() -> None:
            advance(loop, None)
            hook(strategy, None, 0)
            backward(loss)
            for optimizer_hook in optimizer_hooks:
                optimizer_hook(optimizer, (), {})

        return run

    backward = torch.autograd.backward
    guarded = step(Loop.advance, type(strategy).on_train_batch_start, backward, [after_step])
    stock = step(unwrapped(Loop.advance), pl.strategies.DDPStrategy.on_train_batch_start, unwrapped(backward), [])
    return extra_us(guarded, stock)
