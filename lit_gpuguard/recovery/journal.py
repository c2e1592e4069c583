"""The fits that a job has begun, so that each finds its own state after a restart.

A fit's record lies in the user's cache, since the job's folders may get new names. It also lies beside the fit's
copies, since a container's cache may not last.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Optional

from lit_gpuguard.launchers import is_earlier
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.system import codec, log
from lit_gpuguard.system.files import read, user_cache, write_whole

FORMAT = 1
_RECORD_FILE = "fit.json"
_FOLDER_PREFIX = "rescue-"
_KEPT_S = 30 * 24 * 3600
_FINISHED_KEPT_S = 7 * 24 * 3600
_WRITTEN_WITHIN_S = 300.0


class Save(NamedTuple):
    """A checkpoint of the script's own."""

    path: str
    step: int
    can_resume: bool = False
    """It has been written to its end, and has more than the weights."""


@dataclass
class FitRecord:
    fit: str
    starts: list[Start]
    """The last start of the job that came to this fit."""
    identity: Identity
    folder: str
    """Of its copies."""
    began: float = field(default_factory=time.time)
    updated: float = 0.0
    link: Optional[str] = None
    is_finished: bool = False
    is_abandoned: bool = False
    """It could not be resumed, and has begun again under another record."""
    is_paused: bool = False
    """It was stopped before its end, as by a time limit, and the script may mean to go on from its own checkpoint."""
    last_step: Optional[int] = None
    """Where it has finished."""
    has_old_copy: bool = False
    """Copying had to stop, so the script's own checkpoint may be far newer."""
    saves: list[Save] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """Where its loggers and checkpoints write, in the framework's own terms."""
    log_writers: list[str] = field(default_factory=list)
    """The host and pid of each process that has logged for it."""


def folder_of(fit: str, report_dir: str) -> str:
    return os.path.join(report_dir, f"{_FOLDER_PREFIX}{fit}")


def save(record: FitRecord) -> bool:
    """Return whether a restart will find it."""
    record.updated = time.time()
    text, is_saved = json.dumps({"format": FORMAT, **codec.encode(record)}), False
    for path in (_cache() / f"{record.fit}.{digest(record.starts[0].job)}.json", Path(record.folder, _RECORD_FILE)):
        with log.ignoring(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text)
            is_saved = True
    return is_saved


def find(job: str, report_dir: str | None = None) -> list[FitRecord]:
    """The fits of a job, in the order in which they began. ``job`` is the outermost launcher's name for it."""
    beside_copies = Path(report_dir).glob(f"{_FOLDER_PREFIX}*/{_RECORD_FILE}") if report_dir else ()
    return merge(record for record in _read([*_cache().glob("*.json"), *beside_copies]) if record.starts[0].job == job)


def merge(records: Iterable[FitRecord]) -> list[FitRecord]:
    """Keep the latest record of each fit."""
    by_time = sorted(records, key=lambda record: record.updated)
    return sorted({record.fit: record for record in by_time}.values(), key=lambda record: record.began)


def discard(fit: str, folder: str, link: str | None) -> None:
    """Remove a fit's record and its copies."""
    shutil.rmtree(folder, ignore_errors=True)
    leftovers = list(_cache().glob(f"{fit}.*"))
    if link and os.path.islink(link) and not os.path.exists(link):
        leftovers.append(Path(link))
    for path in leftovers:
        with log.ignoring(OSError):
            path.unlink()
    with log.ignoring(OSError):  # it holds something else
        Path(folder).parent.rmdir()


def forget(job: str, has_succeeded: bool) -> None:
    """The job will not start again. After a failure its copies stay, for the user."""
    leftovers = list(_cache().glob(f"{digest(job)}-*"))
    for record in find(job):
        if has_succeeded and record.is_finished:  # a shell may succeed although one of its programs has failed
            discard(record.fit, record.folder, record.link)
        leftovers += _cache().glob(f"{record.fit}.*")
    for path in leftovers:
        with log.ignoring(OSError):
            path.unlink()


def prune(running_job: str) -> None:
    """Forget old jobs. SLURM does not tell when one is over, so the copies of its finished fits go here too."""
    records = _read(_cache().glob("*.json"))
    active = {record.starts[0].job for record in records if time.time() - record.updated < _FINISHED_KEPT_S}
    active.add(running_job)
    for record in records:
        if record.is_finished and record.starts[0].job not in active:
            discard(record.fit, record.folder, record.link)
    kept = tuple(record.fit for record in records if record.starts[0].job in active)
    for path in _cache().glob("*"):
        with log.ignoring(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_S and not path.name.startswith(kept):
                path.unlink()


def hold_copies(fit: str) -> contextlib.ExitStack:
    """Say that a sentinel may yet write a copy of this fit, until the result is closed."""
    held = contextlib.ExitStack()
    with log.ignoring(OSError):
        _cache().mkdir(parents=True, exist_ok=True)
        fcntl.flock(held.enter_context(open(_cache() / f"{fit}.lock", "a+")), fcntl.LOCK_SH | fcntl.LOCK_NB)  # noqa: SIM115
    return held


def wait_for_copies(fit: str) -> None:
    """torchrun restarts a job while the last sentinel still writes."""
    deadline = time.monotonic() + _WRITTEN_WITHIN_S
    with log.ignoring(OSError), open(_cache() / f"{fit}.lock", "r+") as file:  # not every network file system locks
        while time.monotonic() < deadline:
            with log.ignoring(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)


def recall(starts: Sequence[Start], key: str, value: str) -> str:
    """The value that the job's first start had under this key. A restart gets that, in place of its own."""
    path = _cache() / f"{digest(starts[0].job)}-{digest(key)}.value"
    with log.ignoring(ValueError):
        their_starts, theirs = json.loads(read(path))
        if is_earlier([Start(*start) for start in their_starts], starts):
            return theirs
    with log.ignoring(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps([list(starts), value]))
    return value


def read_notes_of_0_2(job: str, fit: str) -> list[Save]:
    """Release 0.2 noted each checkpoint's path and step, as lines of JSON in a file for each node."""
    steps: dict[str, int] = {}
    for path in _cache().glob(f"{digest(job)}-{digest(fit)}-*"):
        for line in read(path).splitlines():
            with log.ignoring(ValueError):
                steps.update(json.loads(line))
    return [Save(path, step, can_resume=True) for path, step in steps.items()]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def _read(paths: Iterable[Path]) -> list[FitRecord]:
    records = []
    for path in paths:
        with log.ignoring(ValueError, TypeError):
            records.append(codec.decode(FitRecord, json.loads(read(path))))
    return records


def _cache() -> Path:
    return user_cache() / "gpuguard" / "restarts"
