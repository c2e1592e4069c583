"""What the programs share: a registry, a tiny model with its data, faults, and things that a user wants kept."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lit_gpuguard.fabric
from lit_gpuguard import HangWatchdog, SafeDDP

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
BRIEF_S = 0.5  # long enough to lose a race against a kill
SLOW_S = 7  # longer than the few seconds of grace that launchers give

PROGRAMS = {}


def leaves(*patterns, launch="script"):
    """Registers a program. The test reads the arguments from the source, so they must be literals.

    `patterns` are the files that it must leave. `launch` is "script", "run" for `gpuguard run`, or "tasks": one
    process for each of two ranks, as a scheduler starts them, with no launcher that kills one when the other fails.
    """

    def register(function):
        PROGRAMS[function.__name__] = function
        return function

    return register


def say(*words):
    """Prints a line that the test compares. It is not flushed, so a process that is killed loses it."""
    sys.stdout.write(f"kept: {' '.join(map(str, words))}\n")


def fail():
    sys.stderr.write("planted an exception\n")
    raise ValueError("a bad batch")


def send(number):
    """Signals this process, so the signal lands at the same place in every run."""
    sys.stderr.write(f"planted {number.name}\n")
    os.kill(os.getpid(), number)


def sigterm():
    send(signal.SIGTERM)


def sigint():
    send(signal.SIGINT)


def sigusr1():
    send(signal.SIGUSR1)


def note_signal(number):
    """Handles the signal by adding it to the list that is returned."""
    received = []
    signal.signal(number, lambda *_: received.append(number))
    return received


def on_any_rank(flag):
    dist.all_reduce(votes := torch.tensor([int(bool(flag))]))
    return bool(votes)


def write(name, text="done", after_s=0):
    time.sleep(after_s)
    Path(name).write_text(f"{text}\n")


def save(module, name="weights.pt", after_s=0):
    time.sleep(after_s)
    torch.save(module.state_dict(), name)


def left_open(name, opener=open, mode="w"):
    """A file that nobody closes: only the interpreter's exit flushes it."""
    return opener(name, mode)


def copy_in_background(source, target, pause_s=2):
    """Stands for rsync or an upload, which is half done when the script exits."""
    subprocess.Popen(f"(head -c 500 {source}; sleep {pause_s}; tail -c +501 {source}) > {target}", shell=True)


def batches(count=32, seed=1, **options):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=4, **options)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def loss_of(net, batch):
    features, labels = batch
    return nn.functional.cross_entropy(net(features), labels)


class Model(pl.LightningModule):
    def __init__(self, lr=0.03):
        super().__init__()
        self.net, self.lr = mlp(), lr

    def training_step(self, batch, index):
        loss = loss_of(self.net, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", loss_of(self.net, batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", loss_of(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=self.lr)


class At(pl.Callback):
    """Calls `action` as a step begins, on one rank or on all."""

    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.step and self.rank in (None, trainer.global_rank):
            self.action()


class Journal(pl.Callback):
    """Writes a line for each step to each of the open files."""

    def __init__(self, *files):
        self.files = files

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        for file in self.files:
            print(trainer.global_step, outputs["loss"].item(), file=file)


class SaveAtEnd(pl.Callback):
    def on_train_end(self, trainer, module):
        save(module, f"weights{trainer.global_rank}.pt")
        say("rank", trainer.global_rank, "trained to step", trainer.global_step)


class SaveOnException(pl.Callback):
    def __init__(self, after_s=BRIEF_S):
        self.after_s = after_s

    def on_exception(self, trainer, module, error):
        save(module, f"crash{trainer.global_rank}.pt", self.after_s)
        say("rank", trainer.global_rank, "saved step", trainer.global_step, "after", type(error).__name__)


def make_trainer(*callbacks, **options):
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    defaults = {**QUIET, "max_epochs": 3, "enable_checkpointing": saves, "log_every_n_steps": 1}
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def one_device(*callbacks, **options):
    return make_trainer(*callbacks, HangWatchdog(), devices=1, **options)


def two_ranks(*callbacks, start="fork", **options):
    return make_trainer(*callbacks, devices=2, strategy=SafeDDP(start_method=start), **options)


def two_tasks(*callbacks, **options):
    """With LOCAL_RANK set, Lightning starts no process of its own."""
    return two_ranks(*callbacks, start="popen", **options)


def fit(trainer, model=None):
    """Three epochs of eight steps, or of four on two ranks."""
    trainer.fit(model or Model(), batches(), batches(8, seed=2))
    return trainer


def make_fabric(start="fork", **options):
    return Fabric(accelerator="cpu", devices=2, strategy=lit_gpuguard.fabric.SafeDDP(start_method=start), **options)


def fabric_steps(fabric, net):
    """Trains, and yields the number of each step that is done."""
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    for step, batch in enumerate(fabric.setup_dataloaders(batches(64))):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, batch))
        optimizer.step()
        yield step


def plain_steps(rank, net):
    """The same with no Lightning."""
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}", rank=rank, world_size=2)
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
    for step, batch in enumerate(batches(seed=rank)):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        yield step


def fork_two(function):
    torch.multiprocessing.start_processes(function, nprocs=2, start_method="fork")
