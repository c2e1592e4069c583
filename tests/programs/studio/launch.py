"""Does things in the order of threestudio's launcher, on the CPU. Usage: CONFIG RANKS [key=value ...]"""

import contextlib
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import faults
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from threestudio.utils.config import load_config


class System(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        print("building the system", flush=True)
        self.options = config
        self.layer = torch.nn.Linear(1, 1)
        self.unused = torch.nn.Linear(1, 1) if config.get("unused") else None
        if earlier := config.get("geometry_convert_from"):
            load_config(earlier)
        if error := config.get("error"):
            raise RuntimeError(error)

    def on_fit_start(self):
        if (encoder := self.options.get("encoder")) and self.global_rank == 0:
            child = multiprocessing.get_context("fork").Process(target=getattr(faults, encoder), args=(None,))
            child.start()
            child.join()
            if child.exitcode:
                raise FileNotFoundError("Text embedding file a.pt for model m and prompt [p] not found.")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        guards = [type(part).__name__ for part in (self.trainer.strategy, *self.trainer.callbacks)]
        print(f"runs with {' '.join(guards)}, group={torch.distributed.is_initialized()}\n", end="", flush=True)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum()

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    for file in Path("custom").glob("*.py"):
        with contextlib.suppress(Exception):
            runpy.run_path(str(file))
    config = load_config(sys.argv[1], sys.argv[3:], n_gpus=int(sys.argv[2]))
    system, data = System(config.system), torch.utils.data.DataLoader(torch.ones(8, 1))
    trainer = pl.Trainer(callbacks=[], logger=False, accelerator="cpu", devices=config.n_gpus, **config.trainer)
    OmegaConf.save(config, os.path.join(config.trial_dir, "parsed.yaml"))
    trainer.fit(system, data, ckpt_path=config.resume)
    trainer.test(system, data)
