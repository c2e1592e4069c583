"""``gpuguard run``: a wrapper, not a launcher. Each Python process of the command guards itself."""

from __future__ import annotations

import argparse
import os
import signal

from lit_gpuguard import apply_nccl_preset, claim_gpus, launchers
from lit_gpuguard.cli.run.attempt import supervise
from lit_gpuguard.cli.run.relay import Relay
from lit_gpuguard.diagnosis.verdict import Attempt
from lit_gpuguard.errors import SettingError
from lit_gpuguard.link import journal
from lit_gpuguard.recovery import notes
from lit_gpuguard.settings import NAMES, NCCL_CHOICES, Settings, is_disabled
from lit_gpuguard.system import log, terminal

_NOT_FOUND, _NOT_RUNNABLE = 127, 126


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuguard run [options] -- COMMAND ..."
    parser.add_argument("--hang-timeout", metavar="TIME", help="end when no rank makes progress for this long")
    parser.add_argument("--barrier-timeout", metavar="TIME", help="end when a rank waits this long for the others")
    parser.add_argument("--startup-timeout", metavar="TIME", help="end when the ranks take this long to join")
    parser.add_argument("--action", help="end (the default), or warn to end nothing")
    parser.add_argument("--report-dir", metavar="DIR", help="where reports go (default: ./gpuguard)")
    parser.add_argument("--nccl", metavar="PRESET", help=", ".join(NCCL_CHOICES))
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--rescue", action=switch, help="write a checkpoint that is seconds old, however the job ends")
    parser.add_argument("--restarts", metavar="N", type=int, help="after an incident, start again and resume")
    parser.add_argument("--notify", metavar="URL", action="append", help="an Apprise URL to tell of each incident")
    parser.add_argument("--on-incident", metavar="COMMAND", help="a shell command that gets report.json as its input")
    parser.add_argument("--checks", action=switch, help="warn of faults that hang nothing (the default)")
    parser.add_argument("--gpus", metavar="N", type=int, help="claim this many free GPUs")
    parser.add_argument("--wait", metavar="TIME", help="how long to wait for them, or off for no limit")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise SettingError("Name a command, as in `gpuguard run -- python train.py`.")
    if arguments.wait and arguments.gpus is None:
        raise SettingError("--wait is how long to wait for --gpus N. Give that too.")
    if (arguments.restarts or 0) < 0:
        raise SettingError(f"--restarts is how often to start the command again, and cannot be {arguments.restarts}.")
    try:
        if is_disabled():
            os.execvp(command[0], command)
        _prepare(arguments)
        return _pass_on(_run_until_done(command, arguments.restarts))
    except (FileNotFoundError, PermissionError) as error:
        terminal.say(f"cannot run {command[0]}: {error.strerror}.")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE


def _prepare(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in NAMES}
    if arguments.restarts and given["rescue"] is None:
        given["rescue"] = True
    settings = Settings.resolve(**given)
    given |= {"report_dir": settings.report_dir, "notify": arguments.notify and " ".join(arguments.notify)}
    os.environ.update({f"GPUGUARD_{name.upper()}": str(value) for name, value in given.items() if value is not None})
    if arguments.gpus is not None:
        claim_gpus(arguments.gpus, arguments.wait or 0)
    if settings.nccl and settings.nccl != "auto":  # on that, the ranks of all nodes agree at their rendezvous
        apply_nccl_preset(settings.nccl)


def _run_until_done(command: list[str], restarts: int | None) -> int:
    """The sentinel that reaches a verdict also decides on the restart, so that its notification can tell of it."""
    journal.create()
    attempt = Attempt(f"run {os.urandom(8).hex()}", restarts) if restarts else None
    with Relay() as relay:
        while True:
            status, decision = supervise(command, launchers.as_environment(attempt) if attempt else {}, relay)
            if status == 0 or decision is None or relay.was_told_to_stop:
                break
            terminal.say(decision.sentence)
            if decision.next_attempt is None:
                break
            attempt = decision.next_attempt
    if attempt is not None:
        notes.forget(attempt.job)
    return status


def _pass_on(status: int) -> int:
    """Die of the signal that the command died of, as a shell expects."""
    if status < 0:
        with log.ignoring(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status
