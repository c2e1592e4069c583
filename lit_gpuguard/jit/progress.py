"""How far a build has come, read from ninja's own files."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from lit_gpuguard.diagnosis.words import duration
from lit_gpuguard.system.files import read
from lit_gpuguard.system.terminal import say

_LOOK_EVERY_S = 0.5
_NO_WORK_WITHIN_S = 2.0
_SPEAK_AT_LEAST_EVERY_S = 60.0


@contextlib.contextmanager
def shown(folder: Path) -> Iterator[None]:
    """Print a line whenever another file is done, and at the end. A build with nothing to do prints none."""
    finished, earlier = threading.Event(), _logged(folder)
    thread = threading.Thread(target=_report, args=(folder, earlier, finished), name="gpuguard-build", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _report(folder: Path, earlier: set[str], finished: threading.Event) -> None:
    began_at = said_at = time.monotonic()
    said, is_over = None, False
    while not is_over:
        is_over = finished.wait(_LOOK_EVERY_S)
        done = len(_logged(folder) - earlier)
        has_work = done or (not is_over and time.monotonic() - began_at >= _NO_WORK_WITHIN_S)
        if has_work and (done != said or time.monotonic() - said_at >= _SPEAK_AT_LEAST_EVERY_S):
            total = len(re.findall(r"^build ", read(folder / "build.ninja"), re.MULTILINE))
            said, said_at = done, time.monotonic()
            say(f"building {folder.name}: {done} of {total} files done, {duration(said_at - began_at)}")


def _logged(folder: Path) -> set[str]:
    return {line for line in read(folder / ".ninja_log").splitlines() if not line.startswith("#")}
