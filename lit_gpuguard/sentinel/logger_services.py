"""Saving the rows that a dead rank's W&B service still holds."""

from __future__ import annotations

import signal

from lit_gpuguard.sentinel.processes import ProcessTable

_SERVICE = "wandb-core"


def flush_those_of_dead_ranks(table: ProcessTable) -> None:
    """The service exits soon after its rank, and drops what it has buffered. On SIGTERM it writes that first."""
    for rank in table.ranks.values():
        if rank.alive or rank.state.leaving:
            continue
        for process in list(rank.descendants):
            stat = process.stat
            if stat is not None and stat.name == _SERVICE:
                process.send(signal.SIGTERM)
                rank.descendants.discard(process)
