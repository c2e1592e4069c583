"""Sharded jobs with a fault in step 13: ``sharded.py fsdp|fsdp2|zero2|zero3|syncbn FAULT [RANKS]``. It needs GPUs."""

import os
import signal
import sys

import torch
from common import QUIET, loader, pl, say
from lightning.pytorch import strategies

KIND, FAULT = sys.argv[1:3]
RANKS = int(sys.argv[3]) if sys.argv[3:] else 2
FIXED = "FIXED" in os.environ


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        norms = [torch.nn.BatchNorm1d(6) if KIND == "syncbn" else torch.nn.Identity() for _ in range(3)]
        self.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(6, 6), norm) for norm in norms)

    def configure_model(self):
        for block in self.blocks if KIND == "fsdp2" else ():
            torch.distributed.fsdp.fully_shard(
                block, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True
            )

    def forward(self, values, skips=False):
        values = self.blocks[0](values)
        if not skips:
            values = self.blocks[1](values)  # <skip>
        return self.blocks[2](values)

    def training_step(self, batch, index):
        fault = FAULT if self.global_step == 13 else None
        if fault == "generate" and (self.global_rank == 0 or FIXED):
            with torch.no_grad():
                self(batch)  # <generate>
        if fault == "gather" and (self.global_rank == 0 or FIXED):
            self.gather()
        if fault == "kill" and self.global_rank == 1 and os.environ["GPUGUARD_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        loss = self(batch, skips=fault == "skip" and self.global_rank == 1 and not FIXED).square().mean()
        self.latest = loss.item()
        return loss

    def gather(self):
        weight, whole = self.blocks[0][0].weight, self.trainer.strategy.model
        return weight.full_tensor().cpu() if KIND == "fsdp2" else whole.state_dict()  # <gather>

    def on_train_start(self):
        if self.global_rank == 0:
            say(f"first step is {self.global_step}")

    def on_train_end(self):
        if self.global_rank == 0:
            say(f"last loss is {self.latest}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if KIND == "syncbn":
    options = {"strategy": "ddp_find_unused_parameters_true", "sync_batchnorm": True}
elif KIND == "fsdp":
    options = {"strategy": strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Sequential})}
elif KIND.startswith("zero"):
    options = {"strategy": f"deepspeed_stage_{KIND[-1]}"}
else:
    options = {"strategy": strategies.ModelParallelStrategy(RANKS, 1)}
options |= QUIET | {"enable_checkpointing": True}
pl.Trainer(accelerator="cuda", devices=RANKS, max_epochs=3, **options).fit(Model(), loader(40 * RANKS))
