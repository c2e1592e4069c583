"""What to call a run in ``status``, ``incidents``, alerts and claims."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence

from lit_gpuguard.system import secrets

VARIABLE = "GPUGUARD_NAME"
_LONGEST = 64
_trial = ""


def suggest(trial: str) -> None:
    """A name for all of this process, which comes before a logger's."""
    global _trial
    _trial = trial


def choose(suggested: str = "") -> str:
    """The user's name, else the one that a framework suggests, else this program's command."""
    return shorten(secrets.redact(os.environ.get(VARIABLE) or _trial or suggested or of_command(sys.argv)))


def shorten(name: str) -> str:
    name = " ".join(name.split())
    if len(name) <= _LONGEST:
        return name
    return f"{name[: _LONGEST // 3]}...{name[-2 * _LONGEST // 3 :]}"  # what differs between runs is mostly at the end


def of_command(command: Sequence[str]) -> str:
    has_interpreter = len(command) > 1 and os.path.basename(command[0]).startswith("python")
    words = command[1:] if has_interpreter else command
    return secrets.redact(shlex.join([*map(os.path.basename, words[:1]), *words[1:]]))
