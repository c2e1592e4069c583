"""The verdict on a log that shows an error or a death. Of several, it is the one that the others follow from."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis import deaths
from lit_gpuguard.diagnosis.evidence import Evidence, Exit, Rank, Thread
from lit_gpuguard.diagnosis.known_errors import (
    ANY_BUILD_ADVICE,
    BROKEN_GPU,
    BUILD_MEMORY_ADVICE,
    HOST_MEMORY_ADVICE,
    OOM_KILL,
    SHARED_MEMORY_ADVICE,
    Signature,
)
from lit_gpuguard.diagnosis.signatures import CRASHES
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.words import UNNAMED, ranks_do
from lit_gpuguard.postmortem.logs import frames
from lit_gpuguard.postmortem.logs.facts import (
    CUT_OFF,
    RERUN_ADVICE,
    WINDOWS_CRASH,
    Death,
    Finding,
    Kind,
    LogFacts,
    LoggedError,
)
from lit_gpuguard.postmortem.logs.progress import BUILD, RENDEZVOUS

_CAN_BE_CAUSE = (Kind.UNCAUGHT, Kind.PRINTED, Kind.BACKGROUND, Kind.MESSAGE)
"""The strongest evidence first."""
_REQUESTS_TO_STOP = ("KeyboardInterrupt", "SIGTERMException", "SystemExit")
_LONGEST_MESSAGE = 300
_GARBAGE = re.compile(
    r"allocate (more than 1EB|\d{3,}\.\d+ GiB|[\d.]+ [TPE]iB|\d{12,} bytes)|size calculation overflowed|negative dim"
    r"|integer multiplication overflow|UnpicklingError|EOFError|SymIntArrayRef expected",
)
_RECEIVES_SIZES = ("broadcast_object_list", "all_gather_object", "gather_object", "gather_all_tensors")
_CRASH_ADVICE = (
    "Run with PYTHONFAULTHANDLER=1 to see the line of the crash. Check that each extension was built for this torch."
)
_OUT_OF_STEP_ADVICE = (
    "This is not a memory shortage or a bad file: the rank took another collective's data for an object. Every rank "
    "must call the same collectives in the same order. Look for one that only some ranks call, shortly before."
)


def explain_first_error(facts: LogFacts) -> Finding | None:
    death = _first_own_death(facts)
    causes = sorted((error for error in facts.errors if _can_be_cause(error, death, facts)), key=_weakness)
    if not causes:
        return None
    first = causes[0]
    if first.kind is Kind.PRINTED:  # a process ends with its last exception, so it has handled those before
        first = [error for error in causes if (_weakness(error), error.rank) == (_weakness(first), first.rank)][-1]
    clue = _clue_to(first, facts)
    verdict = _explain(first, _rank_of(first, death, facts), causes, facts)
    if clue and clue.known and verdict.cause is not Cause.UNKNOWN:
        _apply(clue, clue.known, verdict)
    new_clue = clue.quote if clue and clue.quote not in verdict.summary else ""
    return Finding(verdict, [new_clue, first.quote, _last_error_of(first, facts)])


def explain_death(facts: LogFacts) -> Finding | None:
    death = _first_own_death(facts)
    crashes = [error for error in facts.errors if error.kind is Kind.CRASH and not error.was_outlived]
    crash = next((error for error in crashes if not _is_torchs_abort(_signal_of(error), facts)), None)
    if death:
        crash = crash if crash and crash.rank in (None, death.rank) else None
        number, exit = death.rank, death.exit
    elif crash:
        number, exit = crash.rank, Exit(signal=_signal_of(crash))
    else:
        return None
    if number is None and crash:
        number = crash.rank
    oom = next((error for error in facts.errors if error.known == OOM_KILL), None)
    if oom and exit.signal == "SIGKILL":
        exit = exit._replace(out_of_memory=True)
    rank = Rank(rank=UNNAMED if number is None else number, exit=exit)
    if crash:
        rank.threads = [Thread("crashed", tuple(crash.frames), main=True)]
    verdict = deaths.explain_kill([rank]) if exit.signal else deaths.explain_exit([rank], Evidence([rank]))
    verdict.advice = _advice_on_death(exit, crash, facts) or verdict.advice
    unknown = [error for error in facts.errors if error.kind is Kind.UNKNOWN and not error.was_outlived]
    evidence = [*unknown[:1], crash, oom]
    return Finding(verdict, [*(error.quote for error in evidence if error), death.quote if death else ""])


def explain_network(facts: LogFacts) -> Finding | None:
    """A peer's death looks like a broken network too, so this counts only where the log shows no such death."""
    for error in facts.errors:
        if error.known and error.known.cause is Cause.TRANSPORT_STALLED and not error.was_outlived:
            summary = "The network between the ranks failed. The rank that noticed is not to blame."
            verdict = Verdict(Cause.TRANSPORT_STALLED, [], summary, [error.known.advice])
            return Finding(verdict, [error.quote, facts.nccl_last_error])
    return None


