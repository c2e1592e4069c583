"""Verdicts, notices and dumps as text. Ranks in the same place share a row, so that any job fits one screen."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from lit_gpuguard.checks.measurements import SilentFault
from lit_gpuguard.diagnosis import departures, stacks, stalls
from lit_gpuguard.diagnosis.evidence import Evidence, Frame, Process, Rank, Stack
from lit_gpuguard.diagnosis.verdict import Cause, Outcome, RenderedVerdict
from lit_gpuguard.diagnosis.wait_graph import WaitGraph
from lit_gpuguard.diagnosis.words import count, duration, name_ranks, place, ranks_do
from lit_gpuguard.report.model import KeptWork, Report, state_of
from lit_gpuguard.system import secrets

TITLES = {
    Cause.RANK_STALLED: "stall",
    Cause.DATALOADER_STALLED: "stalled loader",
    Cause.RANK_STOPPED: "stopped rank",
    Cause.RANK_KILLED: "killed rank",
    Cause.RANK_EXITED: "early exit",
    Cause.RANK_EXCEPTION: "exception",
    Cause.COLLECTIVE_MISMATCH: "deadlock",
    Cause.UNEVEN_INPUTS: "uneven inputs",
    Cause.RENDEZVOUS_INCOMPLETE: "incomplete rendezvous",
    Cause.TRANSPORT_STALLED: "stalled transport",
    Cause.NODE_UNREACHABLE: "unreachable node",
    Cause.JIT_LOCK: "build lock",
    Cause.JIT_BUILD_FAILED: "failed build",
    Cause.NON_FINITE: "not finite",
    Cause.UNKNOWN: "cause unknown",
}
FIX_LABEL, CAUSE_LABEL, BLAME_LABEL, NOTHING_ENDED = "Fix: ", "Cause: ", "Culprit: ", "Nothing was ended."
_MOST_ROWS = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Row(NamedTuple):
    ranks: list[int]
    what: str
    code: str = ""


def render(report: Report) -> str:
    verdict = report.verdict
    limit = f" Limit reached: {report.reason}." if report.reason else ""
    when = f" Time: {time_of_day(report.time)}." if report.time else ""
    line = f" at {place(verdict.location)}" if verdict.location else ""
    blame = f" {BLAME_LABEL}{name_ranks(verdict.culprit_ranks)}{line}." if verdict.culprit_ranks else ""
    blocks = [
        [f"gpuguard: {TITLES[verdict.cause]}. {verdict.summary}"],
        _table(verdict_rows(report)),
        [f"  {line}" for line in verdict.details],
        [f"  | {line}" for line in report.quotes],
        [
            *(_wrap(FIX_LABEL + advice) for advice in verdict.advice),
            *render_work(report.work).splitlines(),
            f"  {CAUSE_LABEL}{verdict.cause.value}.{blame}{limit}{when}",
        ],
    ]
    return harmless("\n\n".join("\n".join(block) for block in blocks if block) + "\n")


def render_work(work: KeptWork | None) -> str:
    """The lines on what is left of the training."""
    if work is None:
        return ""
    lost = f"{count(work.steps_lost, 'step')} lost"
    lines = [f"The rescue could not be written: {work.problem}."] if work.problem else []
    if work.path:
        label = "Rescued" if work.is_rescue else "Last checkpoint"
        lost += ", still being written" if work.is_queued else ""
        lines += [f"{label}: {work.path} (step {work.step}, {lost})", f"Resume: {work.resume}"]
    elif work.steps_lost:
        lines.append(f"Last checkpoint: none ({lost})")
    return harmless("".join(f"  {line}\n" for line in lines))


def render_warning(fault: SilentFault, time: str) -> str:
    heading = f"gpuguard: warning at {time_of_day(time)}: {fault.kind}. {fault.summary}"
    lines = [heading, *(f"  {line}" for line in fault.details), _wrap(FIX_LABEL + fault.advice)]
    return harmless("\n".join(lines) + "\n")


def time_of_day(time: str) -> str:
    """A time in ISO 8601, as people read it."""
    return time[:19].replace("T", " ")


def render_outcome(verdict: RenderedVerdict, outcome: Outcome, ranks: int, workers: int, departed: str = "") -> str:
    """The verdict as it is printed, with a last line on what became of this node's processes."""
    processes = _count_processes(ranks, workers)
    sentences = {
        Outcome.NOTHING_ENDED: f"{NOTHING_ENDED} ",
        Outcome.ENDED_ITSELF: "",
        Outcome.ENDED: f"Ended {processes}. ",
    }
    return f"\n{verdict.text}  {sentences[outcome]}{_name_departed(departed)}{verdict.saved}\n"


