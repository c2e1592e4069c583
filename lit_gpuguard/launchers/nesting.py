"""Restarting the Python program that has failed, and not the shell script around it.

Under ``gpuguard run --restarts``, each Python program that a shell starts gives its place to a wrapper of its own. The
shell sees one program that ends once, with the status of its last attempt. So no earlier line of the script runs again.
"""

from __future__ import annotations

import os
import re
import sys

from lit_gpuguard.system import procfs
from lit_gpuguard.system.children import python_running

VARIABLE = "_GPUGUARD_NEST"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def is_python(command: list[str]) -> bool:
    return re.fullmatch(r"python[\d.]*t?", os.path.basename(command[0])) is not None


def as_environment(command: list[str]) -> dict[str, str]:
    """The wrapper's pid and its interpreter, which has the guard's dependencies."""
    return {} if is_python(command) else {VARIABLE: f"{os.getpid()} {sys.executable}"}


def start() -> None:
    """Call it as Python starts. It returns only if this process is to run as it is."""
    wrapper_pid, _, interpreter = os.environ.pop(VARIABLE).partition(" ")
    if int(wrapper_pid) not in procfs.ancestors(os.getpid()):  # a task of srun
        return
    wrappers_environment = procfs.environment(int(wrapper_pid))
    is_one_rank = any(name in os.environ and name not in wrappers_environment for name in _RANK_VARIABLES)
    reads_program_from_input = sys.argv[0] in ("", "-") or sys.argv[0].startswith("/dev/")
    if is_one_rank or reads_program_from_input or sys.flags.inspect:
        return
    with open("/proc/self/cmdline", "rb") as file:
        arguments = [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]
    keeper = python_running("lit_gpuguard.cli.run.restarts")[1:]
    os.execv(interpreter, [interpreter, *keeper, sys.executable, *arguments])
