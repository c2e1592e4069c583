"""Telling the user what a build waits for, without filling the screen."""

import time

from lit_gpuguard.diagnosis.words import duration
from lit_gpuguard.system.terminal import say


class Reminder:
    """Speaks after a moment, and then at growing intervals."""

    def __init__(self, first_after_s: float = 0.5) -> None:
        self._began_at = time.monotonic()
        self._next_after_s = first_after_s

    def say(self, message: str) -> None:
        waited_s = time.monotonic() - self._began_at
        if waited_s >= self._next_after_s:
            say(f"{message} ({duration(waited_s)} so far)" if waited_s > 5 else message)
            self._next_after_s = max(30.0, 2 * waited_s)
