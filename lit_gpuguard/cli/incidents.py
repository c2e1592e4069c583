"""``gpuguard incidents``"""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.cli.explain import check_page, write_page
from lit_gpuguard.diagnosis.words import name_ranks
from lit_gpuguard.errors import InputError
from lit_gpuguard.postmortem import sources
from lit_gpuguard.report import outcomes, page, schema, text
from lit_gpuguard.report.folder import FOLDER_NAME, REPORT_FILE, WARNING_FILE
from lit_gpuguard.system.files import read
from lit_gpuguard.system.terminal import say

_WARNING = re.compile(r"gpuguard: warning(?: at [-\d :]+)?[:.] ([^.\n]+)\. (.*)")
Incident = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", type=Path, help="searched with its subfolders (default: .)")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one page with all of them")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.folder.is_dir():
        raise InputError(f"{arguments.folder} is not a folder.")
    if arguments.html:
        check_page(arguments.html, None)
    incidents = sorted(_find(arguments.folder), key=lambda incident: datetime.fromisoformat(incident["time"]))
    last_of_job = {incident["job"]: incident for incident in incidents if not incident["warning"]}
    for incident in incidents:
        incident["resume"] = _find_resume_line(incident) if last_of_job.get(incident.pop("job")) is incident else None
    texts = [incident.pop("text") for incident in incidents]
    if arguments.json:
        print(json.dumps({"incidents": incidents}))
    else:
        print(text.harmless("\n\n".join(map(_render, incidents)) or f"No incident under {arguments.folder}."))
    if arguments.html:
        write_page(
            arguments.html, page.render_incidents(os.path.abspath(arguments.folder), list(zip(incidents, texts)))
        )
    return 0


def _find(root: Path) -> Iterator[Incident]:
    for name, _, files in os.walk(root):
        folder = Path(name)
        try:
            if REPORT_FILE in files:
                yield _describe_run(folder) | _describe_report(folder)
            elif WARNING_FILE in files and (warning := _WARNING.match(read(folder / WARNING_FILE))):
                yield _describe_run(folder) | {"warning": warning[1], "summary": warning[2], "text": warning.string}
        except (InputError, OSError, ValueError) as error:
            if FOLDER_NAME.fullmatch(folder.name):  # other programs write files of that name too
                say(text.harmless(f"passing over {folder}: {error}"))


def _describe_run(folder: Path) -> Incident:
    note = outcomes.load(folder)
    became = [note.outcome, *[note.ending] * (note.ending not in ("", note.outcome))]
    named = FOLDER_NAME.match(folder.name)
    time = datetime.strptime(named[1], "%Y%m%d-%H%M%S") if named else datetime.fromtimestamp(folder.stat().st_mtime)
    return {
        "time": time.astimezone().isoformat(timespec="seconds"),
        "name": note.name,
        "folder": str(folder),
        "job": note.job or str(folder),
        "outcome": ", then ".join(became),
        **dict.fromkeys(("warning", "cause", "step", "location", "checkpoint")),
        "hosts": [],
        "culprit_ranks": [],
    }


def _describe_report(folder: Path) -> Incident:
    report = sources.read_report(folder / REPORT_FILE)
    stored, ranks = schema.write_head(report), report.evidence.ranks
    blamed = [rank for rank in ranks if rank.rank in report.verdict.culprit_ranks] or ranks
    found = {
        "hosts": sorted({rank.host for rank in blamed if rank.host}),
        "step": min((rank.step for rank in blamed if rank.step is not None), default=None),
        **{key: stored["verdict"][key] for key in ("cause", "culprit_ranks", "summary", "location")},
        "checkpoint": stored["checkpoint"],
        "text": text.render(report),
    }
    if report.time:
        found["time"] = datetime.fromisoformat(report.time).astimezone().isoformat(timespec="seconds")
    return found


def _find_resume_line(incident: Incident) -> str | None:
    kept = incident["checkpoint"]
    needs_no_help = incident["outcome"].endswith((outcomes.FINISHED, outcomes.RESTARTED, outcomes.WENT_ON))
    if not kept or needs_no_help or not ("://" in kept["path"] or os.path.exists(kept["path"])):
        return None
    return f"Resume from step {kept['step']}: {kept['resume']}"


def _render(incident: Incident) -> str:
    location = incident["location"]
    facts = [
        name_ranks(incident["culprit_ranks"]) if incident["culprit_ranks"] else "",
        f"on {', '.join(incident['hosts'][:4])}" if incident["hosts"] else "",
        f"at step {incident['step']}" if incident["step"] is not None else "",
        f"in {location['file']}:{location['line']}" if location else "",
    ]
    what = incident["cause"] or f"warning: {incident['warning']}"
    heading = [text.time_of_day(incident["time"]), incident["name"], what, " ".join(filter(None, facts))]
    outcome = f"The run: {incident['outcome']}." if incident["outcome"] else ""
    lines = [incident["summary"], outcome, f"{incident['folder']}/", incident["resume"]]
    return "\n  ".join(["  ".join(filter(None, heading)), *filter(None, lines)])
