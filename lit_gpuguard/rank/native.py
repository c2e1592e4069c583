"""Hooks below Python, which still work when the GIL is held or the process is crashing."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading

from lit_gpuguard.link.signals import DUMP_SIGNAL, EXIT_SIGNAL, PARK_SIGNAL, RELEASE_GIL_SIGNAL
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.descriptors import anonymous_file, close_own, move_aside

_PR_SET_PTRACER = 0x59616D61


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class NativeHooks:
    """Makes crashes, aborts and signals visible to the sentinel, through two descriptors that it shares."""

    def __init__(self) -> None:
        self.stack_file = anonymous_file("gpuguard-stacks")
        """Gets the stacks at a crash, and at ``DUMP_SIGNAL``."""
        self.signal_pipe, self._signal_writer = map(move_aside, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        """Gets the number of each signal that has a Python handler, before that handler can run."""
        self._wants_aborts = self._holds_aborts = False
        self._armed = self._wakes_sentinel = False
        self.has_replaced_faulthandler = faulthandler.is_enabled()
        """The sentinel then prints the stacks of a crash, as the user's own handler would have."""

    def arm(self) -> None:
        """Install the signal handlers. Call again after anything that resets them, as Lightning's teardown does."""
        self._armed = self._wakes_sentinel = True
        self._catch_crashes()
        faulthandler.unregister(DUMP_SIGNAL)
        libc = ctypes.CDLL(None)
        # The signal cuts a sleep or a poll short. The thread pauses after the dump, so that a judged job stays put.
        libc.signal(DUMP_SIGNAL, libc.pause)
        faulthandler.register(DUMP_SIGNAL, self.stack_file, chain=True)
        _install_parking(libc)
        libc.signal(RELEASE_GIL_SIGNAL, ctypes.pythonapi.PyEval_SaveThread)
        if os.getpid() == 1:  # a container's first process ignores SIGKILL from inside
            libc.signal(EXIT_SIGNAL, libc._exit)
        _swap_wakeup_fd(expected=-1, new=self._signal_writer)

    def forget_signals(self) -> None:
        """Drop those that the sentinel has not read yet."""
        with log.ignoring(OSError):
            os.read(self.signal_pipe, 1 << 16)

    def plug_signal_pipe(self) -> None:
        """Once the script has closed it, Python would complain of each signal. Only the main thread could undo that."""
        with log.ignoring(OSError), open(os.devnull, "wb") as nowhere:
            if not procfs.link(f"/proc/self/fd/{self._signal_writer}"):
                os.dup2(nowhere.fileno(), self._signal_writer, inheritable=False)

    def hold_aborts(self, wanted: bool) -> None:
        """Keep a thread that calls ``abort`` asleep for a moment, in which the guard's thread can save the evidence.

        That is how gloo ends on a mismatch of sizes, and NCCL's watchdog on a timeout or a CUDA error. The handler is
        C's ``sleep``, so it needs no GIL. Its argument is the signal's number, which makes 6 s at most. The sentinel
        ends the sleep within about a second.
        """
        if wanted != self._wants_aborts and self._armed:
            self._wants_aborts = wanted
            self._catch_crashes()

    def restore_crash_handlers(self) -> None:
        """Leave crashes to Python again, since no sentinel reads their stacks any more."""
        if not self._armed:
            return
        self._armed = False
        self._release_crashes()
        faulthandler.unregister(DUMP_SIGNAL)
        if self.has_replaced_faulthandler:
            with log.ignoring(OSError, RuntimeError, ValueError):
                faulthandler.enable(2)

    def close(self) -> None:
        self.restore_crash_handlers()
        if not self._wakes_sentinel or _swap_wakeup_fd(expected=self._signal_writer, new=-1):
            close_own(self._signal_writer)
            close_own(self.signal_pipe)
        close_own(self.stack_file)

    def _catch_crashes(self) -> None:
        """faulthandler writes the stacks, and then passes the signal to the handler that was there before it."""
        self._release_crashes()
        if self._wants_aborts and not procfs.catches(os.getpid(), signal.SIGABRT):
            libc = ctypes.CDLL(None)
            libc.sysv_signal(signal.SIGABRT, libc.sleep)  # it serves once, so that a second SIGABRT kills
            self._holds_aborts = True
        faulthandler.enable(self.stack_file)

    def _release_crashes(self) -> None:
        faulthandler.disable()
        if self._holds_aborts:
            ctypes.CDLL(None).signal(signal.SIGABRT, None)
            self._holds_aborts = False


def let_trace(pid: int) -> None:
    """Where Yama lets only ancestors read a process, let the sentinel's py-spy in as well."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def _install_parking(libc: ctypes.CDLL) -> None:
    """``pause`` would return after any other signal, so all are blocked but the one that comes with this one."""
    action = _SignalAction(handler=ctypes.cast(libc.pause, ctypes.c_void_p))
    libc.sigfillset(action.mask)
    libc.sigdelset(action.mask, RELEASE_GIL_SIGNAL)
    libc.sigaction(PARK_SIGNAL, ctypes.byref(action), None)


def _swap_wakeup_fd(expected: int, new: int) -> bool:
    """Replace Python's signal wake-up descriptor, unless another user such as asyncio has it.

    Return ``False`` outside the main thread, where it cannot be changed.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    previous = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if previous not in (expected, new) and procfs.link(f"/proc/self/fd/{previous}") != os.devnull:
        with log.ignoring(OSError, ValueError):
            signal.set_wakeup_fd(previous)
    return True
