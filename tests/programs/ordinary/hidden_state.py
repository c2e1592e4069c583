"""Scripts whose state lies where no checkpoint looks."""

import copy
import csv
import functools
import logging
import threading
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from kit import Classifier, KillAt, batches, case, digest, fit, kill_once, lab, make_trainer, result, samples
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

warmth = 0.0
in_decorated, in_static, in_property = [], [], []


@case
def schedule_in_a_global():
    """A global that each step raises weighs the loss, and only the checkpoint hooks know of it."""

    class Model(Classifier):
        def training_step(self, batch, index):
            global warmth
            warmth += 0.1
            return self.loss(batch) * warmth

        def on_save_checkpoint(self, checkpoint):
            checkpoint["warmth"] = warmth

    fit(model := Model(), KillAt(20))
    result(weights=digest(model))


@case
def tallies_that_only_functions_reach():
    """No loss depends on them. Each lies behind a decorator, in a default argument or in a function's attribute."""

    @torch.no_grad()
    def decorated():
        in_decorated.append(0)
        return len(in_decorated)

    def with_default(seen=[]):  # noqa: B006
        seen.append(0)
        return len(seen)

    def with_attribute():
        with_attribute.calls = getattr(with_attribute, "calls", 0) + 1
        return with_attribute.calls

    class Model(Classifier):
        @staticmethod
        def static():
            in_static.append(0)
            return len(in_static)

        @property
        def read(self):
            in_property.append(self.global_step)
            return len(set(in_property))

        def on_train_batch_end(self, *_):
            self.tallies = [decorated(), with_default(), with_attribute(), self.static(), self.read]

    fit(model := Model(), KillAt(20))
    result(tallies=model.tallies)


@case
def helper_with_an_open_file():
    """A start hook makes it. What it counts decides only the last change of the weights."""

    class Tracker:
        def __init__(self):
            self.file = open(lab() / "losses.txt", "a")  # noqa: SIM115
            self.losses, self.totals = [], {"file": self.file, "steps": 0}

    class Model(Classifier):
        def on_train_start(self):
            self.tracker = Tracker()

        def on_train_batch_end(self, outputs, *_):
            self.tracker.losses.append(outputs["loss"].item())
            self.tracker.totals["steps"] += 1
            print(self.global_step, file=self.tracker.file)
            if self.global_step == 2:
                self.notes = {"log": logging.getLogger("notes"), "early": self.tracker.losses[0]}

        def on_train_end(self):
            self.net[0].bias.data += sum(self.tracker.losses) / self.tracker.totals["steps"] + self.notes["early"]

    fit(model := Model(), KillAt(20))
    result(weights=digest(model), steps=model.tracker.totals["steps"])


