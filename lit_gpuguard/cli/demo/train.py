"""A small training with a fault on rank 1. Run it as ``python train.py FAULT``."""

import ctypes
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator

import lightning.pytorch as pl
import torch

from lit_gpuguard import SafeDDP

FAULT = sys.argv[-1]


def is_first_time() -> bool:
    """After a restart, the bad luck is over."""
    return os.environ.get("GPUGUARD_RESTART_COUNT", "0") == "0"


class Points(torch.utils.data.IterableDataset[torch.Tensor]):
    def __init__(self, is_faulty: bool) -> None:
        self.fault = FAULT if is_faulty else None

    def __iter__(self) -> Iterator[torch.Tensor]:
        for index in range(20 if self.fault == "uneven" else 100):
            if self.fault == "loader" and index == 20 and is_first_time():
                threading.Event().wait()
            yield torch.randn(64, 3)


class Sphere(pl.LightningModule):
    """Learns the signed distance to a sphere."""

    def __init__(self) -> None:
        super().__init__()
        self.sdf = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def training_step(self, points: torch.Tensor) -> torch.Tensor:
        loss = (self.sdf(points) - (points.norm(dim=1, keepdim=True) - 1)).square().mean()
        if self.global_rank == 1 and self.global_step == 20 and is_first_time():
            if FAULT == "deadlock":
                self.log("loss", loss, sync_dist=True)
            elif FAULT == "stall":
                threading.Semaphore(0).acquire()
            elif FAULT == "exception":
                raise ValueError("the mesh has no faces")
            elif FAULT == "crash":
                ctypes.string_at(0)
            elif FAULT == "exit":
                sys.exit(0)
        return loss

    def on_train_end(self) -> None:
        if self.global_rank == 0 and FAULT != "uneven":
            print(f"train.py has finished all {self.global_step} steps.", flush=True)

    def train_dataloader(self) -> torch.utils.data.DataLoader[torch.Tensor]:
        workers = int(FAULT == "loader")
        return torch.utils.data.DataLoader(Points(self.global_rank == 1), batch_size=None, num_workers=workers)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    for library in ("lightning", "lightning.pytorch", "lightning.fabric", "torch.multiprocessing.spawn"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    # A stall cannot be proved, and by default gets 5 minutes. The other faults need no timeout.
    strategy = SafeDDP(start_method="fork", barrier_timeout=4 if FAULT in ("stall", "loader") else None)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy=strategy,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Sphere())
