"""A step's time with each way of finding a NaN, over stock DDP's. The ways take turns in one process."""

import os
import statistics
import time
from typing import Any, Callable

import lightning.pytorch as pl
import torch
from common import spread
from tiny import Tiny, fit

from lit_gpuguard import SafeDDP
from lit_gpuguard.rank.session import session

ROUNDS, STEPS, WARM_UP, POINTS = 15, 150, 30, 256
WAYS: dict[str, Callable[[], dict[str, Any]]] = {
    "stock": lambda: {"strategy": pl.strategies.DDPStrategy()},
    "stock again, as a control": lambda: {"strategy": pl.strategies.DDPStrategy()},
    "the default warning": lambda: {"strategy": SafeDDP()},
    'on_nan="stop"': lambda: {"strategy": SafeDDP(on_nan="stop")},
    "detect_anomaly": lambda: {"strategy": pl.strategies.DDPStrategy(), "detect_anomaly": True},
}


class Sdf(Tiny):
    """A small signed distance field, with the eikonal loss on its normals."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [part for _ in range(3) for part in (torch.nn.Linear(64, 64), torch.nn.Softplus())]
        self.layer = torch.nn.Sequential(torch.nn.Linear(3, 64), *hidden, torch.nn.Linear(64, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.times.append(time.perf_counter())
        points = torch.rand(POINTS, 3, requires_grad=True)
        distances = self.layer(points).squeeze(1)
        (normals,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
        return (distances - points.norm(dim=1)).square().mean() + (normals.norm(dim=1) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def time_step(way: str) -> float:
    session.unregister()
    fit(model := Sdf(), steps=STEPS, **WAYS[way]())
    return (model.times[-1] - model.times[WARM_UP]) / (STEPS - WARM_UP - 1)


if __name__ == "__main__":
    os.environ["WORLD_SIZE"] = "1"
    torch.set_num_threads(1)
    rounds = [{way: time_step(way) for way in WAYS} for _ in range(ROUNDS)]
    print(f"Stock's step: {1e3 * statistics.median(times['stock'] for times in rounds):.2f} ms")
    for way in list(WAYS)[1:]:
        print(f"{way}: {spread([times[way] / times['stock'] for times in rounds], 'of stock', 2)}")
