"""A hang becomes a quick failure, torchrun restarts the job, and it resumes from its last checkpoint.

torchrun --nproc-per-node 2 --max-restarts 2 examples/restart.py --hang-at 12
"""

import argparse
import hashlib
import os
import threading
from pathlib import Path

import lightning.pytorch as pl
from minimal import Sphere

from lit_gpuguard import SafeDDP


class HangOnce(pl.Callback):
    """Stands in for bad luck: in attempt n, rank 1 blocks at the n-th of the steps."""

    def __init__(self, steps: list[int]) -> None:
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        self.steps = steps[attempt : attempt + 1]

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_rank == 1 and trainer.global_step in self.steps:
            threading.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path, default=Path("outputs/restart"))
    parser.add_argument("--hang-at", type=int, nargs="*", default=[], metavar="STEP")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    model, last = Sphere(), arguments.folder / "last.ckpt"
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=4,
        strategy=SafeDDP(hang_timeout="5s"),
        default_root_dir=arguments.folder,
        callbacks=[pl.callbacks.ModelCheckpoint(arguments.folder, save_last=True), HangOnce(arguments.hang_at)],
        logger=False,
    )
    trainer.fit(model, ckpt_path=last if last.exists() else None)
    if trainer.is_global_zero:
        weights = repr([parameter.tolist() for parameter in model.parameters()])
        (arguments.folder / "weights.txt").write_text(hashlib.sha256(weights.encode()).hexdigest())


if __name__ == "__main__":
    main()
