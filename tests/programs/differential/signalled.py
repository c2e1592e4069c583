"""Programs that get a signal, from a pre-emption, from Ctrl-C, or as a request that they handle themselves."""

import atexit
import gzip
import signal
import sys
import threading
import time

import lightning.pytorch as pl
import torch.distributed as dist
from kit import (
    BRIEF_S,
    SLOW_S,
    At,
    Journal,
    Model,
    SaveAtEnd,
    SaveOnException,
    batches,
    copy_in_background,
    fabric_steps,
    fit,
    fork_two,
    leaves,
    left_open,
    make_fabric,
    mlp,
    note_signal,
    on_any_rank,
    one_device,
    plain_steps,
    save,
    say,
    sigint,
    sigterm,
    sigusr1,
    two_ranks,
    two_tasks,
    write,
)
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class StopOnRequest(pl.Callback):
    """All ranks save and stop, once any of them has had SIGUSR1."""

    def on_train_start(self, trainer, module):
        self.received = note_signal(signal.SIGUSR1)

    def on_train_batch_end(self, trainer, *_):
        if on_any_rank(self.received):
            trainer.save_checkpoint("requested.ckpt")
            trainer.should_stop = True


@leaves("on_exception.ckpt", "csv/*/version_0/metrics.csv", "board/*/version_0/events")
def sigterm_with_checkpoint_and_loggers():
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    fit(one_device(At(11, sigterm), OnExceptionCheckpoint("."), logger=loggers))


@leaves("on_exception.ckpt")
def sigterm_in_a_step_that_then_waits_for_data():
    fit(one_device(At(5, sigterm), At(5, lambda: time.sleep(SLOW_S)), OnExceptionCheckpoint(".")))


@leaves("final.pt", "backup.pt", "steps.txt", "summary.txt")
def sigterm_then_finally_atexit_and_a_copy():
    model = Model()
    atexit.register(write, "summary.txt", "pre-empted", BRIEF_S)
    try:
        fit(one_device(Journal(left_open("steps.txt")), At(5, sigterm)), model)
    finally:
        save(model, "final.pt", BRIEF_S)
        copy_in_background("final.pt", "backup.pt")
        say("saved before leaving")


@leaves("crash0.pt", "handler.txt")
def sigterm_in_validation_with_own_handler_too():
    class Preempted(Model):
        def on_validation_batch_start(self, batch, index, dataloader_idx=0):
            if (self.current_epoch, index) == (1, 0):
                sigterm()

    signal.signal(signal.SIGTERM, lambda *_: write("handler.txt", "warned", BRIEF_S))
    fit(one_device(SaveOnException()), Preempted())


@leaves("handler.pt", "steps.txt")
def sigterm_handler_saves_and_exits():
    def leave(number, frame):
        save(model, "handler.pt", BRIEF_S)
        say("leaving after signal", number)
        sys.exit(128 + number)

    model = Model()
    signal.signal(signal.SIGTERM, leave)
    fit(one_device(Journal(left_open("steps.txt")), At(5, sigterm)), model)


@leaves("first.pt")
def sigterm_between_fits_kills_at_once():
    save(fit(one_device()).lightning_module, "first.pt")
    sigterm()
    fit(one_device(SaveAtEnd()))


@leaves("on_exception.ckpt", "crash0.pt", "crash1.pt", launch="tasks")
def sigterm_to_every_rank():
    fit(two_tasks(At(5, sigterm), OnExceptionCheckpoint("."), SaveOnException()))


@leaves("final0.pt", "final1.pt", launch="tasks")
def sigterm_to_every_rank_and_one_is_slow_to_save():
    trainer = two_tasks(At(5, sigterm))
    try:
        fit(trainer)
    finally:
        save(trainer.lightning_module, f"final{trainer.global_rank}.pt", SLOW_S * trainer.is_global_zero)
        say("rank", trainer.global_rank, "stopped at step", trainer.global_step)


@leaves("preempted.ckpt")
def sigterm_to_a_fabric_peer_that_handles_it():
    def train(fabric):
        net, received = mlp(), note_signal(signal.SIGTERM)
        for step in fabric_steps(fabric, net):
            if (fabric.global_rank, step) == (1, 3):
                sigterm()
            if on_any_rank(received):
                time.sleep(BRIEF_S)
                fabric.save("preempted.ckpt", {"net": net, "step": step})
                break

    make_fabric().launch(train)
    say("ready to be requeued")


@leaves("preempted.pt", launch="run")
def sigterm_to_a_plain_loop_that_handles_it():
    def train(rank):
        net, received = mlp(), note_signal(signal.SIGTERM)
        for step in plain_steps(rank, net):
            if step == 3:
                sigterm()
            if on_any_rank(received):
                break
        if rank == 0:
            save(net, "preempted.pt", SLOW_S)
        dist.barrier()
        dist.destroy_process_group()

    fork_two(train)
    say("ready to be requeued")


@leaves("on_exception.ckpt", "steps.gz", "video.txt", "csv/*/version_0/metrics.csv")
def sigint_with_a_thread_still_writing():
    encoder = threading.Thread(target=write, args=("video.txt", "encoded", 2))
    with gzip.open("steps.gz", "wt") as steps:
        callbacks = Journal(steps), At(4, encoder.start), At(5, sigint), OnExceptionCheckpoint(".")
        fit(one_device(*callbacks, logger=CSVLogger("csv")))


@leaves("scores.txt")
def sigint_skips_to_the_test():
    model = Model()
    try:
        fit(one_device(At(5, sigint)), model)
    except SystemExit:  # what Lightning makes of Ctrl-C
        say("training was cut short")
    write("scores.txt", one_device().test(model, batches(8, seed=3), verbose=False))


@leaves("crash0.pt")
def sigint_to_rank_0_under_popen():
    sys.stdout.reconfigure(line_buffering=True)  # it kills its peer, for which the observer may kill it before its exit
    fit(two_ranks(At(5, sigint, rank=0), SaveOnException(), start="popen"))


@leaves("crash0.pt", "crash1.pt", "summary0.txt", "summary1.txt", launch="tasks")
def sigint_to_every_rank():
    trainer = two_tasks(At(5, sigint), SaveOnException())
    atexit.register(write, f"summary{trainer.local_rank}.txt", "interrupted", BRIEF_S)
    fit(trainer)


@leaves("interrupted.ckpt")
def sigint_to_forked_fabric_ranks():
    def train(fabric):
        net = mlp()
        try:
            for step in fabric_steps(fabric, net):
                if step == 3:
                    sigint()
        except KeyboardInterrupt:
            fabric.save("interrupted.ckpt", {"net": net, "step": step})
            say("rank", fabric.global_rank, "was interrupted")

    make_fabric().launch(train)


@leaves("snapshot.ckpt", "weights0.pt")
def sigusr1_saves_and_training_goes_on():
    trainer = one_device(At(5, sigusr1), SaveAtEnd())
    signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("snapshot.ckpt"))
    fit(trainer)


@leaves("requested.ckpt", "weights0.pt", "weights1.pt")
def sigusr1_to_a_forked_peer_stops_all():
    fit(two_ranks(StopOnRequest(), At(5, sigusr1, rank=1), SaveAtEnd()))


@leaves("requested.ckpt", "backup.ckpt", launch="tasks")
def sigusr1_then_a_status_that_asks_for_a_requeue():
    trainer = fit(two_tasks(StopOnRequest(), At(5, sigusr1, rank=0)))
    if trainer.is_global_zero:
        copy_in_background("requested.ckpt", "backup.ckpt")
    say("rank", trainer.global_rank, "stopped at step", trainer.global_step)
    sys.exit(99)
