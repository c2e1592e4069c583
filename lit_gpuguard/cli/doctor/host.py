"""The doctor's checks that need no GPU."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator

from lit_gpuguard import __version__, leftovers
from lit_gpuguard.cli.doctor.finding import Finding, Level
from lit_gpuguard.jit import cache
from lit_gpuguard.rank.native import let_trace
from lit_gpuguard.sentinel import sockets
from lit_gpuguard.sentinel.stack_readers import read_with_py_spy
from lit_gpuguard.system import packages
from lit_gpuguard.system.packages import torch_cuda

SHARED_MEMORY = "/dev/shm"
_PACKAGES = ("torch", "lightning", "pytorch-lightning", *packages.NCCL)


def versions() -> Iterator[Finding]:
    found = [f"{name} {version}" for name in _PACKAGES if (version := packages.version(name))]
    build = f"CUDA {torch_cuda()}" if torch_cuda() else "no CUDA"
    text = f"gpuguard {__version__}, Python {platform.python_version()}, {', '.join(found)} ({build})"
    yield Finding(Level.OK, "versions", text)


def examine() -> Iterator[Finding]:
    yield _shared_memory()
    if remains := cache.find_remains():
        listed = "\n".join(f"{found.kind}: {found.path}" for found in remains[:4])
        yield Finding(Level.NOTE, "builds", listed, "Run `gpuguard clean --yes`. A stale lock hangs unguarded runs.")
    else:
        yield Finding(Level.OK, "builds", "no stale lock")
    if found := leftovers.find():
        fix = "Run `gpuguard clean --yes` to end them. They can freeze the next run, or fill its GPU."
        yield Finding(
            Level.PROBLEM if any(each.holds for each in found) else Level.NOTE,
            "leftovers",
            "\n".join(map(str, found)),
            fix,
        )
    else:
        yield Finding(Level.OK, "leftovers", "none of your processes is left from an earlier run")
    yield _stacks()
    if sockets.read_traffic() is None:
        text = "this kernel, like gVisor, does not count a socket's traffic. So no rank ever counts as idle"
        yield Finding(Level.NOTE, "idleness", text, "Set hang_timeout, or a stalled rank only gets notices.")


def _shared_memory() -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
    text = f"{free >> 20} MiB free and writable"
    if free >= 1 << 30:
        return Finding(Level.OK, SHARED_MEMORY, text)
    fix = "NCCL and loader workers need room there. Enlarge it, as with `docker run --shm-size=8g`."
    return Finding(Level.NOTE if free >= 32 << 20 else Level.PROBLEM, SHARED_MEMORY, text, fix)


def _stacks() -> Finding:
    command = [sys.executable, "-c", "print(flush=True); input()"]
    let_us_in = functools.partial(let_trace, os.getpid())
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=let_us_in) as child:
        assert child.stdout is not None
        child.stdout.readline()
        threads = read_with_py_spy(child.pid)
        child.kill()
    if threads:
        return Finding(Level.OK, "stacks", "py-spy can read a rank")
    text = "py-spy cannot read a rank. Verdicts still have stacks; notices lack those of a rank that holds the GIL"
    return Finding(Level.NOTE, "stacks", text, "Install py-spy, and allow ptrace (docker run --cap-add=SYS_PTRACE).")