def render_brief(verdict: RenderedVerdict) -> str:
    heading = verdict.text.partition("\n")[0].removeprefix("gpuguard: ").rstrip(".")
    return f"{heading}. {verdict.saved}"


def render_ending(ranks: int, workers: int, reason: str, departed: str) -> str:
    """What is printed where processes are ended with no verdict."""
    return (
        f"\ngpuguard: ending {_count_processes(ranks, workers)}: {reason}. {_name_departed(departed)}".rstrip() + "\n"
    )


def render_notice(evidence: Evidence, standstill_s: float, time: str) -> str:
    awaited = WaitGraph(evidence).roots()
    what = f"{ranks_do(awaited, 'has', 'have')} kept the others waiting" if awaited else "No progress"
    lines = [f"gpuguard: notice at {time_of_day(time)}. {what} for {duration(standstill_s)}."]
    lines += _table(rank_rows(evidence.ranks, awaited))
    suspects = [rank for rank in evidence.living if rank.rank in awaited or not awaited]
    if starved := next((rank for rank in suspects if stacks.waits_for_loader(rank.stack)), None):
        loader = stalls.explain_loader(starved, [starved.rank])
        lines += [f"  Rank {starved.rank}: {line}" for line in loader.details]
        lines += [f"    {loader.location.code}"] if loader.location else []
        lines += [_wrap(FIX_LABEL + advice) for advice in loader.advice]
    elif waiter := next((rank for rank in suspects if any(each.lock for each in (rank, *rank.children))), None):
        lines += [f"  {line}" for line in stalls.describe_waits(waiter)]
        lines += [_wrap(FIX_LABEL + advice) for advice in filter(None, [stalls.advise_on_leftover(waiter)])]
    return harmless("\n".join(lines) + "\n")


def render_dump(rank: Rank, folds: bool = False) -> str:
    """``folds`` puts one line in the place of each run of library frames."""
    step = f", step {rank.step}" if rank.step is not None else ""
    lines = [f"Rank {rank.rank}, pid {rank.pid} on {rank.host}: {state_of(rank)}{step}", *_process_lines(rank, folds)]
    for child in rank.children:
        lines += ["", f"Child process {child.pid}: {child.name}"]
        lines += [f"  {line}" for line in _process_lines(child, folds)]
    if rank.collectives:
        lines += ["", "Latest collectives"]
    for call in rank.collectives[-12:]:
        site = stacks.user_frame(call.frames)
        facts = (call.op, call.shape, "" if call.finished else "(unfinished)", f"at {place(site)}" if site else "")
        lines.append(f"  group {call.group}, call {call.seq}: {' '.join(filter(None, facts))}")
    return harmless("\n".join(line.rstrip() for line in lines) + "\n")


def verdict_rows(report: Report) -> list[Row]:
    """The table of a verdict. It begins with the line to blame, which is not always where the culprits stand now."""
    verdict = report.verdict
    rows = rank_rows(report.evidence.ranks, verdict.culprit_ranks)
    location = verdict.location
    if location and not any(row.what.startswith(place(location)) for row in rows):
        rows.insert(0, Row(verdict.culprit_ranks, place(location), location.code))
    return rows


def rank_rows(ranks: Iterable[Rank], foremost: Iterable[int] = ()) -> list[Row]:
    first = set(foremost)
    alike: dict[tuple[bool, str, str, str], list[Rank]] = defaultdict(list)
    for rank in ranks:
        where, frame = _whereabouts(rank)
        alike[rank.rank not in first, where, frame.code if frame else "", _condition(rank)].append(rank)
    rows = []
    for (_, where, code, condition), group in sorted(alike.items(), key=lambda item: item[0][0]):
        step = _name_steps(group)
        seconds = max({"waiting": rank.waiting_s, "idle": rank.idle_s}.get(condition, 0.0) for rank in group)
        condition += f" for {duration(seconds)}" if seconds >= 0.1 else ""
        if what := ", ".join(filter(None, (where, step, condition))):
            rows.append(Row([rank.rank for rank in group], what, code))
    return rows