@case
def callback_that_adds_a_callback():
    class Shrink(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.net[0].weight.data *= 0.9

    class Steer(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                trainer.callbacks.append(Shrink())

    fit(model := Classifier(), Steer(), KillAt(20))
    result(weights=digest(model))


@case
def average_by_id_of_parameter():
    """The shadows are made at the start of training, keyed by ``id``, and written through ``.data``."""

    class Average(pl.Callback):
        def on_train_start(self, trainer, module):
            self.lock = threading.Lock()
            self.file = open(lab() / "notes.txt", "a")  # noqa: SIM115
            self.shadows = {id(weight): weight.detach().clone() for weight in module.parameters()}

        def on_train_batch_end(self, trainer, module, *_):
            with self.lock:
                for weight in module.parameters():
                    self.shadows[id(weight)].data.lerp_(weight.data, 0.1)

        def on_train_end(self, trainer, module):
            self.file.close()
            for weight in module.parameters():
                weight.data.copy_(self.shadows[id(weight)])

    fit(model := Classifier(), Average(), KillAt(20))
    result(weights=digest(model))


@case
def large_teacher_outside_the_module():
    """It is kept in a list, so that it is no submodule, and is too large to be saved just in case."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = [torch.zeros(3_000_000)]

        def training_step(self, batch, index):
            self.teacher[0].data.add_(batch[0].mean())
            return self.loss(batch) * (1 + self.teacher[0][-1].square())

    fit(model := Model(), KillAt(20))
    result(weights=digest(model))


@case
def layers_added_while_training():
    """Each epoch adds a layer, a parameter group, and a function that is made on the spot."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.extra, self.counts = nn.Sequential(), defaultdict(lambda: 1)

        def on_train_epoch_start(self):
            self.extra.append(nn.Linear(3, 3))
            self.trainer.optimizers[0].add_param_group({"params": self.extra[-1].parameters()})
            scale = 1 / (1 + self.current_epoch)
            self.squash = lambda values: values * scale

        def forward(self, features):
            self.counts[len(features)] += 1
            return getattr(self, "squash", torch.clone)(self.extra(self.net(features))) / self.counts[4] ** 0.1

    fit(model := Model(), KillAt(20))
    result(weights=digest(model))


@case
def lazy_and_parametrized_layers():
    """Both change their class once training has begun."""

    class Model(Classifier):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                nn.utils.parametrize.register_parametrization(self.net[0], "weight", nn.Tanh())

    fit(model := Model(nn.LazyLinear(8), nn.LazyBatchNorm1d()), KillAt(20), num_sanity_val_steps=0)
    result(weights=digest(model))


@case
def sampler_that_counts_its_epochs():
    """The kill comes in the middle of an epoch, whose order follows from a count that iterating has raised."""

    class Counting(Sampler):
        def __init__(self):
            self.passes, self.rng = 0, np.random.default_rng(3)

        def __len__(self):
            return 32

        def __iter__(self):
            self.passes += 1
            yield from np.roll(self.rng.permutation(32), self.passes).tolist()

    data = DataLoader(samples(), batch_size=4, sampler=Counting())
    fit(model := Classifier(), callbacks.ModelCheckpoint(every_n_train_steps=3), KillAt(20), data=data)
    result(weights=digest(model))


@case
def epoch_means_and_rows():
    """The sums of the epoch go on, and the one ``metrics.csv`` has every row once."""

    class Model(Classifier):
        def training_step(self, batch, index):
            self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
            return loss

    saving = callbacks.ModelCheckpoint(every_n_train_steps=3, save_last=True)
    logger = pl.loggers.CSVLogger(lab())
    logger.log_hyperparams({"logged": "before the fit"})
    logger.save()
    fit(Model(), saving, KillAt(20), logger=logger, log_every_n_steps=1)
    (rows,) = [list(csv.DictReader(path.read_text().splitlines())) for path in lab().rglob("metrics.csv")]
    result(rows=rows, files=sorted(path.name for path in lab().glob("lightning_logs/**/*")))


@case
def killed_right_after_a_save():
    """The script's file is newer than any copy. It is written again under its own name, and ``last.ckpt`` stays one."""

    class KillAfterSave(callbacks.ModelCheckpoint):
        def on_train_batch_end(self, trainer, *arguments):
            super().on_train_batch_end(trainer, *arguments)
            if trainer.global_step == 12:
                kill_once()

    saving = KillAfterSave(lab() / "saved", every_n_train_steps=12, save_top_k=-1, save_last=True)
    fit(model := Classifier(nn.Dropout(0.2)), saving, data=batches(shuffle=True))
    result(weights=digest(model), files=sorted(path.name for path in (lab() / "saved").iterdir()))


@case
def save_hooks_with_effects():
    """No copy makes a hook export, count or draw."""

    class Model(Classifier):
        saves = 0

        def on_save_checkpoint(self, checkpoint):
            self.saves += 1
            checkpoint["noise"] = torch.rand(1)

    class Export(pl.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            np.save(lab() / f"export-{trainer.global_step}.npy", module.net[0].bias.detach().numpy())

    fit(model := Model(nn.Dropout(0.2)), Export(), KillAt(20))
    result(weights=digest(model), saves=model.saves, exports=sorted(path.name for path in lab().glob("export-*")))


@case
def buffers_and_weights_of_each_rank():
    """Each rank has a buffer and a large parameter of its own, and DDP is told to leave them alone."""

    class Model(Classifier):
        _ddp_params_and_buffers_to_ignore = ("means", "visits")

        def __init__(self):
            super().__init__(nn.BatchNorm1d(8))
            self.means = nn.Parameter(torch.zeros(5000))
            self.register_buffer("visits", torch.zeros(5000))

        def training_step(self, batch, index):
            self.visits[1 + 2 * self.global_rank] += 1
            return self.loss(batch) + (self.means[2 + self.global_rank] - self.visits.argmax()).square()

        def on_train_end(self):
            result(**{f"rank {self.global_rank}": digest(self)})

    fit(Model(), KillAt(10), devices=2, strategy="ddp_fork")


@case
def even_steps_over_a_random_stream():
    """``EvenSteps`` reads on to count what is left over, which must not move the random numbers."""
    from lit_gpuguard import EvenSteps

    class Noise(IterableDataset):
        def __iter__(self):
            for _ in range(5 + 3 * torch.distributed.get_rank()):
                yield torch.randn(4, 6), torch.randint(3, (4,))

    class Model(Classifier):
        def on_train_end(self):
            result(**{f"rank {self.global_rank}": digest(self)})

    fit(Model(), EvenSteps(), KillAt(12), data=DataLoader(Noise(), batch_size=None), devices=2, strategy="ddp_fork")


@case
def progress_bar_and_a_timer():
    """Both belong to the process, and go on in the middle of an epoch."""
    saving = callbacks.ModelCheckpoint(every_n_train_steps=3)
    fit(model := Classifier(), saving, KillAt(20), enable_progress_bar=True, max_time={"minutes": 30})
    result(weights=digest(model))


@case
def output_folder_with_the_time():
    """The script names its folder by the clock, and all that it writes after the restart goes to the first one."""
    import time

    folder = lab() / f"run-{time.time_ns()}"
    folder.mkdir()

    class Model(Classifier):
        def on_train_epoch_end(self):
            Path(self.folder, f"picture{self.current_epoch}.txt").write_text(digest(self))

    model = Model()
    model.folder = str(folder)
    trainer = make_trainer(KillAt(20), default_root_dir=folder, logger=pl.loggers.TensorBoardLogger(folder))
    trainer.fit(model, batches(), batches(12))
    (used,) = [each for each in lab().glob("run-*") if any(each.iterdir())]
    result(files=sorted(str(path.relative_to(used)) for path in used.rglob("*.*t") if "gpuguard" not in str(path)))


@case
def frozen_copy_made_later():
    """A copy of the whole module is made in the second epoch, and a partial holds on to it."""

    class Distil(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                teacher = copy.deepcopy(module).requires_grad_(False)
                self.pull = functools.partial(torch.lerp, end=teacher.net[0].bias, weight=0.1)

        def on_train_batch_end(self, trainer, module, *_):
            if hasattr(self, "pull"):
                module.net[0].bias.data = self.pull(module.net[0].bias.data)

    fit(model := Classifier(), Distil(), KillAt(20))
    result(weights=digest(model))


@case
def average_in_slots_that_a_save_hook_swaps_in():
    """A copy neither misses the average, nor leaves it in the model."""

    class Average:
        __slots__ = ("bias", "count")

    class Model(Classifier):
        def on_fit_start(self):
            self.average = Average()
            self.average.bias, self.average.count = self.net[0].bias.detach().clone(), 0

        def on_train_batch_end(self, *_):
            self.average.count += 1
            self.average.bias.lerp_(self.net[0].bias.detach(), 1 / self.average.count)

        def on_save_checkpoint(self, checkpoint):
            trained = self.net[0].bias.detach().clone()
            self.net[0].bias.data.copy_(self.average.bias)
            torch.save(self.state_dict(), lab() / "average.pt")
            self.net[0].bias.data.copy_(trained)

    fit(model := Model(), KillAt(20))
    result(weights=digest(model), average=model.average.bias.tolist())


@case
def one_run_in_wandb():
    """The offline files of both starts have one id, and each step once between them."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    class Model(Classifier):
        def training_step(self, batch, index):
            self.log("loss", loss := self.loss(batch))
            return loss

    settings = wandb.Settings(mode="offline", x_disable_stats=True, x_disable_meta=True, console="off")
    logger = pl.loggers.WandbLogger(save_dir=lab(), offline=True, settings=settings)
    fit(Model(), KillAt(20), logger=logger, log_every_n_steps=1)
    wandb.finish()
    files, steps = sorted(lab().glob("wandb/offline-run-*/*.wandb")), []
    for file in files:
        for row in map(Record.FromString, read_records(file.read_bytes())):
            values = {item.key or item.nested_key[0]: item.value_json for item in row.history.item}
            steps += [int(values["trainer/global_step"])] if "loss" in values else []
    result(ids=len({file.name for file in files}), steps=steps)


def read_records(log):
    """W&B's file is a log of LevelDB's, after a header of seven bytes. These runs fit into its first block."""
    start = 7
    while start < len(log):
        length = int.from_bytes(log[start + 4 : start + 6], "little")
        yield log[start + 7 : start + 7 + length]
        start += 7 + length
