"""Data that changes as training goes, and scripts that do more than one plain fit."""

import copy

import lightning.pytorch as pl
import torch
from kit import Classifier, KillAt, batches, case, digest, fit, kill_once, lab, make_trainer, result, samples
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Subset


@case
def curriculum_reloaded_every_two_epochs():
    """Killed in an odd epoch, it goes on with the loader of the even one, and reloads when it would have."""

    class Curriculum(pl.LightningDataModule):
        def train_dataloader(self):
            return batches(16 + 4 * self.trainer.current_epoch, shuffle=True)

        def val_dataloader(self):
            return batches(12, seed=2)

    model, trainer = Classifier(), make_trainer(KillAt(17), max_epochs=6, reload_dataloaders_every_n_epochs=2)
    trainer.fit(model, datamodule=Curriculum())
    result(weights=digest(model), steps=trainer.global_step)


@case
def own_resume_from_last():
    """A script that passes `ckpt_path="last"` itself, and saves inside epochs, keeps its place in two loaders."""

    class Model(Classifier):
        def training_step(self, batch, index):
            confidence = self(batch["unlabelled"][0]).softmax(1).amax(1)
            return self.loss(batch["labelled"]) - 0.3 * confidence.mean()

    loaders = {"labelled": batches(12, shuffle=True), "unlabelled": batches(40, seed=4, shuffle=True)}
    last = ModelCheckpoint(lab() / "checkpoints", every_n_train_steps=7, save_last=True)
    model, trainer = Model(), make_trainer(last, KillAt(17), max_epochs=-1, max_steps=34)
    trainer.fit(model, CombinedLoader(loaders, "max_size_cycle"), batches(12, seed=2), ckpt_path="last")
    result(weights=digest(model), steps=trainer.global_step, epochs=trainer.current_epoch)


@case
def head_then_everything_on_one_trainer():
    """The second fit of one Trainer and one model resumes as the second, unfrozen and at its lower rate."""
    model, trainer = Classifier(), make_trainer(KillAt(27), max_epochs=2)
    model.net[0].requires_grad_(False)
    trainer.fit(model, batches(shuffle=True), batches(12, seed=2))
    result(after_head=digest(model))

    model.requires_grad_(True)
    model.lr /= 10
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, batches(shuffle=True), batches(12, seed=2))
    result(weights=digest(model), steps=trainer.global_step)


@case
def active_learning_killed_in_setup():
    """Rounds that had finished give the same models and random numbers, so the same samples are labelled next."""
    everything, labelled = samples(64), list(range(12))

    class Round(pl.LightningDataModule):
        def setup(self, stage):
            if len(labelled) == 28:
                kill_once()
            self.chosen = Subset(everything, list(labelled))

        def train_dataloader(self):
            return DataLoader(self.chosen, batch_size=4, shuffle=True)

        def val_dataloader(self):
            return batches(12, seed=2)

    for number in range(3):
        model = Classifier()
        make_trainer(max_epochs=3, default_root_dir=lab() / f"round{number}").fit(model, datamodule=Round())
        confidence = model(everything.tensors[0]).softmax(1).amax(1)
        labelled += [row for row in confidence.argsort().tolist() if row not in labelled][:8]
        result(**{f"round{number}": digest(model)})
    result(labelled=labelled)


@case
def snapshot_ensemble_killed_in_export():
    """With no checkpoints, the snapshots that a callback holds in memory are all exported by `on_train_end`."""

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=2)]

    class Snapshots(pl.Callback):
        def __init__(self):
            self.members = []

        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch % 2 == 1:
                self.members.append(copy.deepcopy(module.net))

        def on_train_end(self, trainer, module):
            for number, member in enumerate(self.members):
                torch.save(member.state_dict(), lab() / f"member{number}.pt")
                kill_once()

    model = Model()
    fit(model, Snapshots(), max_epochs=6, enable_checkpointing=False)
    result(weights=digest(model), members=[digest_of_export(path) for path in sorted(lab().glob("member*.pt"))])


def digest_of_export(path):
    net = Classifier().net
    net.load_state_dict(torch.load(path))
    return digest(net)
