"""Programs that end with an exception.

Stock launchers kill the other ranks soon after one has exited. So only a rank that is sure to outlive that, or to
finish before it, cleans up here. Ranks that are started as tasks have no such launcher, and all may.
"""

import atexit
import contextlib
import gzip
import logging
import signal
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from kit import (
    BRIEF_S,
    SLOW_S,
    At,
    Journal,
    Model,
    SaveOnException,
    batches,
    copy_in_background,
    fabric_steps,
    fail,
    fit,
    fork_two,
    leaves,
    left_open,
    make_fabric,
    mlp,
    one_device,
    plain_steps,
    save,
    say,
    two_ranks,
    two_tasks,
    write,
)
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO


@leaves("on_exception.ckpt", "csv/*/version_0/metrics.csv", "board/*/version_0/events")
def checkpoint_and_loggers_on_one_device():
    fit(one_device(At(11, fail), OnExceptionCheckpoint("."), logger=[CSVLogger("csv"), TensorBoardLogger("board")]))


@leaves("steps.txt", "steps.gz", "samples.zip", "run.log")
def files_never_closed_on_one_device():
    logging.basicConfig(handlers=[logging.FileHandler("run.log")], format="%(message)s")
    logging.warning("starting")
    archive = zipfile.ZipFile("samples.zip", "w")
    journal = Journal(left_open("steps.txt"), left_open("steps.gz", gzip.open, "wt"))
    fit(one_device(journal, At(2, lambda: archive.writestr("sample.txt", "a cat")), At(11, fail)))


@leaves("summary.txt")
def destructor_writes_a_summary():
    class Summary:
        def __init__(self):
            self.file, self.sleep = left_open("summary.txt"), time.sleep  # modules may be gone by then

        def __del__(self):
            self.sleep(0.5)
            self.file.write("the run is over\n")
            self.file.close()

    summary = Summary()  # noqa: F841
    fit(one_device(At(5, fail)))


@leaves("image0.txt", "image3.txt", "video.txt")
def executor_and_thread_are_still_writing():
    def render():
        for number in range(4):
            pool.submit(write, f"image{number}.txt", number, BRIEF_S)
        threading.Thread(target=write, args=("video.txt", "encoded", SLOW_S)).start()

    pool = ThreadPoolExecutor(1)
    fit(one_device(At(4, render), At(5, fail)))


@leaves("crash.ckpt", "backup.ckpt")
def copy_program_outlives_the_script():
    class Upload(pl.Callback):
        def on_exception(self, trainer, module, error):
            trainer.save_checkpoint("crash.ckpt")
            copy_in_background("crash.ckpt", "backup.ckpt", pause_s=7)

    fit(one_device(At(5, fail), Upload()))


