"""How long something has been so."""

from __future__ import annotations

import time
from collections.abc import Hashable


class Stopwatch:
    def __init__(self) -> None:
        self._condition: Hashable = None
        self._began_at = 0.0

    @property
    def is_running(self) -> bool:
        return bool(self._condition)

    def lasted(self, condition: Hashable) -> float:
        """The seconds for which the condition has had this same true value, whenever it was checked."""
        if condition != self._condition:
            self._condition, self._began_at = condition, time.monotonic()
        return time.monotonic() - self._began_at if condition else 0.0

    def reset(self) -> None:
        self._condition = None
