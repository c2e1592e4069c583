"""Writing files."""

import contextlib
import os
from pathlib import Path


def write_whole(path: Path, content: str) -> None:
    """A reader finds all of the file or none of it, also when the disk is full."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(content, encoding="utf-8")
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