def _first_own_death(facts: LogFacts) -> Death | None:
    """The first death that is not the effect of another rank's trouble."""
    return next((death for death in facts.deaths if not _only_suffered(death, facts)), None)


def _only_suffered(death: Death, facts: LogFacts) -> bool:
    signal = death.exit.signal
    if death.rank in facts.timed_out or _is_torchs_abort(signal, facts):
        return True
    if signal == "SIGTERM" and (facts.ending or len(facts.deaths) > 1):
        return True
    if signal == "SIGKILL" and death.rank is None and facts.timed_out:  # a launcher that clears up after the timeout
        return True
    if signal not in (None, "SIGABRT"):
        return False
    fatal = [error for error in facts.errors if error.is_fatal]
    own = [error for error in fatal if error.rank == death.rank or death.rank is None]
    own = own or [error for error in fatal if error.rank is None]
    own = own or [error for error in facts.errors if error.kind is Kind.MESSAGE and error.rank in (None, death.rank)]
    return bool(own) and all(error.is_about_peers for error in own)


def _is_torchs_abort(signal: str | None, facts: LogFacts) -> bool:
    return signal == "SIGABRT" and bool(facts.nccl)


def _can_be_cause(error: LoggedError, death: Death | None, facts: LogFacts) -> bool:
    if error.kind not in _CAN_BE_CAUSE or error.type in _REQUESTS_TO_STOP or error.is_about_peers:
        return False
    if error.type == CUT_OFF and _is_better_told_elsewhere(error, death, facts):
        return False
    if error.was_outlived:  # buffered output can come after the traceback that ended the process
        return error.kind is Kind.UNCAUGHT and death is not None and bool(death.exit.status)
    is_vague = not error.known or error.known.is_symptom
    if death and death.exit.signal not in (None, "SIGABRT"):
        # No error leads to SIGKILL or SIGSEGV, unless a launcher clears up after it.
        is_cleared_up = death.rank is None and error.kind is Kind.PRINTED
        return (error.kind is Kind.UNCAUGHT or is_cleared_up) and not (is_vague and _is_from_collective(error))
    if is_vague and _is_from_collective(error):
        is_network = any(other.known and other.known.cause is Cause.TRANSPORT_STALLED for other in facts.errors)
        return not is_network and not (error.known and facts.timed_out)
    if error.kind is Kind.BACKGROUND and is_vague and (death or facts.nccl):
        # A logger's thread can die unnoticed, and a loader's leaves its rank waiting.
        return _is_of_loader(error)
    return not (error.kind is Kind.MESSAGE and is_vague and death and death.exit.signal)


def _is_better_told_elsewhere(cut_off: LoggedError, death: Death | None, facts: LogFacts) -> bool:
    """A traceback with no last line tells so little that it yields to what may have led to it."""
    if facts.waits_to_join or (death and death.exit.signal not in (None, "SIGABRT")):
        return True
    if facts.doubled and facts.missing and facts.progress.stage == RENDEZVOUS:
        return True
    background = [error for error in facts.errors if error.kind is Kind.BACKGROUND and error.type != CUT_OFF]
    return any(
        _is_of_loader(e) and not (e.was_outlived or e.is_about_peers) and e.rank in (None, cut_off.rank)
        for e in background
    )


