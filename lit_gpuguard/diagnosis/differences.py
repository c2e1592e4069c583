"""What deadlocked ranks did differently, as the user would say it.

Lightning defers many collectives, and DDP issues its own, so the calls in which ranks wait often have no line of the
user's. Each rule here looks for one difference in the ranks' ``TrainingRecord``. Where none finds any, the verdict
from the calls alone stands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import departures, stacks
from lit_gpuguard.diagnosis.evidence import Collective, Evidence, Frame, LoggedKey, Rank, Stack
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.wait_graph import PendingCollective
from lit_gpuguard.diagnosis.words import name_ranks, name_some, ranks_do

FIND_UNUSED = "Use SafeDDP(find_unused_parameters=True) (threestudio: gpuguard.find_unused_parameters=true)."
_SKIP_BATCH = (
    "The loss must depend on the parameters on every rank. To skip a batch on one rank, use the loss "
    "`sum(p.sum() for p in model.parameters()) * 0`."
)
_LOG_EVERYWHERE = (
    "A value with sync_dist=True is reduced over all ranks, so every rank must log the same keys. "
    "Log this one on every rank, or drop sync_dist=True for it."
)
UPDATE_EVERYWHERE = "Update the metric on every rank. A rank that has no data for it can pass empty tensors."
_CALLS_SINCE_METRIC = 8


class _Waiter(NamedTuple):
    """A rank, and the call at which it parts from the others."""

    rank: Rank
    call: Collective | None

    @property
    def frames(self) -> Stack:
        return self.call.frames if self.call and self.call.frames else _stack_of(self.rank)

    @property
    def reduces_gradients(self) -> bool:
        return self.call is not None and stacks.is_of_gradients(self.call)


class _Difference(NamedTuple):
    culprits: list[int]
    summary: str
    advice: str
    location: Frame | None = None


def refine(verdict: Verdict, evidence: Evidence, conflict: PendingCollective | None) -> Verdict:
    """Put a verdict on a deadlock into the user's terms, where the evidence allows."""
    calls = conflict.calls if conflict else {}
    waiters = [
        _Waiter(rank, calls.get(rank.rank) or next(iter(evidence.unfinished_calls(rank)), None))
        for rank in evidence.ranks
        if rank.pid and rank.reachable
    ]
    difference = _extra_trainer_call(waiters) or _list_of_other_length(waiters)
    # A rank that stands in a stray call of the user's has merely not come as far as the others.
    if difference is None and not _has_stray_call(waiters):
        rules = (_no_gradients, _unused_parameters, _unsynced_monitor, _extra_key, _unused_metric)
        difference = next(filter(None, (rule(waiters) for rule in rules)), None)
    difference = difference or _early_progress_bar(waiters)
    if difference is None:
        return verdict
    culprits, summary, advice, location = difference
    return replace(
        verdict,
        cause=Cause.COLLECTIVE_MISMATCH,
        culprit_ranks=sorted(culprits),
        summary=summary,
        advice=[advice],
        location=location,
    )


def describe_unused_parameters(ranks: Iterable[Rank]) -> str | None:
    """A sentence on the parameters that the first of these ranks left without a gradient."""
    lacking = {rank.rank: rank.record.unused_parameters for rank in ranks if rank.record.unused_parameters}
    if not lacking:
        return None
    names = lacking[min(lacking)]
    return f"{name_some(names)} got no gradient on {name_ranks(n for n, own in lacking.items() if own == names)}."


def describe_unused_metrics(computing: list[Rank], everyone: list[Rank]) -> tuple[list[int], str] | None:
    """The ranks that compute a metric which they alone never updated, and a sentence on it.

    Any other rank may be past the metric, and have reset it.
    """
    unused_by_all = set.intersection(*(set(rank.record.unused_metrics) for rank in everyone))
    lacking = {rank.rank: sorted(set(rank.record.unused_metrics) - unused_by_all) for rank in computing}
    culprits = [rank for rank, names in lacking.items() if names]
    return _never_updated(culprits, lacking[culprits[0]]) if culprits else None


