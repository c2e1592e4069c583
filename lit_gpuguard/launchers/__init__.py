"""What starts and restarts jobs: SLURM, ``gpuguard run`` and torchrun. They can be nested, in that order."""

from __future__ import annotations

from collections.abc import Sequence

from lit_gpuguard.launchers import slurm, torchrun, wrapper
from lit_gpuguard.launchers.start import Start


def find_starts() -> list[Start]:
    """Which start of its job this process belongs to, for each launcher above it. The outermost comes first."""
    return [*slurm.find_starts(), *wrapper.find_starts(), *torchrun.find_starts()]


def is_earlier(theirs: Sequence[Start], ours: Sequence[Start]) -> bool:
    """Whether a launcher has restarted the job between those starts and ours."""
    for their, our in zip(theirs, ours):
        if their != our:
            return their.job == our.job and their.number < our.number
    return False
