"""Faults that hang nothing. Each rank measures, and a check compares the ranks once all of them have reported.

A check gives at most one warning for a job, and never ends anything.
"""

from __future__ import annotations

from typing import Protocol

from lit_gpuguard.checks.measurements import Measurements, SilentFault
from lit_gpuguard.checks.memory_faults import MemoryGrowth, PeersGpu
from lit_gpuguard.checks.mixed_metrics import MixedMetrics
from lit_gpuguard.checks.replicas import Replicas
from lit_gpuguard.checks.slow_rank import SlowRank
from lit_gpuguard.checks.spoilt_run import SpoiltRun
from lit_gpuguard.checks.wasted_data import SameBatches, SameOrder


class Check(Protocol):
    def add(self, measurements: Measurements) -> SilentFault | None: ...


class Checks:
    """All checks of one job."""

    def __init__(self) -> None:
        self.slow_rank = SlowRank()
        self._checks: list[Check] = [
            SpoiltRun(),
            MixedMetrics(),
            Replicas(),
            SameBatches(),
            SameOrder(),
            self.slow_rank,
            MemoryGrowth(),
            PeersGpu(),
        ]
        self._reported: set[str] = set()

    def add(self, measurements: Measurements) -> list[SilentFault]:
        """Take in one rank's news, and return the faults that have not had their warning yet."""
        found = [fault for check in self._checks if (fault := check.add(measurements))]
        new = [fault for fault in found if fault.kind not in self._reported]
        self._reported |= {fault.kind for fault in new}
        return new
