"""Where a rank's time goes, as a sampling profiler finds it: the guard's thread glances at the training thread.

The training thread does nothing for this, and nothing is queued on its GPU.
"""

from __future__ import annotations

import functools
import random
import re
import sys
import time
from collections import deque
from types import CodeType

from lit_gpuguard import upstream
from lit_gpuguard.checks.measurements import Glance, Place
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.rank import cuda, frames

_WARM_UP_STEPS = 2
_FIRST_GLANCES, _FIRST_GAP_S = 200, 0.04
"""They come more often at first, so that a short run has enough."""
_GAP_S = 0.125
_COPY_TO_GPU = re.compile(r"\.(to|cuda)\(")
"""It waits for the GPU's queue, and so for the peers that the last all-reduce waits for."""


class Glances:
    def __init__(self) -> None:
        self.done: deque[Glance] = deque(maxlen=256)
        self._count = 0
        self._first_step: int | None = None
        self._random = random.Random()  # not the program's own generator

    def take(self, thread: int, step: int | None) -> float:
        """Return the time until the next one. It is random, so that no rhythm of the job's can line up with it."""
        if step is not None and self._first_step is None:
            self._first_step = step
        if step is not None and step >= (self._first_step or 0) + _WARM_UP_STEPS:
            self._count += 1
            self.done.append(Glance(step, time.monotonic(), _find_place(thread)))
        return self._random.uniform(0.7, 1.3) * (_FIRST_GAP_S if self._count < _FIRST_GLANCES else _GAP_S)


def _find_place(thread: int) -> Place:
    top = sys._current_frames().get(thread)
    if any(_is_loader(frame.f_code) for frame in frames.walk(top)):
        return Place.LOADER
    if top is not None and _is_wait(top.f_code, top.f_lineno or 0):
        return Place.WAITING
    return Place.HOST


@functools.lru_cache(maxsize=4096)
def _is_loader(code: CodeType) -> bool:
    return upstream.LOADER_NEXT.runs_in(code.co_filename, code.co_name)


@functools.lru_cache(maxsize=4096)
def _is_wait(code: CodeType, line: int) -> bool:
    frame = frames.with_code(Frame(code.co_filename, line, code.co_name))
    if upstream.BATCH_BROADCAST.runs_in(frame.file, frame.function):
        return True
    if _COPY_TO_GPU.search(frame.code) and cuda.has_started():
        return True
    return stacks.at_blocking_call((frame,)) or frame.file.endswith("/rank/call_wrappers.py")
