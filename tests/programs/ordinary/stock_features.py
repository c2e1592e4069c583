"""Lightning's own callbacks, plugins, loggers and command line, used as its manual shows."""

import gzip
import io
from pathlib import Path

import lightning.pytorch as pl
import torch
from kit import QUIET, Classifier, KillAt, batches, case, digest, fit, kill_once, lab, make_trainer, result, samples
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader


@case
def stochastic_weight_averaging():
    """The average keeps its earlier epochs, and the extra epoch for batch norm runs once."""
    swa = callbacks.StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=2)
    model = Classifier(nn.BatchNorm1d(8))
    trainer = fit(model, swa, KillAt(28), max_epochs=5)
    result(weights=digest(model), averaged=int(swa.n_averaged), steps=trainer.global_step)


@case
def lottery_ticket_pruning():
    """The masks survive, and each round rewinds to the first weights, not to those of the restart."""
    pruning = callbacks.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2, use_lottery_ticket_hypothesis=True
    )
    model = Classifier()
    fit(model, pruning, KillAt(20))
    result(weights=digest(model), zeros=int((model.net[0].weight == 0).sum()))


@case
def learning_rate_finder():
    """Training goes on at the rate that was found for the untrained model."""
    finder = callbacks.LearningRateFinder(min_lr=1e-4, max_lr=0.3, num_training_steps=20, early_stop_threshold=None)
    model = Classifier()
    trainer = fit(model, finder, KillAt(27))
    result(weights=digest(model), lr=trainer.optimizers[0].param_groups[0]["lr"], steps=trainer.global_step)


@case
def batch_size_tuned_before_fit():
    """The tuner's trial fits are not taken for the real one, which keeps the batch size that they found."""

    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.batch_size = 2

        def train_dataloader(self):
            return DataLoader(samples(96), batch_size=self.batch_size, shuffle=True)

        def val_dataloader(self):
            return batches(12, seed=2)

    model, data, trainer = Classifier(), Data(), make_trainer(KillAt(15), max_epochs=3)
    Tuner(trainer).scale_batch_size(model, datamodule=data, init_val=2, max_trials=3, steps_per_trial=2)
    trainer.fit(model, datamodule=data)
    result(weights=digest(model), batch_size=data.batch_size, steps=trainer.global_step)


@case
def compressed_checkpoints():
    """A script with its own checkpoint format resumes, and its files stay in that format."""

    class GzipIO(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, buffer := io.BytesIO())
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(gzip.compress(buffer.getvalue()))

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return torch.load(io.BytesIO(gzip.decompress(Path(path).read_bytes())))

        def remove_checkpoint(self, path):
            Path(path).unlink(missing_ok=True)

    model = Classifier(nn.Dropout(0.2))
    fit(model, KillAt(21), plugins=[GzipIO()])
    saved = {path.name: GzipIO().load_checkpoint(path)["global_step"] for path in lab().glob("checkpoints/*")}
    result(weights=digest(model), saved=saved)


@case
def top_two_then_test_the_best():
    """Killed in a validation inside an epoch, it leaves the same files and tests the same best one."""

    class Model(Classifier):
        def validation_step(self, batch, index):
            if self.global_step == 28 and index == 1:
                kill_once()
            super().validation_step(batch, index)

    keep = callbacks.ModelCheckpoint(lab() / "kept", "{step}-{val_loss:.3f}", "val_loss", save_top_k=2, save_last=True)
    trainer = fit(Model(lr=0.5), keep, val_check_interval=0.5, max_epochs=5)
    (scores,) = trainer.test(dataloaders=batches(12, seed=3), ckpt_path="best", verbose=False)
    files = sorted(path.name for path in (lab() / "kept").iterdir())
    result(files=files, best=Path(keep.best_model_path).name, tested=digest(trainer.lightning_module), **scores)


@case
def tensorboard_curves():
    """TensorBoard shows one run, with each point once, and the mean of the broken epoch covers all its batches."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Model(Classifier):
        def training_step(self, batch, index):
            self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    logger = TensorBoardLogger(lab(), "board", default_hp_metric=False)
    fit(Model(), callbacks.LearningRateMonitor("step"), KillAt(21), logger=logger, log_every_n_steps=2)
    events = EventAccumulator(logger.log_dir).Reload()
    curves = {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    result(versions=sorted(path.name for path in (lab() / "board").iterdir()), **curves)


class ConfiguredModel(Classifier):
    def __init__(self, dropout: float = 0.0):
        super().__init__(nn.Dropout(dropout))
        self.save_hyperparameters()

    def train_dataloader(self):
        return batches(shuffle=True)

    def val_dataloader(self):
        return batches(12, seed=2)


@case
def lightning_cli():
    """The `config.yaml` of the first attempt, which LightningCLI will not overwrite, does not stop the restart."""
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(lab()), "name": "cli", "version": "baseline"}}
    cli = LightningCLI(
        ConfiguredModel,
        trainer_defaults={**QUIET, "callbacks": [KillAt(19)]},
        args={
            "fit": {
                "seed_everything": 3,
                "model": {"dropout": 0.1},
                "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}},
                "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 1}},
                "trainer": {"max_epochs": 4, "default_root_dir": str(lab()), "logger": logger},
            }
        },
    )
    result(weights=digest(cli.model), has_config=(lab() / "cli/baseline/config.yaml").exists())
