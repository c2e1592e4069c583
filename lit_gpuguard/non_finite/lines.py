"""The user's lines behind each operation and each node of autograd's graph, found cheaply."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
import torch.fx.traceback

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Frame, Stack
from lit_gpuguard.rank import frames
from lit_gpuguard.system.patching import replaced

_KEPT_LINES = 3
_LINE = re.compile(r'  File "(.*)", line (\d+), in (.*)\n')


def take() -> list[str]:
    """The innermost lines of the user's code, as a traceback has them."""
    found: list[Any] = []
    for frame in frames.walk(sys._getframe(1)):
        line = _format(frame.f_code, frame.f_lineno)
        if line is None or len(found) == _KEPT_LINES:
            break
        if line:
            found.append(line)
    return found[::-1]


def parse(lines: list[str]) -> Stack:
    found = filter(None, map(_LINE.match, reversed(lines)))
    stack = (Frame(line[1], int(line[2]), line[3]) for line in found)
    return tuple(frames.with_code(frame) for frame in stack if stacks.is_user_file(frame.file))


def of_node(node: Any) -> list[str]:
    return node.metadata.get("traceback_", [])


@contextlib.contextmanager
def kept_in_nodes() -> Iterator[None]:
    """Anomaly mode stores a traceback in each node. What makes it slow is to format all of that, and its own checks."""
    if torch.is_anomaly_enabled():
        yield
        return
    torch.set_anomaly_enabled(True, False)
    try:
        with replaced(torch.fx.traceback, "format_stack", take):
            yield
    finally:
        torch.set_anomaly_enabled(False)


@functools.lru_cache(maxsize=16384)
def _format(code: CodeType, line: int) -> str | None:
    """Empty for a library's line. ``None`` for the Trainer's loop, outside of which no line tells anything."""
    if stacks.is_lightning_loop(code.co_filename):
        return None
    is_users = stacks.is_user_file(code.co_filename)
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n' if is_users else ""
