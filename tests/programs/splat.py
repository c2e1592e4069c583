"""Plain torch.distributed under multiprocessing, with no word of the guard. Usage: START_METHOD FAULT"""

import multiprocessing
import os
import sys
import time

import faults
import torch
import torch.distributed as dist


def train(rank, fault):
    if rank == 1 and fault == "throw_early":
        faults.throw(None)
    dist.init_process_group(os.environ.get("TEST_BACKEND", "gloo"), rank=rank, world_size=2)
    if rank == 0 and fault == "load_cameras":
        faults.compute(None)
    # It outlives the group: torch 2.0 deadlocks if gloo's thread frees a tensor while the group is destroyed.
    tensor = torch.zeros(10)
    for step in range(60 if fault == "steady" else 6):
        if rank == 1 and step == 3 and hasattr(faults, fault):
            getattr(faults, fault)(None)
        time.sleep(0.1 * (fault == "steady"))
        dist.all_reduce(tensor)
    dist.destroy_process_group()
    if rank == 0 and fault == "steady":
        faults.nap(None)


if __name__ == "__main__":
    method, fault = sys.argv[1:]
    context = multiprocessing.get_context(method)
    ranks = [context.Process(target=train, args=(rank, fault)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print("the parent is done")