def _is_of_loader(error: LoggedError) -> bool:
    return any("/multiprocessing/" in frame.file or "/utils/data/" in frame.file for frame in error.frames)


def _is_from_collective(error: LoggedError) -> bool:
    return "NCCL" in error.message or "DDP expects" in error.message or error.type.startswith("Dist")


def _weakness(error: LoggedError) -> tuple[bool, bool, bool, int]:
    """Errors of equal weakness stay in the log's order."""
    known, is_cut_off = error.known, error.type == CUT_OFF
    is_broken_gpu = known == BROKEN_GPU and error.kind is not Kind.MESSAGE
    has_no_exception = error.kind in (Kind.MESSAGE, Kind.BACKGROUND) or is_cut_off
    is_vague = known.is_symptom or (has_no_exception and _is_any_build(known)) if known else has_no_exception
    return not is_broken_gpu, has_no_exception, is_vague, _CAN_BE_CAUSE.index(error.kind)


def _clue_to(error: LoggedError, facts: LogFacts) -> LoggedError | None:
    """The line elsewhere in the log that tells why the error came: the kernel's, NCCL's or a compiler's."""
    for other in sorted(facts.errors, key=lambda other: _is_any_build(other.known)):
        known = other.known if other.kind in (Kind.MESSAGE, Kind.BACKGROUND) or other.type == "ImportError" else None
        if (error.kind is Kind.MESSAGE and known == error.known) or _says_less(known, error.known):
            continue
        if other is error or not known or not known.explains or not re.search(known.explains, str(error), re.I):
            continue
        is_recent = not other.was_outlived or known.cause is Cause.JIT_BUILD_FAILED
        # A GPU that has run out of memory says so itself, whatever else the log holds.
        if is_recent and "Tried to allocate" not in error.message:
            return other
    return None


def _says_less(clue: Signature | None, own: Signature | None) -> bool:
    return (
        _is_any_build(clue)
        and own is not None
        and own.cause is Cause.JIT_BUILD_FAILED
        and not (_is_any_build(own) or own.is_symptom)
    )


def _is_any_build(known: Signature | None) -> bool:
    """A compiler prints many errors, and the table has the telling ones before its row for any."""
    return known is not None and known.advice == ANY_BUILD_ADVICE


def _apply(clue: LoggedError, known: Signature, verdict: Verdict) -> None:
    verdict.advice = [known.advice]
    if Cause.JIT_BUILD_FAILED in (known.cause, verdict.cause):
        if verdict.cause is not Cause.JIT_BUILD_FAILED:  # that rank was only the first to miss the extension
            verdict.culprit_ranks = [] if clue.rank is None else [clue.rank]
        verdict.cause = Cause.JIT_BUILD_FAILED
        if clue.quote not in verdict.summary:
            verdict.summary += f" ({clue.quote[:_LONGEST_MESSAGE]})"


def _last_error_of(error: LoggedError, facts: LogFacts) -> str:
    """The line after NCCL's "Last error:", which is all that tells its errors apart."""
    own = re.search(r"Last error:\n(.+)", error.message)
    if own:
        return own[1]
    return facts.nccl_last_error if "NCCL" in error.message else ""


def _rank_of(error: LoggedError, death: Death | None, facts: LogFacts) -> int | None:
    if error.rank is not None or death is None or death.exit.signal not in (None, "SIGABRT"):
        return error.rank
    # Where victims' tracebacks have no rank either, the launcher may have seen one of those exit first.
    has_unnamed_victim = any(other.rank is None and other.type and other.is_secondary for other in facts.errors)
    return None if has_unnamed_victim else death.rank


