"""Queries of NVML. Any of them may be unsupported, missing from an old driver, or hang."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, TypeVar

from lit_gpuguard.system.deadline import call_within

T = TypeVar("T")
ANSWER_WITHIN_S = 10.0
"""Without persistence mode, the first call takes seconds."""
_P2P_READ, _P2P_NVLINK, _P2P_OK = 0, 2, 0  # pynvml's own constant for the first is a tuple by mistake
_COMPUTE_PROHIBITED = 2
_unanswered: list[object] = []


class Unavailable(Exception):
    """There is no driver, or it does not answer."""

    def __init__(self, reason: str, hung: bool = False) -> None:
        super().__init__(reason)
        self.hung = hung


class User(NamedTuple):
    pid: int
    """In a container this may be the host's pid, so it is never looked up or signalled."""
    memory_mib: int | None

    def __str__(self) -> str:
        return f"process {self.pid}" + (f" ({self.memory_mib} MiB)" if self.memory_mib else "")


@dataclass
class Gpu:
    """A field is ``None`` where its query fails."""

    index: int
    uuid: str | None = None
    name: str | None = None
    memory_total_mib: int | None = None
    memory_used_mib: int | None = None
    utilisation: int | None = None
    drives_display: bool = False
    refuses_compute: bool = False
    users: list[User] | None = None


class Link(NamedTuple):
    peer_to_peer: bool | None
    nvlink: bool
    distance: int | None
    """From 0, on one board, to 50, across sockets."""


def list_gpus() -> list[Gpu]:
    return _ask(lambda: [_read_gpu(index) for index in _indices()])


def list_uuids() -> list[str]:
    return _ask(lambda: [_uuid(index) or "" for index in _indices()])


def driver_version() -> str | None:
    return _ask(lambda: _text(_library().nvmlSystemGetDriverVersion()))


def list_links(indices: list[int]) -> dict[tuple[int, int], Link]:
    """For each ordered pair."""
    return _ask(lambda: {(a, b): _read_link(_handle(a), _handle(b)) for a in indices for b in indices if a != b})


def describe(uuid: str | None) -> dict[str, object]:
    """One GPU's state, for a report."""
    found = _find(uuid)
    return {**dataclasses.asdict(found[0]), "users": len(found[0].users or ())} if len(found) == 1 else {}


def is_idle(uuid: str | None) -> bool:
    """Where it is not known which GPU is meant, all must be idle."""
    found = _find(uuid)
    return bool(found) and all(gpu.utilisation == 0 for gpu in found)


def _find(uuid: str | None) -> list[Gpu]:
    """For the sentinel, which must never wait long."""
    try:
        return _ask(lambda: [_read_gpu(i) for i in _indices() if uuid in (None, _uuid(i))], within_s=1.0)
    except Unavailable:
        return []


def _ask(question: Callable[[], T], within_s: float | None = None) -> T:
    """While an earlier question hangs, no further thread is spent on the driver."""

    def ask() -> T:
        try:
            return question()
        finally:
            _unanswered.remove(ask)

    if _unanswered:
        raise Unavailable("the NVIDIA driver does not answer", hung=True)
    _unanswered.append(ask)
    try:
        return call_within(within_s or ANSWER_WITHIN_S, ask)
    except TimeoutError as error:
        raise Unavailable(f"the NVIDIA driver gave {error}", hung=True) from None
    except Exception as error:  # pynvml makes its error classes on import, and may itself be missing
        raise Unavailable(f"NVML says: {error}") from None


@functools.cache
def _library() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _query(name: str, *arguments: object) -> Any:
    try:
        return None if any(a is None for a in arguments) else getattr(_library(), f"nvmlDevice{name}")(*arguments)
    except Exception:  # for a function that the driver lacks, pynvml raises an error outside its own hierarchy
        return None


def _indices() -> range:
    return range(_library().nvmlDeviceGetCount())


def _handle(index: int) -> Any:
    return _query("GetHandleByIndex", index)


def _uuid(index: int) -> str | None:
    return _text(_query("GetUUID", _handle(index)))


def _read_gpu(index: int) -> Gpu:
    handle = _handle(index)
    memory, rates = _query("GetMemoryInfo", handle), _query("GetUtilizationRates", handle)
    users = None
    if (processes := _query("GetComputeRunningProcesses", handle)) is None:
        processes = _query("GetComputeRunningProcesses_v2", handle)
    if processes is not None:
        processes += _query("GetMPSComputeRunningProcesses", handle) or []
        users = [User(process.pid, process.usedGpuMemory and process.usedGpuMemory >> 20) for process in processes]
    return Gpu(
        index=index,
        uuid=_uuid(index),
        name=_text(_query("GetName", handle)),
        memory_total_mib=memory.total >> 20 if memory else None,
        memory_used_mib=memory.used >> 20 if memory else None,
        utilisation=rates.gpu if rates else None,
        drives_display=bool(_query("GetDisplayActive", handle) or _query("GetDisplayMode", handle)),
        refuses_compute=_query("GetComputeMode", handle) == _COMPUTE_PROHIBITED,
        users=users,
    )


def _read_link(one: Any, other: Any) -> Link:
    reads = _query("GetP2PStatus", one, other, _P2P_READ)
    return Link(
        peer_to_peer=None if reads is None else reads == _P2P_OK,
        nvlink=_query("GetP2PStatus", one, other, _P2P_NVLINK) == _P2P_OK,
        distance=_query("GetTopologyCommonAncestor", one, other),
    )


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
