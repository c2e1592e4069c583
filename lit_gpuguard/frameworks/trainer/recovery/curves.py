"""Keeping one curve in each logger through restarts, with each step once.

What a logger got after the copy is taken out again on resuming, since those steps are run once more.
"""

from __future__ import annotations

import csv
import os
import shutil
import socket
import time
import weakref
from pathlib import Path
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.recovery.outputs import list_loggers
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import wrap

_CSV_FILE, _CSV_BACKUP = "metrics.csv", ".metrics-before-restart.csv"
_EVENT_FILES = "events.out.tfevents.*"
_counters: weakref.WeakKeyDictionary[Any, _RowCounter] = weakref.WeakKeyDictionary()


def name_this_writer() -> str:
    """As it stands in the names of TensorBoard's files."""
    return f"{socket.gethostname()}.{os.getpid()}"


def keep_csv_rows(namespace: str) -> None:
    """In a restarted job, keep aside the file that ``CSVLogger`` deletes when it finds its folder in use."""
    wrap(upstream.CSV_WRITER.of(upstream.resolve_owner(namespace, upstream.CSV_WRITER)), "__init__", _init_csv_writer)


class Curves:
    """The curves of one fit. Only rank 0 has any."""

    def __init__(self) -> None:
        self._curves: dict[str, _CsvCurve | _TensorBoardCurve | _WandbCurve] = {}

    def follow(self, trainer: Any, on_upload: Callable[[], None]) -> None:
        """``on_upload`` is told of each row that goes to W&B."""
        for name, logger in list_loggers(trainer) if trainer.is_global_zero else ():
            if name.startswith("WandbLogger"):
                self._curves[name] = _WandbCurve(logger, on_upload)
            elif "://" not in logger.log_dir:
                self._curves[name] = _CsvCurve(logger) if name.startswith("CSVLogger") else _TensorBoardCurve(logger)

    def close(self) -> None:
        for curve in self._curves.values():
            if isinstance(curve, _WandbCurve):
                curve.counter.on_row = None

    def mark(self) -> dict[str, Any]:
        """Have each logger write what it holds, and say how much that makes."""
        return {name: curve.mark() for name, curve in self._curves.items()}

    def count_uploads(self) -> dict[str, int]:
        return {name: curve.uploaded for name, curve in self._curves.items() if isinstance(curve, _WandbCurve)}

    def rewind(self, marks: dict[str, Any], uploads: dict[str, int], writers: list[str], is_last: bool) -> None:
        """Go back to the marks. ``is_last`` says that no later fit of the job has gone on in the same folders."""
        for name, curve in self._curves.items():
            with log.ignoring(OSError, KeyError):  # the folder may be on a node that is gone
                if isinstance(curve, _CsvCurve):
                    curve.rewind(marks[name], is_last)
                elif isinstance(curve, _WandbCurve):
                    curve.rewind(marks[name], uploads.get(name, 0))
                elif is_last:
                    curve.rewind(marks[name], writers)

    def rewind_to_step(self, step: int) -> None:
        """For the script's own checkpoint, which has no marks."""
        for curve in self._curves.values():
            if not isinstance(curve, _WandbCurve):
                with log.ignoring(OSError):
                    curve.rewind_to_step(step)

    def set_aside(self) -> None:
        """The fit begins again in the same folder. The earlier rows stay there, under another name."""
        for curve in self._curves.values():
            if isinstance(curve, _CsvCurve):
                curve.set_aside()


class _RowCounter:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.skipped_until = 0
        self.on_row: Callable[[], None] | None = None

    @classmethod
    def of(cls, sink: Any, rows: int = 0) -> _RowCounter:
        """Count the calls of ``sink.log_metrics`` from now on."""
        wrap(type(sink), "log_metrics", _count_row, is_hot=True)
        return _counters.setdefault(sink, cls(rows))