def _extra_trainer_call(waiters: list[_Waiter]) -> _Difference | None:
    """Some ranks are in a Trainer call, while the others have left their script or wait in another call."""
    calls = {w.rank.rank: call for w in waiters if (call := stacks.trainer_call(_stack_of(w.rank)))}
    most = max((waiter.rank.trainer_call for waiter in waiters), default=0)
    ahead = [w.rank.rank for w in waiters if w.rank.trainer_call == most and w.rank.rank in calls]
    rest = [waiter for waiter in waiters if waiter.rank.rank not in ahead]
    if not ahead or not rest:
        return None
    name, line = calls[ahead[0]]
    for waiter in rest:
        rank = waiter.rank
        is_in_another = rank.rank in calls and rank.trainer_call == most
        has_left = rank.trainer_call < most and departures.has_left(rank) and not departures.has_failed(rank)
        has_passed = rank.trainer_call < most and not rank.in_trainer_call and waiter.call is not None
        if not (is_in_another or has_left or has_passed):
            return None
    summary = f"{ranks_do(ahead, 'called')} trainer.{name}, and {name_ranks(w.rank.rank for w in rest)} did not."
    return _Difference(ahead, summary, f"trainer.{name} communicates, so call it on every rank.", line)


def _no_gradients(waiters: list[_Waiter]) -> _Difference | None:
    reducing = [waiter.rank for waiter in waiters if waiter.reduces_gradients]
    if not reducing:
        return None
    by_step: dict[int, list[int]] = defaultdict(list)
    fewest = min((waiter.rank.record.steps_without_gradients for waiter in waiters), key=len)
    for waiter in waiters:
        own = waiter.rank.record.steps_without_gradients
        for step in set(own) - set(fewest):
            by_step[step].append(waiter.rank.rank)
    if not by_step:
        return None
    step = min(by_step)
    return _Difference(by_step[step], f"{ranks_do(by_step[step], 'reduced')} no gradients in step {step}.", _SKIP_BATCH)


def _unused_parameters(waiters: list[_Waiter]) -> _Difference | None:
    lacking = [w.rank for w in waiters if w.rank.record.unused_parameters and not w.reduces_gradients]
    summary = describe_unused_parameters(lacking)
    if summary is None or not any(waiter.reduces_gradients for waiter in waiters):
        return None
    return _Difference([rank.rank for rank in lacking], summary, FIND_UNUSED)


def _unsynced_monitor(waiters: list[_Waiter]) -> _Difference | None:
    """A callback that communicates has taken another branch on each rank. No rank is more wrong than another."""
    callers = {stacks.public_caller(call.frames) for waiter in waiters for call in _latest_calls(waiter)}
    for waiter in waiters:
        for key in waiter.rank.record.logged:
            if key.monitored_by in callers and not key.is_synced:
                summary = f"{key.monitored_by} decides by `{key.name}`, which differs between the ranks."
                advice = f"Log `{key.name}` on every rank with sync_dist=True, and without rank_zero_only."
                return _Difference([], summary, advice, key.frame)
    return None


def _extra_key(waiters: list[_Waiter]) -> _Difference | None:
    everyone = {waiter.rank.rank for waiter in waiters}
    keys: dict[tuple[str, str], LoggedKey] = {}
    counts: dict[tuple[str, str], dict[int, int]] = defaultdict(lambda: dict.fromkeys(everyone, 0))
    for waiter in waiters:
        for key in waiter.rank.record.logged:
            if key.is_synced:
                keys[key.hook, key.name] = key
                counts[key.hook, key.name][waiter.rank.rank] = key.reductions
    # Under NCCL a rank may be a step ahead, so a key that is reduced in each step tells only if a rank never had it.
    telling = {
        name: by_rank
        for name, by_rank in counts.items()
        if len(set(by_rank.values())) > 1 and (keys[name].is_deferred or not min(by_rank.values()))
    }
    totals = {rank: sum(by_rank[rank] for by_rank in telling.values()) for rank in everyone}
    loggers = {rank for rank, total in totals.items() if total > min(totals.values())}
    if not loggers:
        return None  # different keys in equal numbers are mixed up, and hang nothing
    rest = everyone - loggers
    extra = [keys[name] for name, by_rank in telling.items() if by_rank[min(loggers)] > by_rank[min(rest)]]
    logged_in = max(waiter.rank.step or 0 for waiter in waiters if waiter.rank.rank in loggers)
    if extra[0].is_deferred and any(w.reduces_gradients and (w.rank.step or 0) <= logged_in for w in waiters):
        return None  # that rank has not come to the end of its epoch yet
    names, line = name_some([key.name for key in extra]), extra[0].frame
    where = f" at {line.file}:{line.line}" if line else ""
    if len(rest) < len(loggers):
        summary = f"{ranks_do(rest, 'did not log')} {names}, which {name_ranks(loggers)} logged{where}."
        return _Difference(sorted(rest), summary, _LOG_EVERYWHERE, line)
    summary = f"{ranks_do(loggers, 'logged')} {names}{where}, and {name_ranks(rest)} did not."
    rank_check = next((w.call.rank_check for w in waiters if w.rank.rank in loggers and w.call), "")
    advice = _LOG_EVERYWHERE
    if rank_check:
        advice = f"sync_dist=True must run on every rank. Move the call out of the rank check `{rank_check}`."
    return _Difference(sorted(loggers), summary, advice, line)