def _explain(first: LoggedError, rank: int | None, causes: list[LoggedError], facts: LogFacts) -> Verdict:
    known, location = first.known, frames.users_line(tuple(first.frames))
    # The rank that notices a mismatch is often its victim.
    if _has_received_garbage(first):
        summary = "The ranks are out of step: one received garbage in place of an object or its size."
        return Verdict(Cause.COLLECTIVE_MISMATCH, [], summary, [_OUT_OF_STEP_ADVICE], location)
    if known and known.cause is Cause.COLLECTIVE_MISMATCH:
        return Verdict(known.cause, [], "The ranks disagreed about a collective.", [known.advice], location)
    is_alone = facts.world_size in (None, 1) and not facts.seen - {0} and not rank
    if first.type == CUT_OFF and not is_alone and not any(death.rank == rank for death in facts.deaths):
        summary = "The log ends inside a traceback, which may be a victim's. Its last line would tell."
        return Verdict(Cause.UNKNOWN, [], summary, ["Explain the whole log.", RERUN_ADVICE], location)
    if known and known.cause is Cause.JIT_LOCK and not first.type:
        summary = "The run stopped at the lock of an extension build."
        return Verdict(known.cause, [] if rank is None else [rank], summary, [known.advice])
    if not first.type:
        who = "The run failed" if rank is None else ranks_do([rank], "failed")
        summary = f"{who}: {first.message.splitlines()[0][:_LONGEST_MESSAGE]}"
        cause, advice = (known.cause, known.advice) if known else (Cause.RANK_EXCEPTION, RERUN_ADVICE)
        return Verdict(cause, [] if rank is None else [rank], summary, [advice])
    ranks = [Rank(rank=UNNAMED if rank is None else rank, failure=first.failure._replace(age_s=1.0))]
    if rank is not None:
        others = {e.rank: e.failure for e in reversed(causes) if e.type and e.rank is not None and e.rank != rank}
        ranks += [Rank(rank=number, failure=failure) for number, failure in others.items()]
    verdict = deaths.explain_exception(ranks)
    if location is None:
        verdict.location = None
    if first.type == CUT_OFF:
        verdict.advice = ["Explain the whole log: the traceback's last line is missing."]
    if known and known.cause is Cause.DATALOADER_STALLED:
        verdict.cause = known.cause
    if first.kind is Kind.BACKGROUND:
        verdict.details.append("It was raised in a side thread or a loader worker, which can leave its rank waiting.")
    return verdict


def _has_received_garbage(error: LoggedError) -> bool:
    """torch sends an object's size before the object. A rank that is out of step reads other data as that size."""
    if not error.frames:
        return "more than 1EB" in error.message
    return any(frame.function in _RECEIVES_SIZES for frame in error.frames) and bool(_GARBAGE.search(str(error)))


def _signal_of(crash: LoggedError) -> str:
    return CRASHES.get(crash.type.lower(), "a fatal signal")


def _advice_on_death(exit: Exit, crash: LoggedError | None, facts: LogFacts) -> list[str]:
    """Advice where a log tells less than a live job does. Otherwise it is empty."""
    if exit.signal == "SIGKILL":
        was_compiler = any(error.known and error.known.advice == BUILD_MEMORY_ADVICE for error in facts.errors)
        if was_compiler or facts.is_building or facts.progress.stage == BUILD:
            return [BUILD_MEMORY_ADVICE]
        guess = "" if exit.out_of_memory else "A SIGKILL with no error before it usually means a lack of host memory. "
        return [guess + HOST_MEMORY_ADVICE]
    if exit.signal == "SIGBUS":
        return [f"SIGBUS usually means that a mapped file could not be read or grow. If so: {SHARED_MEMORY_ADVICE}"]
    is_crash = exit.signal in CRASHES.values() or WINDOWS_CRASH in (exit.signal or "")
    if is_crash and not (crash and crash.frames):
        return [_CRASH_ADVICE]
    if exit.status:
        return ["This log has no traceback of that rank. Read its own output, further up or in its file.", RERUN_ADVICE]
    return []
