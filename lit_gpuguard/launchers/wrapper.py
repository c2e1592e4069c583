"""``gpuguard run --restarts``, as the processes of its command see it."""

from __future__ import annotations

import json
import os
import shlex

from lit_gpuguard.diagnosis.verdict import Attempt
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.system import codec

CHECKPOINT_FIELD = "{checkpoint}"
_VARIABLE = "_GPUGUARD_ATTEMPTS"


def find_attempts() -> list[Attempt]:
    """One for each wrapper above this process, outermost first. A Python program inside a shell has its own."""
    return codec.decode(list[Attempt], json.loads(os.environ.get(_VARIABLE) or "[]"))


def find_starts() -> list[Start]:
    return [Start(attempt.job, attempt.restarts) for attempt in find_attempts()]


def as_environment(attempt: Attempt) -> dict[str, str]:
    attempts = [*find_attempts(), attempt]
    variables = {
        _VARIABLE: json.dumps(codec.encode(attempts)),
        "GPUGUARD_RESTART_COUNT": str(sum(each.restarts for each in attempts)),
    }
    if attempt.checkpoint:
        variables["GPUGUARD_CHECKPOINT"] = attempt.checkpoint
    return variables


def list_resume_arguments(attempt: Attempt) -> list[str]:
    """What a restart adds to the command. Arguments that name a checkpoint are left out while there is none."""
    text = attempt.resume_args or ""
    if not attempt.restarts or (CHECKPOINT_FIELD in text and not attempt.checkpoint):
        return []
    return [word.replace(CHECKPOINT_FIELD, attempt.checkpoint) for word in shlex.split(text)]


def list_first_arguments(argv: list[str]) -> list[str]:
    """A command line as it was at the job's first start."""
    for attempt in find_attempts():
        added = list_resume_arguments(attempt)
        if added and argv[-len(added) :] == added:
            return argv[: -len(added)]
    return argv
