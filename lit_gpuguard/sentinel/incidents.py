"""What is saved about a job: notices, warnings and reports, each in its incident's folder."""

from __future__ import annotations

import shutil
import socket
from collections import deque
from dataclasses import replace
from pathlib import Path

from lit_gpuguard.diagnosis import departures
from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.report import folder, outcomes
from lit_gpuguard.report.model import KeptWork, Report
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.run_facts import RunFacts
from lit_gpuguard.supervisor.actions import WriteReport
from lit_gpuguard.system import log
from lit_gpuguard.system.deadline import call_within

_DISK_WITHIN_S = 3.0
_NOTE_WITHIN_S = 0.5
_KEPT_NOTICE_FOLDERS = 3


class IncidentFolders:
    """Each method that saves returns a sentence that says where, or why not. None waits long for a dead disk."""

    def __init__(self, table: ProcessTable, run: RunFacts) -> None:
        self._table, self._run = table, run
        self._incident: tuple[int, Path] | None = None
        self._notice_folders: deque[Path] = deque()
        """Those that hold no report. A long run with slow phases would otherwise fill the disk with them."""

    def save_notice(self, incident: int, evidence: Evidence, printed: str) -> str:
        place = self._folder_of(incident, self._report_dir())
        try:
            call_within(_DISK_WITHIN_S, lambda: folder.save_notice(printed, evidence, place))
        except OSError as error:
            return _not_saved(place, error)
        if place not in self._notice_folders and not (place / folder.REPORT_FILE).exists():
            self._notice_folders.append(place)
        if len(self._notice_folders) > _KEPT_NOTICE_FOLDERS:
            oldest = self._notice_folders.popleft()
            with log.ignoring(OSError):
                call_within(_DISK_WITHIN_S, lambda: shutil.rmtree(oldest))
        return f"Dumps: {place}/"

    def save_warning(self, printed: str) -> tuple[Path, str]:
        place = self._report_dir() / f"{folder.new_name()}-warning"
        with log.ignoring(OSError):
            call_within(_DISK_WITHIN_S, lambda: folder.save_warning(printed, place))
            self.note_outcome(place, outcomes.WENT_ON, "")
            return place, f"Saved in {place}/"
        return place, "It could not be saved."

    def save_report(self, action: WriteReport, work: KeptWork | None) -> tuple[Report, Path, str]:
        report = Report(action.verdict, _as_at_failure(action.evidence), action.limit, time=folder.now(), work=work)
        report.name = self._run.name
        place = self._folder_of(action.incident, self._report_dir_of_failure(action))
        if place in self._notice_folders:
            self._notice_folders.remove(place)
        return report, place, self._save(report, place)

    def note_outcome(self, place: Path, outcome: str, checkpoint: str) -> None:
        note = outcomes.RunNote(self._run.name, self._run.job, checkpoint, outcome)
        with log.ignoring(OSError):
            call_within(_NOTE_WITHIN_S, lambda: outcomes.save(note, place))
        if outcome in (outcomes.ENDED, outcomes.GIVEN_UP):
            self._settle(outcome)

    def note_end(self) -> None:
        """The job is over, and no verdict has ended it."""
        ranks = self._table.registered.values()
        is_whole = all(
            rank.state.leaving and not rank.state.in_trainer_call and not rank.last_signal[0] for rank in ranks
        )
        has_failed = any(rank.failure and rank.failure.trainer_call == rank.state.trainer_call for rank in ranks)
        if any(rank.state.trainer_call for rank in ranks):
            self._settle(outcomes.FINISHED if is_whole and not has_failed else outcomes.ENDED)

    def _settle(self, ending: str) -> None:
        run = self._run
        with log.ignoring(OSError):
            call_within(_NOTE_WITHIN_S, lambda: outcomes.settle(self._report_dir(), run.job, run.resumed_from, ending))

    def _save(self, report: Report, place: Path) -> str:
        try:
            call_within(_DISK_WITHIN_S, lambda: folder.save_report(report, place))
        except OSError as error:
            return _not_saved(place, error)
        with log.ignoring(OSError):  # the report has all that they would
            call_within(_DISK_WITHIN_S, lambda: folder.save_dumps(report.evidence, place))
        spec = self._table.spec
        has_other_nodes = spec and spec.local_ranks and len(spec.local_ranks) < spec.world_size
        return f"Dumps: {place}/" + (f" on {socket.gethostname()}" if has_other_nodes else "")

    def _report_dir(self) -> Path:
        assert self._table.spec is not None
        return Path(self._table.spec.settings.report_dir or self._table.folder)

    def _report_dir_of_failure(self, action: WriteReport) -> Path:
        """A rank that has handled its exception may be in a later Trainer call by now, with another folder."""
        for rank in action.evidence.ranks:
            if rank.failure and rank.rank in action.verdict.culprit_ranks:
                calls_dirs = (process.report_dirs for process in self._table.ranks.values())
                found = (dirs.get(rank.failure.trainer_call) for dirs in calls_dirs)
                return next(map(Path, filter(None, found)), self._report_dir())
        return self._report_dir()

    def _folder_of(self, incident: int, report_dir: Path) -> Path:
        if self._incident is None or (self._incident[0], self._incident[1].parent) != (incident, report_dir):
            self._incident = incident, report_dir / folder.new_name()
        return self._incident[1]


def _as_at_failure(evidence: Evidence) -> Evidence:
    ranks = [
        replace(rank, hook=rank.failure.hook, step=rank.failure.step)
        if rank.failure and departures.is_past_failure(rank)
        else rank
        for rank in evidence.ranks
    ]
    return replace(evidence, ranks=ranks)


def _not_saved(place: Path, error: OSError) -> str:
    return f"No dumps could be saved in {place.parent}: {error.strerror or error}. Set report_dir."
