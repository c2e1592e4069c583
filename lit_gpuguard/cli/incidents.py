"""``gpuguard incidents``"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.diagnosis.words import name_ranks
from lit_gpuguard.errors import InputError
from lit_gpuguard.postmortem import sources
from lit_gpuguard.report import schema, text
from lit_gpuguard.report.folder import FOLDER_NAME, REPORT_FILE
from lit_gpuguard.report.model import Report
from lit_gpuguard.system.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", type=Path, help="searched with its subfolders (default: .)")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.folder.is_dir():
        raise InputError(f"{arguments.folder} is not a folder.")
    incidents = sorted(_find(arguments.folder), key=lambda incident: datetime.fromisoformat(incident["time"]))
    if arguments.json:
        print(json.dumps({"incidents": incidents}))
    else:
        print(text.harmless("\n\n".join(map(_render, incidents)) or f"No incident under {arguments.folder}."))
    return 0


def _find(root: Path) -> Iterator[dict[str, Any]]:
    for folder, _, files in os.walk(root):
        if REPORT_FILE not in files:
            continue
        try:
            yield _describe(sources.read_report(Path(folder, REPORT_FILE)), Path(folder))
        except (InputError, OSError, ValueError) as error:
            if FOLDER_NAME.fullmatch(Path(folder).name):  # other programs write files of that name too
                say(text.harmless(f"passing over {folder}: {error}"))


def _describe(report: Report, folder: Path) -> dict[str, Any]:
    stored, ranks = schema.write_head(report), report.evidence.ranks
    blamed = [rank for rank in ranks if rank.rank in report.verdict.culprit_ranks] or ranks
    time = datetime.fromisoformat(report.time) if report.time else _time_of(folder)
    return {
        "time": time.astimezone().isoformat(timespec="seconds"),
        "folder": str(folder),
        "hosts": sorted({rank.host for rank in blamed if rank.host}),
        "step": min((rank.step for rank in blamed if rank.step is not None), default=None),
        **{key: stored["verdict"][key] for key in ("cause", "culprit_ranks", "summary", "location")},
        "checkpoint": stored["checkpoint"],
    }


def _time_of(folder: Path) -> datetime:
    """Release 0.1.0 stored the time only in the folder's name."""
    if match := FOLDER_NAME.fullmatch(folder.name):
        return datetime.strptime(match[1], "%Y%m%d-%H%M%S")
    return datetime.fromtimestamp((folder / REPORT_FILE).stat().st_mtime)


def _render(incident: dict[str, Any]) -> str:
    location, checkpoint = incident["location"], incident["checkpoint"]
    facts = [
        name_ranks(incident["culprit_ranks"]) if incident["culprit_ranks"] else "",
        f"on {', '.join(incident['hosts'][:4])}" if incident["hosts"] else "",
        f"at step {incident['step']}" if incident["step"] is not None else "",
        f"in {location['file']}:{location['line']}" if location else "",
    ]
    lines = [f"{text.time_of_day(incident['time'])}  {incident['cause']}  {' '.join(filter(None, facts))}"]
    lines += [f"  {incident['summary']}", f"  {incident['folder']}/"]
    if checkpoint and ("://" in checkpoint["path"] or os.path.exists(checkpoint["path"])):  # not once it has finished
        lines.append(f"  Resume from step {checkpoint['step']}: {checkpoint['resume']}")
    return "\n".join(lines)
