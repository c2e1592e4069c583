"""What it costs to follow a change of a million Gaussians, beside gradients that are all-reduced by hand.

Run it with ``torchrun --nproc-per-node 2``. Every few steps, each parameter is replaced by one with 1% more rows.
"""

import itertools
import time
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from common import spread
from tiny import Tiny, fit

from lit_gpuguard import SafeDDP
from lit_gpuguard.rank.session import session

GAUSSIANS, CHANGES, EVERY = 1_000_000, 8, 6
WIDTHS = {"means": 3, "colours": 48, "opacities": 1, "scales": 3, "rotations": 4}


class Gaussians(Tiny):
    def __init__(self, is_by_hand: bool) -> None:
        super().__init__()
        self.automatic_optimization, self.is_by_hand = False, is_by_hand
        self.layer = torch.nn.ParameterDict({name: torch.ones(GAUSSIANS, width) for name, width in WIDTHS.items()})
        self.step_s: list[float] = []

    def training_step(self, batch: torch.Tensor) -> None:
        dist.barrier()
        began = time.perf_counter()
        loss = sum(parameter.sum() for parameter in self.parameters())
        if self.is_by_hand:
            loss.backward()
            for parameter in self.parameters():
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
        else:
            self.manual_backward(loss)
        self.step_s.append(time.perf_counter() - began)
        self.zero_grad()
        if len(self.step_s) % EVERY == 0:
            for name, old in self.layer.items():
                self.layer[name] = torch.nn.Parameter(torch.cat([old, old[: GAUSSIANS // 100]]).detach())


def measure(name: str, strategy: Any, is_by_hand: bool) -> None:
    session.unregister()
    fit(model := Gaussians(is_by_hand), strategy, EVERY * (CHANGES + 1))
    cycles = [model.step_s[first : first + EVERY] for first in range(EVERY, len(model.step_s), EVERY)]
    steady = list(itertools.chain.from_iterable(cycle[2:] for cycle in cycles))
    extra = [sum(cycle[:2]) - 2 * sum(cycle[2:]) / (EVERY - 2) for cycle in cycles]  # DDP regroups in the second step
    if dist.get_rank() == 0:
        print(f"{name}: a step {spread(steady, 's', 2)}; a change adds {spread(extra, 's', 2)}")


if __name__ == "__main__":
    measure("By hand", pl.strategies.DDPStrategy(), is_by_hand=True)
    measure("SafeDDP", SafeDDP(), is_by_hand=False)
