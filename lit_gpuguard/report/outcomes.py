"""What became of a run after an incident or a warning. It is kept beside each, since it is known only later."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from lit_gpuguard.system import codec, log
from lit_gpuguard.system.files import read, write_whole

RUN_FILE = "run.json"
RESTARTED, GIVEN_UP, ENDED, WENT_ON, FINISHED = "restarted", "given up", "ended", "went on", "finished"


class RunNote(NamedTuple):
    name: str = ""
    job: str = ""
    """The same for all starts of a job."""
    checkpoint: str = ""
    """The one that the verdict has offered."""
    outcome: str = ""
    """What followed at once."""
    ending: str = ""
    """How the run has ended since, if it has."""


def save(note: RunNote, folder: Path) -> None:
    with log.ignoring(OSError):
        write_whole(folder / RUN_FILE, json.dumps(codec.encode(note)))


def load(folder: Path) -> RunNote:
    """Releases before 0.3 wrote none."""
    with log.ignoring(ValueError, TypeError, KeyError):
        return codec.decode(RunNote, json.loads(read(folder / RUN_FILE)))
    return RunNote()


def settle(report_dir: Path, job: str, resumed_from: str, ending: str) -> None:
    """Tell the run's earlier incidents how it has ended. Of a run that was resumed by hand, the checkpoint tells."""
    notes = {file.parent: load(file.parent) for file in report_dir.glob(f"*/{RUN_FILE}")}
    jobs = {job} | {note.job for note in notes.values() if resumed_from and note.checkpoint == resumed_from}
    for folder, note in notes.items():
        if note.job in jobs and note.ending not in (FINISHED, ending):
            save(note._replace(ending=ending), folder)
