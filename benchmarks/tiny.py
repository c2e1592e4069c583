"""A model whose step is nearly all overhead, a small real one, and a Trainer on the ranks that torchrun started."""

import logging
import os
import time
import warnings
from typing import Any

import lightning.pytorch as pl
import torch

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
logging.disable(logging.INFO)
warnings.simplefilter("ignore")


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


class Sdf(Tiny):
    """A small signed distance field, with the eikonal loss on its normals."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [part for _ in range(3) for part in (torch.nn.Linear(64, 64), torch.nn.Softplus())]
        self.layer = torch.nn.Sequential(torch.nn.Linear(3, 64), *hidden, torch.nn.Linear(64, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.times.append(time.perf_counter())
        points = torch.rand(2048, 3, requires_grad=True)
        distances = self.layer(points).squeeze(1)
        (normals,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
        return (distances - points.norm(dim=1)).square().mean() + (normals.norm(dim=1) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def fit(model: Tiny, strategy: Any, steps: int, **options: Any) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    trainer = pl.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=1, **QUIET, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4 * ranks * steps, 8), batch_size=4))
