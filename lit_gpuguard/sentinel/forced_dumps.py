"""Getting stacks by signal, from processes that give none otherwise. They can never safely run again."""

from __future__ import annotations

import ctypes
import os
import signal
import time

from lit_gpuguard.link.signals import DUMP_SIGNAL, PARK_SIGNAL, RELEASE_GIL_SIGNAL
from lit_gpuguard.sentinel import stack_readers
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import TrackedProcess
from lit_gpuguard.system import log, procfs

_ANSWER_WITHIN_S = 0.7


def release_gil(table: ProcessTable, spinning_threads: dict[int, int]) -> None:
    """Get the call sites of ranks whose thread waits for its GPU with the GIL held."""
    freed = []
    for number, thread in spinning_threads.items():
        rank = table.ranks.get(number)
        if rank is None or not rank.owes_stacks or thread not in procfs.numbers_in(f"/proc/{rank.pid}/task"):
            continue
        if procfs.catches(rank.pid, RELEASE_GIL_SIGNAL):
            rank.frozen_at = rank.progress
            with log.ignoring(ProcessLookupError):
                os.kill(thread, RELEASE_GIL_SIGNAL)  # Linux hands it to the thread that is named
            freed.append(rank)
    table.wait_until(lambda: not any(rank.owes_history for rank in freed), _ANSWER_WITHIN_S)
    for rank in freed:
        rank.ask(full=True)
    table.wait_until(lambda: not any(rank.owes_history for rank in freed), 2 * _ANSWER_WITHIN_S)


def dump_stacks(table: ProcessTable, processes: list[TrackedProcess]) -> None:
    """Have ``faulthandler`` write the stacks of each process that has given none."""
    unread = [p for p in processes if p.channel and not p.sample.threads and procfs.catches(p.pid, DUMP_SIGNAL)]
    if not unread:
        return
    for process in unread:
        process.frozen_at = process.progress
        if process.sample.is_stopped:
            _dump_stopped(process)
        else:
            process.identity.send(DUMP_SIGNAL)
    table.wait_until(lambda: all(process.stack_text() for process in unread), 0.5)
    time.sleep(0.05)  # the rest of the threads
    for process in unread:
        process.sample.threads = stack_readers.parse_faulthandler(process.stack_text()) or process.sample.threads


def park_gil_holder(table: ProcessTable, rank: TrackedProcess) -> None:
    """Stop the thread that keeps the GIL, and take the GIL from it, so that the guard's own thread can run.

    The signals wait while the process is stopped, and the higher one's handler runs first. A container's first process
    cannot be stopped. There the last signal ends the first parking, and the second one takes over.
    """
    rank.identity.send(signal.SIGSTOP)
    table.wait_until(lambda: _is_stopped(rank), _ANSWER_WITHIN_S)
    thread = stack_readers.find_gil_holder(rank.pid)
    if thread is not None and procfs.catches(rank.pid, RELEASE_GIL_SIGNAL):
        rank.frozen_at = rank.progress
        for signum in (PARK_SIGNAL, PARK_SIGNAL, RELEASE_GIL_SIGNAL):
            _send_to_thread(rank, thread, signum)
    rank.identity.send(signal.SIGCONT)


def _is_stopped(process: TrackedProcess) -> bool:
    stat = process.identity.stat
    return stat is None or stat.state in "TZ"


def _send_to_thread(process: TrackedProcess, thread: int, signum: int) -> None:
    to_thread = getattr(ctypes.CDLL(None), "tgkill", None)  # since glibc 2.30
    if to_thread is None or to_thread(process.pid, thread, signum):
        process.identity.send(signum)


def _dump_stopped(process: TrackedProcess) -> None:
    """Aim at the main thread. Otherwise the first thread to wake takes the signal, and the main one runs on."""
    _send_to_thread(process, process.pid, DUMP_SIGNAL)
    process.identity.send(signal.SIGCONT)