def _list_of_other_length(waiters: list[_Waiter]) -> _Difference | None:
    """All ranks have begun to gather a metric, and those with the shorter list have gone on to their next call."""
    gathering = [waiter for waiter in waiters if stacks.runs(waiter.frames, upstream.METRIC_SYNC)]
    if not gathering or not (names := gathering[0].rank.record.listed_metrics):
        return None
    line = stacks.user_frame(gathering[0].frames)
    for waiter in waiters:
        latest = waiter.rank.collectives[-_CALLS_SINCE_METRIC:]
        if not any(stacks.runs(c.frames, upstream.METRIC_SYNC) and stacks.user_frame(c.frames) == line for c in latest):
            return None
    named = [name for name in names if line and f".{name.rpartition('.')[0]}." in line.code] or list(names)
    summary = (
        f"The metric's list {name_some(named)} differs in length between the ranks, and is gathered entry by entry."
    )
    return _Difference(
        [], summary, 'Give that state dist_reduce_fx="cat" in add_state, so that it is gathered at once.', line
    )


def _unused_metric(waiters: list[_Waiter]) -> _Difference | None:
    gathering = [w for w in waiters if stacks.runs(w.frames, upstream.METRIC_SYNC)]
    if not gathering:
        return None
    line = stacks.user_frame(gathering[0].frames)
    found = describe_unused_metrics([waiter.rank for waiter in gathering], [waiter.rank for waiter in waiters])
    found = found or _unused_metric_on_line(gathering, line)
    return _Difference(*found, UPDATE_EVERYWHERE, line) if found else None


def _unused_metric_on_line(gathering: list[_Waiter], line: Frame | None) -> tuple[list[int], str] | None:
    """On gloo a rank can finish a call that fails for its peer, and reset the metric. Then only the line names it."""
    inside = [waiter.rank for waiter in gathering if stacks.runs(_stack_of(waiter.rank), upstream.METRIC_SYNC)]
    if line is None or len(inside) in (0, len(gathering)):
        return None
    unused = set.intersection(*(set(rank.record.unused_metrics) for rank in inside))
    names = [name for name in sorted(unused) if f"self.{name}.compute(" in line.code]
    return _never_updated([rank.rank for rank in inside], names) if names else None


def _never_updated(culprits: list[int], names: list[str]) -> tuple[list[int], str]:
    return culprits, f"{ranks_do(culprits, 'never updated')} {name_some(names)}, and the other ranks did."


def _early_progress_bar(waiters: list[_Waiter]) -> _Difference | None:
    """Only rank 0 has a progress bar, and it reduces the values that it shows before ``on_train_epoch_end`` runs."""
    for waiter in waiters:
        if stacks.in_progress_bar(waiter.frames) and stacks.runs(waiter.frames, upstream.LOG_COMPUTE):
            record = waiter.rank.record
            key = next((key for key in record.logged if key.name == record.last_reduced), None)
            if key is not None:
                summary = f"Rank {waiter.rank.rank}'s progress bar reduced `{key.name}` before the other ranks did."
                advice = f"Log `{key.name}` with on_epoch=False or with sync_dist=False."
                return _Difference([waiter.rank.rank], summary, advice, key.frame)
    return None


def _has_stray_call(waiters: list[_Waiter]) -> bool:
    """Whether a rank waits in a call of the user's that some other rank has never made. ``self.log`` has its rule."""
    call_stacks = {waiter.call.frames for waiter in waiters if waiter.call}
    lines = {
        stacks.user_frame(frames)
        for frames in call_stacks
        if stacks.is_users_call(frames) and not stacks.runs(stacks.library_frames(frames), upstream.LOG_UPDATE)
    }
    return not all(_has_called_from(line, waiter.rank) for line in lines for waiter in waiters)


def _has_called_from(line: Frame | None, rank: Rank) -> bool:
    return any(stacks.user_frame(call.frames) == line for call in reversed(rank.collectives))


def _latest_calls(waiter: _Waiter) -> list[Collective]:
    """Ranks that are out of step can still pair a call or two before they hang."""
    return [*filter(None, [waiter.call]), *waiter.rank.collectives[-2:]]


def _stack_of(rank: Rank) -> Stack:
    return rank.failure.frames if rank.failure and departures.has_secondary_error(rank) else rank.stack
