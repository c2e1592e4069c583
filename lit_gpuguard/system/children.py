"""Starting child processes of our own."""

import ctypes
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have this child killed when its parent ends. It is the end of the parent's starting *thread* that counts."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def python_running(module: str) -> list[str]:
    """The command that calls ``main()`` of one of this package's modules, installed or not."""
    # The working folder is taken off the path, or a script's own random.py would hide the standard library's.
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]"
    code = f"import sys; {path}; import {module} as program; program.main()"
    return [sys.executable, "-c", code, str(Path(__file__).parents[2])]
