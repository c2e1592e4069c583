"""Remembering what ``self.log`` was given. Most of its collectives come later, when the user's line is gone."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, Callable

from lit_gpuguard.checks.measurer import Measurer
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Frame, LoggedKey
from lit_gpuguard.frameworks.trainer.call import current
from lit_gpuguard.rank import frames
from lit_gpuguard.system.boundary import contained


@dataclass
class _Key:
    name: str
    hook: str
    frame: Frame | None
    is_synced: bool
    is_deferred: bool
    reductions: int = 0
    is_pending: bool = False
    """It has been logged since its last deferred reduction."""


class LoggedValues:
    """The keys of one Trainer call. Lightning makes one object for each key, and only synchronised ones are hooked."""

    def __init__(self, trainer: Any, measurer: Measurer | None) -> None:
        self.trainer, self.measurer = trainer, measurer
        self.keys: dict[tuple[str, str], _Key] = {}
        self.last_reduced = ""

    def follow(self, logged: Any) -> None:
        """Take in the object that Lightning has made for a key."""
        meta = logged.meta
        line = stacks.user_frame(frames.stack_of(sys._getframe()))
        self.find(meta, line)
        is_synced = meta.sync.should and not meta.sync.rank_zero_only and meta.sync.group is None
        if is_synced or not logged.is_tensor:  # a metric synchronises by itself
            logged.update = functools.partial(_call, _before_update, logged.update, logged, line)
            logged.compute = functools.partial(_call, _before_compute, logged.compute, logged, line)

    def describe(self) -> tuple[LoggedKey, ...]:
        monitors = {getattr(callback, "monitor", None): _public_name(callback) for callback in self.trainer.callbacks}
        return tuple(
            LoggedKey(
                *(key.name, key.hook, key.frame, key.is_synced, key.is_deferred),
                reductions=key.reductions + key.is_pending,
                monitored_by=monitors.get(key.name) or monitors.get(f"{key.name}_epoch", ""),
            )
            for key in list(self.keys.values())
        )

    def find(self, meta: Any, line: Frame | None) -> _Key:
        if (meta.fx, meta.name) not in self.keys:
            self.keys[meta.fx, meta.name] = _Key(meta.name, meta.fx, line, False, not meta.on_step)
        return self.keys[meta.fx, meta.name]

    def note_reduction(self, key: _Key) -> None:
        key.reductions += 1
        self.last_reduced = key.name
        if self.measurer is not None:
            self.measurer.note_reduction(key.name, key.frame, self.trainer.global_step)


def _call(note: Callable[..., None], method: Callable[..., Any], logged: Any, line: Frame | None, *args: Any) -> Any:
    call = current.get()
    if call is not None and call.logged is not None:
        note(call.logged, logged, line, *args)
    return method(*args)


@contained
def _before_update(values: LoggedValues, logged: Any, line: Frame | None, value: Any, *_: Any) -> None:
    key = values.find(logged.meta, line)
    key.is_synced = logged.is_tensor or bool(getattr(value, "sync_on_compute", False))
    key.is_pending = key.is_synced and key.is_deferred
    if logged.is_tensor and logged.meta.on_step:
        values.note_reduction(key)


@contained
def _before_compute(values: LoggedValues, logged: Any, line: Frame | None) -> None:
    key = values.find(logged.meta, line)
    if key.is_synced:
        key.is_pending = False
        values.note_reduction(key)


def _public_name(callback: Any) -> str:
    """That of Lightning's own class, which is what a stack shows of a subclass."""
    return next((kind.__name__ for kind in type(callback).__mro__ if "lightning" in kind.__module__), "")
