"""Marking the programs that a rank starts while it cleans up, such as an upload. They outlive the job."""

from __future__ import annotations

import functools
import os
import shlex
import subprocess
import sys
from typing import Any, Callable

from lit_gpuguard.link import ownership
from lit_gpuguard.system.patching import wrap

_ENV_POSITION = 10
"""Of ``env`` among the arguments of ``Popen``."""


@functools.cache
def follow(is_on_way_out: Callable[[], bool]) -> None:
    def cleans_up() -> bool:
        return sys.exc_info()[1] is not None or is_on_way_out()

    def start(init: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
        if cleans_up() and len(args) <= _ENV_POSITION:
            given = kwargs.get("env")
            kwargs["env"] = {**(os.environ if given is None else given), ownership.CLEAN_UP_VARIABLE: "1"}
        init(process, *args, **kwargs)

    def run_in_shell(system: Callable[[Any], int], command: Any) -> int:
        if cleans_up():
            command = f"{ownership.CLEAN_UP_VARIABLE}=1 exec /bin/sh -c {shlex.quote(os.fsdecode(command))}"
        return system(command)

    wrap(subprocess.Popen, "__init__", start)
    wrap(os, "system", run_in_shell)
