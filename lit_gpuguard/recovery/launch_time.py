"""Giving a restarted job the time of its first start, where that time names its output folder."""

from __future__ import annotations

import datetime
import itertools
import os
import sys
from types import ModuleType
from typing import Any

from lit_gpuguard import launchers
from lit_gpuguard.recovery import journal
from lit_gpuguard.recovery.masks import mask


def pin(module: ModuleType) -> None:
    """Have ``datetime.now()`` in this module repeat, after a restart, what it returned the first time."""
    starts = launchers.find_starts()
    if not starts or vars(module).get("datetime") is not datetime.datetime:
        return
    program = repr(
        [module.__name__, mask(os.getcwd()), mask(" ".join(launchers.wrapper.list_first_arguments(sys.argv)))]
    )
    calls = itertools.count()

    class Recalled(datetime.datetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            now = datetime.datetime.now(tz).isoformat()
            return datetime.datetime.fromisoformat(journal.recall(starts, f"{program} {next(calls)}", now))

    vars(module)["datetime"] = Recalled
