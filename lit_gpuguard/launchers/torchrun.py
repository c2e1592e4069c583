"""torchrun keeps one store through its restarts, where new ranks read the addresses of dead ones, and hang."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap


@contained
def separate_attempts() -> None:
    """Give this attempt its own keys in the store.

    Call before the rendezvous. Each node counts its own restarts, so this acts only where the counts must agree.
    """
    is_static = os.environ.get("GROUP_WORLD_SIZE") == "1" or os.environ.get("TORCHELASTIC_RUN_ID") == "none"
    if is_static and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and _attempt() != "0":
        wrap(sys.modules[upstream.CREATE_STORE.owner], upstream.CREATE_STORE.name, _with_prefix_of_attempt)


def _with_prefix_of_attempt(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return sys.modules["torch.distributed"].PrefixStore(f"attempt-{_attempt()}", create(*args, **kwargs))


def _attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
