"""Messages to the user."""

import functools
import os
import sys

from lit_gpuguard.system import log, secrets

UNGUARDED = "Training goes on, unguarded."


def write(text: str) -> None:
    """Write to standard error. A closed or broken stream must not end a training."""
    with log.ignoring(OSError, ValueError, AttributeError):
        sys.stderr.write(secrets.redact(text))
        sys.stderr.flush()


def say(message: str) -> None:
    write(f"gpuguard: {message}\n")


@functools.cache
def say_once(message: str) -> None:
    say(message)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with log.ignoring(OSError, ValueError, AttributeError):
            stream.flush()


def mute_errors() -> None:
    """Drop all that this process writes to standard error from now on, from native code too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def in_notebook() -> bool:
    """Whether this process is an interactive session, which the guard never ends. Lightning tells it the same way."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
