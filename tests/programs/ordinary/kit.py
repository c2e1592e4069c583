"""What the cases share: a registry, a way to report, one kill, and a tiny model with its data."""

import hashlib
import json
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}


CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def lab():
    """The folder that holds all that a run writes."""
    return Path(os.environ["TEST_LAB"])


def result(**values):
    with open(lab() / "results", "a") as file:
        file.write(json.dumps(values) + "\n")


def kill_once(name="kill"):
    """Kills this process, the first time that a disturbed run comes here."""
    marker = lab() / f"fault-{name}"
    if "TEST_DISTURB" in os.environ and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class KillAt(pl.Callback):
    """Kills the last rank as it begins a batch with `step` optimiser steps behind it."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            kill_once()


def digest(module):
    """A short hash of the module's parameters and buffers."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        hashed.update(name.encode() + tensor.numpy().tobytes())
    return hashed.hexdigest()[:12]


def samples(count=32, seed=1):
    """Points with six features, in three classes."""
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, (features[:, :3] + features[:, 3:] / 2).argmax(1))


def batches(count=32, seed=1, **options):
    """Eight batches, unless `count` says otherwise."""
    return DataLoader(samples(count, seed), batch_size=4, **options)


def mlp(*middle, inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


class Classifier(pl.LightningModule):
    def __init__(self, *middle, lr=0.03):
        super().__init__()
        self.net, self.lr = mlp(*middle), lr

    def forward(self, features):
        return self.net(features)

    def loss(self, batch, **options):
        features, labels = batch
        return nn.functional.cross_entropy(self(features), labels, **options)

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def make_trainer(*callbacks, **options):
    defaults = {**QUIET, "max_epochs": 4, "logger": False, "default_root_dir": lab()}
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, *callbacks, data=None, **options):
    """Trains for four epochs of eight steps, validating after each, and returns the trainer."""
    trainer = make_trainer(*callbacks, **options)
    validation = batches(12, seed=2) if hasattr(model, "loss") else None
    trainer.fit(model, batches() if data is None else data, validation)
    return trainer
