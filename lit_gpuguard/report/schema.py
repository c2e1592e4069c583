"""The keys of ``report.json``, schema 1. They are a promise to users, so the names inside the package may differ.

A release may add a key. It must still open every file that an earlier release wrote.
"""

from __future__ import annotations

import json
from typing import Any

from lit_gpuguard.diagnosis import failures
from lit_gpuguard.diagnosis.evidence import (
    Child,
    Collective,
    Evidence,
    Exit,
    Failure,
    FailureKind,
    Frame,
    GpuUser,
    Group,
    Growth,
    Holder,
    LockWait,
    LoggedKey,
    Loop,
    MemoryUse,
    Origin,
    Rank,
    Thread,
    TrainingRecord,
)
from lit_gpuguard.diagnosis.verdict import Verdict
from lit_gpuguard.diagnosis.wait_graph import WaitGraph
from lit_gpuguard.errors import InputError
from lit_gpuguard.report.model import KeptWork, Report, state_of
from lit_gpuguard.system import secrets
from lit_gpuguard.system.codec import Codec

VERSION = 1


def _keys(same_name: str, **attribute_by_key: str) -> dict[str, str]:
    return {key: key for key in same_name.split()} | attribute_by_key


_PROCESS = "pid threads failure exit stopped lock"
KEYS: dict[type, dict[str, str]] = {
    Verdict: _keys("cause culprit_ranks summary advice location details divergence is_transient"),
    Evidence: _keys("ranks groups notes rendezvous cut_off_s has_one_slurm_task_per_node"),
    Group: _keys("members backend timeout_s enforces_timeout"),
    Rank: _keys(
        f"rank host hook step {_PROCESS} children joined leaving tearing_down launched_others reachable signal"
        " collectives issued refused_calls loops record pause overdue step_s idle idle_s waiting waiting_s"
        " spinning_s spins_in_cuda stream_busy gpu_load device gpu gpu_users memory environment nccl_warnings",
        call="trainer_call",
        in_call="in_trainer_call",
        silent_s="since_progress_s",
        quiet_s="stalled_s",
    ),
    Child: _keys(f"{_PROCESS} name"),
    Thread: _keys("name frames main native_id is_handling is_daemon"),
    Frame: _keys("file line function code"),
    Collective: _keys(
        "group seq op finished size_bytes shape peer frames age_s started by_ddp uncertain transfer_seq rank_check"
    ),
    Failure: _keys("type message frames age_s uncaught kind exit_status hook step origins", call="trainer_call"),
    Exit: _keys("status signal out_of_memory age_s"),
    Loop: _keys("stage epoch batches ended stopped cut_at samples"),
    TrainingRecord: _keys(
        "logged last_reduced steps_without_gradients unused_parameters unused_metrics listed_metrics changed_apart"
    ),
    LoggedKey: _keys("name hook frame is_synced is_deferred reductions monitored_by"),
    KeptWork: _keys("path step steps_lost is_rescue resume problem is_queued"),
    Origin: _keys("rank step operation source is_weight is_nan is_gradient frames problem parameters outcome"),
    MemoryUse: _keys("host gpu gpu_peak gpu_reserved gpu_capacity batch_size growth other_gpus"),
    Growth: _keys("on_gpu bytes_per_step total since_step holder full_at"),
    Holder: _keys("path items keeps_graph is_parameter"),
    GpuUser: _keys("name taken rank"),
    LockWait: _keys("path holder_pid holder_command is_holder_left_over"),
}
"""For each stored type, its keys and the attribute that each one holds."""
_NOT_IN_STATUS = ("collectives", "issued", "loops", "record", "environment")
_codec = Codec(KEYS)


def write(report: Report) -> dict[str, Any]:
    return write_head(report) | _write_evidence(report.evidence)


def write_head(report: Report) -> dict[str, Any]:
    """All but the evidence."""
    head = {"schema": VERSION, "verdict": _codec.encode(report.verdict), "reason": report.reason, "time": report.time}
    head |= {"checkpoint": _codec.encode(report.work), "source": report.source, "quotes": report.quotes}
    head["name"] = report.name
    return secrets.redact_all(head)


def dumps(report: Report) -> str:
    return json.dumps(write(report))


def read(data: Any) -> Report:
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int):
        raise InputError("it is not a gpuguard report")
    if data["schema"] > VERSION:
        raise InputError(f"it has schema {data['schema']}, and needs a newer gpuguard")
    try:
        verdict, evidence = _codec.decode(Verdict, data["verdict"]), _codec.decode(Evidence, data)
        quotes = _codec.decode(list[str], data.get("quotes", []))
        time = _codec.decode(str, data["time"]) if data.get("time") else None
        name = _codec.decode(str, data.get("name", ""))
        work = _codec.decode(KeptWork, data["checkpoint"]) if data.get("checkpoint") else None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"it is damaged ({error})") from error
    for rank, stored in zip(evidence.ranks, data["ranks"]):
        if rank.failure and "kind" not in stored["failure"]:
            rank.failure = _with_kind(rank.failure)
    return Report(verdict, evidence, data.get("reason"), data.get("source", "live"), quotes, time, work, name)


def write_status(
    evidence: Evidence, folder: str, paused: str | None, with_stacks: bool, waiting_shares: dict[int, float]
) -> dict[str, Any]:
    """One job, as ``gpuguard status --json`` prints it."""
    hidden = _NOT_IN_STATUS if with_stacks else (*_NOT_IN_STATUS, "threads", "children")
    ranks = [{key: rank[key] for key in rank if key not in hidden} for rank in _write_evidence(evidence)["ranks"]]
    for rank in ranks:
        rank["waiting_share"] = waiting_shares.get(rank["rank"])
    awaited = WaitGraph(evidence).roots() if any(rank.waiting for rank in evidence.ranks) else []
    return {"folder": folder, "paused": paused, "keeps_others_waiting": awaited, "ranks": ranks}


def read_rank(data: Any) -> Rank:
    return _codec.decode(Rank, data)


def _write_evidence(evidence: Evidence) -> dict[str, Any]:
    data = _codec.encode(evidence)
    data["ranks"] = [
        {"rank": rank.rank, "state": state_of(rank)} | keys for rank, keys in zip(evidence.ranks, data["ranks"])
    ]
    return secrets.redact_all(data)


def _with_kind(failure: Failure) -> Failure:
    """Release 0.1.0 stored no kind. It wrote an interrupt as a ``SystemExit`` with no status."""
    described = failures.describe(failure.type, failure.message, failure.frames)
    is_interrupt = described.kind is FailureKind.EXIT and not failure.message
    kind = FailureKind.INTERRUPT if is_interrupt else described.kind
    return failure._replace(kind=kind, exit_status=described.exit_status)
