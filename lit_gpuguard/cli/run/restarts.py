"""Starting a command again after an incident, until it finishes or is given up."""

from __future__ import annotations

import os
import shlex
import sys
import time

from lit_gpuguard import launchers
from lit_gpuguard.cli.run.attempt import Ending, supervise
from lit_gpuguard.cli.run.relay import Relay, pass_on
from lit_gpuguard.diagnosis.verdict import Attempt, Cause, RestartDecision, Verdict
from lit_gpuguard.gpu import nvml
from lit_gpuguard.launchers import nesting, slurm, wrapper
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.link import messages
from lit_gpuguard.recovery import choice, journal, retry
from lit_gpuguard.system import terminal

_FREED_WITHIN_S = 60.0
_FAILED = 1


def new_attempt(restarts: int, resume_args: str | None) -> Attempt:
    return Attempt(f"run {os.urandom(8).hex()}", restarts, resume_args=resume_args, began=time.time())


def run_until_done(command: list[str], attempt: Attempt, relay: Relay) -> int:
    """The sentinel that reaches a verdict also decides on the restart, so that its alert can tell of it."""
    while True:
        variables = wrapper.as_environment(attempt) | nesting.as_environment(command)
        ending = supervise([*command, *wrapper.list_resume_arguments(attempt)], variables, relay)
        if ending.status == 0 or relay.was_told_to_stop:
            break
        decision = ending.ended.restart if ending.ended else _decide_without_verdict(command, ending, attempt)
        if decision is None:
            break
        terminal.say(decision.sentence)
        if decision.next_attempt is None:
            break
        attempt = decision.next_attempt
        _wait_until_freed(ending.ended)
        if attempt.resumes_itself:
            terminal.say(
                "resumed, but by the script itself, as --resume-args says. The guard checks none of its state."
            )
    status = ending.status
    if status == 0 and _has_skipped_failed_fit(attempt):
        terminal.say("cannot resume: the restarted script did not come back to the fit that had failed.")
        status = _FAILED
    if not wrapper.find_attempts() and not slurm.is_in_job():  # otherwise an outer launcher may yet restart all of it
        journal.forget(attempt.job, has_succeeded=status == 0)
    return status


def main() -> None:
    """Keep one Python program of a shell script, in that program's place. See ``launchers.nesting``."""
    outer = wrapper.find_attempts()[-1]
    with Relay() as relay:
        status = run_until_done(sys.argv[1:], new_attempt(outer.allowed_restarts, outer.resume_args), relay)
    sys.exit(pass_on(status))


def _decide_without_verdict(command: list[str], ending: Ending, attempt: Attempt) -> RestartDecision | None:
    """The sentinel was killed with the ranks, or the script failed before it came to its Trainer."""
    if not nesting.is_python(command) or not (attempt.restarts or _find_own_fits(attempt)):
        return None
    if ending.status < 0:
        standing = retry.Standing(checkpoint=attempt.checkpoint)
        decision = retry.decide(Verdict(Cause.RANK_KILLED, [], "", []), standing, attempt)
        if decision.next_attempt is None:
            return decision
        return decision._replace(next_attempt=decision.next_attempt._replace(resumes_itself=attempt.resumes_itself))
    if not _has_skipped_failed_fit(attempt):
        return None
    example = shlex.quote(f"--ckpt_path {wrapper.CHECKPOINT_FIELD}")
    return RestartDecision(
        None,
        f"cannot resume: the restarted script failed with status {ending.status} before it came to its fit. "
        f"If it needs to be told to resume, give the arguments for that, as in --resume-args={example}.",
    )


def _list_starts(attempt: Attempt) -> list[Start]:
    return [*launchers.find_starts(), Start(attempt.job, attempt.restarts)]


def _find_own_fits(attempt: Attempt) -> list[journal.FitRecord]:
    records = journal.find(_list_starts(attempt)[0].job)
    return [record for record in records if any(start.job == attempt.job for start in record.starts)]


def _has_skipped_failed_fit(attempt: Attempt) -> bool:
    left = choice.list_open(_find_own_fits(attempt), _list_starts(attempt))
    return any(not record.is_finished and not record.is_abandoned for record in left)


def _wait_until_freed(ended: messages.Ended | None) -> None:
    """A killed rank keeps its memory, on the GPU too, until its last thread has gone."""
    deadline = time.monotonic() + _FREED_WITHIN_S
    while ended is not None and time.monotonic() < deadline:
        on_gpus = {user.pid for gpu in ended.gpus for user in nvml.list_users(gpu)}
        if not any(rank.holds_memory or rank.pid in on_gpus for rank in ended.ranks):
            return
        time.sleep(0.02)
