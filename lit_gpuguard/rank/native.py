"""Hooks below Python, which still work when the GIL is held or the process is crashing."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
from typing import Callable

from lit_gpuguard.link.signals import DUMP_SIGNAL, EXIT_SIGNAL
from lit_gpuguard.system.descriptors import anonymous_file, lift

_PR_SET_PTRACER = 0x59616D61
_Handler = ctypes.CFUNCTYPE(None)


class NativeHooks:
    def __init__(self) -> None:
        self.stack_file = anonymous_file("gpuguard-stacks")
        """Gets the stacks at a crash, and at ``DUMP_SIGNAL``."""
        self.signal_pipe, self._signal_writer = map(lift, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        """Gets the number of each signal that has a Python handler, before that handler can run."""
        self._terminate_handler: object = None
        self._previous_terminate: int | None = None
        self._armed = False

    def arm(self) -> None:
        """Install the signal handlers. Call again after anything that resets them, as Lightning's teardown does."""
        self._armed = True
        faulthandler.disable()
        faulthandler.enable(self.stack_file)
        faulthandler.unregister(DUMP_SIGNAL)
        libc = ctypes.CDLL(None)
        # The signal cuts a sleep or a poll short. The thread pauses after the dump, so that a judged job stays put.
        libc.signal(DUMP_SIGNAL, libc.pause)
        faulthandler.register(DUMP_SIGNAL, self.stack_file, chain=True)
        if os.getpid() == 1:  # a container's first process ignores SIGKILL from inside
            libc.signal(EXIT_SIGNAL, libc._exit)
        _swap_wakeup_fd(expected=-1, new=self._signal_writer)

    def forget_signals(self) -> None:
        """Drop those that the sentinel has not read yet."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.signal_pipe, 1 << 16)

    def before_terminate(self, action: Callable[[], None]) -> None:
        """Run ``action`` when a C++ exception is about to abort the process, as gloo's does on a mismatch of sizes."""

        def handle() -> None:
            try:
                action()
            finally:
                (_Handler(self._previous_terminate) if self._previous_terminate else os.abort)()

        if self._terminate_handler is None:
            self._terminate_handler = _Handler(handle)
            self._previous_terminate = _set_terminate(self._terminate_handler)

    def restore_terminate(self) -> None:
        """Python cannot be called while it shuts down."""
        if self._previous_terminate:
            _set_terminate(ctypes.c_void_p(self._previous_terminate))

    def close(self) -> None:
        self.restore_terminate()
        if self._armed:
            faulthandler.disable()
            faulthandler.unregister(DUMP_SIGNAL)
        if not self._armed or _swap_wakeup_fd(expected=self._signal_writer, new=-1):
            os.close(self._signal_writer)
            os.close(self.signal_pipe)
        os.close(self.stack_file)


def let_trace(pid: int) -> None:
    """Where Yama lets only ancestors read a process, let the sentinel's py-spy in as well."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def _swap_wakeup_fd(expected: int, new: int) -> bool:
    """There is one such descriptor, and asyncio may be using it. Only the main thread can change it."""
    if threading.current_thread() is not threading.main_thread():
        return False
    previous = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if previous not in (expected, new):
        with contextlib.suppress(OSError, ValueError):
            signal.set_wakeup_fd(previous)
    return True


def _set_terminate(handler: object) -> int | None:
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)._ZSt13set_terminatePFvvE
    except (OSError, AttributeError):
        return None
    set_terminate.restype = ctypes.c_void_p
    return set_terminate(handler)
