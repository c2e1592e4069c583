"""The sentinel's entry point and its only loop. Its arguments are the job's key and the listening socket."""

from __future__ import annotations

import os
import resource
import signal
import socket
import sys

from lit_gpuguard.link.messages import Detach
from lit_gpuguard.sentinel.cluster import ClusterLink
from lit_gpuguard.sentinel.executor import Executor, print_now
from lit_gpuguard.sentinel.processes import GuardFailure, ProcessTable
from lit_gpuguard.sentinel.sampling import Sampler
from lit_gpuguard.sentinel.tracked_process import Role
from lit_gpuguard.supervisor import machine
from lit_gpuguard.supervisor.state import Phase, State
from lit_gpuguard.system import log, secrets
from lit_gpuguard.system.awake_clock import AwakeClock
from lit_gpuguard.system.terminal import UNGUARDED

_FIRST_MESSAGE_WITHIN_S = 10.0


def main() -> None:
    key, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    _take_private_stderr()
    # A scheduler signals every process of a job, and the sentinel must outlast the ranks to clear up after them.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    table = ProcessTable(key, listener, AwakeClock())
    try:
        if table.wait_until(lambda: table.spec is not None, _FIRST_MESSAGE_WITHIN_S):
            secrets.remember(table.spec.settings.notify if table.spec else ())
            _supervise(table)
    except GuardFailure as failure:
        print_now(f"gpuguard: {failure}. {UNGUARDED}\n")
    except Exception as error:
        log.debug("the sentinel has failed", exc_info=error)
        print_now(f"gpuguard: the sentinel failed with {error!r}. {UNGUARDED}\n")
    for process in table.connected:
        if process.role is not Role.VISITOR:  # a rank of the next launch finds that nobody has welcomed it
            process.send(Detach())
    os._exit(0)  # a thread may be stuck in a driver or on a dead link


def _supervise(table: ProcessTable) -> None:
    cluster = ClusterLink(table)
    sampler, executor = Sampler(table, cluster), Executor(table, cluster)
    state, sample = State(), None
    while state.phase is not Phase.DONE:
        if sample is None and not cluster.has_verdict:
            table.poll()
        observation = sampler.observe(sample)
        executor.check()
        before = state
        state, actions = machine.step(state, observation, table.clock.now())
        if state.phase is not before.phase:
            log.debug("%s -> %s: %s", before.phase.name, state.phase.name, state.reason)
        if state.paused != before.paused:
            log.debug("the timers %s", f"stop for {state.paused}" if state.paused else "run again")
        sample = executor.run(actions)
    executor.close()


def _take_private_stderr() -> None:
    """Keep the job's standard error for our own messages. torch's store client logs every lost connection to it."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    sys.stderr = open(os.dup(2), "w", errors="backslashreplace")  # noqa: SIM115
    os.dup2(nowhere, 2)
    log.configure()
