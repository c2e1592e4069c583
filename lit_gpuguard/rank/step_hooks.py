"""What a loop does in each step even if its optimizer is compiled, or its step is a CUDA graph."""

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
    wrap(sys.modules["torch.autograd"], "backward", _backward, is_hot=True)
    wrap(sys.modules["torch.cuda"].CUDAGraph, "replay", _replay, is_hot=True)
    owners = [sys.modules[__name__], Training, OwnLoop, Heartbeat]
    after_import(upstream.EVAL_FRAME, functools.partial(call_wrappers.hide_from_compiler, owners))


def _backward(backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if _is_compiling():
        return backward(*args, **kwargs)
    tensors = args[0] if args else kwargs.get("tensors")
    given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    roots = [root for root in given if isinstance(root, sys.modules["torch"].Tensor)]
    _find_training().run_backward(roots, functools.partial(backward, *args, **kwargs))


def _replay(replay: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    training = _find_training()
    if isinstance(training, OwnLoop):
        training.note_activity()
    replay(*args, **kwargs)
