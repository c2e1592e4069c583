"""A training that draws on every random generator. Its one argument is JSON with any of the options in ``DEFAULTS``.

It has no code for resuming. Each fault happens once, however often the job is started.
"""

import json
import os
import random
import signal
import sys
import threading
import time
import types

import faults
import lightning.pytorch as pl
import numpy
import torch
from common import DEVICE, QUIET, Base, loader, points, say

import lit_gpuguard

DEFAULTS = {
    "guard": "SafeDDP",  # or "HangWatchdog", or None
    "settings": {},
    "trainer": {},
    "start": "fork",
    "ranks": 2,
    "data": "shuffled",  # or "workers", "stateful", "stream", "two"
    "variant": None,  # or "manual", "densify", "wraps anew", "hook collective", "sharded"
    "saves_every": None,
    "ckpt_path": None,
    "faults": [],  # of [function here or in faults.py, point, rank, step]
    "recurring": False,
}
options = types.SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))


def kill_all(model):
    pids = [None] * model.trainer.world_size
    torch.distributed.all_gather_object(pids, os.getpid())
    torch.distributed.barrier()
    for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
        os.kill(pid, signal.SIGKILL)


def kill_soon(model):
    threading.Timer(random.SystemRandom().uniform(0, 0.01), faults.kill, [model]).start()


def kill_in_next_copy(model):
    from lit_gpuguard.recovery import snapshotter

    def copy_half(storages, places):
        for memory in list(places.values())[::2]:
            memory[:] = b"\xff" * len(memory)
        os.kill(os.getpid(), signal.SIGKILL)

    snapshotter._copy_storages = copy_half


def kill_in_next_save(model):
    def write_half(checkpoint, path, **_):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(b"PK half a file")
        os.kill(os.getpid(), signal.SIGKILL)

    model.trainer.strategy.checkpoint_io.save_checkpoint = write_half


def reach(point, model):
    for number, (name, at_point, rank, step) in enumerate(options.faults):
        marker = f"fault{number}-{model.global_rank}"
        is_here = at_point == point and rank in (model.global_rank, "all") and step == model.global_step
        if is_here and (options.recurring or not os.path.exists(marker)):
            open(marker, "w").close()
            say(f"planted {name} at {time.time()}")
            (globals().get(name) or getattr(faults, name))(model)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return points(1, index)[0] + 0.1 * torch.rand(6) + 0.1 * random.random()


class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.randn(4, 6) for _ in range(8))


class Stateful:
    """Never begins anew, so only its own state can bring it back to its place."""

    def __init__(self, rank):
        self.rank, self.served = rank, 0

    def __len__(self):
        return 8

    def __iter__(self):
        while True:
            self.served += 1
            yield points(4, 1000 * self.rank + self.served)
            if self.served % 8 == 0:
                return

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Model(Base):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.means = torch.nn.Parameter(torch.zeros(2, 6))
        self.automatic_optimization = options.variant != "manual"

    def setup(self, stage):
        random.seed(self.global_rank)
        numpy.random.seed(self.global_rank)
        torch.manual_seed(self.global_rank)

    def training_step(self, batch, index):
        if "TEST_HAS_STEPPED" not in os.environ and self.global_rank == 0:  # a resume would restore an attribute
            say(f"first step is {self.global_step} at {time.time()}")
        os.environ["TEST_HAS_STEPPED"] = "1"
        reach("step", self)
        batch = torch.cat(batch) if options.data == "two" else batch
        loss = self.loss(batch) * (1 + random.random() + numpy.random.rand()) + (self.means - batch[0]).square().mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_batch_end(self, outputs, batch, index):
        if options.variant in ("densify", "wraps anew") and self.global_step % 5 == 0:
            self.set_means(self.means.detach().repeat(8, 1))
            optimizer = self.trainer.optimizers[0]
            optimizer.state.pop(optimizer.param_groups[0]["params"][0])
            optimizer.param_groups[0]["params"][0] = self.means
        if options.variant == "wraps anew" and self.global_step % 5 == 0:
            self.trainer.strategy.model = self
            self.trainer.strategy.configure_ddp()
        reach("batch_end", self)

    def validation_step(self, batch, index):
        reach("validation", self)
        self.log("loss", self.loss(batch) + torch.rand(()).item(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        if options.variant == "hook collective":
            checkpoint["noise"] = self.all_gather(torch.rand(1))

    def load_state_dict(self, state, **options):
        if state["means"].shape != self.means.shape:
            self.set_means(torch.empty_like(state["means"], device=self.device))
        return super().load_state_dict(state, **options)

    def set_means(self, means):
        self.means = torch.nn.Parameter(means)

    def train_dataloader(self):
        if options.data == "stateful":
            return Stateful(self.global_rank)
        if options.data == "stream":
            return torch.utils.data.DataLoader(Noise(), batch_size=None)
        workers = {"num_workers": 2, "multiprocessing_context": "fork"} if options.data == "workers" else {}
        shuffled = torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, **workers)
        return [shuffled, loader(24, shuffle=True)] if options.data == "two" else shuffled

    def val_dataloader(self):
        return loader(8)

    def configure_optimizers(self):
        if options.variant == "sharded":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [by_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def main():
    if options.guard == "SafeDDP":
        strategy = lit_gpuguard.SafeDDP(start_method=options.start, **options.settings)
    else:
        strategy = pl.strategies.DDPStrategy(start_method=options.start) if options.ranks > 1 else "auto"
    callbacks = [lit_gpuguard.HangWatchdog(**options.settings)] if options.guard == "HangWatchdog" else []
    if options.saves_every:
        callbacks.append(pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=options.saves_every, save_top_k=-1))
    usual = {"accelerator": DEVICE, "devices": options.ranks, "max_epochs": 3}
    usual["enable_checkpointing"] = bool(options.saves_every)
    trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, **QUIET | usual | options.trainer)
    trainer.fit(Model(), ckpt_path=options.ckpt_path)


if __name__ == "__main__":
    main()
