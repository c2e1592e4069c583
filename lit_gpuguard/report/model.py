"""A report, and its JSON form. Later releases must open whatever this one stores."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lit_gpuguard.diagnosis import departures
from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.diagnosis.verdict import Verdict
from lit_gpuguard.diagnosis.waits import Waits
from lit_gpuguard.errors import InputError
from lit_gpuguard.system import codec

SCHEMA = 1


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

    def to_json(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "verdict": codec.encode(self.verdict), "reason": self.reason, "source": self.source}
        return {**head, "quotes": self.quotes, **codec.encode(self.evidence), "ranks": _encode_ranks(self.evidence)}

    @classmethod
    def from_json(cls, data: Any) -> Report:
        if not isinstance(data, dict) or not isinstance(data.get("schema"), int):
            raise InputError("it is not a gpuguard report")
        if data["schema"] > SCHEMA:
            raise InputError(f"it has schema {data['schema']}, and needs a newer gpuguard")
        try:
            verdict, evidence = codec.decode(Verdict, data["verdict"]), codec.decode(Evidence, data)
            quotes = codec.decode(list[str], data.get("quotes", []))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"it is damaged ({error})") from error
        return cls(verdict, evidence, data.get("reason"), data.get("source", "live"), quotes)


def state_of(rank: Rank) -> str:
    """One word for what a rank is doing."""
    if not rank.reachable:
        return "unreachable"
    if rank.exit and rank.exit.signal:
        return "killed"
    if departures.raised(rank) or departures.echoes(rank):
        return "raised"
    if departures.is_going(rank):
        return "exited"
    if rank.stopped:
        return "stopped"
    if rank.waiting_s or (not rank.pid and any(not call.finished for call in rank.collectives)):
        return "waiting"
    return "idle" if rank.idle_s else "working" if rank.pid else "unknown"


def describe_job(evidence: Evidence, folder: str, paused: str | None, with_stacks: bool) -> dict[str, Any]:
    """What ``gpuguard status`` shows."""
    waits = Waits(evidence)
    hidden = ("collectives", "issued", "loops", "environment", *(() if with_stacks else ("threads", "children")))
    ranks = [{key: value for key, value in rank.items() if key not in hidden} for rank in _encode_ranks(evidence)]
    awaited = waits.roots() if any(rank.waiting_s for rank in evidence.ranks) else []
    return {"folder": folder, "paused": paused, "keeps_others_waiting": awaited, "ranks": ranks}


def _encode_ranks(evidence: Evidence) -> list[dict[str, Any]]:
    return [{"rank": rank.rank, "state": state_of(rank), **codec.encode(rank)} for rank in evidence.ranks]
