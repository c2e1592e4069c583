"""An incident's folder: ``report.json``, the printed text, and a dump per rank."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.report import text
from lit_gpuguard.report.model import Report
from lit_gpuguard.system.files import write_whole

REPORT_FILE = "report.json"


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def save(what: Report | Evidence, folder: Path) -> None:
    """Evidence alone, as for a notice, gives only the dumps."""
    folder.mkdir(parents=True, exist_ok=True)
    for rank in what.evidence.ranks if isinstance(what, Report) else what.ranks:
        write_whole(folder / f"rank{rank.rank}.txt", text.render_dump(rank))
    if isinstance(what, Report):
        write_whole(folder / "verdict.txt", text.render(what))
        write_whole(folder / REPORT_FILE, json.dumps(what.to_json()))
