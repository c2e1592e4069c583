"""A few numbers in shared memory. A rank stores them with no system call, and its sentinel reads them."""

from __future__ import annotations

import mmap
import os

STAGES = ("", "training", "validation", "test", "predict")
"""A step gives its stage by its place here, since on cold caches a number is far cheaper to store than a name."""
_STEP_COUNT, _ACTIVITY_COUNT, _STEP, _STAGE = range(4)
_HOOK = slice(32, 96)
_IN_NAMED_HOOK = -1


class Heartbeat:
    """Each counter has one writer. The training thread counts steps, and the reporter thread counts other activity."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = mmap.mmap(fd, _HOOK.stop)
        self._cells = memoryview(self._memory).cast("q")

    @classmethod
    def create(cls, fd: int) -> Heartbeat:
        """Make a heartbeat in an empty file."""
        os.write(fd, bytes(_HOOK.stop))
        heartbeat = cls(fd)
        heartbeat._cells[_STEP] = -1
        return heartbeat

    def record_step(self, step: int, stage: int = 0) -> None:
        cells = self._cells
        cells[_STEP] = step
        cells[_STAGE] = stage
        cells[_STEP_COUNT] += 1

    def record_work(self) -> None:
        """Count progress of the training thread that is no step."""
        self._cells[_STEP_COUNT] += 1

    def record_activity(self, hook: str | None, step: int | None) -> None:
        """Count progress between two steps: another collective, or another hook."""
        if step is not None:
            self._cells[_STEP] = step
        if hook is not None:
            size = _HOOK.stop - _HOOK.start
            self._memory[_HOOK] = hook.encode()[:size].ljust(size, b"\0")
            self._cells[_STAGE] = _IN_NAMED_HOOK
        self._cells[_ACTIVITY_COUNT] += 1

    @property
    def progress(self) -> int:
        return self._cells[_STEP_COUNT] + self._cells[_ACTIVITY_COUNT]

    @property
    def step(self) -> int | None:
        return self._cells[_STEP] if self._cells[_STEP] >= 0 else None

    @property
    def hook(self) -> str | None:
        stage = self._cells[_STAGE]
        if stage != _IN_NAMED_HOOK:
            return f"{STAGES[stage]}_step" if stage else None
        return self._memory[_HOOK].rstrip(b"\0").decode(errors="replace") or None
