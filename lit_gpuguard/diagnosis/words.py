"""Ranks, durations and places, as messages write them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lit_gpuguard.diagnosis.evidence import Frame

UNNAMED = -1
"""In place of a rank's number, where a log does not give it."""
_MOST_RUNS = 8
_MOST_NAMES = 4


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 0``, or ``ranks 1-3, 7``."""
    numbers = sorted(set(ranks))
    if numbers == [UNNAMED]:
        return "a rank that the log does not name"
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RUNS])
    if unlisted := sum(map(len, runs[_MOST_RUNS:])):
        text += f" and {unlisted} more"
    return f"rank {text}" if len(numbers) == 1 else f"ranks {text}"


def ranks_do(ranks: Iterable[int], singular: str, plural: str | None = None) -> str:
    """The start of a sentence: ``Rank 0 is``, or ``Ranks 1-2 are``."""
    numbers = set(ranks)
    return f"{name_ranks(numbers).capitalize()} {singular if len(numbers) == 1 else plural or singular}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(number: float) -> str:
    """A number of bytes, in the units that torch and nvidia-smi use."""
    for unit, step in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if number >= step:
            return f"{number / step:.{1 if number < 100 * step else 0}f} {unit}"
    return f"{number:.0f} bytes"


def count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"


def name_some(names: Sequence[str]) -> str:
    """The first few names in backquotes, and how many more there are."""
    shown = [f"`{name}`" for name in names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def place(frame: Frame) -> str:
    return f"{frame.file}:{frame.line} in {frame.function}"
