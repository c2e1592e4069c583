"""A rank's open files: which of them stay open while it trains, and flushing them where Python will not."""

from __future__ import annotations

import gc
import io
import itertools
import os
import sys
import time
from collections.abc import Container
from typing import Any, Callable

from lit_gpuguard.rank.call import Task
from lit_gpuguard.system import log, open_files

_LOOK_EVERY_S = 2.0
_ARCHIVES = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile", "zipfile": "ZipFile", "h5py": "File"}
"""These write their end when they are closed, which Python's exit does for a program that has not."""


class LastingFilesTask(Task):
    """Lists the files that are open between two steps. Any other open file is one that a step is still writing."""

    def __init__(self, note: Callable[[], None]) -> None:
        self._note = note
        self._gap, self._looked_at = 1, 0.0

    def start(self, batch: int) -> None:
        self.due = batch

    def before_batch(self, batch: int) -> None:
        self._note()
        now = time.monotonic()
        if now - self._looked_at < _LOOK_EVERY_S / 2:
            self._gap *= 2
        self.due, self._looked_at = batch + self._gap, now


def find_instances(*kinds: type) -> list[Any]:
    """Every living object of these classes. ``isinstance`` would wake lazy modules and dead proxies.

    The list of all objects lives only inside one call of C code. If another thread ran meanwhile, it would fail to
    finish a tuple that is in the list, with a SystemError.
    """
    wanted, unvisited = set(), list(kinds)
    while unvisited:
        wanted.add(kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)
    objects: list[Any] = []
    fill = map(objects.extend, map(gc.get_objects, [None]))
    select = itertools.compress(objects, map(wanted.__contains__, map(type, objects)))
    empty = map(list.clear, [objects])  # it holds itself, and would keep every object alive
    return [found for found in list(itertools.chain(fill, select, empty)) if found is not None]


def flush_files(inherited: Container[str], closes_archives: bool) -> None:
    """A forked process leaves the files of its parent alone, or it would write the parent's buffers a second time."""
    own = {fd for fd, path in open_files.list_writable(os.getpid()).items() if path not in inherited}
    if not own - {1, 2}:
        return
    archive_kinds = tuple(getattr(sys.modules[name], kind) for name, kind in _ARCHIVES.items() if name in sys.modules)
    found = find_instances(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, *archive_kinds)
    files = [file for file in found if _find_descriptor(file) in own]
    for file in files:
        if isinstance(file, io.TextIOWrapper):
            _attempt(file.flush)
    for file in files:
        if closes_archives and isinstance(file, archive_kinds):
            _attempt(file.close)
    for file in files:
        if isinstance(file, (io.BufferedWriter, io.BufferedRandom)):
            _attempt(file.flush)


def _find_descriptor(file: Any) -> int | None:
    with log.ignoring(Exception):  # it may be closed, or in memory
        if type(file).__module__.startswith("h5py"):
            return file.id.get_vfd_handle()
        return getattr(file, "fp", file).fileno()
    return None


def _attempt(method: Callable[[], None]) -> None:
    with log.ignoring(Exception):
        method()
