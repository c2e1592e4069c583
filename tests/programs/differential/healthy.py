"""Programs that finish with status 0."""

import atexit
import copy
import gc
import os
import pickle
import threading
import time

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from kit import (
    BRIEF_S,
    QUIET,
    SLOW_S,
    At,
    Journal,
    Model,
    SaveAtEnd,
    batches,
    copy_in_background,
    fabric_steps,
    fail,
    fit,
    fork_two,
    leaves,
    left_open,
    loss_of,
    make_fabric,
    make_trainer,
    mlp,
    one_device,
    plain_steps,
    save,
    say,
    two_ranks,
    two_tasks,
    write,
)
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lit_gpuguard import HangWatchdog


class Data(pl.LightningDataModule):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def train_dataloader(self):
        return batches(**self.options)

    def val_dataloader(self):
        return batches(8, seed=2)


def close_descriptors():
    gc.collect()  # or an object that owns one would later close whichever file has taken its number
    os.closerange(3, 1024)


def own_files():
    """Enough of them to take every number that was in use before."""
    return [left_open(f"journal{number}.txt") for number in range(24)]


@leaves("average.pt", "weights0.pt", "weights1.pt")
def average_in_a_deep_copy_of_the_module():
    class Average(pl.Callback):
        def on_train_start(self, trainer, module):
            self.average = copy.deepcopy(module)

        def on_train_batch_end(self, trainer, module, *_):
            for mean, weight in zip(self.average.parameters(), module.parameters()):
                mean.data.lerp_(weight.data, 0.1)

        def on_train_end(self, trainer, module):
            if trainer.is_global_zero:
                save(self.average, "average.pt")

    fit(two_ranks(Average(), SaveAtEnd()))


