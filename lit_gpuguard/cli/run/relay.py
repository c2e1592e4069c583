"""Passing signals on to the command of ``gpuguard run``, exactly once.

The command shares the wrapper's process group, so that the terminal and job control work. It gets Ctrl-C, or a
scheduler's signal to the whole job, by itself, and a second copy would interrupt its clean-up. A witness process in
the same group tells the two cases apart: a signal that it did not get was meant for the wrapper alone.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess

from lit_gpuguard.system import log

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_RELAYED = {*_STOPS, signal.SIGUSR1, signal.SIGUSR2}
_SKEW_S = 0.1


class Relay:
    """Blocks the relayed signals, and keeps the witness process."""

    def __enter__(self) -> Relay:
        self._stops_seen = False
        # Under nohup, SIGHUP is ignored. Once blocked it would be kept, and look like an order to stop.
        self._relayed = {signum for signum in _RELAYED if signal.getsignal(signum) is not signal.SIG_IGN}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._relayed, signal.SIGCHLD})
        self._line, witness_end = socket.socketpair()
        self._witness = os.fork()
        if self._witness == 0:
            self._line.close()
            _bear_witness(witness_end)
        witness_end.close()
        return self

    def __exit__(self, *_: object) -> None:
        """Signals stay blocked, since the wrapper is about to exit with the command's status."""
        self._line.close()
        os.waitpid(self._witness, 0)

    @property
    def was_told_to_stop(self) -> bool:
        return self._stops_seen or bool(_STOPS & signal.sigpending())

    def restore_mask(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def forward(self, child: subprocess.Popen[bytes], timeout_s: float) -> None:
        """Wait for one signal, or for the child's exit."""
        caught = signal.sigtimedwait({*self._relayed, signal.SIGCHLD}, timeout_s)
        self._stops_seen |= caught is not None and caught.si_signo in _STOPS
        if caught and caught.si_signo in _RELAYED and not self._reached_the_group(caught.si_signo):
            child.send_signal(caught.si_signo)

    def _reached_the_group(self, signum: int) -> bool:
        with log.ignoring(OSError):
            self._line.send(bytes([signum]))
            return self._line.recv(1) == b"\1"
        return False


def pass_on(status: int) -> int:
    """Die of the signal that the command died of, as a shell expects. Otherwise return the status."""
    if status < 0:
        with log.ignoring(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status


def _bear_witness(line: socket.socket) -> None:
    try:
        while asked := line.recv(1):
            line.send(bytes([signal.sigtimedwait({asked[0]}, _SKEW_S) is not None]))
    finally:
        os._exit(0)
