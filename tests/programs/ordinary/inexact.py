"""Scripts that cannot resume exactly, and must say so."""

import itertools
import os

import numpy as np
import torch
from kit import Classifier, KillAt, batches, case, digest, fit, kill_once, make_trainer, result, samples
from lightning.pytorch.callbacks import ModelCheckpoint
from reloaded_loaders import Scaled, Scaler
from torch.utils.data import DataLoader, TensorDataset, random_split


def split_without_seed():
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "little"))
    return DataLoader(random_split(samples(64), [32, 32], generator)[0], batch_size=4)


@case
def unseeded_split_with_checkpoints():
    fit(Classifier(), KillAt(20), data=split_without_seed())


@case
def unseeded_split_with_nothing_saved():
    trainer = fit(Classifier(), KillAt(20), data=split_without_seed(), enable_checkpointing=False)
    result(steps=trainer.global_step)


@case
def second_stream_read_by_hand():
    """Python cannot tell how far an iterator has come."""

    class Model(Classifier):
        def training_step(self, batch, index):
            return self.loss(batch) + self.loss(next(self.others))

    model = Model()
    model.others = itertools.cycle(batches(28, seed=5))
    fit(model, KillAt(20))


@case
def state_outside_python():
    """No path leads to it, so only the check of the first step can tell."""

    class Model(Classifier):
        def training_step(self, batch, index):
            os.environ["TEST_WARMTH"] = os.environ.get("TEST_WARMTH", "") + "."
            return self.loss(batch) * len(os.environ["TEST_WARMTH"])

    fit(Model(), KillAt(20))


@case
def noise_without_seed():
    class Model(Classifier):
        def training_step(self, batch, index):
            return self.loss(batch) * (1 + np.random.default_rng().random())

    result(steps=fit(Model(), KillAt(20)).global_step)


@case
def augmentation_in_persistent_workers():
    def jitter(items):
        features, labels = torch.utils.data.default_collate(items)
        return features + torch.rand(()), labels

    data = batches(num_workers=1, persistent_workers=True, collate_fn=jitter, multiprocessing_context="fork")
    result(steps=fit(Classifier(), KillAt(20), data=data).global_step)


@case
def killed_in_the_first_step():
    fit(model := Classifier(), KillAt(0))
    result(weights=digest(model))


@case
def killed_after_a_nan():
    """The NaN comes from the machine, and so only once."""

    class Model(Classifier):
        def training_step(self, batch, index):
            is_spoilt = self.global_step == 10 and os.environ.get("SLURM_RESTART_COUNT") == "0"
            if self.global_step == 26:
                kill_once()
            return self.loss(batch) * (float("nan") if is_spoilt else 1)

    fit(model := Model())
    result(weights=digest(model))


@case
def pseudo_labels_that_cannot_be_saved():
    def relabel(model):
        data = Scaled(model.options, has_file=True)
        features, _ = data.samples.tensors
        data.samples = TensorDataset(features, model(features).detach().softmax(1))
        return DataLoader(data, 4)

    saver = ModelCheckpoint(every_n_train_steps=6)
    make_trainer(saver, KillAt(20), reload_dataloaders_every_n_epochs=1).fit(Scaler(relabel))
