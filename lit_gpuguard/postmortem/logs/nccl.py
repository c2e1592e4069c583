"""The lines in which torch says that a collective timed out, in the words of each of its versions."""

from __future__ import annotations

import re

from lit_gpuguard.postmortem.logs.facts import MOST_KEPT, LogFacts, NcclState

# "[Rank 3]", "[PG 1 Rank 3]", "[PG ID 1 PG GUID 5(mesh_tp) Rank 3]", or from torch 2.15 "[rank=3]"
_WHO = re.compile(r"\[(?:PG (?:ID \d+ PG GUID )?(\w+)[^]]*?)?Rank[ =](\d{1,6})\]", re.IGNORECASE)
# A name or a number counts only if something follows it. Half of one would look like a mismatch.
_WORK = re.compile(
    r"(?:operation timeout|timed out).*?Work(?:NCCL)?\((?:SeqNum=(\d{1,18}), )?OpType=(\w+)(\W.*)", re.IGNORECASE
)
_SIZES = re.compile(r"NumelIn=(\d{1,18}), NumelOut=(\d{1,18})\D", re.IGNORECASE)
_COUNTERS = re.compile(
    r"last enqueued (?:NCCL )?work: (-?\d{1,18}),.*last completed (?:NCCL )?work: (-?\d{1,18})", re.I
)
_FAILED_WORK = re.compile(r"(?:Timeout at NCCL work|detected by watchdog at work(?: sequence id)?): (\d{1,18})\D", re.I)
_WITHOUT_A_CALL = re.compile(
    r"Operation timed out after|Aborting process on rank \d+ due to timeout|collective operation timeout"
    r"|Timeout at NCCL work|watchdog (hang|got stuck)|Heartbeat monitor timed out"
    r"|Watchdog caught( collective( operation)?)?$",
    re.IGNORECASE,
)
_GIVES_UP = re.compile(r"detected by watchdog|operations have failed or timed out|avoid data inconsistency", re.I)
_SIGNALLER = re.compile(r"(?:dump|timeout) signal (?:due to a collective timeout )?from +(?:rank (\d{1,6})|this local)")
_ABSENT = (
    re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier"),
    re.compile(r"\[([\d, ]+)\] (?:finished collective #\d+, but )?didn't join collective"),  # TORCH_NCCL_DESYNC_DEBUG
    re.compile(r"ncclUniqueId from \[(0)\] via c10d key-value store by key '0'.*got error: (?:Socket T|wait t)imeout"),
)
_OPERATIONS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "coalesced": "unknown",  # a batch of any calls
}


def read_line(facts: LogFacts, rank: int | None, text: str) -> bool:
    """Note what the line says of a rank's collectives. Return whether it says anything."""
    if facts.ending:  # ranks time out when the job is stopped under them
        return False
    if absent := next(filter(None, (pattern.search(text) for pattern in _ABSENT)), None):
        facts.absent.update((int(number), text) for number in re.findall(r"\d{1,6}", absent[1]))
    who, work, counters = _WHO.search(text), _WORK.search(text), _COUNTERS.search(text)
    has_timed_out = bool(work or _WITHOUT_A_CALL.search(text))
    if who and rank is None:
        rank = int(who[2])
    if len(facts.waiters) < 32 * MOST_KEPT:
        _note_waiters(facts, rank, text)
    if rank is None or not (has_timed_out or counters) or len(facts.nccl) >= 32 * MOST_KEPT:
        return bool(_GIVES_UP.search(text)) and rank is not None
    state = facts.nccl.setdefault(rank, NcclState(text))
    if work:
        _note_work(state, work, text)
    failed = _FAILED_WORK.search(text)
    if failed and not state.seq:
        state.seq = int(failed[1])
    # A rank that only hears of a timeout gives the counters of the default group, whichever it waits in.
    is_about_its_call = bool(work or failed) or not state.has_timed_out
    if who and is_about_its_call:
        state.group, state.rank_in_group = state.group or who[1], int(who[2])
    if counters and is_about_its_call and state.enqueued is None:
        state.enqueued, state.completed = max(int(counters[1]), 0), max(int(counters[2]), 0)
    state.has_timed_out |= has_timed_out
    return True


def rank_in(text: str) -> int | None:
    """The rank that one of torch's C++ messages names as its writer."""
    who = _WHO.search(text)
    return int(who[2]) if who else None


def _note_waiters(facts: LogFacts, rank: int | None, text: str) -> None:
    signaller = _SIGNALLER.search(text)
    if signaller and signaller[1]:
        facts.waiters.add(int(signaller[1]))
    elif rank is not None and (signaller or _GIVES_UP.search(text)):
        facts.waiters.add(rank)


def _note_work(state: NcclState, work: re.Match[str], text: str) -> None:
    seq = int(work[1] or 0)
    if state.op != "unknown" and seq >= state.seq:
        return  # the calls that were queued behind the first time out too
    if not state.has_timed_out:  # what it had said so far was of the default group
        state.group = state.enqueued = state.completed = None
    name = re.sub(r"^_|_(base|coalesced|into_tensor_coalesced|tensor_coalesced)$", "", work[2].lower())
    state.seq, state.op, state.quote = seq, _OPERATIONS.get(name, name), text
    sizes = _SIZES.search(work[3])
    # The ranks' parts of a gather or scatter may differ, so it is the whole that must match.
    if sizes and state.op in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"):
        state.elements = max(int(sizes[1]), int(sizes[2]))
