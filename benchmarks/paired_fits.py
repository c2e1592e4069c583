"""Short fits of a tiny model, stock and guarded in turn, in one job. Separate runs differ too much to compare."""

import json
import logging
import statistics
import time
import warnings
from typing import Callable

import lightning.pytorch as pl
import torch

from lit_gpuguard import SafeDDP
from lit_gpuguard.rank import life

PAIRS, STEPS = 60, 100


class Tiny(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.times: list[float] = []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return self.layer(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class TimesTheHook(Tiny):
    def on_train_start(self) -> None:
        strategy = self.trainer.strategy
        # All that the guard does in a step, and the hook that it stands in for.
        hooks = (strategy.on_train_batch_start, pl.strategies.DDPStrategy().on_train_batch_start)
        self.hook_us = {}
        for name, pause_s, calls in (("back to back", 0.0, 20000), ("one call per 5 ms", 0.005, 400)):
            guarded, stock = zip(*([time_call(hook, pause_s) for hook in hooks] for _ in range(calls)))
            self.hook_us[name] = (statistics.median(guarded), statistics.median(stock))


def time_call(hook: Callable[..., None], pause_s: float) -> float:
    if pause_s:
        time.sleep(pause_s)
    began = time.perf_counter()
    hook(None, 0)
    return 1e6 * (time.perf_counter() - began)


def fit(model: Tiny, is_guarded: bool) -> tuple[float, float]:
    """The time to the first step, and the median step once the sentinel has started."""
    life.discharge()  # no thread, no sentinel: each guarded fit starts its own
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    time.sleep(0.05)
    began = time.perf_counter()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    settle = pl.callbacks.LambdaCallback(on_train_start=lambda *_: time.sleep(0.3))
    strategy = SafeDDP() if is_guarded else pl.strategies.DDPStrategy()
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=[settle], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8 * STEPS, 8), batch_size=4))
    return model.times[0] - began, statistics.median(b - a for a, b in zip(model.times[10:], model.times[11:]))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    fit(timed := TimesTheHook(), is_guarded=True)
    pairs = []
    for index in range(PAIRS):
        results = {guarded: fit(Tiny(), guarded) for guarded in ((False, True) if index % 2 else (True, False))}
        pairs.append(list(zip(results[False], results[True])))
    if torch.distributed.get_rank() == 0:
        starts, steps = zip(*pairs)
        print(json.dumps({"hook_us": timed.hook_us, "start_s": starts, "step_s": steps}))
