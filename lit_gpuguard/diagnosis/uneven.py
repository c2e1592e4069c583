"""Ranks that left a loop while the others had batches to go."""

from __future__ import annotations

from collections import defaultdict

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Loop, Rank
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.words import count, name_ranks, ranks_do

_EVEN_STEPS = "lit_gpuguard.EvenSteps() to the callbacks (threestudio: gpuguard.even_steps=true)"
_ADVICE_IF_STOPPED = (
    f"Add {_EVEN_STEPS}, or set trainer.should_stop on all ranks together: "
    "trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop, all=False)."
)
_ADVICE_IF_SHORT = f"Give every rank the same number of batches, or add {_EVEN_STEPS}, so that all stop with the first."
_ADVICE_IF_EVALUATING = (
    "Give every rank the same number of batches. Or reduce only at the epoch's end, as with on_step=False, "
    f"and add {_EVEN_STEPS}, so that each rank finishes its share."
)
_ADVICE_IF_CUT = (
    "Lightning takes any StopIteration for the end of the data. Catch it on this line, "
    "and for example start that iterator again."
)
_ADVICE_IF_UNSEEDED = (
    "DistributedSampler needs the same dataset on every rank. If it is split or filtered at random, "
    "call seed_everything with one seed for all ranks before you build it."
)


def find_uneven_inputs(ranks: list[Rank]) -> Verdict | None:
    """Explain a deadlock by batch counts, if they do."""
    passes: dict[tuple[str, int], dict[int, Loop]] = defaultdict(dict)
    loops_by_rank = {rank.rank: _as_far_as_its_calls(rank) for rank in ranks}
    for rank in ranks:
        for loop in loops_by_rank[rank.rank]:
            has_begun_another = not loop.ended and loop.stage == "train" and _is_between_batches(rank)
            passes[loop.stage, loop.epoch][rank.rank] = loop._replace(batches=loop.batches + has_begun_another)
    for (stage, epoch), loops in passes.items():
        cut = [rank for rank, loop in loops.items() if loop.cut_at]
        is_anyone_inside = stage == "train" or any(not loop.ended for loop in loops.values())
        if cut and is_anyone_inside and len({(loop.batches, loop.cut_at) for loop in loops.values()}) > 1:
            fewest = min(loops[rank].batches for rank in cut)
            return _verdict(stage, epoch, loops, [rank for rank in cut if loops[rank].batches == fewest])
    # Epochs of different lengths are harmless by themselves, as in a job that is stopped by max_steps.
    if len({(own[-1].stage, own[-1].epoch, own[-1].ended) for own in loops_by_rank.values() if own}) < 2:
        return None
    for (stage, epoch), loops in passes.items():
        # Evaluation may be uneven and healthy. It counts only while a rank is still inside it.
        most = max((loop.batches for loop in loops.values() if stage == "train" or not loop.ended), default=0)
        if short := [rank for rank, loop in loops.items() if loop.ended and loop.batches < most]:
            return _verdict(stage, epoch, loops, short)
    return None


def _as_far_as_its_calls(rank: Rank) -> list[Loop]:
    """Under NCCL the host can leave its last loop while a call that it made in there still waits."""
    waiting = next((call for call in rank.collectives if not call.finished), None)
    if waiting is None or not rank.loops or rank.exit:  # an exited rank's history may be older than its call's end
        return rank.loops
    *earlier, last = rank.loops
    if last.stage == "train":
        is_inside = stacks.is_of_gradients(waiting)
    else:
        hooks = (f"on_{last.stage}_batch_start", f"{last.stage}_step", f"on_{last.stage}_batch_end")
        is_inside = any(frame.function in hooks for frame in waiting.frames)
    return [*earlier, last._replace(ended=last.ended and not is_inside)]


def _is_between_batches(rank: Rank) -> bool:
    """Whether the rank is in the broadcast with which Lightning begins a batch, before any hook has counted it."""
    last = rank.collectives[-1].frames if rank.collectives else ()
    return any(stacks.runs(stack, upstream.BATCH_BROADCAST) for stack in (rank.stack, last))


def _verdict(stage: str, epoch: int, loops: dict[int, Loop], short: list[int]) -> Verdict:
    by_count: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for rank, loop in loops.items():
        by_count[loop.batches, loop.ended].append(rank)
    counts = "; ".join(
        f"{name_ranks(ranks)}: {count(batches, 'batch', 'batches')}{'' if ended else ' so far'}"
        for (batches, ended), ranks in sorted(by_count.items())[:6]
    )
    loop, when = loops[short[0]], f"in epoch {epoch}" if stage == "train" else f"in pass {epoch + 1}"
    advice = _ADVICE_IF_SHORT if stage == "train" else _ADVICE_IF_EVALUATING
    what, details = f"ran out of {stage} batches", []
    lengths = {rank: loop.samples for rank, loop in loops.items() if loop.samples is not None}
    if loop.cut_at:
        what, advice = f"left the {stage} loop by a StopIteration", _ADVICE_IF_CUT
    elif any(loops[rank].stopped for rank in short):
        what, advice = "stopped the loop", _ADVICE_IF_STOPPED
    elif len(set(lengths.values())) > 1:
        by_rank = "; ".join(f"rank {rank}: {samples}" for rank, samples in sorted(lengths.items())[:6])
        advice, details = _ADVICE_IF_UNSEEDED, [f"The ranks' datasets differ in length ({by_rank})."]
    summary = f"{ranks_do(short, what)} before the others, {when} ({counts})."
    return Verdict(Cause.UNEVEN_INPUTS, sorted(short), summary, [advice], loop.cut_at, details)
