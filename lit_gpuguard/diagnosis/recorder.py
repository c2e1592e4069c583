"""Entries of torch's flight recorder as evidence, whether they come from a live rank or from a dump."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Frame, Group

Entry = Mapping[str, Any]
KEPT_PER_GROUP = 64
GLOO_HALF = "/gloo"
"""A group with both backends numbers each one's calls apart, so it counts as two."""

NCCL2_BACKENDS = ("nccl2", "nccl-lazy")
"""NCCL's backends from torch 2.15. Each has a recorder of its own."""
TYPE_NAMES = {"uint8": "byte", "int8": "char", "int16": "short", "int32": "int", "int64": "long", "float16": "half"}
TYPE_NAMES |= {"float32": "float", "float64": "double"}
"""From Python's names of types to the recorder's."""

_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_SPELLINGS = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "_all_gather_base": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "coalesced": "unknown",
    "ALLGATHER_coalesced": "unknown",
    "REDUCE_SCATTER_coalesced": "unknown",
}
_SAME_SIZE = ("all_reduce", "broadcast", "reduce")
# The ranks' parts may differ in size under NCCL, so it is the whole that must match. The recorder has it here:
_WHOLE = {"all_gather": "output_sizes", "reduce_scatter": "input_sizes"}
_BYTES = {"Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8}
_BYTES |= {"Double": 8, "ComplexFloat": 8, "ComplexDouble": 16}


def read(
    entries: Sequence[Entry],
    groups: Mapping[str, Group],
    counters: Mapping[str, int],
    now_ns: int,
    keep: int,
    is_live: bool = True,
) -> tuple[list[Collective], dict[str, int]]:
    """One rank's unfinished calls and the last ``keep`` of each group, and how many it has issued in each group."""
    is_finished = is_retired if is_live else _has_completed
    by_group: dict[str, list[Entry]] = defaultdict(list)
    for entry in _with_batches_resolved(entries):
        name = group_of(entry)
        own = by_group[name + GLOO_HALF if backend_of(entry) == "gloo" and name + GLOO_HALF in groups else name]
        if own and seq_of(entry) < seq_of(own[-1]):  # a group that is made again has the same name, and counts anew
            own.clear()
        own.append(entry)
    for name, own in by_group.items():
        if own and backend_of(own[-1]) == "gloo" and seq_of(own[-1]) > counters.get(name, math.inf):
            own.clear()  # it has been made again, and has issued nothing yet
    on_gloo = [entry for entry in entries if backend_of(entry) == "gloo"]
    issued = {name: seq_of(by_group[name][-1]) if by_group[name] else counters.get(name, 0) for name in groups}
    # gloo counts sends and receives without recording them, so that healthy ranks number one call differently.
    counted = sum(issued[name] for name, group in groups.items() if group.backend == "gloo")
    is_skewed = bool(on_gloo) and counted != on_gloo[-1].get("record_id", counted - 1) + 1
    found = []
    for name, group in groups.items():
        own = by_group[name]
        numbers = list(map(seq_of, own))
        if group.backend == "nccl" and _counts_batches(own):
            numbers = _without_batches(own, has_start=entries[0].get("record_id") == 0)
            issued[name] = numbers[-1]
        elif group.backend == "gloo" and is_skewed:
            # Recounting needs the record from its start. Without that, only the unfinished call is known.
            numbers = list(range(1, len(own) + 1)) if on_gloo[0]["record_id"] == 0 else [UNNUMBERED] * len(own)
            issued[name] = max(numbers, default=0)
        # NCCL runs a group's collectives in turn. One that a later one has passed was refused, and is never retired.
        retired = [seq_of(entry) for entry in own if is_retired(entry) and not _is_transfer(entry)]
        passed_below = max(retired, default=0) if is_live and group.backend == "nccl" else 0
        for index, entry in enumerate(own):
            is_over = is_finished(entry) or (seq_of(entry) < passed_below and not _is_transfer(entry))
            is_wanted = index >= len(own) - keep or not is_over
            if is_wanted and (call := _to_collective(entry, numbers[index], group.members, now_ns)):
                call = call._replace(finished=is_over)
                found.append((entry.get("time_created_ns") or 0, entry.get("record_id", 0), call._replace(group=name)))
    return [call for *_, call in sorted(found, key=lambda item: item[:2])], issued


def drop_old(calls: Sequence[Collective], keep: int) -> list[Collective]:
    """Keep the unfinished calls, and the last ``keep`` finished ones of each group."""
    seen: Counter[str] = Counter()
    kept = []
    for call in reversed(calls):
        seen[call.group] += call.finished
        if not call.finished or seen[call.group] <= keep:
            kept.append(call)
    return kept[::-1]


def has_unfinished_transfer(entries: Sequence[Entry]) -> bool:
    return any(_is_transfer(entry) and not is_retired(entry) for entry in _with_batches_resolved(entries))


def group_of(entry: Entry) -> str:
    named = entry.get("process_group")
    return str(named[0] if named else entry["pg_id"])


def backend_of(entry: Entry) -> str:
    return "gloo" if entry.get("profiling_name", "").startswith("gloo") else "nccl"


def _is_transfer(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _TRANSFER.search(entry.get("profiling_name", "")))


def seq_of(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def is_retired(entry: Entry) -> bool:
    """Whether the call is over. NCCL's watchdog notes that up to a second late.

    The entry's "state" cannot be trusted: gloo never changes it, and through torch 2.14 a dump marks a call as
    completed for good if it finds it still connecting.
    """
    return bool(entry.get("retired"))


def _has_completed(entry: Entry) -> bool:
    """Whether a dump's call is over.

    In a dump that torch wrote at a timeout, the watchdog may have stopped retiring long before.
    """
    return is_retired(entry) or entry.get("state") == "completed"


def _name_of(entry: Entry) -> str:
    return entry.get("profiling_name", "").partition(":")[2] or "unknown"


def _with_batches_resolved(entries: Sequence[Entry]) -> list[Entry]:
    """Give each send and receive of a batch the batch's state.

    Through torch 2.14 the calls of a batch are never retired. Only the entry that closes the batch has a state.
    """
    resolved: list[Entry] = []
    for entry in entries:
        if _name_of(entry).endswith("coalesced") and not entry.get("input_sizes"):
            batch = []
            while resolved and _is_in_batch(resolved[-1], entry):
                batch.append(resolved.pop())
            state = {"retired": entry.get("retired"), "state": entry.get("state"), "in_batch": True}
            if transfers := [{**call, **state} for call in reversed(batch) if _is_transfer(call)]:
                resolved += transfers
                continue
        resolved.append(entry)
    return resolved


def _is_in_batch(entry: Entry, closing: Entry) -> bool:
    def place(entry: Entry) -> object:
        return group_of(entry), seq_of(entry), entry.get("p2p_seq_id")

    is_part = _is_transfer(entry) or _name_of(entry).endswith("_oop")
    return is_part and not entry.get("in_batch") and not is_retired(entry) and place(entry) == place(closing)


def _counts_batches(own: list[Entry]) -> bool:
    """Whether batches have skewed the numbers.

    torch 2.4 and 2.5 advance the number of collectives at each batch of sends and receives.
    """
    return any(later.get("in_batch") and seq_of(later) > seq_of(entry) for entry, later in zip(own, own[1:]))


def _without_batches(own: list[Entry], has_start: bool) -> list[int]:
    """The numbers that the group's collectives have on ranks with no batches. That needs the record from its start."""
    numbers, skipped, last = [], 0, 0
    for entry in own:
        skipped += seq_of(entry) - last if entry.get("in_batch") else 0
        last = seq_of(entry)
        numbers.append(last - skipped if has_start else UNNUMBERED)
    return numbers


def _to_collective(entry: Entry, seq: int, members: Sequence[int], now_ns: int) -> Collective | None:
    """Convert one entry. ``None`` for a receive from any rank, which waits for no one in particular."""
    name, is_nccl = _name_of(entry), backend_of(entry) == "nccl"
    call = Collective(
        group=group_of(entry),
        seq=seq,
        op=_SPELLINGS.get(name, name),
        frames=tuple(Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames") or ()),
        age_s=max(0.0, (now_ns - int(entry.get("time_created_ns") or now_ns)) / 1e9),
        started=entry.get("state") == "started",
        # On GPUs the backward pass runs on autograd's own threads.
        by_ddp=is_nccl and name == "all_reduce" and entry.get("frames") == [],
    )
    if _is_transfer(entry):
        match = _TRANSFER.match(name)
        if match is None or int(match[3]) >= len(members):
            return None
        return call._replace(seq=UNNUMBERED, op=match[1], peer=members[int(match[3])])
    sizes, types = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    if not types or (call.op == "barrier" and not is_nccl):
        return call
    elements = None
    if is_nccl and call.op in _WHOLE and members and (len(sizes) == 1 or "coalesced" not in name):
        elements = sum(map(_count_elements, entry.get(_WHOLE[call.op]) or ())) // len(members) or None
    elif len(sizes) == 1 and (name in _SAME_SIZE or call.op == "barrier" or (call.op in _WHOLE and not is_nccl)):
        elements = _count_elements(sizes[0])
    size_bytes = elements * _BYTES[types[0]] if elements is not None and types[0] in _BYTES else None
    has_shape = len(sizes) == 1 and call.op != "barrier"
    return call._replace(size_bytes=size_bytes, shape=f"{str(types[0]).lower()}{list(sizes[0])}" if has_shape else "")


def _count_elements(shape: Sequence[int]) -> int:
    return math.prod(map(int, shape))
