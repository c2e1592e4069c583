"""``gpuguard run``: a wrapper, not a launcher. Each Python process of the command guards itself."""

from __future__ import annotations

import argparse
import os
import shlex

from lit_gpuguard import apply_nccl_preset, claim_gpus
from lit_gpuguard.cli.run import restarts
from lit_gpuguard.cli.run.attempt import supervise
from lit_gpuguard.cli.run.relay import Relay, pass_on
from lit_gpuguard.errors import SettingError
from lit_gpuguard.link import journal
from lit_gpuguard.settings import NAMES, NCCL_CHOICES, Settings, is_disabled
from lit_gpuguard.system import run_names, secrets, terminal

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_NOTHING_WATCHED = (
    "nothing in this command was watched. The guard starts with a Lightning Trainer or a torch.distributed group, "
    "in a Python process that keeps the PYTHONPATH it was given and does not run with -I, -E or -S."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuguard run [options] -- COMMAND ..."
    parser.add_argument("--name", metavar="TEXT", help="what status, incidents, alerts and claims call this run")
    parser.add_argument("--hang-timeout", metavar="TIME", help="end when no rank makes progress for this long")
    parser.add_argument("--barrier-timeout", metavar="TIME", help="end when a rank waits this long for the others")
    parser.add_argument("--startup-timeout", metavar="TIME", help="end when the ranks take this long to join")
    parser.add_argument("--action", help="end (the default), or warn to end nothing")
    parser.add_argument("--report-dir", metavar="DIR", help="where reports go (default: gpuguard/ in the root folder)")
    parser.add_argument("--nccl", metavar="PRESET", help=", ".join(NCCL_CHOICES))
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--rescue", action=switch, help="leave a recent checkpoint if the job fails")
    parser.add_argument("--restarts", metavar="N", type=int, help="after an incident, start again and resume")
    parser.add_argument(
        "--resume-args",
        metavar="TEXT",
        help="arguments that a restart adds, with {checkpoint} filled in; '' if the script resumes by itself",
    )
    parser.add_argument("--notify", metavar="URL", action="append", help="an Apprise URL to tell of each incident")
    parser.add_argument("--on-incident", metavar="COMMAND", help="a shell command that gets report.json as its input")
    parser.add_argument("--checks", action=switch, help="warn of faults that hang nothing (the default)")
    parser.add_argument("--on-nan", metavar="ACTION", help="warn (the default), or stop to name the line of a NaN")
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
    if arguments.resume_args is not None:
        _check_resume_args(arguments)
    try:
        if is_disabled():
            os.execvp(command[0], command)
        _prepare(arguments, command)
        return pass_on(_run(command, arguments))
    except (FileNotFoundError, PermissionError) as error:
        terminal.say(f"cannot run {command[0]}: {error.strerror}.")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE


def _prepare(arguments: argparse.Namespace, command: list[str]) -> None:
    secrets.hide_from_ps([*(arguments.notify or ()), arguments.on_incident or ""])
    given = {name: getattr(arguments, name) for name in NAMES}
    if arguments.restarts and given["rescue"] is None:
        given["rescue"] = True
    settings = Settings.resolve(**given)
    given |= {"report_dir": settings.report_dir, "notify": arguments.notify and " ".join(arguments.notify)}
    os.environ.update({f"GPUGUARD_{name.upper()}": str(value) for name, value in given.items() if value is not None})
    if arguments.name:
        os.environ[run_names.VARIABLE] = arguments.name
    if arguments.gpus is not None:
        run_names.suggest(run_names.of_command(command))
        claim_gpus(arguments.gpus, arguments.wait or 0)
    if settings.nccl and settings.nccl != "auto":  # on that, the ranks of all nodes agree at their rendezvous
        apply_nccl_preset(settings.nccl)


def _run(command: list[str], arguments: argparse.Namespace) -> int:
    journal.create()
    with Relay() as relay:
        if arguments.restarts:
            attempt = restarts.new_attempt(arguments.restarts, arguments.resume_args)
            status = restarts.run_until_done(command, attempt, relay)
        else:
            status = supervise(command, {}, relay).status
    if not journal.has_registration():
        terminal.say(_NOTHING_WATCHED)
    return status


def _check_resume_args(arguments: argparse.Namespace) -> None:
    if not arguments.restarts:
        raise SettingError("--resume-args is what a restart adds to the command. Give --restarts N too.")
    try:
        shlex.split(arguments.resume_args)
    except ValueError as error:
        raise SettingError(f"--resume-args cannot be split into arguments: {error}.") from error
