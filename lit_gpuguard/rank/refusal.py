"""Making collectives raise, where one could only hang or pair with another call."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.system.patching import wrap

objections: list[Callable[[], None]] = []
"""Each is called before a collective with other ranks, and may raise. Call ``install`` first."""


@functools.cache
def install() -> None:
    distributed = sys.modules["torch.distributed"]
    for name in call_wrappers.METHODS:
        if hasattr(distributed.ProcessGroup, name):
            wrap(distributed.ProcessGroup, name, _issue_unless_refused, is_hot=True)
    wrap(distributed, upstream.BROADCAST_COALESCED.name, _issue_unless_refused, is_hot=True)


def _issue_unless_refused(issue: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if objections and group.size() > 1:
        for objection in objections:
            objection()
    return issue(group, *args, **kwargs)
