"""Which sentinel tells the user of an incident, and in which words."""

from __future__ import annotations

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from lit_gpuguard import alerts
from lit_gpuguard.checks.measurements import SilentFault
from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.diagnosis.verdict import RenderedVerdict, Verdict
from lit_gpuguard.launchers import slurm, torchrun
from lit_gpuguard.report import schema, text
from lit_gpuguard.report.folder import now
from lit_gpuguard.report.model import Report
from lit_gpuguard.report.trimming import trim
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.run_facts import RunFacts
from lit_gpuguard.settings import Settings
from lit_gpuguard.system import procfs

_SENT_WITHIN_S = 4.5


class Alerter:
    def __init__(self, table: ProcessTable, run: RunFacts) -> None:
        self._table, self._run = table, run
        self._senders: list[alerts.Sender] = []
        self._started_at = 0.0

    def tell(self, report: Report, shown: RenderedVerdict, folder: Path) -> None:
        settings = self._table.spec.settings if self._table.spec else Settings()
        if (settings.notify or settings.on_incident) and self._speaks_for_job(report):
            body = f"{shown.text}  {_say_what_follows(shown)} {shown.saved}"
            self._send(text.TITLES[report.verdict.cause], body, schema.write(trim(report)), folder)

    def warn(self, fault: SilentFault, shown: str, folder: Path) -> None:
        """``on_incident`` gets a report with no ranks, which is marked as a warning."""
        if fault.alert_cause is not None:
            verdict = Verdict(
                fault.alert_cause, list(fault.ranks), fault.summary, [fault.advice], details=fault.details
            )
            report = schema.write(Report(verdict, Evidence([]), time=now(), name=self._run.name))
            self._send(f"warning: {fault.kind}", shown, report | {"warning": fault.kind}, folder)

    def _send(self, what: str, body: str, report: dict[str, Any], folder: Path) -> None:
        assert self._table.spec is not None
        title = f"gpuguard: {what} in {self._run.name}, on {socket.gethostname()}, in {self._table.folder}"
        # A process with the guard's own variables would count as a part of the job.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("_GPUGUARD_")}
        message = alerts.Message(text.harmless(title), text.harmless(body), json.dumps(report))
        self._senders += alerts.send(self._table.spec.settings, message, folder, self._table.folder, environment)
        self._started_at = time.monotonic()

    def wait_for_senders(self) -> None:
        """Call it before the job's last process goes. SLURM, or a container's end, takes the senders with it."""
        if slurm.is_in_job() or procfs.is_in_container():
            left_s = self._started_at + _SENT_WITHIN_S - time.monotonic()
            self._table.wait_until(lambda: all(sender.poll() is not None for sender in self._senders), left_s)

    def _speaks_for_job(self, report: Report) -> bool:
        """Rank 0's node does. Each node that has lost it writes a report, and of those only the second node speaks."""
        ranks = sorted(self._table.registered)
        spec = self._table.spec
        assert spec is not None
        own = spec.local_ranks or ranks
        has_lost_first = any(rank.rank == 0 and not rank.reachable for rank in report.evidence.ranks)
        return spec.world_size == 1 or 0 in own or (has_lost_first and own[0] in (1, len(own)))


def _say_what_follows(shown: RenderedVerdict) -> str:
    if not shown.ends_job:
        return text.NOTHING_ENDED
    if shown.restart is not None:
        return shown.restart.sentence[0].upper() + shown.restart.sentence[1:]
    restarts, allowed = torchrun.count_restarts(), torchrun.count_allowed_restarts()
    if restarts < allowed:
        return f"torchrun is restarting the job ({restarts + 1} of {allowed})."
    return "Giving up: torchrun has no restart left." if allowed else "The job has ended."
