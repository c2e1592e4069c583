"""The verdict on a run of which only the log is left. The rules are tried in order: causes before their effects."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.diagnosis.known_errors import LOCK_ADVICE
from lit_gpuguard.diagnosis.signatures import recognise_last_words
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.words import name_ranks, ranks_do
from lit_gpuguard.postmortem.logs import errors, frames, timeouts
from lit_gpuguard.postmortem.logs.facts import RERUN_ADVICE, Finding, Kind, LogFacts, LoggedError
from lit_gpuguard.postmortem.logs.progress import (
    END_OF_FIT,
    FIRST_COLLECTIVE,
    MODEL_SETUP,
    RENDEZVOUS,
    STAGES,
    TRAINING,
    Progress,
)
from lit_gpuguard.report.model import Report

_MOST_QUOTES = 4
_LONGEST_LAST_LINE = 120
_NAN_ADVICE = "Use no checkpoint from after that step. `gpuguard run --on-nan stop` names the line that made it."
_FIRST_STEP_ADVICE = (
    "It finished no step. A first build of an extension can take many minutes in silence, and `top` then shows a "
    "compiler. If an earlier run was killed, `gpuguard doctor` finds what it left, and `gpuguard clean` removes it."
)
_AT_RENDEZVOUS = re.compile(
    r"client socket|waiting for clients|initializing process group|RendezvousTimeout|connect\(\) timed out"
)
_CANNOT_REACH_STORE = "RendezvousConnectionError"
_RENDEZVOUS_ADVICE = (
    "Check that the launcher starts devices x num_nodes processes, and that all reach MASTER_ADDR:MASTER_PORT "
    "(or torchrun's --rdzv-endpoint). Under SLURM, start with srun, and make the task count fit: "
    "--ntasks-per-node is devices, and --nodes is num_nodes."
)


def diagnose_log(facts: LogFacts) -> Report:
    earlier, finding = facts.earlier, _find_failure(facts)
    if earlier and not (finding or facts.printed or facts.notice) and (earlier.printed or facts.is_empty):
        report = diagnose_log(earlier)
        outcome = "" if facts.is_empty else f" {_no_error(facts).verdict.summary}"
        report.verdict.details.append(f"The job was restarted after this.{outcome}")
        return report
    verdict, quotes = finding or _no_error(facts)
    evidence, quotes = _evidence(facts), _without_repeats(quotes)[:_MOST_QUOTES]
    # After a verdict that ended nothing, the run may have gone on, and failed for another reason.
    if (printed := facts.printed) and (printed.ended_job or verdict.cause is Cause.UNKNOWN):
        verdict, evidence, quotes = printed.verdict, Evidence([]), printed.rows
    elif facts.notice and not verdict.culprit_ranks:
        verdict.details.append("The guard gave a notice, and the log shows no progress after it.")
        quotes += facts.notice
    elif facts.is_taken_for_one_process and verdict.culprit_ranks:
        verdict.details.append("The log shows no sign of other ranks, so its one process is called rank 0.")
    verdict.details += dict.fromkeys(facts.outcome)
    if facts.nan_since is not None and not facts.printed:
        if verdict.cause is not Cause.NON_FINITE:
            verdict.details.append(f"The loss has been NaN since step {facts.nan_since}.")
        verdict.advice.append(_NAN_ADVICE)
    if facts.warning:
        verdict.details.append(f"The guard had warned: {facts.warning.partition(' ')[2]}")
    if earlier:
        verdict.details.append(f"The job was restarted. Before that: {diagnose_log(earlier).verdict.summary}")
    if facts.has_resource_tracker_warning:
        verdict.details.append("The resource_tracker warning is not the cause. It follows whenever a job is killed.")
    return Report(verdict, evidence, source="log", quotes=quotes)


def _find_failure(facts: LogFacts) -> Finding | None:
    return (
        errors.explain_first_error(facts)
        or errors.explain_death(facts)
        or errors.explain_network(facts)
        or _interrupt(facts)
        or _stale_lock(facts)
        or _rendezvous(facts)
        or timeouts.explain_timeouts(facts)
        or _ending(facts)
        or timeouts.explain_lost_peers(facts)
        or _known_last_words(facts)
        or _unknown_error(facts)
        or _sigterm(facts)
    )


def _without_repeats(quotes: list[str]) -> list[str]:
    kept: list[str] = []
    for quote in quotes[: _MOST_QUOTES * 16]:
        if quote and not any(quote in other for other in kept):
            kept.append(quote)
    return kept


def _evidence(facts: LogFacts) -> Evidence:
    ranks: dict[int, Rank] = {}
    for error in facts.errors:
        if error.rank is not None and error.rank not in ranks and error.frames and error.is_fatal:
            ranks[error.rank] = Rank(rank=error.rank, failure=error.failure)
    for death in facts.deaths:
        is_watchdogs = death.exit.signal == "SIGABRT" and facts.nccl  # its row would put a victim first
        if death.rank is not None and not is_watchdogs:
            ranks.setdefault(death.rank, Rank(rank=death.rank)).exit = death.exit
    return Evidence([ranks[number] for number in sorted(ranks)])


def _interrupt(facts: LogFacts) -> Finding | None:
    """Ctrl-C on a hung run shows where it stood."""
    for error in (error for error in facts.errors if error.type == "KeyboardInterrupt"):
        stack = tuple(error.frames)
        ranks = [] if error.rank is None or facts.is_taken_for_one_process else [error.rank]
        if stacks.waits_for_build_lock(stack):
            summary = "The run was interrupted while it waited for the lock of an extension build."
            verdict = Verdict(Cause.JIT_LOCK, ranks, summary, [LOCK_ADVICE], stacks.user_frame(stack))
        elif stacks.waits_for_loader(stack):
            summary = "The run was interrupted while it waited for a loader worker."
            verdict = Verdict(Cause.DATALOADER_STALLED, ranks, summary, ["Try num_workers=0.", RERUN_ADVICE])
        elif stacks.in_rendezvous(stack):
            summary = "The run was interrupted while it waited for other ranks to join."
            verdict = Verdict(Cause.RENDEZVOUS_INCOMPLETE, [], summary, [_RENDEZVOUS_ADVICE])
        else:
            continue
        return Finding(verdict, [error.quote])
    return None


def _stale_lock(facts: LogFacts) -> Finding | None:
    if not facts.unanswered_build:
        return None
    summary = "The run stopped where torch takes the lock of an extension build. No rank went on to build or load it."
    return Finding(Verdict(Cause.JIT_LOCK, [], summary, [LOCK_ADVICE]), [facts.unanswered_build])


def _rendezvous(facts: LogFacts) -> Finding | None:
    failed = [
        error
        for error in facts.errors
        if error.is_secondary and not error.was_outlived and not facts.nccl
        if stacks.in_rendezvous(tuple(error.frames)) or _AT_RENDEZVOUS.search(str(error))
    ]
    if not failed and facts.progress.stage < FIRST_COLLECTIVE and not (facts.nccl or facts.seen or facts.deaths):
        # Later in a run, the same error only means that the first node has gone.
        failed = [error for error in facts.errors if error.type == _CANNOT_REACH_STORE and not error.frames]
    failed += filter(None, [facts.waits_to_join])
    # Rank 0 would have said that all have joined. Lightning 1 lists the devices before the rendezvous.
    is_there = facts.progress.stage == RENDEZVOUS or (facts.progress.stage == MODEL_SETUP and facts.doubled)
    stands_there = is_there and 0 in facts.joined and facts.missing
    if not failed and not (stands_there and not facts.nccl and not facts.absent):
        return None
    # One node's log has no MEMBER line from the ranks of any other, so more is needed to call those missing.
    counted = next(filter(None, (re.search(r"(\d+)/\d+ clients", str(error)) for error in failed)), None)
    is_whole = bool(facts.doubled) or (counted is not None and counted[1] == str(len(facts.joined)))
    missing = facts.missing if is_whole else []
    summary = f"{ranks_do(missing, 'never joined')}." if missing else "Not every rank joined the rendezvous."
    details = []
    if facts.doubled and missing:
        details.append(f"Two processes took {name_ranks(facts.doubled)}: each node takes itself for the first.")
    elif facts.missing and not missing:
        details.append(f"This log has no MEMBER line from {name_ranks(facts.missing)}.")
    verdict = Verdict(Cause.RENDEZVOUS_INCOMPLETE, missing, summary, [_RENDEZVOUS_ADVICE], details=details)
    return Finding(verdict, [error.quote for error in failed[-1:]])


def _ending(facts: LogFacts) -> Finding | None:
    if not (ending := facts.ending):
        return None
    stage = STAGES[facts.progress.stage]
    details = [f"The furthest that it came is {stage.name}."] if facts.progress.stage else []
    if 0 < facts.progress.stage < TRAINING:
        details.append(f"It may have hung there. What commonly stalls there: {stage.usual_stall}.")
    before = [error.quote for error in facts.errors if not error.was_outlived and error.kind is not Kind.HARMLESS]
    verdict = Verdict(ending.cause, [], ending.summary, [ending.advice], details=details)
    return Finding(verdict, [*before[:2], ending.quote])


def _known_last_words(facts: LogFacts) -> Finding | None:
    known = recognise_last_words("\n".join(facts.last_lines[-1:]))
    if known is None or facts.deaths or facts.sigterm or facts.outcome or facts.progress.stage >= END_OF_FIT:
        return None
    summary = f"The log stops with no error that ended the run.{_say_how_far(facts.progress)}"
    return Finding(Verdict(Cause.UNKNOWN, [], summary, [known.advice]), facts.last_lines[-1:])


def _unknown_error(facts: LogFacts) -> Finding | None:
    quotes = [error.quote for error in facts.errors if error.kind is Kind.UNKNOWN and not error.was_outlived]
    quotes += [death.quote for death in facts.deaths]
    if not quotes:
        return None
    summary = "The log has an error that gpuguard does not know."
    advice = ["Start from the first quoted line, and read the log just above it.", RERUN_ADVICE]
    return Finding(Verdict(Cause.UNKNOWN, [], summary, advice), quotes)


def _sigterm(facts: LogFacts) -> Finding | None:
    if not facts.sigterm:
        return None
    advice = "Find the sender: a user, the scheduler at a time limit, or a launcher after another rank failed."
    return Finding(Verdict(Cause.UNKNOWN, [], "The run was stopped with SIGTERM.", [advice]), [facts.sigterm])


def _no_error(facts: LogFacts) -> Finding:
    stage = STAGES[facts.progress.stage]
    interrupt = next((error for error in facts.errors if error.type == "KeyboardInterrupt"), None)
    outlived = [error for error in facts.errors if error.type != "KeyboardInterrupt"]
    details = list(dict.fromkeys(map(_dismiss, outlived[:1] + outlived[-1:])))
    if facts.progress.stage == END_OF_FIT and facts.nan_since is not None:
        summary = f"Training finished, but its loss has been NaN since step {facts.nan_since}."
        return Finding(Verdict(Cause.NON_FINITE, [], summary, [], details=details), [])
    if facts.progress.stage == END_OF_FIT:
        summary = "Training finished, and no error ended the run."
        advice = [f"Nothing needs fixing if the job exited. If it did not, look for {stage.usual_stall}."]
        return Finding(Verdict(Cause.UNKNOWN, [], summary, advice, details=details), [])
    if facts.progress == Progress() and not (facts.errors or facts.notice or facts.outcome):
        summary = "gpuguard recognises nothing here: neither a failure nor the output of a training run."
        advice = ["Check that this is the run's log, and that it holds standard error too.", RERUN_ADVICE]
        return Finding(Verdict(Cause.UNKNOWN, [], summary, advice), [])
    if interrupt:
        summary = "The run was stopped with Ctrl-C."
    elif facts.outcome:
        summary = "The job ended with no error and no verdict in this log."
    else:
        summary = "The log does not show what ended the run."
    progress, advice = facts.progress, [f"While it stands, `py-spy dump --pid PID` shows its stack. {RERUN_ADVICE}"]
    is_alone = facts.world_size in (None, 1) and not (facts.has_torchrun or facts.seen - {0})
    if progress.stage and not is_alone:
        details.insert(0, f"What commonly stalls there: {stage.usual_stall}.")
    if 0 < progress.stage <= TRAINING and progress.step <= 1 and progress.epoch <= 0:
        advice.append(_FIRST_STEP_ADVICE)
    location = frames.users_line(tuple(interrupt.frames)) if interrupt else None
    verdict = Verdict(Cause.UNKNOWN, [], summary + _say_how_far(progress), advice, location, details)
    if facts.last_lines and not (interrupt or facts.outcome or facts.notice):
        details.append(f"Its last lines: {' | '.join(line[-_LONGEST_LAST_LINE:] for line in facts.last_lines)}")
    return Finding(verdict, [])


def _say_how_far(progress: Progress) -> str:
    counts = [f"epoch {progress.epoch}"] * (progress.epoch > 0) + [f"step {progress.step}"] * bool(progress.step)
    reached = [STAGES[progress.stage].name] * bool(progress.stage) + counts
    return f" The furthest that it came is {', '.join(reached)}." if reached else ""


def _dismiss(error: LoggedError) -> str:
    return f"{'The run went on after' if error.was_outlived else 'This did not end it'}: {error.quote}"
