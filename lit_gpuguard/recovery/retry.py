"""Whether starting the job again can help."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis.verdict import Attempt, Cause, Incident, RestartDecision, Verdict
from lit_gpuguard.diagnosis.words import count

_IN_THE_PROGRAM = (
    Cause.COLLECTIVE_MISMATCH,
    Cause.UNEVEN_INPUTS,
    Cause.RANK_EXITED,
    Cause.RANK_EXCEPTION,
    Cause.JIT_BUILD_FAILED,
)
"""A resumed run repeats the same steps, and would meet these again."""
_FAULT_OF_MACHINE = re.compile(
    r"CUDA error(?!: (device-side assert|out of memory))|\bECC\b|nccl(System|Remote|UnhandledCuda)Error"
    r"|Dist(Network|Store)Error|DataLoader worker .* (is killed by signal|exited unexpectedly)"
    r"|Connection\w*Error|Input/output error|Stale file handle"
)


def decide(verdict: Verdict, step: int | None, attempt: Attempt) -> RestartDecision:
    """``step`` is how far every rank had come."""
    line = verdict.location
    incident, last = Incident(verdict.cause, f"{line.file}:{line.line}" if line else "", step), attempt.last_incident
    if verdict.cause in _IN_THE_PROGRAM and not _FAULT_OF_MACHINE.search(verdict.summary):
        return _give_up(f"a restart does not cure {verdict.cause.value}")
    if last and (last.cause, last.place) == (incident.cause, incident.place) and (step or 0) <= (last.step or 0):
        where = f" at the same line, {incident.place}," if incident.place else ""
        return _give_up(f"the same cause, {verdict.cause.value}, came back{where} with no progress between")
    if attempt.restarts >= attempt.allowed_restarts:
        return _give_up(f"the job has had its {count(attempt.allowed_restarts, 'restart')}")
    following = attempt._replace(restarts=attempt.restarts + 1, last_incident=incident)
    return RestartDecision(following, f"restarting the job ({following.restarts} of {attempt.allowed_restarts}).")


def _give_up(reason: str) -> RestartDecision:
    return RestartDecision(None, f"giving up: {reason}.")
