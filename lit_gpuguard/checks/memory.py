"""A rank's use of memory, read between steps from the allocator's own counters."""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Any

from lit_gpuguard.checks import census, growth
from lit_gpuguard.checks.growth import Sample, Trend
from lit_gpuguard.checks.loop import CheckedLoop
from lit_gpuguard.checks.pace import Pace
from lit_gpuguard.diagnosis.evidence import Growth, MemoryUse
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank.call import Task
from lit_gpuguard.system import cgroup, log, procfs
from lit_gpuguard.system.boundary import contained

_EVERY_S, _JUDGE_EVERY_S = 1.0, 2.0
_WARM_UP_BATCHES = 2
"""The optimizer makes its state in the first step."""
_MOST_SAMPLES = 256
_FIRST_CENSUS_AFTER = 4 << 20
_CENSUS_SHARE_OF_TIME = 0.002


class MemoryWatch(Task):
    def __init__(self, loop: CheckedLoop, ranks_on_node: int) -> None:
        self.latest: MemoryUse | None = None
        self._loop, self._ranks_on_node, self._pace = loop, ranks_on_node, Pace()
        self._samples: dict[bool, list[Sample]] = {True: [], False: []}
        """Of the GPU, and of the host."""
        self._first_census: dict[str, census.Holding] | None = None
        self._warning: Growth | None = None
        self._judge_at = 0.0

    def start(self, batch: int) -> None:
        self.due = batch + _WARM_UP_BATCHES

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf  # in case this fails
        use, now = read_use(), time.monotonic()
        for on_gpu, samples in self._samples.items():
            samples.append(Sample(self._loop.step, now, use.gpu if on_gpu else use.host))
            if len(samples) > _MOST_SAMPLES:
                del samples[1::2]
            if self._first_census is None and _has_begun_to_grow(samples):
                self._first_census = census.take(self._loop.list_owners())
        if self._warning is None and now >= self._judge_at and not cuda.is_capturing():
            self._warning = self._judge(use, on_gpu=True) or self._judge(use, on_gpu=False)
            self._judge_at = now + max(_JUDGE_EVERY_S, min(60.0, (time.monotonic() - now) / _CENSUS_SHARE_OF_TIME))
        self.latest = use._replace(growth=self._warning, other_gpus=cuda.list_other_gpus_in_use())
        self.due = self._pace.find_next(batch, _EVERY_S)

    def find_growth(self, on_gpu: bool) -> Growth | None:
        """For the verdict, once the memory has run out."""
        trend = growth.find_trend(self._samples[on_gpu])
        return self._describe(trend, on_gpu)[0] if trend else None

    def _judge(self, use: MemoryUse, on_gpu: bool) -> Growth | None:
        trend = growth.find_trend(self._samples[on_gpu])
        if trend is None:
            return None
        room = self._find_room(use, on_gpu)
        limits = (room, self._loop.last_step, self._loop.steps_in_epoch)
        if growth.find_full_step(trend, *limits, has_name=True) is None:  # a census costs more
            return None
        found, holding = self._describe(trend, on_gpu)
        full_at = growth.find_full_step(trend, *limits, has_name=holding is not None)
        if full_at is None or (holding is not None and holding.is_bounded and room > trend.growth):
            return None
        return found._replace(full_at=full_at)

    def _describe(self, trend: Trend, on_gpu: bool) -> tuple[Growth, census.Holding | None]:
        grown = census.find_grown(self._first_census or {}, census.take(self._loop.list_owners()), on_gpu)
        holder, holding = grown or (None, None)
        return Growth(on_gpu, round(trend.bytes_per_step), trend.growth, trend.first.step, holder), holding

    def _find_room(self, use: MemoryUse, on_gpu: bool) -> int:
        """What a step needs for a moment is not free."""
        if on_gpu:
            return max(0, _find_gpu_capacity(use) - use.gpu_peak)
        import psutil  # a rank registers before its script runs, and should not be slowed by it

        spare = min(psutil.virtual_memory().available, cgroup.spare_memory(os.getpid()) or sys.maxsize)
        return max(0, spare) // self._ranks_on_node


def read_use() -> MemoryUse:
    host = procfs.count_resident_bytes(os.getpid())
    device = cuda.current_device()
    if device is None:
        return MemoryUse(host)
    counters = sys.modules["torch.cuda"].memory_stats_as_nested_dict(device)
    allocated, reserved = (counters[name]["all"] for name in ("allocated_bytes", "reserved_bytes"))
    return MemoryUse(host, allocated["current"], allocated["peak"], reserved["current"])


def describe_shortage(watch: MemoryWatch | None, on_gpu: bool, batch_size: Any) -> MemoryUse:
    use = read_use()._replace(batch_size=batch_size if isinstance(batch_size, int) else None)
    with log.ignoring(RuntimeError):  # CUDA may have no room left even to answer
        if on_gpu and cuda.current_device() is not None:
            use = use._replace(gpu_capacity=_find_gpu_capacity(use))
    return use._replace(growth=watch.find_growth(on_gpu) if watch else None)


def _find_gpu_capacity(use: MemoryUse) -> int:
    """How much this process can have: what other processes leave, up to its own limit."""
    torch_cuda = sys.modules["torch.cuda"]
    free, total = torch_cuda.mem_get_info()
    fraction = getattr(torch_cuda, "get_per_process_memory_fraction", lambda: 1.0)()  # since torch 2.6
    return min(free + use.gpu_reserved, int(fraction * total))


def _has_begun_to_grow(samples: list[Sample]) -> bool:
    return len(samples) > 2 and samples[-1].used > samples[-2].used > samples[0].used + _FIRST_CENSUS_AFTER
