"""One rank's clocks. They add up the sentinel's own monotonic ticks, so a pause or a suspension never counts."""

from __future__ import annotations

_FORGETTING = 0.8
_BARELY_S = 0.001
"""For a rank that is idle or waits while the clocks stand still. Zero would mean that it works."""


class Clocks:
    def __init__(self) -> None:
        self.silent_s = 0.0
        """Time since progress, pauses included. It decides only when to look."""
        self.quiet_s = 0.0
        self.idle_s = 0.0
        self.waiting_s = 0.0
        self.step_s = 0.0
        self.progress = 0
        self._step: int | None = None
        self._in_step_s = 0.0
        self._since_sample_s = 0.0
        self._waiting = False

    def advance(self, seconds: float, paused: bool, progress: int, step: int | None) -> None:
        running_s = 0.0 if paused else seconds
        self._in_step_s += running_s
        if step != self._step:
            if self._step is not None:
                self.step_s = max(self._in_step_s, self.step_s * _FORGETTING)
            self._step, self._in_step_s = step, 0.0
        if progress != self.progress:
            self.progress, self._waiting = progress, False
            self.silent_s = self.quiet_s = self.idle_s = self.waiting_s = self._since_sample_s = 0.0
            return
        self.silent_s += seconds
        self.quiet_s += running_s
        self._since_sample_s += running_s
        self.waiting_s += running_s if self._waiting else 0.0

    def sampled(self, worked: bool | None, waiting: bool) -> None:
        """``worked`` is ``None`` if the last sample is too recent to tell."""
        if waiting != self._waiting:
            # Issuing a call is progress, so a wait is no older than the quiet.
            self.waiting_s = max(self._since_sample_s, _BARELY_S) if waiting else 0.0
        if worked is not None:
            self.idle_s = 0.0 if worked else self.idle_s + max(self._since_sample_s, _BARELY_S)
            self._since_sample_s = 0.0
        self._waiting = waiting
