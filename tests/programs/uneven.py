"""Uneven data under ``EvenSteps``. Its one argument is JSON: each loader's lengths by rank, and what else differs."""

import json
import sys

import torch
import torchmetrics
from common import Base, Stream, make_trainer, points

from lit_gpuguard import EvenSteps

options = {"train": [[6, 6]], "validation": [], "stop": None, "sized": False, "trainer": {}}
options |= {"syncs_each_batch": False} | json.loads(sys.argv[1])


class Model(Base):
    def __init__(self):
        super().__init__()
        self.batches = torchmetrics.SumMetric()
        self.register_buffer("scale", torch.ones(1))  # DDP broadcasts it in the first validation step

    def on_validation_epoch_end(self):
        self.print(f"counted {self.batches.compute().item():.0f}")
        self.batches.reset()

    def on_fit_start(self):
        self.seen = {"train": 0, "validation": 0}

    def training_step(self, batches, index):
        self.seen["train"] += 1
        self.stop_at("train")
        return self.loss(torch.cat(batches))

    def validation_step(self, batch, index, dataloader_idx=0):
        self.seen["validation"] += 1
        self.stop_at("validation")
        self.log("loss", self.loss(batch), on_step=options["syncs_each_batch"], sync_dist=True)
        self.batches.update(1)

    def stop_at(self, stage):
        if options["stop"] == [stage, self.global_rank, self.seen[stage]]:
            self.trainer.should_stop = True

    def on_fit_end(self):
        super().on_fit_end()
        with open(f"seen{self.global_rank}.json", "w") as file:
            json.dump([self.seen["train"], self.global_step, self.seen["validation"]], file)

    def loaders(self, stage):
        if options["sized"]:
            shares = [points(4 * lengths[self.global_rank]) + self.global_rank for lengths in options[stage]]
            return [torch.utils.data.DataLoader(share, batch_size=4) for share in shares]
        return [Stream(*lengths).loader() for lengths in options[stage]]

    def train_dataloader(self):
        return self.loaders("train")

    def val_dataloader(self):
        return self.loaders("validation")


make_trainer(callbacks=[EvenSteps()], use_distributed_sampler=False, **options["trainer"]).fit(Model())
