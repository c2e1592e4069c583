"""torch's flight recorders: turning them on, dumping them, and letting the sentinel dump them without the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import pickle
import resource
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.recorder import NCCL2_BACKENDS, Entry
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.system import cgroup, log, native_threads, procfs
from lit_gpuguard.system.descriptors import move_aside, without_stderr
from lit_gpuguard.system.patching import environment

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_SPARE_THREADS_PER_CORE = 32
"""torch's server starts a thread for each core, in each rank, and aborts the process if it cannot."""


def turn_on() -> None:
    """Turn the recorder on. Call before the first process group. Until torch 2.11 the recorder is off by default."""
    if not any(name in os.environ for name in _BUFFER_VARIABLES):
        name = _BUFFER_VARIABLES[0 if records_gloo() else 1]  # the name changed at the same time
        with environment({name: "2000"}):
            read_status()  # each recorder reads the variable once, when it is first used


def records_gloo() -> bool:
    """Whether gloo has a flight recorder, as it does from torch 2.8."""
    return upstream.DUMP_RECORDER.find(_bindings()) is not None


def read_status() -> list[object]:
    """Read a value that changes whenever a call is issued or finishes. It takes 0.1 ms, and no CUDA call."""
    return [dump.get("pg_status") for dump in _dump_all(with_entries=False, with_frames=False)]


def read_entries(with_frames: bool) -> list[Entry]:
    """Dump the recorded calls. It holds the GIL for tens of milliseconds."""
    with _without_importing_inductor():
        return [entry for dump in _dump_all(True, with_frames) for entry in dump.get("entries", ())]


@functools.cache
def start_server() -> int | None:
    """Start torch's debugging server, which dumps the recorder from C++ threads while another thread holds the GIL.

    Returns a descriptor of its Unix socket. The socket's file is deleted at once, so that nothing is left behind and
    the only way in is ``/proc/PID/fd``, which other users cannot enter.
    """
    if _count_spare_threads() < _SPARE_THREADS_PER_CORE * (os.cpu_count() or 1):
        return None
    try:
        with tempfile.TemporaryDirectory(prefix="gpuguard-") as folder, contextlib.ExitStack() as cleanup:
            folder_fd = os.open(folder, os.O_PATH)
            cleanup.callback(os.close, folder_fd)
            path = f"/proc/self/fd/{folder_fd}/socket"  # a socket's path must be short, and TMPDIR may not be
            with without_stderr(), native_threads.named(native_threads.GUARDS_NAME):  # torch logs the start
                server = upstream.DEBUG_SERVER.of(_bindings())(path)
            # Never freed: its destructor joins its threads, which a forked child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
            return move_aside(os.open(path, os.O_PATH))
    except (AttributeError, OSError, RuntimeError, TypeError) as error:
        log.ignored(error)
        return None


def _count_spare_threads() -> float:
    """``ulimit -u`` counts all threads of a user."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    by_user = math.inf if allowed == resource.RLIM_INFINITY else allowed - procfs.count_own_threads()
    by_cgroup = cgroup.spare_threads(os.getpid())
    return by_user if by_cgroup is None else min(by_user, by_cgroup)


def _dump_all(with_entries: bool, with_frames: bool) -> Iterator[dict[str, Any]]:
    for dump in _dumpers():
        # TypeError: this torch's dump lacks an argument. RuntimeError: through torch 2.7, a CUDA fault spoils it.
        with log.ignoring(TypeError, RuntimeError):
            yield pickle.loads(dump(with_entries, with_frames, False))


def _dumpers() -> Iterator[Callable[..., bytes]]:
    """The function that dumps each recorder.

    gloo has one recorder, NCCL's backend through torch 2.14 another, and each of its successors a third.
    """
    if dump := upstream.DUMP_RECORDER.find(_bindings()):
        yield dump
        yield from (functools.partial(dump, backend=backend) for backend in NCCL2_BACKENDS)
    if not call_wrappers.log and (dump := upstream.DUMP_NCCL_RECORDER.find(_bindings())):
        yield dump


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """Hide ``torch._inductor`` from this thread. A dump asks whether it exists, which imports it and takes seconds."""
    torch, thread = vars(sys.modules["torch"]), threading.get_ident()
    lazy = torch.get("__getattr__")
    if lazy is None:
        yield
        return

    def unless_dumping(name: str) -> Any:
        if name == upstream.INDUCTOR and threading.get_ident() == thread:
            raise AttributeError(name)
        return lazy(name)

    torch["__getattr__"] = unless_dumping
    try:
        yield
    finally:
        torch["__getattr__"] = lazy


def _bindings() -> Any:
    return sys.modules.get(upstream.C10D_BINDINGS)
