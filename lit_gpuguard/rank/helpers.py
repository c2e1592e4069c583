"""Processes that ``multiprocessing`` starts: loader workers, a prompt encoder, or the ranks themselves.

Each enlists with its parent's sentinel, so that its stacks can be read without ptrace and its error is kept.
"""

from __future__ import annotations

import multiprocessing.util
import sys
from multiprocessing.process import BaseProcess
from typing import Any, Callable

from lit_gpuguard.link.marks import Mark
from lit_gpuguard.link.messages import State
from lit_gpuguard.rank import life
from lit_gpuguard.system.patching import wrap

_ENTRY = "gpuguard"


class _Inheritance:
    """Travels to the child in the process's config. Unpickling it patches a child that was spawned."""

    def __init__(self, mark: Mark | None) -> None:
        self.mark = mark

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.mark,)


def follow_children() -> None:
    wrap(BaseProcess, "start", _start)
    wrap(BaseProcess, "_bootstrap", _bootstrap)


def watch_this_child() -> None:
    """For a child that ran before ``follow_children``. A finalizer still sees its exception, up to Python 3.12."""
    if multiprocessing.parent_process() is not None and "run" not in vars(multiprocessing.current_process()):
        multiprocessing.util.Finalize(None, _leave_late, exitpriority=100)


def _leave_late() -> None:
    if error := sys.exc_info()[1]:
        life.note_failure(error, uncaught=True)
    life.leave()


def parents_mark() -> Mark | None:
    inheritance = getattr(multiprocessing.current_process(), "_config", {}).get(_ENTRY)
    return inheritance.mark if inheritance else None


def _arrive(mark: Mark | None) -> _Inheritance:
    follow_children()
    return _Inheritance(mark)


def _start(start: Callable[..., None], process: Any) -> None:
    process._config[_ENTRY] = _Inheritance(life.agent.mark if life.agent else None)
    start(process)


def _bootstrap(bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    run = process.run

    def run_enlisted() -> None:
        if life.agent is None and (mark := parents_mark()):
            life.enlist(mark, State(name=process.name))
        try:
            run()
        except BaseException as error:
            life.note_failure(error, uncaught=True)
            raise

    process.run = run_enlisted
    try:
        return bootstrap(process, *args, **kwargs)
    finally:
        life.leave()  # the traceback is printed by now, and no atexit handler will run