class Snapshots(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        twin, data = pickle.loads(pickle.dumps((module, trainer.datamodule)))
        save(twin, f"epoch{trainer.current_epoch}.pt")
        say("the copy has", len(data.train_dataloader()), "batches")


@leaves("epoch0.pt", "epoch2.pt")
def module_and_datamodule_pickled_in_a_hook():
    one_device(Snapshots()).fit(Model(), Data())


@leaves("copied.txt", "weights0.pt", "weights1.pt")
def trainer_copied_on_one_rank():
    class Copy(pl.Callback):
        def on_fit_start(self, trainer, module):
            if trainer.is_global_zero:
                write("copied.txt", copy.deepcopy(trainer).max_epochs)

    two_ranks(Copy(), SaveAtEnd()).fit(Model(), Data())


@leaves("probe0.pt", "probe2.pt", "weights0.pt", "weights1.pt")
def nested_trainer_on_rank_0():
    class Probe(Model):
        def training_step(self, batch, index):
            return loss_of(self.net, batch)

    class TrainProbe(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero:
                probe = Probe()
                probe.load_state_dict(module.state_dict())
                inner = pl.Trainer(devices=1, max_epochs=1, limit_val_batches=0, enable_checkpointing=False, **QUIET)
                inner.fit(probe, batches(8, seed=3))
                save(probe, f"probe{trainer.current_epoch}.pt")

    fit(two_ranks(TrainProbe(), SaveAtEnd()))


@leaves("score.txt", "weights0.pt", "weights1.pt")
def frozen_net_loaded_on_one_rank():
    class Judged(Model):
        def on_train_start(self):
            if self.global_rank == 0:
                self.judge = mlp().requires_grad_(False)
                self.judge.load_state_dict(torch.load("judge.pt"))

        def on_train_epoch_end(self):
            if self.global_rank == 0:
                write("score.txt", (self.judge(torch.ones(6)) - self.net(torch.ones(6))).norm().item())

    save(mlp(), "judge.pt")
    fit(two_ranks(SaveAtEnd()), Judged())


@leaves("weights0.pt", "weights1.pt")
def manual_optimisation_with_two_optimisers():
    class Manual(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(loss_of(self.net, batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[0].parameters(), 0.1), torch.optim.Adam(self.net[2].parameters())]

    fit(two_ranks(SaveAtEnd()), Manual())


@leaves("saved/last.ckpt", "saved/epoch=*.ckpt")
def accumulation_and_early_stopping_under_stock_ddp():
    callbacks = ModelCheckpoint("saved", monitor="val_loss", save_last=True), EarlyStopping("val_loss", 9, patience=1)
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    fit(make_trainer(*callbacks, HangWatchdog(), devices=2, strategy="ddp_fork", **options))


@leaves("weights0.pt", "weights1.pt")
def persistent_loader_workers():
    two_ranks(SaveAtEnd()).fit(Model(), Data(num_workers=1, persistent_workers=True))


@leaves("csv/*/version_0/metrics.csv", "board/*/version_0/events")
def two_loggers_through_fit_and_test():
    trainer = fit(one_device(logger=[CSVLogger("csv"), TensorBoardLogger("board")]))
    say(trainer.test(trainer.lightning_module, batches(8, seed=3), verbose=False))


@leaves("saved/step=4.ckpt", "saved/step=12.ckpt")
def asynchronous_checkpoints():
    class Pause(pl.Callback):
        """Older releases save the live tensors, so the next step must not overtake the thread."""

        def on_train_epoch_start(self, trainer, module):
            time.sleep(BRIEF_S * bool(trainer.current_epoch))

    fit(two_ranks(Pause(), ModelCheckpoint("saved", "{step}", save_top_k=-1), plugins=[AsyncCheckpointIO()]))


@leaves("journal0.txt", "journal23.txt", "weights0.pt", "weights1.pt")
def descriptors_closed_before_fit():
    trainer = two_ranks(SaveAtEnd())
    close_descriptors()
    files = own_files()
    fit(trainer)
    for file in files:
        with file:
            print("trained", file=file)


@leaves("journal0.txt", "journal23.txt", "weights0.pt")
def descriptors_closed_between_fits():
    model = Model()
    fit(one_device(), model)
    close_descriptors()
    fit(one_device(Journal(*own_files()), SaveAtEnd()), model)


@leaves("journal0.txt", "journal23.txt", "weights0.pt")
def descriptors_closed_in_a_hook():
    def reopen():
        close_descriptors()
        journal.files = own_files()

    journal = Journal()
    fit(one_device(At(3, reopen), journal, At(9, lambda: time.sleep(3)), SaveAtEnd()))


@leaves("first.ckpt", "weights0.pt", "weights1.pt", launch="tasks")
def second_fit_resumes_the_first():
    fit(two_tasks(max_epochs=1)).save_checkpoint("first.ckpt")
    two_tasks(SaveAtEnd()).fit(Model(), batches(), ckpt_path="first.ckpt")


@leaves("export.pt", "backup.pt", "summary.txt", "report.txt")
def rank_0_exports_long_after_its_peer_has_gone():
    trainer = fit(two_ranks(start="popen"))
    if trainer.is_global_zero:
        save(trainer.lightning_module, "export.pt", SLOW_S)
        copy_in_background("export.pt", "backup.pt")
        threading.Thread(target=write, args=("report.txt", "rendered", BRIEF_S)).start()
        atexit.register(write, "summary.txt", trainer.global_step)


@leaves("trial0.1.pt", "trial0.01.pt", "outcomes.txt")
def sweep_catches_a_trial_of_forked_ranks():
    class Trial(Model):
        def on_train_end(self):
            if self.lr > 1:
                fail()

    outcomes = {}
    for lr in (0.1, 10, 0.01):
        try:
            save(fit(two_ranks(max_epochs=1), Trial(lr)).lightning_module, f"trial{lr}.pt")
            outcomes[lr] = "trained"
        except torch.multiprocessing.ProcessRaisedException:
            outcomes[lr] = "diverged"
    write("outcomes.txt", outcomes)


@leaves("weights0.pt", "weights1.pt", launch="tasks")
def every_rank_catches_and_tries_again():
    try:
        fit(two_tasks(At(5, fail)))
    except ValueError as error:
        say("trying again after", error)
    fit(two_tasks(SaveAtEnd()), Model(lr=0.01))


@leaves("last.ckpt")
def fabric_loop():
    def train(fabric):
        net = mlp()
        for step in fabric_steps(fabric, net):
            fabric.save("last.ckpt", {"net": net, "step": step})
        say("rank", fabric.global_rank, "is done")

    make_fabric().launch(train)


@leaves("weights0.pt", "weights1.pt", launch="run")
def plain_loop():
    def train(rank):
        net = mlp()
        say("rank", rank, "took the steps", *plain_steps(rank, net))
        save(net, f"weights{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()

    fork_two(train)
    say("all ranks have returned")
