"""A report: a verdict with the evidence that it rests on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from lit_gpuguard.diagnosis import departures
from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.diagnosis.verdict import Verdict


class KeptWork(NamedTuple):
    """The newest checkpoint of a training that has failed."""

    path: str
    """Empty if there is none."""
    step: int
    steps_lost: int
    is_rescue: bool = False
    resume: str = ""
    """The line that goes on from it."""
    problem: str = ""
    """Why the rescue could not be written."""
    is_queued: bool = False
    """The rank was still writing it."""


@dataclass
class Report:
    verdict: Verdict
    evidence: Evidence
    reason: str | None = None
    """The limit that ran out, if one did."""
    source: str = "live"
    """Where the evidence came from: ``live``, ``dumps`` or ``log``."""
    quotes: list[str] = field(default_factory=list)
    """The lines of a log on which the verdict rests."""
    time: str | None = None
    """When the verdict was reached, in ISO 8601."""
    work: KeptWork | None = None
    name: str = ""
    """The run's."""


def state_of(rank: Rank) -> str:
    """One word for what a rank is doing."""
    if not rank.reachable:
        return "unreachable"
    if rank.exit and rank.exit.signal:
        return "killed"
    if departures.raised(rank) or departures.has_secondary_error(rank):
        return "raised"
    if departures.is_going(rank):
        return "exited"
    if rank.stopped:
        return "stopped"
    if rank.waiting or (not rank.pid and any(not call.finished for call in rank.collectives)):
        return "waiting"
    if rank.idle:
        return "idle"
    return "working" if rank.pid else "unknown"
