"""Tells the sentinel from where this rank's training could go on after a failure, or why it could not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from lit_gpuguard.link.messages import Checkpoint
from lit_gpuguard.rank.session import session
from lit_gpuguard.system.boundary import contained


@contained
def note_checkpoint(path: str, step: int, is_queued: bool = False, **how: str) -> None:
    """The path is empty while there is no checkpoint."""
    if session.reporter is not None:
        session.reporter.update(checkpoint=Checkpoint(_make_absolute(path), step, is_queued, **how))


@contextlib.contextmanager
def saving(path: str, step: int, how: str) -> Iterator[None]:
    """Encloses the writing of a checkpoint by a loop that is not Lightning's."""
    reporter = None if session.training.is_framework else session.reporter
    path = _make_absolute(path)
    if reporter is not None:
        reporter.update(saving=path)
    yield
    if reporter is not None:
        reporter.update(saving="", checkpoint=Checkpoint(path, step, how=how))


@contained
def note_start(path: str, step: int) -> None:
    """A fit begins, from this checkpoint unless the path is empty."""
    note_checkpoint(path, step)
    if session.reporter is not None:
        session.reporter.update(resumed_from=_make_absolute(path))


@contained
def note_fit(fit: str | None) -> None:
    """Say which fit's copies are the ones to rescue."""
    if session.reporter is not None:
        session.reporter.update(fit=fit)


@contained
def note_obstacle(obstacle: str) -> None:
    """Say why a restart could not restore what this process trains. The first reason stays."""
    if session.reporter is not None and not session.reporter.state.obstacle:
        session.reporter.update(obstacle=obstacle)


@contained
def clear_obstacle(obstacle: str) -> None:
    if session.reporter is not None and session.reporter.state.obstacle == obstacle:
        session.reporter.update(obstacle="")


def _make_absolute(path: str) -> str:
    return path if not path or "://" in path else os.path.abspath(path)
