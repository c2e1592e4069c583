"""Memory that grows until it is full, and a rank that takes memory on a peer's GPU."""

from __future__ import annotations

from lit_gpuguard.checks.measurements import Measurements, SilentFault
from lit_gpuguard.diagnosis import memory
from lit_gpuguard.diagnosis.verdict import Cause
from lit_gpuguard.diagnosis.words import ranks_do, size


class MemoryGrowth:
    def add(self, measurements: Measurements) -> SilentFault | None:
        growth = measurements.memory.growth if measurements.memory else None
        if growth is None:
            return None
        summary = (
            f"Rank {measurements.rank} takes {size(growth.bytes_per_step)} more {'GPU' if growth.on_gpu else 'host'} "
            f"memory in each step. At this pace it is full at about step {growth.full_at}."
        )
        detail, advice = memory.explain_growth(growth)
        return SilentFault("memory grows", summary, [detail], advice, Cause.UNKNOWN, (measurements.rank,))


class PeersGpu:
    def __init__(self) -> None:
        self._gpus: dict[int, str] = {}
        self._others: dict[int, dict[str, int]] = {}

    def add(self, measurements: Measurements) -> SilentFault | None:
        if measurements.memory is None or measurements.gpu is None:
            return None
        self._gpus[measurements.rank] = measurements.gpu
        self._others[measurements.rank] = measurements.memory.other_gpus or {}
        if len(self._gpus) < measurements.world_size:
            return None
        for gpu in dict.fromkeys(gpu for others in self._others.values() for gpu in others):
            owners = [rank for rank in sorted(self._gpus) if self._gpus[rank] == gpu]
            guests = [rank for rank in sorted(self._others) if gpu in self._others[rank]]
            if owners:
                most = size(max(self._others[rank][gpu] for rank in guests))
                summary = (
                    f"{ranks_do(guests, 'has', 'have')} put {most} on GPU {gpu.partition(' ')[0]}, rank {owners[0]}'s."
                )
                details = ["Each such rank keeps a CUDA context there, of some hundred MB, for the rest of the run."]
                return SilentFault("wrong GPU", summary, details, memory.WRONG_GPU_ADVICE)
        return None
