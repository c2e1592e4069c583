"""Opening whatever a user points ``gpuguard explain`` at."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.diagnosis.words import count
from lit_gpuguard.errors import InputError
from lit_gpuguard.postmortem import dumps, notices
from lit_gpuguard.postmortem.logs import decoding, files, merging
from lit_gpuguard.postmortem.logs.facts import LogFacts
from lit_gpuguard.postmortem.logs.rules import diagnose_log
from lit_gpuguard.postmortem.logs.scanner import Scanner
from lit_gpuguard.report import schema
from lit_gpuguard.report.folder import NOTICE_FILE, REPORT_FILE, WARNING_FILE
from lit_gpuguard.report.model import Report
from lit_gpuguard.system import log

LARGEST_REPORT_BYTES = 1 << 30


def explain(path: str) -> Report:
    """Explain a report, a folder of reports, notices, dumps or logs, a log, or with ``-`` a log on standard input."""
    try:
        if path == "-":
            return _read_log(sys.stdin.buffer, None)
        if Path(path).is_dir():
            return _read_folder(Path(path))
        if path.lower().endswith(".json"):
            return _explain_report(Path(path))
        folder = Path(path).parent
        if Path(path).exists() and _is_guards_file(Path(path)):
            return _read_folder(folder)
        with open(path, "rb") as stream:
            return _point_to_report(_read_log(stream, Path(path).stat().st_size), folder)
    except (OSError, InputError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot explain {'standard input' if path == '-' else path}: {reason}.") from None


def _is_guards_file(file: Path) -> bool:
    """Whether it is part of an incident's folder, which tells more than the one file."""
    if not (file.match("rank*.txt") or file.name in (NOTICE_FILE, WARNING_FILE)):
        return False
    return (file.parent / REPORT_FILE).exists() or notices.is_notice(file.parent) or notices.is_warning(file.parent)


def _read_folder(folder: Path) -> Report:
    """What the folder itself holds, or else the latest incident under it. Their names begin with the time."""
    if (folder / REPORT_FILE).exists():
        return _explain_report(folder / REPORT_FILE)
    if notices.is_notice(folder):
        return notices.read([folder])
    if notices.is_warning(folder):
        return notices.read_warnings([folder])
    reports, logs = _reports_under(folder), files.find(folder)
    try:
        if dump_files := dumps.dump_files(folder):
            evidence = dumps.read_dumps(dump_files)
            return Report(diagnose(evidence), evidence, source="dumps")
    except InputError as error:
        if not (reports or logs):
            raise
        log.ignored(error)  # any file's name can end with a number
    if reports:
        report = _explain_report(reports[-1])
        if len(reports) > 1:
            newest = f"This is the newest of {len(reports)} incidents here. `gpuguard incidents {folder}` has them all."
            report.verdict.details.append(newest)
        return report
    inner = sorted(filter(_is_open_folder, [*folder.glob("*"), *folder.glob("gpuguard/*")]))
    noticed = list(filter(notices.is_notice, inner))
    if logs:
        report = _read_logs(logs, folder)
        report.verdict.details += [f"The guard left a notice too: `gpuguard explain {path}`." for path in noticed[-1:]]
        return _point_to_report(report, folder.resolve().parent)
    if noticed:
        return notices.read(noticed)
    if warned := list(filter(notices.is_warning, inner)):
        return notices.read_warnings(warned)
    raise InputError(f"it holds neither a {REPORT_FILE}, a notice, logs, nor flight-recorder dumps")


def _is_open_folder(path: Path) -> bool:
    return os.access(path, os.R_OK | os.X_OK) and path.is_dir()


def _reports_under(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*/{REPORT_FILE}")) or sorted(folder.glob(f"gpuguard/*/{REPORT_FILE}"))


def _point_to_report(report: Report, folder: Path) -> Report:
    """A report tells more than a log. Nothing proves that it is of the same run, so it is only named."""
    for file in [*folder.glob(REPORT_FILE), *_reports_under(folder)][-1:]:
        if not any(file.parent.name in line for line in report.verdict.details if file.parent.name):
            pointer = f"A report lies beside this log. If it is of this run, see `gpuguard explain {file.parent}`."
            report.verdict.details.append(pointer)
    return report


def read_report(file: Path) -> Report:
    """The report as it was stored, with the verdict that it was given then."""
    if file.stat().st_size > LARGEST_REPORT_BYTES:
        raise InputError(f"a report is at most {LARGEST_REPORT_BYTES >> 20} MiB")
    try:
        return schema.read(json.loads(file.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file.name} is not whole JSON ({error})") from None


def _explain_report(file: Path) -> Report:
    report = read_report(file)
    # The stored evidence goes through today's rules. A log's verdict rests on lines that are not all stored.
    if report.source != "log" and any(rank.pid or rank.issued for rank in report.evidence.ranks):
        report.verdict = diagnose(report.evidence)
    return report


def _read_log(stream: BinaryIO, size: int | None) -> Report:
    return diagnose_log(merging.settle_ranks(_scan(stream, size)))


def _read_logs(logs: list[files.LogFile], folder: Path) -> Report:
    scanned, notes = [], []
    for path, rank in logs:
        try:
            with open(path, "rb") as stream:
                scanned.append(merging.settle_ranks(_scan(stream, path.stat().st_size), rank, len(logs) == 1))
        except (OSError, InputError) as error:
            notes.append(f"{path.name} was left out: {getattr(error, 'strerror', None) or error}.")
    if not scanned:
        raise InputError(f"none of its logs can be read. {notes[0]}")
    report = diagnose_log(merging.merge(scanned))
    first, last = (str(file.path.relative_to(folder)) for file in (logs[0], logs[-1]))
    names = first if len(logs) == 1 else f"{first} to {last}"
    report.verdict.details += [f"Read {count(len(logs), 'log')}: {names}.", *notes[:4]]
    return report


def _scan(stream: BinaryIO, size: int | None) -> LogFacts:
    scanner = Scanner()
    with tqdm(total=size, unit="B", unit_scale=True, desc="reading", delay=2, mininterval=1, leave=False) as progress:
        for piece in decoding.read_pieces(stream, progress.update):
            scanner.feed(piece)
    return scanner.finish()
