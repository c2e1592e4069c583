"""Users' mistakes, each with the guard's advice applied under ``FIXED``. Run it as ``mistakes.py NAME [fixed]``.

A comment like ``# <name>`` marks the line that the verdict or the warning must give.
"""

import contextlib
import copy
import itertools
import sys

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torchmetrics
from common import Base, Stream, loader, make_trainer, points
from torch.utils.checkpoint import checkpoint

import lit_gpuguard
from lit_gpuguard import same_on_all_ranks

FIXED = "fixed" in sys.argv


class Mistake(Base):
    validates = False

    def options(self):
        return {}

    def run(self):
        make_trainer(**self.options()).fit(self, loader(), loader(16) if self.validates else None)

    @property
    def is_the_moment(self):
        return self.global_rank == 1 and self.global_step == 3


# Logged values and metrics


class ExtraKey(Mistake):
    validates = True

    def validation_step(self, batch, index):
        self.log("iou_road", 0.8, sync_dist=True)
        if self.global_rank == 1:
            self.log("iou_rare", 0.1, sync_dist=not FIXED)  # <ExtraKey>


class MissingKey(Mistake):
    validates = True

    def options(self):
        return {"devices": 3}

    def validation_step(self, batch, index):
        scores = {"psnr": 30.0, "depth": 0.1}
        if self.global_rank == 2 and not FIXED:
            del scores["depth"]
        self.log_dict(scores, sync_dist=True)  # <MissingKey>


class LogOnRankZero(Mistake):
    def training_step(self, batch, index):
        if self.trainer.is_global_zero or FIXED:
            self.log("loss", 1.0, sync_dist=True)  # <LogOnRankZero>
        return self.loss(batch)


class ProgressBar(Mistake):
    def __init__(self):
        super().__init__()
        self.spread = torchmetrics.MeanAbsoluteError()

    def options(self):
        return {"enable_progress_bar": True}

    def training_step(self, batch, index):
        self.spread.update(batch[:, 1], batch[:, 0])
        self.log("loss", 1.0, on_step=FIXED, on_epoch=not FIXED, sync_dist=True, prog_bar=True)  # <ProgressBar>
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.spread.compute()
        self.spread.reset()


class UnsyncedMonitor(Mistake):
    validates = True

    def options(self):
        keep = pl.callbacks.ModelCheckpoint(monitor="error", save_top_k=2, filename="best")
        return {"max_epochs": 5, "callbacks": [keep], "enable_checkpointing": True}

    def validation_step(self, batch, index):
        errors = [(5.0, 4.0, 0.5, 0.3, 0.2), (4.0, 5.0, 0.5, 0.3, 0.2)][self.global_rank]
        self.log("error", errors[self.current_epoch], sync_dist=FIXED)  # <UnsyncedMonitor>


class MetricNeverUpdated(Mistake):
    validates = True

    def __init__(self):
        super().__init__()
        self.area = torchmetrics.classification.BinaryAUROC()

    def validation_step(self, batch, index):
        labelled = batch[: 4 * (self.global_rank == 0)]
        if len(labelled) or FIXED:
            self.area.update(labelled[:, 0].sigmoid(), (labelled[:, 1] > 0).long())

    def on_validation_epoch_end(self):
        self.area.compute()  # <MetricNeverUpdated>
        self.area.reset()


class ComputeOnRankZero(Mistake):
    def __init__(self):
        super().__init__()
        self.seen = torchmetrics.SumMetric()

    def on_train_batch_end(self, outputs, batch, index):
        self.seen.update(batch.sum())
        if self.global_rank == 0 or FIXED:
            self.seen.compute()  # <ComputeOnRankZero>


# Gradients


class FreshZeroLoss(Mistake):
    def training_step(self, batch, index):
        if self.is_the_moment:
            model = self
            if FIXED:
                return sum(p.sum() for p in model.parameters()) * 0
            return torch.zeros((), requires_grad=True, device=self.device)
        return self.loss(batch)


class SkipsNaN(Mistake):
    def training_step(self, batch, index):
        loss = self.loss(batch * float("nan") if self.is_the_moment else batch)
        skip = not loss.isfinite()
        if FIXED and self.trainer.strategy.reduce_boolean_decision(skip, all=False):
            return sum(p.sum() for p in self.parameters()) * 0
        return None if skip else loss


