"""Whether starting the job again can help, and whether it is safe."""

from __future__ import annotations

from typing import NamedTuple, Optional

from lit_gpuguard.diagnosis.verdict import Attempt, Cause, Incident, RestartDecision, Verdict
from lit_gpuguard.diagnosis.words import count
from lit_gpuguard.launchers.wrapper import CHECKPOINT_FIELD

_IN_THE_PROGRAM = (
    Cause.COLLECTIVE_MISMATCH,
    Cause.UNEVEN_INPUTS,
    Cause.RANK_EXITED,
    Cause.RANK_EXCEPTION,
    Cause.JIT_BUILD_FAILED,
    Cause.NON_FINITE,
)
"""A resumed run repeats the same steps, and would meet these again."""


class Standing(NamedTuple):
    """How far a failed job had come."""

    fit: Optional[str] = None
    step: Optional[int] = None
    checkpoint: str = ""
    obstacle: str = ""
    """Why the guard cannot restore its state. Empty if it can, or if the job has none yet."""
    cut_short: str = ""
    """A checkpoint that was being written."""


def decide(verdict: Verdict, standing: Standing, attempt: Attempt) -> RestartDecision:
    place = f"{verdict.location.file}:{verdict.location.line}" if verdict.location else ""
    incident = Incident(verdict.cause, place, standing.step, standing.fit)
    if verdict.cause in _IN_THE_PROGRAM and not verdict.is_transient:
        return _give_up(f"a restart does not cure {verdict.cause.value}")
    if _repeats(incident, attempt, standing):
        where = f" at the same line, {place}," if place else ""
        return _give_up(f"the same cause, {verdict.cause.value}, came back{where} with no progress between")
    if attempt.restarts >= attempt.allowed_restarts:
        return _give_up(f"the job has had its {count(attempt.allowed_restarts, 'restart')}")
    if standing.obstacle and not standing.checkpoint and attempt.checkpoint != standing.cut_short:
        standing = standing._replace(checkpoint=attempt.checkpoint)  # this start had saved none yet
    if standing.obstacle and (problem := _find_problem_with_arguments(attempt.resume_args, standing.checkpoint)):
        return RestartDecision(None, f"cannot resume: {standing.obstacle}. {problem}")
    following = attempt._replace(
        restarts=attempt.restarts + 1,
        last_incident=incident,
        checkpoint=standing.checkpoint,
        resumes_itself=bool(standing.obstacle),
    )
    return RestartDecision(following, f"restarting the job ({following.restarts} of {attempt.allowed_restarts}).")


def _repeats(incident: Incident, attempt: Attempt, standing: Standing) -> bool:
    last = attempt.last_incident
    if last is None or (last.cause, last.place, last.fit) != (incident.cause, incident.place, incident.fit):
        return False
    if attempt.resumes_itself:  # the guard may count such a loop's steps from each start
        return incident.step == last.step and standing.checkpoint in ("", attempt.checkpoint)
    return (incident.step or 0) <= (last.step or 0)


def _find_problem_with_arguments(resume_args: str | None, checkpoint: str) -> str | None:
    if resume_args is None:
        return (
            "Starting it again could overwrite its checkpoints. Give --resume-args the arguments with which the script "
            "goes on, or '' if it does so by itself."
        )
    if CHECKPOINT_FIELD in resume_args and not checkpoint:
        return f"--resume-args has {CHECKPOINT_FIELD}, and the guard has seen no checkpoint being saved."
    return None


def _give_up(reason: str) -> RestartDecision:
    return RestartDecision(None, f"giving up: {reason}.")
