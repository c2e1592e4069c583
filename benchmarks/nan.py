"""A step's time with each way of finding a NaN, over stock DDP's. The ways take turns in one process."""

import os
import statistics
from typing import Any, Callable

import lightning.pytorch as pl
import torch
from common import spread
from tiny import Sdf, fit

from lit_gpuguard import SafeDDP
from lit_gpuguard.rank.session import session

ROUNDS, STEPS, WARM_UP = 10, 80, 20
WAYS: dict[str, Callable[[], dict[str, Any]]] = {
    "stock": lambda: {"strategy": pl.strategies.DDPStrategy()},
    "stock again, as a control": lambda: {"strategy": pl.strategies.DDPStrategy()},
    "the default warning": lambda: {"strategy": SafeDDP()},
    'on_nan="stop"': lambda: {"strategy": SafeDDP(on_nan="stop")},
    "detect_anomaly": lambda: {"strategy": pl.strategies.DDPStrategy(), "detect_anomaly": True},
}


def time_step(way: str) -> float:
    session.unregister()
    os.environ["WORLD_SIZE"] = "1"  # Lightning removes it after each fit
    fit(model := Sdf(), steps=STEPS, **WAYS[way]())
    return (model.times[-1] - model.times[WARM_UP]) / (STEPS - WARM_UP - 1)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning raises the number, and each fit's sentinel starts on a busy core
    torch.set_num_threads(1)
    rounds = [{way: time_step(way) for way in WAYS} for _ in range(ROUNDS)]
    print(f"Stock's step: {1e3 * statistics.median(times['stock'] for times in rounds):.2f} ms")
    for way in list(WAYS)[1:]:
        print(f"{way}: {spread([times[way] / times['stock'] for times in rounds], 'of stock', 2)}")
