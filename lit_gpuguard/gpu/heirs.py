"""Passing a claim's locks on to the programs that this process starts. A launcher may exit, and leave its worker."""

from __future__ import annotations

import multiprocessing.util
import os
import subprocess
from collections.abc import Iterable
from typing import Any, Callable

from lit_gpuguard.settings import CLAIM_VARIABLE
from lit_gpuguard.system import descriptors
from lit_gpuguard.system.patching import wrap

_CLOSE_FDS_POSITION = 7
"""Of ``close_fds`` among the arguments of ``Popen``."""
_locks: list[int] = []


def pass_on(locks: Iterable[int]) -> None:
    """A fork, ``exec`` and ``os.system`` keep them anyway. ``subprocess`` and ``multiprocessing`` must be told to."""
    for fd in locks:
        os.set_inheritable(fd, True)
        _locks.append(fd)
    wrap(subprocess.Popen, "__init__", _start_program)
    wrap(multiprocessing.util, "spawnv_passfds", _spawn)


def _list_locks() -> list[int]:
    return list(filter(descriptors.is_own, _locks))


def _start_program(init: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
    given = kwargs.get("env")
    is_of_job = CLAIM_VARIABLE in (os.environ if given is None else given) or "CUDA_VISIBLE_DEVICES" in (given or ())
    is_of_job = is_of_job and (given or {}).get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    is_guards_own = given is not None and "_GPUGUARD_WATCHES_RUN" in given
    if is_of_job and not is_guards_own and kwargs.get("close_fds", True) and len(args) <= _CLOSE_FDS_POSITION:
        kwargs["pass_fds"] = (*kwargs.get("pass_fds", ()), *_list_locks())
    init(process, *args, **kwargs)


def _spawn(spawn: Callable[..., int], path: Any, args: Any, passfds: Iterable[int]) -> int:
    return spawn(path, args, sorted({*passfds, *_list_locks()}))
