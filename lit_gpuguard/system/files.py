"""Reading and writing small files."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lit_gpuguard.system import log, secrets

_LONGEST_SOURCE_LINE = 200
_URL = re.compile(r"""(\w://)[^\s"']+""")


def read(path: str | Path) -> str:
    """A file's text, which is empty if the file is missing or cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError as error:
        log.ignored(error)
        return ""


def source_line(file: str, line: int) -> str:
    """A line of code, with no more of any URL in it than the scheme. Reports are public, and URLs hold tokens."""
    return _shorten(linecache.getline(file, line))


@functools.lru_cache(maxsize=4096)
def _shorten(line: str) -> str:
    """Secrets go first, since a part of one is no longer known by its form."""
    return secrets.redact(_URL.sub(r"\1...", line.strip()[: 10 * _LONGEST_SOURCE_LINE]))[:_LONGEST_SOURCE_LINE]


def write_whole(path: Path, content: str) -> None:
    with replacing(path) as partial:
        partial.write_text(content, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, so that a reader finds all of the file or none, also when the disk is full."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with log.ignoring(OSError):
            partial.unlink()


def can_make_files_in(folder: str) -> bool:
    """The folder need not exist yet."""
    path = Path(folder).absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