def stack_lines(stack: Stack) -> list[str]:
    """A stack as lines of text, innermost last as in a traceback."""
    return [line for frame in reversed(stack) for line in (f"  {place(frame)}", f"    {frame.code}") if line.strip()]


def harmless(text: str) -> str:
    """Strip secrets, and what could steer the terminal or fail to encode. The text may come from a program or a log."""
    return secrets.redact(_CONTROL.sub("", text)).encode(errors="backslashreplace").decode()


def _count_processes(ranks: int, workers: int) -> str:
    counts = [count(number, noun) for number, noun in ((ranks, "rank"), (workers, "worker")) if number]
    return " and ".join(counts) or count(0, "rank")


def _name_departed(departed: str) -> str:
    return harmless(f"Left running: {departed}. ") if departed else ""


def _name_steps(ranks: list[Rank]) -> str:
    steps = sorted({rank.step for rank in ranks if rank.step is not None})
    if len(steps) > 1:
        return f"steps {steps[0]}-{steps[-1]}"
    return f"step {steps[0]}" if steps else ""


def _whereabouts(rank: Rank) -> tuple[str, Frame | None]:
    has_stayed = not (departures.is_going(rank) or departures.is_past_failure(rank))
    stack = rank.failure.frames if rank.failure and not (has_stayed and rank.stack) else rank.stack
    frame, activity = stacks.user_frame(stack), stacks.activity(stack)
    if frame and (stacks.is_users_call(stack) or not (activity or rank.hook)):
        return place(frame), frame
    unfinished = next((call for call in rank.collectives if not call.finished), None)
    if unfinished and not activity and not stack:
        return f"in {unfinished.op}" + (f" of group {unfinished.group}" if unfinished.peer is None else ""), None
    return activity or (f"in {rank.hook}" if rank.hook and (rank.in_trainer_call or rank.failure) else ""), None


def _condition(rank: Rank) -> str:
    state = state_of(rank)
    if state == "raised" and rank.failure:
        return "lost contact with a peer" if departures.has_secondary_error(rank) else f"raised {rank.failure.type}"
    if state == "killed" and rank.exit:
        return f"killed by {rank.exit.signal}"
    if state == "exited" and rank.exit and rank.exit.status is not None:
        return f"exited with status {rank.exit.status}"
    if state == "unknown":
        return "" if rank.joined else "not seen"
    return f"{state} ({rank.pause})" if rank.pause else state


def _table(rows: list[Row]) -> list[str]:
    names = [name_ranks(row.ranks) if row.ranks else "at" for row in rows[:_MOST_ROWS]]
    width = max(map(len, names), default=0)
    lines = []
    for name, row in zip(names, rows):
        lines.append(f"  {name:<{width}}  {row.what}")
        if row.code:
            lines.append(f"  {'':<{width}}    {row.code}")
    if hidden := rows[_MOST_ROWS:]:
        lines.append(f"  {name_ranks(rank for row in hidden for rank in row.ranks)}: elsewhere")
    return lines


def _wrap(text: str) -> str:
    return textwrap.fill(
        secrets.redact(text),
        116,
        initial_indent=" " * 2,
        subsequent_indent=" " * 7,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _folded_stack_lines(stack: Stack) -> list[str]:
    """The innermost frame stays, since it shows what the thread waits for."""
    lines = []
    for is_users, group in itertools.groupby(reversed(stack[1:]), lambda frame: stacks.is_user_file(frame.file)):
        frames = tuple(group)
        lines += stack_lines(frames[::-1]) if is_users else [f"  ... {count(len(frames), 'library frame')}"]
    return lines + stack_lines(stack[:1])


def _process_lines(process: Process, folds: bool) -> list[str]:
    lines, show = [], _folded_stack_lines if folds else stack_lines
    if process.lock:
        lines.append(f"Waits for the lock {process.lock.path}, held by process {process.lock.holder_pid or 'unknown'}")
    if process.failure:
        lines += ["", "Exception", *show(process.failure.frames), str(process.failure)]
    for thread in process.threads:
        lines += ["", f"Thread {thread.name}", *show(thread.frames)]
    return lines
