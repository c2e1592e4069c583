"""One start of the command of ``gpuguard run``: waiting for it, and hearing from its sentinels."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import time

from lit_gpuguard.cli.run.relay import Relay
from lit_gpuguard.diagnosis.verdict import Outcome, RestartDecision
from lit_gpuguard.link import channel, journal, messages
from lit_gpuguard.rank import early, jobs
from lit_gpuguard.system import log, procfs, terminal
from lit_gpuguard.system.children import die_with_parent

# How long the rest of the command may take to exit by itself, once its ranks are gone.
_AFTER_AN_ENDING_S, _AFTER_OWN_FAILURE_S = 1.0, 10.0
_NOTHING_WATCHED = (
    "nothing in this command was watched. The guard starts with a Lightning Trainer or a torch.distributed group, "
    "in a Python process that keeps the PYTHONPATH it was given and does not run with -I, -E or -S."
)


def supervise(command: list[str], variables: dict[str, str], relay: Relay) -> tuple[int, RestartDecision | None]:
    """Return the command's status, and what its last incident has decided about a restart."""
    key = f"run-{os.urandom(8).hex()}"
    environment = os.environ | variables | {jobs.WRAPPER_VARIABLE: key, "PYTHONPATH": early.path_with_boot()}

    def in_child() -> None:
        die_with_parent()
        relay.restore_mask()

    with channel.listen(key) or contextlib.nullcontext() as listener:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)
        decision = None
        while True:
            status = child.poll()
            is_over = status is not None and not _awaits_verdict(key, status != 0 and not relay.was_told_to_stop)
            incident = _hear(listener)
            if incident is not None:
                sentinel, ended = incident
                if ended.text:  # otherwise the command goes on, and another process prints the verdict
                    return _end_command(child, key, relay, sentinel, ended), ended.restart
                decision = ended.restart
            elif is_over:
                if not journal.has_registration():
                    terminal.say(_NOTHING_WATCHED)
                return child.returncode, decision
            relay.forward(child, 0.05)


def _end_command(
    child: subprocess.Popen[bytes], key: str, relay: Relay, sentinel: channel.Channel, ended: messages.Ended
) -> int:
    while not sentinel.has_data():
        relay.forward(child, 0.05)
    has_ended_itself = ended.outcome is Outcome.ENDED_ITSELF
    deadline = time.monotonic() + (_AFTER_OWN_FAILURE_S if has_ended_itself else _AFTER_AN_ENDING_S)
    while child.poll() is None and time.monotonic() < deadline:
        relay.forward(child, 0.05)
    own_status = child.returncode
    _end_the_rest(child, key)
    terminal.write(ended.text)
    return own_status if own_status and own_status > 0 and has_ended_itself else messages.ENDED_STATUS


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


def _end_the_rest(child: subprocess.Popen[bytes], key: str) -> None:
    """End what is left of the command. A process in a session or cgroup of its own is no longer a part of it."""
    for process in _processes_with(jobs.WRAPPER_VARIABLE, key):
        if process.session == os.getsid(0) and procfs.cgroups(process.pid) == procfs.cgroups(os.getpid()):
            process.send(signal.SIGKILL)
    child.kill()
    child.wait()
