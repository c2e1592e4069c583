"""Which lines of a log are worth reading, and which rank wrote each."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

_KEPT_START, _KEPT_END = 1000, 200
# Outside a traceback, a line is read only if it has one of these. A new pattern for such lines must contain one.
_KEYWORDS = (
    *("traceback", 'file "', "error", "exception", "fatal", "critical", "failed", "what()", "process-", "gpuguard: "),
    *("exit", "signal", "sigterm", "terminat", "killed", "aborted", "core dumped", "segmentation", "cancelled at"),
    *("root cause", "restart worker", "term_", "oom_kill", "oom-kill", "out of memory", "memory limit", "panic"),
    *("member:", "processes", "world_size", "gpu available", "nranks", "resource_tracker", "[e ", "[f ", "[e0", "[f0"),
    *("timeout", "timed out", "nccl warn", "nccl work", "watchdog", "by peer", "by remote", "didn't join", "net/ib"),
    *("extension", "lock file", "emitting ninja", "opengl", "toolkit", "duplicate gpu", "mismatch", "shared memory"),
    *("xid", "off the bus", "gpu is lost", "device handle", "memlock", "no space", "quota", "open files", "in use"),
    *("double free", "invalid pointer", "corrupted", "command not found", "permission denied", "no such file"),
    *("cannot allocate", "instruction", "driver", "fork: ", "connect to", "data inconsistency", "dump signal"),
    *(
        "no route to host",
        "network is unreachable",
        "worker died",
        "process name:",
        "setting up cuda",
        "building wheel",
    ),
    *(
        "cannot find -l",
        "not found",
        "not installable",
        "nvls",
        "qt.qpa",
        "ipc handle",
        "public link",
        "memory exhausted",
        'file \\"',
    ),
)
_HAS_KEYWORD = re.compile("|".join(re.escape(word).replace("0", r"\d") for word in _KEYWORDS))
"""A 0 in a keyword stands for any digit, as in the date of torch's ``[E1225``."""
_BAR = re.compile(r"^.{0,400}?\[\d[\d:]*(?:<[\d:?]+)?, +[\d.?]+ ?(?:\w*/s|s/\w+)[^\]\n]*\]", re.MULTILINE)
"""One redraw of a tqdm bar. Another process's message can follow it on the same line."""
_OTHER_BAR = re.compile(
    r"[\[|][-#=>.* ]{8,200}[\]|] *\(?\d+(?:/\d|(?:\.\d+)? ?%)|\d(?:/\d+|%) *[\[|][-#=>.* ]{8,200}[\]|]"
)
"""A bar that a program draws itself, with its counter after or before it."""
_COUNT_OF_ERRORS = re.compile(r"(?<![a-z])errors?: *\d+\b")
_METRIC = re.compile(r"(?:error|failed)[\w/]*(?: rate)?(?:=|[\"']?[ :]+-?(?:\d+(?:\.\d|e[-+]|%)|nan\b)|[\"']: \d)")
_NUMBER = re.compile(r"(?:\b[a-f]{1,16})?\d[\da-f]*")
_ROUTINE_AFTER, _MOST_SHAPES = 20, 4096
_ZEROS = bytes.maketrans(b"123456789", b"000000000")

_TIMESTAMP = r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-]\d\d:?\d\d)?\]?\s"
_LINE_START = re.compile(rf"\s*(?:{_TIMESTAMP})?(?:\s*(?!0\d\d\d)(\d{{1,5}}):(?: |$))?")
_RANK_MARK = re.compile(r"\[(rank|default|\d+,)(\d{1,6})\](?:<std...>)?:", re.IGNORECASE)


class Part(NamedTuple):
    """What one process wrote in a line."""

    text: str
    rank: int | None = None
    """From torch's ``[rank3]:``, or mpirun's ``[1,3]<stderr>:``."""
    label: int | None = None
    """From ``srun -l``. It is the rank only if each task is one."""
    local_rank: int | None = None
    """From ``torchrun --tee``."""
    is_indented: bool = False


class Filter:
    """Tells the text that needs to be read line by line from the text that does not.

    A program can print a keyword at every step. Once a line has often told nothing, its likes are passed over.
    """

    def __init__(self) -> None:
        self._told_nothing: Counter[str] = Counter()

    def has_telling_line(self, lowered: str) -> bool:
        # Most lines differ from others only in their numbers, and those are looked at once.
        shapes = set(lowered.encode("ascii", "ignore").translate(_ZEROS).split(b"\n"))
        text = b"\n".join(shapes).decode()
        found = [word for word in _KEYWORDS if word in text]
        suspects = (line for line in text.split("\n") if any(word in line for word in found))
        return bool(found) and any(map(self.is_worth_reading, suspects))

    def is_worth_reading(self, lowered: str) -> bool:
        if bar := _OTHER_BAR.search(lowered):  # as with tqdm's, only what follows it can be a message
            rest = _COUNT_OF_ERRORS.sub("", lowered[bar.end() :])
        else:
            rest = without_bar(lowered)
        return is_telling(rest) and self._told_nothing[_shape(lowered)] < _ROUTINE_AFTER

    def note_nothing_in(self, lowered: str) -> None:
        if len(self._told_nothing) >= _MOST_SHAPES:
            self._told_nothing.clear()
        if "xid" not in lowered and len(lowered) < _KEPT_START:  # an Xid's number is its whole meaning
            self._told_nothing[_shape(lowered)] += 1


def _shape(lowered: str) -> str:
    return _NUMBER.sub("0", lowered.encode("ascii", "ignore").decode())


def is_telling(text: str) -> bool:
    return bool(_HAS_KEYWORD.search(_METRIC.sub("", text.lower())))


def without_bar(text: str) -> str:
    return _BAR.sub("", text) if "/" in text else text


def split(line: str) -> list[Part]:
    """Take the prefixes off a line. It can have several parts, since ranks write into one another's lines."""
    start = _LINE_START.match(line)
    assert start is not None
    label = int(start[1]) if start[1] else None
    unmarked, *marked = _RANK_MARK.split(line[start.end() :])
    parts, local_rank = [Part(unmarked, label=label)], None
    for mark, number, text in zip(marked[::3], marked[1::3], marked[2::3]):
        if mark.lower() == "default":
            local_rank = int(number)
            parts.append(Part(text, None, label, local_rank))
        else:
            parts.append(Part(text, int(number), label, local_rank))
    return [piece for part in parts for piece in _trimmed(part)]


def _trimmed(part: Part) -> list[Part]:
    """Of a long line, its start and its end. DeepSpeed puts the exit status after the whole command."""
    text = without_bar(part.text).strip()
    pieces = [text[:_KEPT_START], text[_KEPT_START:][-_KEPT_END:]]
    return [part._replace(text=piece.strip(), is_indented=part.text.startswith("  ")) for piece in pieces if piece]
