"""The verdicts on ranks that raised, were killed, or exited. ``departures`` says which of those came first."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import memory, stacks
from lit_gpuguard.diagnosis.departures import INTERRUPTS, raised
from lit_gpuguard.diagnosis.differences import UPDATE_EVERYWHERE, describe_unused_metrics, describe_unused_parameters
from lit_gpuguard.diagnosis.divergence import RankSubset, explain_sides
from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Evidence, Exit, Failure, FailureKind, LoggedKey, Rank
from lit_gpuguard.diagnosis.non_finite import explain_origins
from lit_gpuguard.diagnosis.signatures import CRASHES, recognise
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.words import UNNAMED, place, ranks_do

_LONGEST_MESSAGE = 400
_UNUSED_PARAMETERS = re.compile("parameters that were not used|Expected to have finished reduction")
_EMPTY_METRIC = "No samples to concatenate"
_BUILD_CAUSES = (Cause.JIT_LOCK, Cause.JIT_BUILD_FAILED)


def explain_exception(ranks: list[Rank], peers: Sequence[Rank] = ()) -> Verdict:
    failures = {rank.rank: failure for rank in ranks if (failure := raised(rank))}
    first_rank = max((rank for rank in ranks if rank.rank in failures), key=lambda rank: failures[rank.rank].age_s)
    first = failures[first_rank.rank]
    if first.origins:  # a rank that has stopped later may have heard more of its peers
        return explain_origins(max((failure.origins for failure in failures.values()), key=len))
    location = stacks.user_frame(first.frames)
    culprits = [n for n, f in failures.items() if (f.type, stacks.user_frame(f.frames)) == (first.type, location)]
    crashed = [(child, child.failure) for child in first_rank.children if child.failure]
    details = [f"Before that, its child process {child.pid} died of {_headline(error)}" for child, error in crashed]
    details += [
        f"  at {frame.file}:{frame.line}" for _, error in crashed[:1] if (frame := stacks.user_frame(error.frames))
    ]
    if first_rank.device and "CUDA" in first.message:
        details.append(f"The current device of rank {first_rank.rank} was {first_rank.device}.")
    if _UNUSED_PARAMETERS.search(first.message) and (unused := describe_unused_parameters(ranks)):
        details.append(unused)
    known = recognise("\n".join([str(first), *(frame.code for frame in first.frames)]), first.frames)
    if known and known.cause in _BUILD_CAUSES and first.kind is not FailureKind.BUILD:
        known = None  # the user's own error, in words like those of a build
    if known and known.shows and (shown := re.search(known.shows, first.message)):
        details.append(shown[0].strip())
    cause = known.cause if known and known.cause in _BUILD_CAUSES else Cause.RANK_EXCEPTION
    advice = known.advice if known else "Fix this exception. Any errors from other ranks only follow from it."
    if _EMPTY_METRIC in first.message and (empty := describe_unused_metrics(ranks, [*ranks, *peers])):
        details, advice = [*details, empty[1]], UPDATE_EVERYWHERE
    if key := _find_logged_key(first_rank, first, peers):
        details.append(
            f"It is about `{key.name}`" + (f", which is logged at {place(key.frame)}." if key.frame else ".")
        )
        location = location or key.frame
    summary = f"{ranks_do(culprits, 'raised')} {_headline(first)}"
    is_transient = known is not None and known.is_transient
    verdict = Verdict(cause, _named(culprits), summary, [advice], location, details, is_transient=is_transient)
    return memory.explain_shortage(verdict, first_rank, first) if known and known.is_lack_of_memory else verdict


def _find_logged_key(rank: Rank, failure: Failure, peers: Sequence[Rank]) -> LoggedKey | None:
    """Lightning reduces a value and looks for a monitored one long after the line that logs it has run."""
    if stacks.runs(failure.frames, upstream.LOG_COMPUTE):
        return next((key for key in rank.record.logged if key.name == rank.record.last_reduced), None)
    monitored = (key for peer in peers for key in peer.record.logged if key.monitored_by)
    return next(
        (key for key in monitored if re.search(rf"(monitor='|metric `){re.escape(key.name)}\b", failure.message)), None
    )


def is_ddps_error(failure: Failure) -> bool:
    return bool(_UNUSED_PARAMETERS.search(failure.message))


def explain_kill(ranks: list[Rank]) -> Verdict:
    """Blame the ranks that died together with the first. A launcher ends the peers of a dead rank a moment later."""
    exits = {rank.rank: rank.exit for rank in ranks if rank.exit}
    first_rank = max(ranks, key=lambda rank: (exits[rank.rank].signal not in INTERRUPTS, exits[rank.rank].age_s))
    first = exits[first_rank.rank]
    culprits = sorted(n for n, exit in exits.items() if exit.signal == first.signal and first.age_s - exit.age_s < 0.5)
    summary, advice = _describe_kill(first)
    location = stacks.user_frame(first_rank.stack) if first.signal in CRASHES.values() else None
    if location and (known := recognise(first_rank.stack[0].code)):
        advice = known.advice
    summary = f"{ranks_do(culprits, 'was', 'were')} {summary}."
    verdict = Verdict(Cause.RANK_KILLED, _named(culprits), summary, [advice], location)
    return memory.explain_host_shortage(verdict, first_rank) if first.out_of_memory else verdict


def explain_kill_of_only_task(rank: Rank) -> Verdict:
    summary = f"Rank {rank.rank} has died, and its connections were closed."
    details = ["It was its node's only task, so SLURM ended that node's sentinel with it."]
    advice = "srun's own message names the signal. For `Killed`, `sacct` shows whether the job ran out of memory."
    return Verdict(Cause.RANK_KILLED, [rank.rank], summary, [advice], details=details)


def explain_signal(ranks: list[Rank]) -> Verdict:
    culprits = [rank.rank for rank in ranks]
    summary = f"{ranks_do(culprits, 'got')} {ranks[0].signal} and the others did not, which left the job stuck."
    return Verdict(
        Cause.RANK_KILLED, culprits, summary, ["To stop a job, signal its main process or all of its ranks."]
    )


def explain_exit(leavers: list[Rank], evidence: Evidence) -> Verdict:
    if all(not rank.in_trainer_call and rank.failure is None for rank in leavers) and (
        extra := _extra_call(leavers, evidence)
    ):
        return extra
    first = leavers[0]
    status = first.failure.exit_status if first.failure else None
    if first.exit:
        status = first.exit.status
    culprits = [rank.rank for rank in leavers]
    how = f" with status {status}" if status is not None else ""
    when = "in the middle of the run" if first.in_trainer_call or first.failure else "while the others still needed it"
    return Verdict(
        Cause.RANK_EXITED,
        _named(culprits),
        f"{ranks_do(culprits, 'exited')}{how} {when if first.joined else 'before the rendezvous'}.",
        ["No rank may leave alone. Stop all ranks together; in Lightning, set trainer.should_stop on each."],
        stacks.user_frame(first.failure.frames) if first.failure else None,
    )


def _extra_call(leavers: list[Rank], evidence: Evidence) -> Verdict | None:
    """The verdict where most ranks have finished their script, and the rest then made a call that nobody answers."""
    gone = {rank.rank for rank in leavers}
    stayers = [rank for rank in evidence.ranks if rank.rank not in gone and rank.collectives]
    if not stayers or len(stayers) > len(leavers):
        return None
    answered = leavers[0].issued
    call = next(
        (c for c in stayers[0].collectives if c.seq == UNNUMBERED or c.seq > answered.get(c.group, c.seq)), None
    )
    if call is None:
        return None
    verdict = explain_sides(
        [RankSubset([rank.rank for rank in stayers], call, extra=True), RankSubset(sorted(gone), call)]
    )
    verdict.details = [f"{ranks_do(gone, 'had')} reached the end of the script."]
    return verdict


def _named(ranks: list[int]) -> list[int]:
    return sorted(rank for rank in ranks if rank != UNNAMED)


def _describe_kill(exit: Exit) -> tuple[str, str]:
    if exit.out_of_memory:
        return (
            "killed by the kernel's out-of-memory killer (SIGKILL)",
            "Use less host memory (fewer loader workers, a smaller cache), or raise the job's memory limit.",
        )
    if exit.signal in CRASHES.values():
        return (
            f"killed by {exit.signal}, a crash in native code",
            "Check the extension called on this line, and that it was built for this torch and CUDA version.",
        )
    return (
        f"killed by {exit.signal or 'a signal that the kernel no longer reports'}",
        "Find the sender: a user, the scheduler, or the out-of-memory killer (see `dmesg`).",
    )


def _headline(failure: Failure) -> str:
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    # An error that is passed on, as from a loader worker or a compiler, has its point further down.
    point = next((line for line in lines[1:] if "error:" in line.lower()), None)
    heading = lines[0].partition(" [1/")[0]  # ninja's first command
    text = f"{heading} {point}" if point and " error" not in heading.partition(":")[2] else lines[0]
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."
