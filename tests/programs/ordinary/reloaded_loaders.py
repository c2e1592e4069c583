"""Scripts whose loaders are made anew, or reorder themselves, while they train."""

import os
import random

import torch
from kit import Classifier, KillAt, case, digest, fit, kill_once, make_trainer, result, samples
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset


@case
def pseudo_labels_in_reloaded_loaders():
    """The model labels the last samples, and picks how many."""

    class Model(Classifier):
        def relabel(self, count):
            features, labels = samples(count).tensors
            with torch.no_grad():
                scores = self(features)
            kept = count - int(scores.abs().sum() * 100) % 3 * 4
            soft = torch.cat([nn.functional.one_hot(labels[:8], 3), (3 * scores[8:]).softmax(1)])
            return DataLoader(TensorDataset(features[:kept], soft[:kept]), batch_size=4)

        def train_dataloader(self):
            return self.relabel(32)

        def val_dataloader(self):
            return self.relabel(24)

        def on_train_batch_start(self, batch, index):
            if self.current_epoch == 3 and index == 2:
                kill_once()

    trainer = make_trainer(reload_dataloaders_every_n_epochs=2)
    trainer.fit(model := Model())
    result(weights=digest(model), steps=trainer.global_step, loss=trainer.callback_metrics["val_loss"].item())


class Reshuffler(Sampler):
    """Each epoch shuffles the order of the one before."""

    def __init__(self):
        self.order, self.rng = list(range(32)), random.Random(3)

    def __len__(self):
        return 32

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


class Scaled(Dataset):
    def __init__(self, options, has_file=False):
        self.samples, self.options = samples(), options
        self.file = open(os.devnull) if has_file else None  # noqa: SIM115

    def __len__(self):
        return 32

    def __getitem__(self, index):
        features, label = self.samples[index]
        return features * self.options["scale"], label


class Scaler(Classifier):
    def __init__(self, make_loader):
        super().__init__()
        self.options, self.make_loader = {"scale": 1.0}, make_loader

    def train_dataloader(self):
        return self.make_loader(self)

    def on_train_batch_end(self, *_):
        self.options["scale"] *= 1.02


def fit_with_reloads(make_loader):
    """Each save brings a copy, so the last is from the middle of an epoch."""
    saver = ModelCheckpoint(every_n_train_steps=6)
    make_trainer(saver, KillAt(20), reload_dataloaders_every_n_epochs=1).fit(model := Scaler(make_loader))
    result(weights=digest(model))


@case
def reloaded_with_a_sampler_and_a_shared_dict():
    fit_with_reloads(lambda model: DataLoader(Scaled(model.options), 4, sampler=Reshuffler()))


@case
def reloaded_with_an_open_file():
    fit_with_reloads(lambda model: DataLoader(Scaled(model.options, has_file=True), 4))


@case
def sampler_that_shuffles_its_last_order():
    data = DataLoader(samples(), 4, sampler=Reshuffler())
    fit(model := Classifier(), ModelCheckpoint(every_n_train_steps=6), KillAt(20), data=data)
    result(weights=digest(model))
