"""What tells this run from the user's others: its name, its pace and its age."""

from __future__ import annotations

from collections import deque
from typing import Any

from lit_gpuguard import launchers, leftovers
from lit_gpuguard.gpu import nvml
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.system import procfs, secrets

_PACE_OVER_S = 60.0
_MOST_STEPS = 32


class RunFacts:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.job = next((start.job for start in reversed(launchers.find_starts())), table.node_id)
        self._steps: deque[tuple[float, int]] = deque(maxlen=_MOST_STEPS)
        self._checked_gpus: set[str] = set()

    @property
    def name(self) -> str:
        processes = [*(rank for _, rank in sorted(self._table.registered.items())), self._table.launcher]
        return next((process.state.run_name for process in processes if process and process.state.run_name), "")

    @property
    def resumed_from(self) -> str:
        return next(
            (rank.state.resumed_from for rank in self._table.registered.values() if rank.state.resumed_from), ""
        )

    def follow_pace(self) -> None:
        now = self._table.clock.now()
        if self._steps and now - self._steps[-1][0] < 1.0:
            return
        step = next((rank.heartbeat.step for rank in self._table.registered.values() if rank.heartbeat), None)
        if self._steps and step is not None and step < self._steps[-1][1]:  # another fit
            self._steps.clear()
        if step is not None and (not self._steps or step != self._steps[-1][1]):
            self._steps.append((now, step))

    def describe(self) -> dict[str, Any]:
        """The keys that ``gpuguard status`` adds to a job."""
        ranks, pace = self._table.registered.values(), None
        if len(self._steps) > 1:
            (began, first), (ended, last) = self._steps[0], self._steps[-1]
            is_recent = self._table.clock.now() - ended < max(_PACE_OVER_S, ended - began)
            pace = (last - first) / (ended - began) if is_recent else None
        return {
            "name": secrets.redact(self.name),
            "age_s": max((rank.identity.age_s for rank in ranks), default=0.0),
            "total_steps": next((rank.state.total_steps for rank in ranks if rank.state.total_steps), None),
            "steps_per_s": pace,
        }

    def find_leftovers_on_gpus(self) -> list[str]:
        """A line for each, once for each GPU that a rank has come to use."""
        own, lines = {rank.pid for rank in self._table.ranks.values()}, []
        for number, rank in self._table.registered.items():
            if rank.state.gpu_uuid and rank.state.gpu_uuid not in self._checked_gpus:
                self._checked_gpus.add(rank.state.gpu_uuid)
                lines += [
                    f"gpuguard: {user} ({procfs.name_command(user.pid)}) is left over from an earlier run, and holds "
                    f"the GPU of rank {number}. {leftovers.ADVICE}\n"
                    for user in nvml.list_users(rank.state.gpu_uuid)
                    if user.pid not in own and leftovers.is_leftover(user.pid)
                ]
        return lines
