"""Feeding the checks for silent faults. The coordinator gets every node's measurements, so only it can warn."""

from __future__ import annotations

from typing import Callable

from lit_gpuguard.checks.comparison import Checks
from lit_gpuguard.checks.measurements import SilentFault
from lit_gpuguard.gpu import nvml
from lit_gpuguard.link import messages
from lit_gpuguard.sentinel.cluster import ClusterLink
from lit_gpuguard.sentinel.processes import ProcessTable


def run(checks: Checks, table: ProcessTable, cluster: ClusterLink, warn: Callable[[SilentFault], None]) -> None:
    news, waiting = [], []
    pids = {rank.pid for rank in table.ranks.values()}
    for rank in table.registered.values():
        taken, rank.measurements = rank.measurements, []
        for measurements in taken:
            if rank.state.device:
                measurements.gpu = f"{rank.state.device.partition(':')[2]} {rank.state.gpu_uuid}"
            if measurements.glances and rank.state.device:
                measurements.gpu_utilisation, measurements.throttle_reasons = nvml.read_pace(rank.state.gpu_uuid, pids)
            waiting += [rank] * measurements.is_last
        news += taken
    for measurements in news + cluster.exchange(news):
        for fault in checks.add(measurements):
            warn(fault)
    for rank in waiting:
        rank.send(messages.Checked())
