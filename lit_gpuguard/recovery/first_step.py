"""The check of a resume: the first step after a copy must give again what it gave before."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, Optional

import torch

from lit_gpuguard.recovery import fingerprints, objects
from lit_gpuguard.recovery.journal import digest
from lit_gpuguard.system.patching import replaced

_DEEPEST, _MOST_ITEMS = 5, 64
_CPU_TOLERANCE = 1e-5
_GPU_TOLERANCE = 2e-3
"""A GPU adds in any order, and may choose other kernels in a new process."""
_HALF_TOLERANCE = 2e-2


class Likeness(IntEnum):
    SAME = 0
    OTHER_DATA = 1
    OTHER_RANDOMNESS = 2
    OTHER_LOSS = 3


class Step(NamedTuple):
    """What is known of one batch."""

    batch: Optional[str] = None
    loss: Optional[float] = None


def compare(before: Step, now: Step, tolerance: float, is_unrepeatable: bool) -> Likeness:
    """``is_unrepeatable`` says that the step draws random numbers which no saved state decides."""
    if before.batch is not None and now.batch != before.batch:
        return Likeness.OTHER_DATA
    if before.loss is None or not math.isfinite(before.loss):
        return Likeness.SAME
    if now.loss is not None and math.isclose(before.loss, now.loss, rel_tol=tolerance, abs_tol=tolerance * 1e-4):
        return Likeness.SAME
    return Likeness.OTHER_RANDOMNESS if is_unrepeatable else Likeness.OTHER_LOSS


def find_tolerance(device: torch.device, is_half_precision: bool) -> float:
    if device.type == "cpu":
        return _CPU_TOLERANCE
    return _HALF_TOLERANCE if is_half_precision else _GPU_TOLERANCE


def digest_batch(batch: Any) -> str:
    return digest(repr(list(_list_values(batch, 0))))


def has_cudnn_dropout(module: torch.nn.Module, device: torch.device) -> bool:
    """cuDNN keeps the random state of an RNN's dropout to itself."""
    has_dropout = any(isinstance(part, torch.nn.RNNBase) and part.dropout for part in module.modules())
    return has_dropout and device.type == "cuda"


@contextlib.contextmanager
def watching_entropy() -> Iterator[list[int]]:
    """List the draws from the system's entropy, which is what ``SystemRandom`` and an unseeded ``default_rng`` use."""
    draws: list[int] = []
    urandom = vars(random)["_urandom"]

    def counted(size: int) -> bytes:
        draws.append(size)
        return urandom(size)

    with replaced(random, "_urandom", counted):
        yield draws


def _list_values(value: Any, depth: int) -> Iterator[object]:
    if fingerprints.is_dense(value):
        yield fingerprints.of_tensor(value)
    elif objects.is_array(value):
        yield fingerprints.of_array(value)
    elif isinstance(value, (int, float)):
        yield value
    elif depth < _DEEPEST:
        if isinstance(value, dict):
            items = list(value.values())
        elif isinstance(value, (list, tuple)):
            items = list(value)
        else:
            items = list(getattr(value, "__dict__", {}).values())
        for item in items[:_MOST_ITEMS]:
            yield from _list_values(item, depth + 1)
