"""A training with loggers and every kind of clean-up. Its argument is JSON with any of the options in ``DEFAULTS``."""

import atexit
import contextlib
import gzip
import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import faults
import gpu_faults
import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lit_gpuguard import HangWatchdog, SafeDDP

DEFAULTS = {
    "fault": "block",
    "rank": 1,
    "ranks": 2,
    "start": "popen",
    "device": "cpu",
    "settings": {},
    "loggers": False,
    "clean_up": None,  # a function of this file, which each rank calls in its `finally`
    "beside": None,  # one that rank 0 calls in the step of the fault
    "queues_checkpoints": False,
    "catches": False,
}
options = types.SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
FAULT_STEP = 12


def mark(name):
    Path(f"{name}{os.environ.get('LOCAL_RANK', 0)}").touch()


def write_slowly(model):
    with open("mesh.obj", "w") as file:
        for _ in range(14):
            file.write("v 0 0 0\n")
            time.sleep(0.5)


def encode_slowly(model):
    subprocess.run("(echo first; sleep 7; echo last) > video.txt", shell=True)


def copy_in_background(model):
    Path("source").write_text("whole")
    subprocess.Popen("(sleep 9; cat) < source > copy", shell=True)


def copy_later(model):
    subprocess.Popen("sleep 9; touch copied", shell=True)


def exit_with_0(model):
    os._exit(0)


def try_for_ever(model):
    while True:
        with contextlib.suppress(BaseException):
            make_trainer().fit(model, torch.utils.data.DataLoader(torch.ones(80, 2)))


def upload(model):
    os.system("(sleep 5; touch uploaded) &")


def meet(model):
    with contextlib.suppress(RuntimeError):
        torch.distributed.barrier()
    mark("after_barrier")


def read_gpu(model):
    torch.ones(1, device="cuda").sum().item()


def stick_and_sleep(model):
    os.environ["VGPU_STUCK_KERNEL"] = f"{model.local_rank}:1"
    model.net.weight.data.mul_(1)
    faults.block(model)


def find(name):
    return globals().get(name) or getattr(faults, name, None) or getattr(gpu_faults, name)


class SlowIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(2)
        super().save_checkpoint({"step": checkpoint["global_step"]}, path)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def on_train_start(self):
        self.rows = open(f"rows{self.global_rank}.txt", "w")  # noqa: SIM115
        self.packed = gzip.open(f"rows{self.global_rank}.gz", "wt")  # noqa: SIM115

    def training_step(self, batch, index):
        if index == FAULT_STEP:
            if options.beside and self.global_rank == 0:
                find(options.beside)(self)
            if self.global_rank == options.rank:
                find(options.fault)(self)
        loss = self.net(batch).square().mean()
        if index < FAULT_STEP:
            self.log("loss", loss.item())
            for file in (self.rows, self.packed):
                print(index, file=file)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Hooks(pl.Callback):
    def on_exception(self, trainer, module, error):
        mark("on_exception")


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        pass

    def finalize(self, status):
        with open(f"finalized{os.getpid()}", "a") as file:
            print(status, file=file)


def make_trainer():
    loggers = False
    if options.loggers:
        wandb = pl.loggers.WandbLogger(save_dir=".", offline=True)
        loggers = [pl.loggers.CSVLogger("csv"), pl.loggers.TensorBoardLogger("tensorboard"), wandb, Recorder()]
    callbacks = [Hooks()] + [HangWatchdog(**options.settings)] * (options.ranks == 1)
    if options.queues_checkpoints:
        callbacks.append(pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1))
    return pl.Trainer(
        strategy=SafeDDP(start_method=options.start, **options.settings) if options.ranks > 1 else "auto",
        accelerator=options.device,
        devices=options.ranks,
        max_epochs=1,
        logger=loggers,
        log_every_n_steps=1,
        callbacks=callbacks,
        plugins=[AsyncCheckpointIO(SlowIO())] * options.queues_checkpoints,
        enable_checkpointing=options.queues_checkpoints,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


if __name__ == "__main__":
    atexit.register(mark, "atexit")
    model = Model()
    try:
        make_trainer().fit(model, torch.utils.data.DataLoader(torch.ones(80, 2)))
    except BaseException:
        if not options.catches:
            raise
    finally:
        mark("finally")
        if options.clean_up:
            find(options.clean_up)(model)
