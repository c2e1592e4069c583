"""Telling the user of an incident. Each message goes out from a process of its own, which nothing has to wait for."""

from __future__ import annotations

import json
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lit_gpuguard.settings import Settings
from lit_gpuguard.system import log
from lit_gpuguard.system.children import python_running
from lit_gpuguard.system.descriptors import anonymous_file

Sender = subprocess.Popen
_COMMAND_VARIABLE = "_GPUGUARD_ON_INCIDENT"


class Message(NamedTuple):
    title: str
    body: str
    report: str
    """The text of ``report.json``."""


def send(settings: Settings, message: Message, folder: Path, cwd: str, environment: Mapping[str, str]) -> list[Sender]:
    """Start ``notify`` and ``on_incident``. Their logs go into the folder."""
    started = []
    if settings.notify:
        text = json.dumps([settings.notify, message.title, message.body])
        started += _start(python_running("lit_gpuguard.alerts.sender"), text, folder / "notify.log", "/", environment)
    if settings.on_incident:
        command = ["/bin/sh", "-c", f'eval "${_COMMAND_VARIABLE}"']  # it may hold a token, which `ps` would show
        with_command = {**environment, _COMMAND_VARIABLE: settings.on_incident}
        started += _start(command, message.report, folder / "on_incident.log", cwd, with_command)
    return started


def _start(command: Sequence[str], text: str, log_file: Path, cwd: str, environment: Mapping[str, str]) -> list[Sender]:
    """It does not get the job's own output, since whoever reads that would wait for it to end."""
    output: Any = subprocess.DEVNULL
    with log.ignoring(OSError):
        output = open(log_file, "wb")  # noqa: SIM115
    with log.ignoring(OSError), open(anonymous_file("gpuguard-alert"), "w+b") as source:
        source.write(text.encode())
        source.seek(0)
        streams = {"stdin": source, "stdout": output, "stderr": output}
        return [
            subprocess.Popen(
                command, cwd=cwd, env=environment, start_new_session=True, preexec_fn=_heed_signals, **streams
            )
        ]
    return []


def _heed_signals() -> None:
    """The sentinel ignores these, and its children would inherit that."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
