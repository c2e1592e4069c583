"""The sentinel's entry point. Its arguments are the job's key and the listening socket."""

import os
import resource
import signal
import socket
import sys

from lit_gpuguard.link.messages import Dismiss
from lit_gpuguard.sentinel.job import GuardFailure, Job
from lit_gpuguard.sentinel.watch import Watch
from lit_gpuguard.system import terminal


def main() -> None:
    key, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    _take_private_stderr()
    # A scheduler signals every process of a job, and the sentinel must outlast the ranks to clear up after them.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    job = Job(key, listener)
    try:
        Watch(job).run()
    except GuardFailure as failure:
        terminal.say(f"{failure}. Training goes on, unguarded.")
    except Exception as error:
        terminal.say(f"the sentinel failed ({error!r}). Training goes on, unguarded. PYTHONDEVMODE=1 shows where.")
        if sys.flags.dev_mode:
            sys.excepthook(*sys.exc_info())
    for member in job.members:
        member.send(Dismiss())
    os._exit(0)  # a thread may be stuck in a driver or on a dead link


def _take_private_stderr() -> None:
    """Keep the job's standard error for our own messages. torch's store client logs every lost connection to it."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    sys.stderr = open(os.dup(2), "w", errors="backslashreplace")  # noqa: SIM115
    os.dup2(nowhere, 2)
