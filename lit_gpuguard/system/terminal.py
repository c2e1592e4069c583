"""Messages to the user."""

import contextlib
import functools
import sys


def write(text: str) -> None:
    """Write to standard error. A closed or broken stream must not end a training."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    write(f"gpuguard: {message}\n")


@functools.cache
def say_once(message: str) -> None:
    say(message)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def in_notebook() -> bool:
    """Whether this process is an interactive session, which the guard never ends. Lightning tells it the same way."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
