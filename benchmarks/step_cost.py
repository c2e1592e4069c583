"""The guard's code that runs in every step, beside what stock Lightning runs in its place, inside a fit."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any, Callable

import lightning.pytorch as pl
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from lit_gpuguard.checks import batches
from lit_gpuguard.frameworks.trainer import patches
from lit_gpuguard.frameworks.trainer.call import current
from lit_gpuguard.rank import call_wrappers, ddp
from lit_gpuguard.rank.training import follow_optimizers
from lit_gpuguard.replicas import follower
from lit_gpuguard.system import patching

Action = Callable[[], object]


class Idle:
    _num_yielded = 1000

    def advance(self, *_: object) -> None:
        pass

    fetch = prepare = backward = advance


def unwrapped(function: Any) -> Any:
    """Without the guard's wrappers, and with the library's own."""
    while getattr(getattr(function, "__code__", None), "co_filename", "") == patching.__file__:
        function = function.__wrapped__
    return function


@contextlib.contextmanager
def stock_hooks(trainer: Any) -> Iterator[None]:
    """Take off all that the guard runs in each step of this fit."""
    patched = [
        (type(trainer.fit_loop.epoch_loop), "advance"),
        (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
        (torch.distributed.Reducer, "prepare_for_backward"),
        (torch.autograd, "backward"),
    ]
    guarded = [(owner, name, getattr(owner, name)) for owner, name in patched]
    optimizer_hooks = _global_optimizer_post_hooks.copy()
    _global_optimizer_post_hooks.clear()
    for owner, name, function in guarded:
        setattr(owner, name, unwrapped(function))
    with contextlib.ExitStack() as undoing:
        for name in ("on_train_batch_start", "post_backward"):
            hook = getattr(pl.strategies.DDPStrategy, name).__get__(trainer.strategy)
            undoing.enter_context(patching.replaced(trainer.strategy, name, hook))
        yield
    for owner, name, function in guarded:
        setattr(owner, name, function)
    _global_optimizer_post_hooks.update(optimizer_hooks)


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
    """Call it after a backward pass. The fit runs no task afterwards.

    The guard's wrappers go around functions that do nothing, since a real backward pass would drown them in noise.
    """
    strategy, optimizer, idle = trainer.strategy, trainer.optimizers[0], Idle()
    loss, reducer = torch.ones(()), strategy.model.reducer
    current.get().due = math.inf
    follow_optimizers(strategy._progress)  # as with several ranks
    *_, after_step = _global_optimizer_post_hooks.values()
    patching.wrap(Idle, "advance", patches._run_batch, is_hot=True)
    patching.wrap(Idle, "fetch", batches._fetch, is_hot=True)
    patching.wrap(Idle, "prepare", ddp._prepare_for_backward, is_hot=True)
    patching.wrap(Idle, "backward", follower._backward, is_hot=True)
    if torch.__version__ < "2.6" and strategy.root_device.type == "cuda":  # the call log
        patching.wrap(Idle, "backward", call_wrappers._backward, is_hot=True)

    def step(hooks: Any, choose: Callable[[Any], Any], optimizer_hooks: list[Any]) -> Action:
        advance, fetch, prepare, backward = map(choose, (Idle.advance, Idle.fetch, Idle.prepare, Idle.backward))

        def run() -> None:
            advance(idle, None)
            fetch(idle)
            hooks.on_train_batch_start(strategy, None, 0)
            prepare(reducer, [])
            backward(loss)
            hooks.post_backward(strategy, loss)
            for optimizer_hook in optimizer_hooks:
                optimizer_hook(optimizer, (), {})

        return run

    guarded = step(type(strategy), lambda function: function, [after_step])
    return extra_us(guarded, step(pl.strategies.DDPStrategy, unwrapped, []))
