"""A Fabric loop that goes on from its own checkpoint after a failure. It needs no GPU.

gpuguard run --restarts 3 --resume-args "{checkpoint}" -- python fabric_resume.py
"""

import os
import signal
import sys

import torch
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
torch.manual_seed(0)
net = torch.nn.Linear(8, 1)
model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
state = {"model": model, "optimizer": optimizer, "step": 0}
if sys.argv[1:]:
    fabric.load(sys.argv[1], state)
fabric.print(f"first step is {state['step']}")

for step in range(state["step"], 40):
    if (step, fabric.global_rank, os.environ.get("GPUGUARD_RESTART_COUNT")) == (25, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)  # the failure that this example shows
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + fabric.global_rank))
    optimizer.zero_grad()
    fabric.backward(model(batch).square().mean())
    optimizer.step()
    state["step"] = step + 1
    if state["step"] % 10 == 0:
        fabric.save(f"step-{state['step']}.ckpt", state)
fabric.print(f"the weights add up to {net.weight.sum().item()}")
