"""A plain loop with no collective, whose optimizer step is compiled. It stalls after 60 steps if it is told to."""

import sys
import time

import torch
import torch.distributed as dist

import lit_gpuguard

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
graphs = []
step = torch.compile(lambda: optimizer.step(), backend=lambda graph, inputs: graphs.append(graph) or graph)


def train():
    net(torch.ones(2)).sum().backward()
    step()


with lit_gpuguard.expect_slow("compiling"):
    train()
compiled = len(graphs)
for _ in range(59):
    train()
    time.sleep(0.1)
assert len(graphs) == compiled
time.sleep(1000 * ("stall" in sys.argv))