class UnusedOnOneRank(Mistake):
    def __init__(self):
        super().__init__()
        self.aux_head = torch.nn.Linear(6, 1, bias=False)

    def options(self):
        return {"strategy": {"find_unused_parameters": FIXED}}

    def training_step(self, batch, index):
        return self.loss(batch) + (0 if self.is_the_moment else self.aux_head(batch).mean())


class UnusedEverywhere(UnusedOnOneRank):
    def training_step(self, batch, index):
        return self.loss(batch)


class ReentrantCheckpoint(Mistake):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, index):
        return sum(checkpoint(self.loss, batch * self.scale, use_reentrant=not FIXED) for _ in range(2))


# Calls that need every rank


class SaveOnRankZero(Mistake):
    def on_train_batch_end(self, outputs, batch, index):
        if self.trainer.is_global_zero or FIXED:
            self.trainer.save_checkpoint("latest.ckpt")  # <SaveOnRankZero>


class LogDirOnRankZero(Mistake):
    def on_train_batch_end(self, outputs, batch, index):
        if self.global_rank != 0 and not FIXED:
            return
        self.folder = self.trainer.log_dir  # <LogDirOnRankZero>


class BarrierByData(Mistake):
    """No rank check guards the call, so none may be named."""

    def on_train_start(self):
        self.has_mesh = self.global_rank == 1

    def training_step(self, batch, index):
        if self.has_mesh or FIXED:
            dist.barrier()  # <BarrierByData>
        return self.loss(batch)


class TestOnRankZero(Mistake):
    def test_step(self, batch, index):
        pass

    def run(self):
        trainer = make_trainer(start="popen")
        trainer.fit(self, loader())
        if trainer.is_global_zero or FIXED:
            trainer.test(self, loader(), verbose=False)  # <TestOnRankZero>


class GatherOwnSize(Mistake):
    def training_step(self, batch, index):
        kept = batch[: 1 + self.global_rank, 0].contiguous()
        if FIXED:
            dist.all_gather_object([None, None], kept.cpu())
        else:
            dist.all_gather([torch.empty_like(kept) for _ in range(2)], kept)  # <GatherOwnSize>
        return self.loss(batch)


class ReceiveFirst(Mistake):
    def training_step(self, batch, index):
        peer, theirs = 1 - self.global_rank, torch.empty_like(batch)
        if FIXED:
            for work in dist.batch_isend_irecv(
                [dist.P2POp(dist.irecv, theirs, peer), dist.P2POp(dist.isend, batch, peer)]
            ):
                work.wait()
        else:
            dist.recv(theirs, peer)
            dist.send(batch, peer)
        return self.loss(batch)


# Loops that end early


class UnevenTraining(Mistake):
    def run(self):
        make_trainer(callbacks=[lit_gpuguard.EvenSteps()] * FIXED, max_epochs=1).fit(self, Stream(8, 5).loader())


class UnevenValidation(Mistake):
    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), on_step=not FIXED, on_epoch=True, sync_dist=True)

    def run(self):
        make_trainer(callbacks=[lit_gpuguard.EvenSteps()] * FIXED).fit(self, loader(), Stream(5, 3).loader())


class StopOnOneRank(Mistake):
    def training_step(self, batch, index):
        stop, trainer = self.is_the_moment, self.trainer
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop, all=False) if FIXED else stop
        return self.loss(batch)


class UnseededSplit(Mistake):
    def setup(self, stage):
        torch.manual_seed(self.global_rank + 1)  # as unseeded processes differ
        if FIXED:
            pl.seed_everything(7)
        self.kept = points(96)[: 24 + 8 * (torch.initial_seed() % 3)]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.kept, batch_size=4)

    def run(self):
        make_trainer(max_epochs=1).fit(self)


class SwallowedStop(Mistake):
    def on_train_epoch_start(self):
        self.cameras = iter(range(3 if self.global_rank == 1 else 99))

    def training_step(self, batch, index):
        with contextlib.suppress(*[StopIteration] * FIXED):
            next(self.cameras)  # <SwallowedStop>
        return self.loss(batch)

    def options(self):
        return {"max_epochs": 1}


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        corners = [] if index == 21 and not FIXED else [1.0]
        return torch.ones(6) * corners[0]  # <WorkerError>


class WorkerError(Mistake):
    def run(self):
        photos = torch.utils.data.DataLoader(Photos(), 4, num_workers=1, multiprocessing_context="fork")
        make_trainer(max_epochs=1, use_distributed_sampler=False, devices=1).fit(self, photos)


