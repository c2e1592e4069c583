"""Entries of torch's flight recorder as evidence, whether they come from a live rank or from a dump."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Frame, Group

Entry = Mapping[str, Any]
KEPT_PER_GROUP = 64
GLOO_HALF = "/gloo"
"""A group with both backends numbers each one's calls apart, so it counts as two."""

_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_SPELLINGS = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "_all_gather_base": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "coalesced": "unknown",
}
# NCCL's all_gather also takes tensors of different sizes.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "_reduce_scatter_base", "_all_gather_base")
_BYTES = {"Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8}
_BYTES |= {"Double": 8, "ComplexFloat": 8, "ComplexDouble": 16}


def read(
    entries: Sequence[Entry], groups: Mapping[str, Group], counters: Mapping[str, int], now_ns: int, keep: int
) -> tuple[list[Collective], dict[str, int]]:
    """One rank's unfinished calls and the last ``keep`` of each group, and how many it has issued in each group."""
    by_group: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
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
        if group.backend == "nccl":
            issued[name] = max(issued[name], counters.get(name, 0))
        elif is_skewed:
            # Recounting needs the record from its start. Without that, only the unfinished call is known.
            numbers = list(range(1, len(own) + 1)) if on_gloo[0]["record_id"] == 0 else [UNNUMBERED] * len(own)
            issued[name] = max(numbers, default=0)
        for index, entry in enumerate(own):
            is_wanted = index >= len(own) - keep or not _is_finished(entry)
            if is_wanted and (call := _to_collective(entry, numbers[index], group.members, now_ns)):
                found.append((entry.get("time_created_ns") or 0, entry.get("record_id", 0), call._replace(group=name)))
    return [call for *_, call in sorted(found, key=lambda item: item[:2])], issued


def group_of(entry: Entry) -> str:
    named = entry.get("process_group")
    return str(named[0] if named else entry["pg_id"])


def backend_of(entry: Entry) -> str:
    return "gloo" if entry.get("profiling_name", "").startswith("gloo") else "nccl"


def _is_transfer(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _TRANSFER.search(entry.get("profiling_name", "")))


def seq_of(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def _is_finished(entry: Entry) -> bool:
    # gloo never changes "state", and NCCL retires an entry some time after it has completed.
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _to_collective(entry: Entry, seq: int, members: Sequence[int], now_ns: int) -> Collective | None:
    """``None`` for the entry that only closes a batch of sends and receives."""
    name = entry.get("profiling_name", "").partition(":")[2] or "unknown"
    call = Collective(
        group=group_of(entry),
        seq=seq,
        op=_SPELLINGS.get(name, name),
        finished=_is_finished(entry),
        frames=tuple(Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames") or ()),
        age_s=max(0.0, (now_ns - int(entry.get("time_created_ns") or now_ns)) / 1e9),
    )
    if _is_transfer(entry):
        match = _TRANSFER.match(name)
        if match is None or int(match[3]) >= len(members):
            return None
        return call._replace(seq=UNNUMBERED, op=match[1], peer=members[int(match[3])])
    sizes, types = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    if call.op == "barrier" or len(sizes) != 1 or len(types) != 1:
        return call
    must_match = name in _SAME_SIZE or (name == "all_gather" and backend_of(entry) == "gloo")
    size_bytes = math.prod(map(int, sizes[0])) * _BYTES[types[0]] if must_match and types[0] in _BYTES else None
    return call._replace(size_bytes=size_bytes, shape=f"{str(types[0]).lower()}{list(sizes[0])}")
