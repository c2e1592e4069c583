"""This process's stacks and exceptions as evidence. Local variables are never copied."""

from __future__ import annotations

import inspect
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from lit_gpuguard.diagnosis import failures
from lit_gpuguard.diagnosis.evidence import Failure, Frame, Stack, Thread
from lit_gpuguard.errors import NonFiniteError
from lit_gpuguard.link.messages import Stacks
from lit_gpuguard.system import log, native_threads, secrets
from lit_gpuguard.system.files import source_line

_DEEPEST = 200
_LONGEST_MESSAGE, _LONGEST_READ = 4000, 1 << 20
_FRAME_IN_TEXT = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def with_code(frame: Frame) -> Frame:
    return frame._replace(code=source_line(frame.file, frame.line))


def stack_of(top: FrameType | None) -> Stack:
    return _stack((frame, frame.f_lineno) for frame in walk(top))


def take_stacks(training_thread: int) -> Stacks:
    tops = sys._current_frames()
    # This frame in its own variable would be a cycle, which keeps all threads' variables until the collector runs.
    tops[threading.get_ident()] = sys._getframe(1)
    handling = _find_handling_threads(tops)
    known = {thread.ident: thread for thread in threading.enumerate()}
    threads = [
        Thread(
            name=known[ident].name if ident in known else _name_unlisted(ident, top),
            frames=stack_of(top),
            main=ident == training_thread,
            native_id=_find_native_id(known.get(ident)),
            is_handling=ident in handling,
            is_daemon=known[ident].daemon if ident in known else True,
        )
        for ident, top in tops.items()
    ]
    return Stacks(sorted(threads, key=lambda thread: not thread.main), _polled_lock(tops.get(training_thread)))


def is_in_forked_process() -> bool:
    """Whether ``multiprocessing`` has forked this process. It then ends with ``os._exit``, and runs no exit handler."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return any(_is_in(frame, ("multiprocessing/popen_fork.py", "multiprocessing/forkserver.py")) for frame in walk(top))


def find_handled_error(thread: int) -> BaseException | None:
    """The exception that another thread handles. Python 3.9 cannot tell, and 3.10 and 3.11 give a tuple."""
    exceptions: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
    found = exceptions.get(thread)
    return found[1] if isinstance(found, tuple) else found


def describe_failure(error: BaseException, call: int, uncaught: bool = False) -> Failure:
    raised_through = list(traceback.walk_tb(error.__traceback__))[::-1]
    if error.__context__ and raised_through and _is_in(raised_through[0][0], "torch/multiprocessing/spawn.py"):
        return describe_failure(error.__context__, call, uncaught)  # torch turns a child's exception into an exit
    callers = walk(raised_through[-1][0].f_back) if raised_through else ()
    frames = _stack([*raised_through, *((frame, frame.f_lineno) for frame in callers)])
    frames = _frames_in_worker(error) + frames
    failure = failures.describe(*_name_and_message(error), frames, call, uncaught)
    return failure._replace(origins=error.origins) if isinstance(error, NonFiniteError) else failure


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The exception, and those that were being handled when it was raised."""
    chain: list[BaseException] = []
    while error is not None and not any(error is link for link in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def follows_from(error: BaseException, earlier_type: str) -> bool:
    return any(type(link).__name__ == earlier_type for link in chain_of(error))


def _frames_in_worker(error: BaseException) -> Stack:
    """Where a loader worker has raised. torch passes that on only as text, inside the message."""
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    last_of_chain = message.partition("\nOriginal Traceback")[2].rpartition("(most recent call last):")[2]
    places = _FRAME_IN_TEXT.findall(last_of_chain)
    return tuple(with_code(Frame(file, int(line), function)) for file, line, function in reversed(places))


def _name_unlisted(ident: int, top: FrameType) -> str:
    *_, outermost = walk(top)
    return native_threads.GUARDS_NAME if outermost.f_globals is vars(native_threads) else f"thread {ident}"


def _find_handling_threads(tops: dict[int, FrameType]) -> set[int]:
    found = {ident for ident in tops if find_handled_error(ident) is not None}
    codes = [_handlers_code(signum) for signum in (signal.SIGINT, signal.SIGTERM)]
    return found | {ident for ident, top in tops.items() if any(frame.f_code in codes for frame in walk(top))}


def _handlers_code(signum: int) -> CodeType | None:
    handler: object = signal.getsignal(signum)
    if callable(handler) and not inspect.isroutine(handler):  # as Lightning's, which calls its own and the user's
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def has_ended_program(error: BaseException) -> bool:
    """Whether an exception that was printed has come all the way up the main thread.

    A C extension, a console or pytest may print one and go on, which sets ``sys.last_value`` all the same.
    """
    outermost = error.__traceback__.tb_frame if error.__traceback__ else None
    if outermost is None or outermost.f_back is not None:
        return False
    return outermost.f_globals.get("__name__") in ("__main__", "runpy")


def _name_and_message(error: BaseException) -> tuple[str, str]:
    name = type(error).__name__
    if isinstance(error, SystemExit) and name not in failures.SIGNAL_BY_EXCEPTION:
        status = int(error.code) if isinstance(error.code, int) else int(error.code is not None)
        return "SystemExit", str(status)
    message = "<the message could not be printed>"
    with log.ignoring(Exception):
        message = str(error)
    message = secrets.redact(message[:_LONGEST_READ])  # here, where the rank's own variables are known
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n...\n{message[-_LONGEST_MESSAGE // 2 :]}"
    return name, message


def _stack(places: Iterable[tuple[FrameType, int | None]]) -> Stack:
    frames = [Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in places]
    return tuple(map(with_code, frames[:_DEEPEST]))


def _is_in(frame: FrameType, file_end: str | tuple[str, ...]) -> bool:
    return frame.f_code.co_filename.endswith(file_end)


def _polled_lock(top: FrameType | None) -> str | None:
    for frame in walk(top):
        if "/filelock/" in frame.f_code.co_filename and frame.f_code.co_name == "acquire":
            path = getattr(frame.f_locals.get("self"), "lock_file", None)
            return str(path) if path else None
    return None


def _find_native_id(thread: threading.Thread | None) -> int | None:
    """Before Python 3.13, a forked process's main thread keeps the number that it had in the parent."""
    if thread is threading.main_thread():
        return os.getpid()
    return thread.native_id if thread else None
