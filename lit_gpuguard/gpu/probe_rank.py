"""One process of the probe. It prints each check as it begins, and then its result, as lines of JSON."""

import json
import os
import sys
import time
from typing import Any

from lit_gpuguard.system.children import die_with_parent

_ELEMENTS = 1 << 22  # 16 MiB, so that NCCL uses the protocol of real gradients
_TIMED_ROUNDS = 5


def main() -> None:
    die_with_parent()
    rank, size = map(int, sys.argv[1:3])
    backend, store_file, peers = sys.argv[3:]
    import torch
    import torch.distributed as dist

    def device(number: int) -> Any:
        return torch.device("cuda", number) if backend == "nccl" else torch.device("cpu")

    def pattern(number: int) -> Any:
        """The values that a rank sends.

        They are never zero, as a broken path's are, and their sum is exact in float32.
        """
        return (torch.arange(_ELEMENTS) % 251 + 1 + number).float()

    def verify(found: Any, expected: Any) -> None:
        if not torch.equal(found.cpu(), expected):
            _finish(error="returned wrong values" if found.cpu().any() else "returned zeros")

    def meet(name: str) -> None:
        store.set(f"{name}/{rank}", "1")
        store.wait([f"{name}/{other}" for other in range(size)])

    if backend == "nccl":
        torch.cuda.set_device(rank)
    tensor = pattern(rank).to(device(rank))
    store = dist.FileStore(store_file, size)
    meet("ready")
    _tell(check="connecting")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    broadcast = dist.broadcast(tensor, 0, async_op=True)  # it returns once NCCL is set up
    _tell(check="broadcast", moves_data=True)
    broadcast.wait()
    verify(tensor, pattern(0))
    _tell(check="all-reduce")
    tensor = pattern(rank).to(device(rank))
    dist.all_reduce(tensor)
    verify(tensor, size * pattern(0) + sum(range(size)))
    began_at = time.perf_counter()
    for _ in range(_TIMED_ROUNDS):
        dist.all_reduce(tensor)
    tensor[0].item()
    seconds = (time.perf_counter() - began_at) / _TIMED_ROUNDS
    if peers:
        own = pattern(rank).to(device(rank))
        for other in map(int, peers.split(",")):
            try:
                _tell(check="opening another GPU", moves_data=False)
                target = torch.zeros(_ELEMENTS, device=device(other))
                _tell(check="direct copy", moves_data=True, peer=other)
                verify(target.copy_(own), pattern(rank))
            except RuntimeError as error:
                # In exclusive mode a GPU takes one process only, and a full one has no room for another context.
                if "busy or unavailable" not in str(error) and "out of memory" not in str(error):
                    raise
    _tell(moves_data=True)
    meet("done")
    _finish(gigabytes_per_s=4 * _ELEMENTS / seconds / 1e9)


def _tell(**facts: object) -> None:
    print(f"\ngpuguard-probe {json.dumps(facts)}", flush=True)


def _finish(**result: object) -> None:
    _tell(**result)
    os._exit(0)  # destroying a broken communicator can hang
