"""One line of the doctor's answer."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Level(str, Enum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "problem"


class Finding(NamedTuple):
    level: Level
    topic: str
    text: str
    fix: str | None = None

    def __str__(self) -> str:
        heading = f"{self.level.value:<8} {self.topic:<11} "
        lines = [*self.text.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        return heading + f"\n{'':{len(heading)}}".join(lines)
