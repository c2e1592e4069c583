"""Entries of torch's flight recorder as evidence, whether they come from a live rank or from a dump."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Frame

Entry = Mapping[str, Any]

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
# all_gather is left out for NCCL, which also takes tensors of different sizes.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "_reduce_scatter_base", "_all_gather_base")
_BYTES = {"Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8}
_BYTES |= {"Double": 8, "ComplexFloat": 8, "ComplexDouble": 16}


def group_of(entry: Entry) -> str:
    named = entry.get("process_group")
    return str(named[0] if named else entry["pg_id"])


def backend_of(entry: Entry) -> str:
    return "gloo" if entry.get("profiling_name", "").startswith("gloo") else "nccl"


def is_transfer(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _TRANSFER.search(entry.get("profiling_name", "")))


def seq_of(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def is_finished(entry: Entry) -> bool:
    # gloo never changes "state", and NCCL retires an entry some time after it has completed.
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def to_collective(entry: Entry, members: Sequence[int], now_ns: int) -> Collective | None:
    """``None`` for the entry that only closes a batch of sends and receives."""
    name = entry.get("profiling_name", "").partition(":")[2] or "unknown"
    call = Collective(
        group=group_of(entry),
        seq=seq_of(entry),
        op=_SPELLINGS.get(name, name),
        finished=is_finished(entry),
        frames=tuple(Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames") or ()),
        age_s=max(0.0, (now_ns - int(entry.get("time_created_ns") or now_ns)) / 1e9),
    )
    if is_transfer(entry):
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