@leaves("saved/step=8.ckpt", "saved/step=16.ckpt")
def asynchronous_checkpoints_are_queued():
    class Remote(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            time.sleep(1)
            # Older releases hand over the live tensors, which have moved on by now.
            super().save_checkpoint({"global_step": checkpoint["global_step"]}, path)

    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    fit(one_device(saver, At(17, fail), plugins=[AsyncCheckpointIO(Remote())]))


@leaves("crash0.pt", "status.txt")
def loader_worker_raises_and_the_script_picks_a_status():
    class Corrupt(torch.utils.data.Subset):
        def __getitems__(self, indices):
            return [fail() if index == 21 else self.dataset[index] for index in indices]

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

    data = torch.utils.data.DataLoader(Corrupt(batches().dataset, range(32)), batch_size=4, num_workers=1)
    try:
        one_device(SaveOnException()).fit(Model(), data)
    except ValueError:
        write("status.txt", "bad data", BRIEF_S)
        sys.exit(3)


@leaves("failure.txt")
def own_excepthook_after_a_failed_validation():
    class Broken(Model):
        def validation_step(self, batch, index):
            if self.current_epoch == 1:
                fail()

    sys.excepthook = lambda kind, error, trace: write("failure.txt", repr(error), BRIEF_S)
    atexit.register(say, "goodbye")
    fit(one_device(), Broken())


@leaves("steps.txt", "crash0.pt", "summary.txt", "peer.txt")
def rank_0_raises_under_popen():
    trainer = two_ranks(journal := Journal(), At(5, fail, rank=0), start="popen")
    if trainer.is_global_zero:
        journal.files = [left_open("steps.txt")]
        trainer.callbacks.append(SaveOnException())
        atexit.register(write, "summary.txt", "failed", BRIEF_S)
    try:
        fit(trainer)
    finally:
        if not trainer.is_global_zero:  # the observer has gone with rank 0
            write("peer.txt", trainer.global_step, BRIEF_S)


@leaves("peer.pt", "peer.txt", "saved/step=4.ckpt")
def peer_raises_under_popen_and_cleans_up_slowly():
    trainer = two_ranks(At(6, fail, rank=1), ModelCheckpoint("saved", "{step}"), start="popen")
    try:
        fit(trainer)
    except ValueError:
        save(trainer.lightning_module, "peer.pt", SLOW_S)
        atexit.register(write, "peer.txt")
        say("the peer has saved")
        raise


@leaves("final.pt", "summary0.txt", "summary1.txt", launch="tasks")
def peer_raises_and_rank_0_saves_in_finally():
    trainer = two_tasks(At(5, fail, rank=1))
    try:
        fit(trainer)
    finally:
        atexit.register(write, f"summary{trainer.global_rank}.txt", trainer.global_step, BRIEF_S)
        if trainer.is_global_zero:
            save(trainer.lightning_module, "final.pt", BRIEF_S)
            say("saved step", trainer.global_step)


@leaves("crash0.pt", "crash1.pt", "steps0.txt", "steps1.txt", "csv/*/version_0/metrics.csv", launch="tasks")
def peer_raises_and_rank_0_has_a_slow_hook():
    trainer = two_tasks(journal := Journal(), At(6, fail, rank=1), logger=CSVLogger("csv", version=0))
    journal.files = [left_open(f"steps{trainer.local_rank}.txt")]
    trainer.callbacks.append(SaveOnException(SLOW_S if trainer.local_rank == 0 else 0))
    fit(trainer)


@leaves("crash.ckpt", "backup.ckpt", launch="tasks")
def all_ranks_raise_and_save_together():
    trainer = two_tasks(At(5, fail))
    try:
        fit(trainer)
    except Exception:
        trainer.save_checkpoint("crash.ckpt")  # has a barrier, which all of them reach
        if trainer.is_global_zero:
            copy_in_background("crash.ckpt", "backup.ckpt")
        raise


@leaves("on_exception.ckpt", "crash0.pt", "crash1.pt", launch="tasks")
def all_ranks_raise_with_checkpoint_on_exception():
    fit(two_tasks(At(5, fail), OnExceptionCheckpoint("."), SaveOnException()))


class KeepsBadBatch(Model):
    def training_step(self, batch, index):
        try:
            if (self.global_rank, self.global_step) == (1, 5):
                fail()
            return super().training_step(batch, index)
        except ValueError:
            torch.save(batch, "batch.pt")
            threading.Thread(target=write, args=("upload.txt", "sent", 2)).start()
            say("kept the batch of step", self.global_step)
            raise


def fit_with_a_launching_parent(start):
    atexit.register(say, "the parent is leaving")
    try:
        fit(two_ranks(start=start), KeepsBadBatch())
    finally:
        write("parent.txt", "failed", BRIEF_S)


@leaves("batch.pt", "upload.txt", "parent.txt")
def forked_peer_raises():
    fit_with_a_launching_parent("fork")


@leaves("batch.pt", "upload.txt", "parent.txt")
def spawned_peer_raises():
    fit_with_a_launching_parent("spawn")


@leaves("notes.txt", "parent.txt", "saved/step=4.ckpt")
def forked_rank_0_raises_and_the_parent_is_slow():
    notes = left_open("notes.txt")
    atexit.register(print, "it has ended", file=notes)
    try:
        fit(two_ranks(ModelCheckpoint("saved", "{step}"), At(6, fail, rank=0)))
    except Exception as error:
        write("parent.txt", "failed", SLOW_S)
        raise RuntimeError("the experiment has failed") from error


@leaves("weights0.pt", "weights1.pt", "steps0.txt", "steps1.txt", launch="tasks")
def fabric_peer_raises():
    fabric, net = make_fabric("popen"), mlp()
    fabric.launch()
    steps = left_open(f"steps{fabric.global_rank}.txt")
    try:
        for step in fabric_steps(fabric, net):
            print(step, file=steps)
            if (fabric.global_rank, step) == (1, 3):
                fail()
    finally:
        save(net, f"weights{fabric.global_rank}.pt", BRIEF_S)


@leaves("crash.ckpt", "steps0.gz", "steps1.gz")
def forked_fabric_ranks_all_raise():
    def train(fabric):
        net = mlp()
        with contextlib.ExitStack() as stack:
            stack.callback(fabric.save, "crash.ckpt", {"net": net})  # last, and its barrier keeps the ranks together
            steps = stack.enter_context(gzip.open(f"steps{fabric.global_rank}.gz", "wt"))
            for step in fabric_steps(fabric, net):
                print(step, file=steps)
                if step == 3:
                    fail()

    make_fabric().launch(train)


@leaves("weights0.pt", "weights1.pt", "parent.txt", launch="run")
def plain_loop_peer_raises():
    def train(rank):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torch's launcher then gives it 30 s
        net = mlp()
        try:
            for step in plain_steps(rank, net):
                if (rank, step) == (1, 3):
                    fail()
        finally:
            save(net, f"weights{rank}.pt", 2 if rank == 0 else 0)
            say("rank", rank, "has saved")
            dist.destroy_process_group()

    atexit.register(write, "parent.txt", "failed", BRIEF_S)
    fork_two(train)
