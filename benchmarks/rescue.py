"""What ``rescue`` costs, beside other ways to take a checkpoint. Usage: MEGABYTES

Two ranks train, and a sleep stands in for the GPU's step. DLRover is included if it can be imported.
"""

import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import lightning.pytorch as pl
import torch
import torch.distributed.checkpoint as dcp
from tiny import QUIET, Tiny

from lit_gpuguard import SafeDDP
from lit_gpuguard.frameworks.trainer.call import current
from lit_gpuguard.frameworks.trainer.recovery.copies import CopyTask

MEGABYTES, TENSORS, STEP_S = int(sys.argv[1]), 24, 0.1
FIRST_COPIES, TIMED_COPIES = 2, 8 if MEGABYTES < 500 else 3
"""Each of the first takes its memory."""
copies: list[tuple[float, float]] = []


def timing(copy: Callable[..., None]) -> Callable[..., None]:
    def timed(*args: Any) -> None:
        began = time.perf_counter()
        copy(*args)
        copies.append((began, time.perf_counter()))

    return timed


def median_ms(action: Callable[[int], Any], then: Callable[[Any], object] = lambda _: None) -> str:
    """``then`` waits for what goes on in the background, and is not timed. Nor is the first call."""
    seconds = []
    for number in range(4):
        torch.distributed.barrier()
        began = time.perf_counter()
        result = action(number)
        seconds.append(time.perf_counter() - began)
        then(result)
    return f"{1e3 * statistics.median(seconds[1:]):.0f} ms"


class Heavy(Tiny):
    def __init__(self) -> None:
        super().__init__()
        size = MEGABYTES * 10**6 // 4 // TENSORS
        self.grids = torch.nn.ParameterList(torch.nn.Parameter(torch.ones(size), False) for _ in range(TENSORS))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(STEP_S)
        self.trainer.should_stop = len(copies) >= FIRST_COPIES + TIMED_COPIES
        return super().training_step(batch)

    def on_train_end(self) -> None:
        lines = [*describe_copies(), *self.time_the_others()]
        if self.global_rank == 0:
            print(*lines, sep="\n")

    def time_the_others(self) -> list[str]:
        folder, state = self.trainer.default_root_dir, self.state_dict()
        pauses = {"save_checkpoint": median_ms(lambda _: self.trainer.save_checkpoint(f"{folder}/own.ckpt"))}
        pauses["async_save"] = median_ms(
            lambda _: dcp.async_save(state, checkpoint_id=f"{folder}/async"), lambda future: future.result()
        )
        if importlib.util.find_spec("dlrover"):
            from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

            os.environ |= {"LOCAL_WORLD_SIZE": "2", "RANK": str(self.global_rank)}
            flash = DdpCheckpointer(f"{folder}/flash")
            pauses["DLRover"] = median_ms(
                lambda n: flash.save_checkpoint(n + 1, state, storage_type=StorageType.MEMORY)
            )
            stop_dlrover()
        return [f"Pause of {name}: {pause}" for name, pause in pauses.items()]


def stop_dlrover() -> None:
    """Its saver inherits Lightning's SIGTERM handler, so it would hold up the exit, and keep its memory."""
    torch.distributed.barrier()
    for saver in multiprocessing.active_children():
        saver.kill()
    Path("/dev/shm/ckpt_shm_0").unlink(missing_ok=True)


def describe_copies() -> list[str]:
    timed, start = copies[FIRST_COPIES:], copies[FIRST_COPIES - 1][1]
    pauses = [ended - began for began, ended in timed]
    gaps = [later[1] - earlier[0] for earlier, later in zip(copies[FIRST_COPIES - 1 :], timed)]
    total = timed[-1][1] - start
    call = current.get()
    memory = sum(call.peers.gather(sum(os.fstat(fd).st_size for fd in call.recovery._copies._snapshotter.fds)))
    return [
        f"Pause of rescue: {1e3 * statistics.median(pauses):.0f} ms",
        f"Its first copy: {1e3 * (copies[0][1] - copies[0][0]):.0f} ms",
        f"Time over that without the pauses: {total / (total - sum(pauses)):.4f}",
        f"Work at risk: median {statistics.median(gaps):.1f} s, at most {max(gaps):.1f} s",
        f"Memory: {memory / 1e6:.0f} MB",
    ]


if __name__ == "__main__":
    CopyTask.before_batch = timing(CopyTask.before_batch)
    with tempfile.TemporaryDirectory() as root:
        strategy = SafeDDP(rescue=True, start_method="fork")
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, default_root_dir=root, **QUIET)
        trainer.fit(Heavy(), torch.utils.data.DataLoader(torch.ones(10**5, 8), batch_size=4))
