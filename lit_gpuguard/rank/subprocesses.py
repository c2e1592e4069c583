"""Processes that ``multiprocessing`` starts: loader workers, a prompt encoder, or the ranks themselves.

Each registers with its parent's sentinel, so that its stacks can be read without ptrace and its error is kept.
"""

from __future__ import annotations

import multiprocessing.util
import sys
from multiprocessing.process import BaseProcess
from typing import Any, Callable

from lit_gpuguard.link.messages import State
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import frames
from lit_gpuguard.rank.session import session
from lit_gpuguard.system.patching import wrap

_ENTRY = "gpuguard"


class _Inheritance:
    """Travels to the child in the process's config. Unpickling it patches a child that was spawned."""

    def __init__(self, job_id: JobId | None) -> None:
        self.job_id = job_id

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.job_id,)


def follow_children() -> None:
    wrap(BaseProcess, "start", _start)
    wrap(BaseProcess, "_bootstrap", _bootstrap)


def watch_this_child() -> None:
    """Report the exit of a child that began before ``follow_children``. Its exception shows up to Python 3.12."""
    if multiprocessing.parent_process() is not None and "run" not in vars(multiprocessing.current_process()):
        multiprocessing.util.Finalize(None, _exit_late, exitpriority=100)


def _exit_late() -> None:
    if error := sys.exc_info()[1]:
        session.note_failure(error, uncaught=True)
    session.on_exit()


def parents_job_id() -> JobId | None:
    inheritance = getattr(multiprocessing.current_process(), "_config", {}).get(_ENTRY)
    return inheritance.job_id if inheritance else None


def _arrive(job_id: JobId | None) -> _Inheritance:
    follow_children()
    return _Inheritance(job_id)


def _start(start: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
    process._config[_ENTRY] = _Inheritance(session.job_id)
    start(process, *args, **kwargs)


def _bootstrap(bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    run = process.run

    def run_registered() -> None:
        job_id = parents_job_id()
        if session.reporter is None and job_id is not None:
            session.register(job_id, State(name=process.name))
        try:
            run()
        except BaseException as error:
            session.note_failure(error, uncaught=True)
            raise

    process.run = run_registered
    try:
        return bootstrap(process, *args, **kwargs)
    finally:
        session.on_exit()  # the traceback is printed by now
        if frames.is_in_forked_process():
            session.after_exit_handlers()
