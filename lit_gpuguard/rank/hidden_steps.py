"""The progress of a loop whose steps run no hook: a compiled optimizer, or a replayed CUDA graph."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.link.heartbeat import Heartbeat
from lit_gpuguard.rank import call_wrappers
from lit_gpuguard.rank.training import OwnLoop, Training, find_is_compiling
from lit_gpuguard.system.patching import after_import, wrap

_find_training: Callable[[], Training] = Training
_is_compiling: Callable[[], bool] = bool


@functools.cache
def follow(find_training: Callable[[], Training]) -> None:
    global _find_training, _is_compiling
    _find_training, _is_compiling = find_training, find_is_compiling()
    wrap(sys.modules["torch.autograd"], "backward", _after_hidden_step, is_hot=True)
    wrap(sys.modules["torch.cuda"].CUDAGraph, "replay", _after_hidden_step, is_hot=True)
    owners = [sys.modules[__name__], OwnLoop, Heartbeat]
    after_import(upstream.EVAL_FRAME, functools.partial(call_wrappers.hide_from_compiler, owners))


def _after_hidden_step(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    training = _find_training()
    if isinstance(training, OwnLoop) and not _is_compiling():
        training.note_activity()
    return call(*args, **kwargs)
