"""Three unguarded gloo ranks deadlock, and write torch's own dumps. Usage: FAULTY_RANK"""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import faults
import torch
import torch.distributed as dist

c10d = torch._C._distributed_c10d


def dump_once_waiting(rank):
    while dist.group.WORLD._get_sequence_number_for_group() < 4:
        time.sleep(0.01)
    time.sleep(0.2)
    Path("pickles", f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    Path("json", f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    everyone.wait()
    os._exit(0)


def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    threading.Thread(target=dump_once_waiting, args=(rank,)).start()
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    faults.barrier(None) if rank == int(sys.argv[1]) else faults.reduce_few(None)


os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
os.mkdir("pickles")
os.mkdir("json")
context = multiprocessing.get_context("fork")
everyone = context.Barrier(3)
for rank in range(3):
    context.Process(target=train, args=(rank,)).start()