class _CsvCurve:
    def __init__(self, logger: Any) -> None:
        self._writer, self._folder = logger.experiment, Path(logger.log_dir)
        if self._writer.metrics:
            self._writer.save()
        self._counter = _RowCounter.of(self._writer, len(_read_rows(self._folder / _CSV_FILE)))
        self._saved_rows = self._counter.rows

    def mark(self) -> int:
        if self._writer.metrics and self._saved_rows != self._counter.rows:
            self._writer.save()
        self._saved_rows = self._counter.rows
        return self._saved_rows

    def rewind(self, count: int, is_last: bool) -> None:
        backup = self._folder / _CSV_BACKUP
        if not backup.exists():
            return
        rows = _read_rows(backup)[:count]
        (self._folder / _CSV_FILE).unlink(missing_ok=True)
        self._writer.metrics, self._writer.metrics_keys = rows, []
        self._writer.save()
        self._counter.rows = self._saved_rows = count
        if is_last:
            backup.unlink()

    def rewind_to_step(self, step: int) -> None:
        rows = _read_rows(self._folder / _CSV_BACKUP)
        self.rewind(sum(float(row.get("step", 0)) < step for row in rows), is_last=True)

    def set_aside(self) -> None:
        with log.ignoring(OSError):
            (self._folder / _CSV_BACKUP).rename(self._folder / f"metrics-before-{int(time.time())}.csv")


class _TensorBoardCurve:
    def __init__(self, logger: Any) -> None:
        self._logger, self._folder = logger, Path(logger.log_dir)

    def mark(self) -> dict[str, int]:
        self._logger.experiment.flush()
        return {str(file.relative_to(self._folder)): file.stat().st_size for file in self._folder.rglob(_EVENT_FILES)}

    def rewind(self, sizes: dict[str, int], writers: list[str]) -> None:
        """It touches only the files of this fit's own processes. The writer opens a new one when it is next used."""
        self._logger.experiment.close()
        for file in list(self._folder.rglob(_EVENT_FILES)):
            if any(f".{writer}." in f"{file.name}." for writer in writers):
                size = sizes.get(str(file.relative_to(self._folder)), 0)
                if size == 0:
                    file.unlink()
                elif size < file.stat().st_size:
                    os.truncate(file, size)

    def rewind_to_step(self, step: int) -> None:
        """The next file begins with an event at which TensorBoard drops what it has from this step on."""
        self._logger.experiment.close()
        self._logger.experiment.purge_step = step


class _WandbCurve:
    """W&B cannot take rows back. So it is not told again of those that it has got since the copy."""

    def __init__(self, logger: Any, on_upload: Callable[[], None]) -> None:
        self.counter = _RowCounter.of(logger)
        self.counter.on_row = on_upload

    @property
    def uploaded(self) -> int:
        return max(self.counter.rows, self.counter.skipped_until)

    def mark(self) -> int:
        return self.counter.rows

    def rewind(self, count: int, uploaded: int) -> None:
        self.counter.rows, self.counter.skipped_until = count, uploaded


def _count_row(log_metrics: Callable[..., None], sink: Any, /, *args: Any, **kwargs: Any) -> None:
    counter = _counters.get(sink)
    if counter is None:
        return log_metrics(sink, *args, **kwargs)
    if counter.rows >= counter.skipped_until:
        log_metrics(sink, *args, **kwargs)
    counter.rows += 1
    if counter.on_row is not None:
        counter.on_row()


def _init_csv_writer(init: Callable[..., None], writer: Any, log_dir: str) -> None:
    """A backup that is there already is of a start that did not come as far as its resume."""
    with log.ignoring(OSError):
        rows, backup = Path(log_dir, _CSV_FILE), Path(log_dir, _CSV_BACKUP)
        if len(_read_rows(rows)) > len(_read_rows(backup)):
            shutil.copyfile(rows, backup)
    init(writer, log_dir)


def _read_rows(path: Path) -> list[dict[str, str]]:
    with log.ignoring(FileNotFoundError), open(path, newline="") as file:
        return [{key: value for key, value in row.items() if key and value} for row in csv.DictReader(file)]
    return []
