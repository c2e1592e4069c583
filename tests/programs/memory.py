"""Ways to use up a GPU's memory, and healthy lookalikes: ``memory.py NAME [full]``. A ``full`` GPU has 200 MB."""

import collections
import subprocess
import sys
import time

import torch
from common import Base, loader, make_trainer

NAME, IS_SMALL = sys.argv[1], "full" in sys.argv
MIB = 1 << 18
"""In floats."""


class Model(Base):
    def __init__(self):
        super().__init__()
        self.means = torch.nn.Parameter(torch.zeros(1, 64))
        self.kept = collections.deque(maxlen=50) if NAME == "bounded" else []

    def on_train_start(self):
        if IS_SMALL:
            total = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(200e6 / total)
        if NAME == "fragments":
            self.kept = [self.take(size) for _ in range(8) for size in (2, 9, 9)][::3]

    def take(self, mebibytes):
        return torch.empty(int(mebibytes * MIB), device=self.device)

    def training_step(self, batch, index):
        time.sleep(0.03)
        self.trainer.should_stop = self.global_step == 250
        loss = self.loss(batch) + self.means[0].sum()
        if NAME in ("outputs", "bounded") or (NAME == "cache" and self.global_step < 50):
            self.kept.append(self.take(1))
        if NAME == "losses":
            self.kept.append((self.net(batch) * torch.ones(1, MIB // 4).to(batch)).square().mean())
        if NAME == "on_the_host":
            self.kept.append(bytearray(b"1" * (4 << 20)))
        if index == 5 and NAME in ("large", "neighbour", "fragments"):
            self.take({"large": 300, "neighbour": 12_000, "fragments": 60}[NAME])
        return loss

    def on_train_batch_end(self, *_):
        if NAME == "densifies":
            self.means = torch.nn.Parameter(self.means.new_zeros(len(self.means) + MIB // 128, 64))
            self.trainer.optimizers[0].param_groups[0]["params"][0] = self.means
            self.trainer.optimizers[0].state.clear()

    def validation_step(self, batch, index):
        self.take(300 * (NAME == "validation"))


if NAME == "neighbour":
    holds = "import sys, torch; kept = torch.empty(19 << 28, device='cuda'); print(flush=True); sys.stdin.read()"
    neighbour = subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    neighbour.stdout.readline()
trainer = make_trainer(devices=1, start="popen", max_epochs=10_000, max_steps=10**6)
trainer.fit(Model(), loader(40), loader(4))
