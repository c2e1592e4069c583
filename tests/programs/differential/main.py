"""`python main.py NAME` runs one program, which writes to the current folder."""

import atexit
import sys
import time

import healthy  # noqa: F401
import raising  # noqa: F401
import signalled  # noqa: F401
import torch
from kit import PROGRAMS


def let_gloo_settle():
    """A gloo thread that still holds its last tensor when the interpreter exits aborts the process, now and then."""
    if torch.distributed.is_initialized():
        time.sleep(0.3)


if __name__ == "__main__":
    # The zygote's output is unbuffered. That of a user's batch job is not, and so can be lost.
    sys.stdout = open(sys.stdout.fileno(), "w", closefd=False)  # noqa: SIM115
    atexit.register(let_gloo_settle)
    torch.manual_seed(7)
    PROGRAMS[sys.argv[1]]()