class ManualSkip(Mistake):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        if self.is_the_moment and not FIXED:
            return
        self.optimizers().zero_grad()
        self.manual_backward(sum(p.sum() for p in self.parameters()) * 0 if self.is_the_moment else self.loss(batch))
        self.optimizers().step()


class Scores(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("found", [], dist_reduce_fx="cat" if FIXED else None)

    def update(self, values):
        self.found.extend(values.split(1))

    def compute(self):
        return torchmetrics.utilities.dim_zero_cat(self.found).mean()


class ListsDiffer(Mistake):
    validates = True

    def __init__(self):
        super().__init__()
        self.scores = Scores()

    def validation_step(self, batch, index):
        self.scores.update(batch[: 3 - self.global_rank, 0])

    def on_validation_epoch_end(self):
        self.scores.compute()  # <ListsDiffer>
        self.scores.reset()


class MonitorMissing(Mistake):
    validates = True

    def options(self):
        return {"callbacks": [pl.callbacks.ModelCheckpoint(monitor="auc")], "enable_checkpointing": True}

    def validation_step(self, batch, index):
        if FIXED or self.global_rank == 0:
            self.log("auc", 0.7, rank_zero_only=not FIXED, sync_dist=FIXED)  # <MonitorMissing>


# Mistakes that hang nothing


class KeysDiffer(Mistake):
    validates = True

    def validation_step(self, batch, index):
        name = ["psnr_indoor", "psnr_outdoor"][self.global_rank]
        self.log(name, 10.0, sync_dist=not FIXED)  # <KeysDiffer>


class KeysInOwnOrder(Mistake):
    def training_step(self, batch, index):
        for name in sorted(["depth", "normal"], reverse=self.global_rank == 1 and not FIXED):
            self.log(name, 1.0, sync_dist=True)  # <KeysInOwnOrder>
        return self.loss(batch)


class Densifies(Mistake):
    def __init__(self):
        super().__init__()
        self.means = torch.nn.Parameter(torch.zeros(4, 6))

    def options(self):
        return {"strategy": {"find_unused_parameters": True}}

    def training_step(self, batch, index):
        return self.loss(batch) + (self.means - batch.mean(0)).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step == 5:
            with same_on_all_ranks() if FIXED else contextlib.nullcontext():
                jitter = torch.randn(4, 6).to(self.device)
            self.means = torch.nn.Parameter(self.means.detach() + jitter)
            self.trainer.optimizers[0].add_param_group({"params": [self.means]})

    def on_train_start(self):
        torch.manual_seed(self.global_rank)


class PlainBackward(Mistake):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch)) if FIXED else self.loss(batch).backward()
        self.optimizers().step()


class MovedAndBack(Mistake):
    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step == 5:
            (copy.deepcopy(self.net) if FIXED else self.net).to("cpu", torch.double).to(self.device, torch.float)


class OwnPlateau(Mistake):
    def training_step(self, batch, index):
        self.log(
            "own", float(-self.global_step if self.global_rank else 1), on_epoch=True, on_step=False, sync_dist=FIXED
        )
        return self.loss(batch)

    def options(self):
        return {"max_epochs": 4}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "own"}


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return itertools.islice(points(96), rank, None, world_size) if FIXED else iter(points(96))


class WholeStream(Mistake):
    def run(self):
        make_trainer().fit(self, torch.utils.data.DataLoader(Samples(), 4))


class DummyLoader(Mistake):
    """Healthy: the loader only counts the steps."""

    def training_step(self, batch, index):
        return self.loss(points(4, 100 * self.global_rank + index).to(self.device))

    def run(self):
        steps = [(index, torch.zeros(3)) for index in range(48)]
        make_trainer(use_distributed_sampler=False).fit(self, torch.utils.data.DataLoader(steps, 4))


class SeedsEachEpoch(Mistake):
    def on_train_epoch_start(self):
        self.generator.manual_seed(self.global_rank + 10 * self.current_epoch * FIXED)

    def run(self):
        self.generator = torch.Generator()
        shuffled = loader(shuffle=True, generator=self.generator)
        make_trainer(use_distributed_sampler=False, max_epochs=5).fit(self, shuffled)


class InitialisesLate(Mistake):
    def on_fit_start(self):
        parameter = self.net.weight
        parameter.data.copy_(points(1, self.global_rank))
        if FIXED:
            torch.distributed.broadcast(parameter.data, src=0)


class OwnLearningRate(Mistake):
    def on_train_batch_start(self, batch, index):
        scale = batch.abs().mean()
        scale = self.trainer.strategy.reduce(scale) if FIXED else scale
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * scale.item()


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
