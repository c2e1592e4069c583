"""This process's stacks and exceptions as evidence. Local variables are never copied."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from lit_gpuguard.diagnosis.evidence import Failure, Frame, Stack, Thread
from lit_gpuguard.link.messages import Stacks
from lit_gpuguard.system.files import source_line

_DEEPEST = 200
_LONGEST_MESSAGE = 4000


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def with_code(frame: Frame) -> Frame:
    return frame._replace(code=source_line(frame.file, frame.line))


def take_stacks(training_thread: int) -> Stacks:
    tops = sys._current_frames()
    known = {thread.ident: thread for thread in threading.enumerate()}
    threads = [
        Thread(
            name=known[ident].name if ident in known else f"thread {ident}",
            frames=_stack((frame, frame.f_lineno) for frame in walk(top)),
            main=ident == training_thread,
            native_id=known[ident].native_id if ident in known else None,
        )
        for ident, top in tops.items()
    ]
    return Stacks(sorted(threads, key=lambda thread: not thread.main), _polled_lock(tops.get(training_thread)))


def describe_failure(error: BaseException, call: int, uncaught: bool = False) -> Failure:
    raised_through = list(traceback.walk_tb(error.__traceback__))[::-1]
    if error.__context__ and raised_through and _is_in(raised_through[0][0], "torch/multiprocessing/spawn.py"):
        return describe_failure(error.__context__, call, uncaught)  # torch turns a child's exception into an exit
    callers = walk(raised_through[-1][0].f_back) if raised_through else ()
    frames = _stack([*raised_through, *((frame, frame.f_lineno) for frame in callers)])
    if type(error).__name__ != "SIGTERMException" and isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        return Failure("SystemExit", str(status), frames, call, uncaught=uncaught)
    try:
        message = str(error)
    except Exception:
        message = "<the message could not be printed>"
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n...\n{message[-_LONGEST_MESSAGE // 2 :]}"
    return Failure(type(error).__name__, message, frames, call, uncaught=uncaught)


def _stack(places: Iterable[tuple[FrameType, int | None]]) -> Stack:
    frames = [Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in places]
    return tuple(map(with_code, frames[:_DEEPEST]))


def _is_in(frame: FrameType, file_end: str) -> bool:
    return frame.f_code.co_filename.endswith(file_end)


def _polled_lock(top: FrameType | None) -> str | None:
    for frame in walk(top):
        if "/filelock/" in frame.f_code.co_filename and frame.f_code.co_name == "acquire":
            path = getattr(frame.f_locals.get("self"), "lock_file", None)
            return str(path) if path else None
    return None
