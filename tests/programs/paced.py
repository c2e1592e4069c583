"""A training whose ranks spend time as they are told. Run it as ``paced.py WHERE STEPS``.

Sleeping stands in for work, so that other programs on the machine change little.
"""

import sys
import time

import torch
from common import Base, make_trainer, points

WHERE, STEPS = sys.argv[1], int(sys.argv[2])
STEP_S, EXTRA_S = 0.15, 0.06


def is_slow(rank, step):
    if WHERE == "late start":
        return rank == 1 and step in (3, 4)
    if WHERE == "in turn":
        return rank == step % 2
    return rank == 0 and step % 5 == 0 if WHERE == "logging" else rank == 1


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step in range(STEPS):
            time.sleep(EXTRA_S * (WHERE == "loader" and is_slow(torch.distributed.get_rank(), step)))
            yield points(4, 2 * step + torch.distributed.get_rank())


class Model(Base):
    def training_step(self, batch, index):
        if WHERE != "GPU":  # there the virtual GPUs set the pace
            time.sleep(STEP_S + EXTRA_S * (WHERE != "loader" and is_slow(self.global_rank, index)))
        loss = self.loss(batch)
        if "read" in sys.argv:
            loss.item()
        return loss


make_trainer(max_epochs=1).fit(Model(), torch.utils.data.DataLoader(Batches(), batch_size=None))
