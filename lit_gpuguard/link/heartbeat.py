"""A few numbers in shared memory. A rank stores them with no system call, and its sentinel reads them."""

from __future__ import annotations

import functools
import mmap
import os

from lit_gpuguard.system.descriptors import anonymous_file

_BEATS, _PULSES, _STEP = range(3)
_HOOK = slice(24, 88)


class Heartbeat:
    """Each counter has one writer: the training thread beats, and the reporter thread pulses."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = mmap.mmap(fd, _HOOK.stop)
        self._cells = memoryview(self._memory).cast("q")

    @classmethod
    def create(cls) -> Heartbeat:
        fd = anonymous_file("gpuguard-heartbeat")
        os.write(fd, bytes(_HOOK.stop))
        heartbeat = cls(fd)
        heartbeat._cells[_STEP] = -1
        return heartbeat

    def beat(self, hook: str, step: int) -> None:
        self._memory[_HOOK] = _pack(hook)
        self._cells[_STEP] = step
        self._cells[_BEATS] += 1

    def pulse(self, hook: str | None, step: int | None) -> None:
        """Progress between two beats: another collective, or another hook."""
        if step is not None:
            self._cells[_STEP] = step
        if hook is not None:
            self._memory[_HOOK] = _pack(hook)
        self._cells[_PULSES] += 1

    @property
    def progress(self) -> int:
        return self._cells[_BEATS] + self._cells[_PULSES]

    @property
    def step(self) -> int | None:
        return self._cells[_STEP] if self._cells[_STEP] >= 0 else None

    @property
    def hook(self) -> str | None:
        return self._memory[_HOOK].rstrip(b"\0").decode(errors="replace") or None


@functools.lru_cache(maxsize=256)
def _pack(hook: str) -> bytes:
    size = _HOOK.stop - _HOOK.start
    return hook.encode()[:size].ljust(size, b"\0")
