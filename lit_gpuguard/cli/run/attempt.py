"""One start of the command of ``gpuguard run``: waiting for it, and hearing from its sentinels."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import subprocess
import time
from typing import NamedTuple

from lit_gpuguard.cli.run.relay import Relay
from lit_gpuguard.diagnosis import policy
from lit_gpuguard.diagnosis.verdict import Outcome
from lit_gpuguard.link import channel, messages, ownership
from lit_gpuguard.rank import early, jobs
from lit_gpuguard.system import log, procfs, terminal
from lit_gpuguard.system.children import die_with_parent

# How long the rest of the command may take to exit by itself, once its ranks are gone.
_AFTER_AN_ENDING_S, _AFTER_OWN_FAILURE_S = 1.0, 10.0
_FOR_VERDICT_S = policy.CLEAN_UP_S + 30


class Ending(NamedTuple):
    status: int
    ended: messages.Ended | None
    """The command's last incident."""


def supervise(command: list[str], variables: dict[str, str], relay: Relay) -> Ending:
    """Run the command. A shell or a sweep around a job that fails goes on, unless all of it is to be restarted."""
    key = f"run-{os.urandom(8).hex()}"
    environment = os.environ | variables | {jobs.WRAPPER_VARIABLE: key, "PYTHONPATH": early.path_with_boot()}

    def in_child() -> None:
        die_with_parent()
        relay.restore_mask()

    with channel.listen(key) or contextlib.nullcontext() as listener:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)
        ended, wait_s, exited_at = None, _FOR_VERDICT_S, math.inf
        while True:
            status = child.poll()
            exited_at = min(exited_at, time.monotonic()) if status is not None else exited_at
            is_over = status is not None and not _awaits_verdict(key, status != 0 and not relay.was_told_to_stop)
            is_over = is_over or time.monotonic() - exited_at > wait_s
            incident = _hear(listener)
            if incident is not None and incident[1].outcome is Outcome.NOTHING_ENDED:
                wait_s = _AFTER_AN_ENDING_S  # the other ranks stay, and their sentinel with them
            elif incident is not None:
                sentinel, ended = incident
                if ended.text:  # otherwise another process prints the verdict
                    _wait_for_job(child, relay, sentinel, ended)
                    if _ends_command(child, ended):
                        return Ending(_end_command(child, key, ended), ended)
                    if ended.parent is not None:
                        ended.parent.send(signal.SIGKILL)
                    terminal.write(ended.text)
            elif is_over:
                if child.returncode < 0 and variables and not relay.was_told_to_stop:  # a restart may follow
                    _end_the_rest(child, key, has_verdict=False)
                return Ending(child.returncode, ended)
            relay.forward(child, 0.05)


def _ends_command(child: subprocess.Popen[bytes], ended: messages.Ended) -> bool:
    if ended.restart is not None and ended.restart.next_attempt is not None:
        return True
    if ended.parent is not None and child.returncode == 0:  # the ranks' parent has not noticed their failure
        return True
    return any(process.pid == child.pid for process in (*ended.ranks, *filter(None, [ended.parent])))


def _wait_for_job(
    child: subprocess.Popen[bytes], relay: Relay, sentinel: channel.Channel, ended: messages.Ended
) -> None:
    """Wait for the sentinel's end, and a moment for the command's, so that the verdict is printed last."""
    while not sentinel.has_data(0.01):
        relay.forward(child, 0)
    is_exiting = ended.outcome is Outcome.ENDED_ITSELF and any(rank.pid == child.pid for rank in ended.ranks)
    deadline = time.monotonic() + (_AFTER_OWN_FAILURE_S if is_exiting else _AFTER_AN_ENDING_S)
    while child.poll() is None and time.monotonic() < deadline:
        relay.forward(child, 0.05)


def _end_command(child: subprocess.Popen[bytes], key: str, ended: messages.Ended) -> int:
    own_status = child.returncode
    _end_the_rest(child, key, has_verdict=True)
    terminal.write(ended.text)
    if own_status and own_status > 0 and ended.outcome is Outcome.ENDED_ITSELF:
        return own_status
    return messages.ENDED_STATUS


def _hear(listener: socket.socket | None) -> tuple[channel.Channel, messages.Ended] | None:
    if listener is None:
        return None
    listener.setblocking(False)
    with log.ignoring(OSError):  # mostly, nobody has connected
        sentinel = channel.Channel(listener.accept()[0])
        message = sentinel.first_message(2.0)
        if isinstance(message, messages.Ended):
            return sentinel, message
    return None


def _processes_with(variable: str, key: str) -> list[procfs.Identity]:
    own = [pid for pid in procfs.own_processes() if procfs.environment(pid).get(variable) == key]
    return list(map(procfs.Identity.of, own))


def _awaits_verdict(key: str, has_failed: bool) -> bool:
    """Whether a sentinel is about to speak or to exit, now that the command's own process has gone.

    If that process was rank 0, its peers outlive it until they are ended. A command that has succeeded may have left
    a job in the background, which is not waited for.
    """
    if not _processes_with(jobs.WATCHER_VARIABLE, key):
        return False
    return has_failed or not _processes_with(jobs.WRAPPER_VARIABLE, key)


def _end_the_rest(child: subprocess.Popen[bytes], key: str, has_verdict: bool) -> None:
    """End what is left of the command. A process in a session or cgroup of its own is no longer a part of it."""
    for process in _processes_with(jobs.WRAPPER_VARIABLE, key):
        if ownership.is_clean_up(process) or (has_verdict and ownership.VARIABLE in procfs.environment(process.pid)):
            continue  # the sentinel has ended whatever should go of the ranks' programs
        if process.session == os.getsid(0) and procfs.cgroups(process.pid) == procfs.cgroups(os.getpid()):
            process.send(signal.SIGKILL)
    child.kill()
    child.wait()
