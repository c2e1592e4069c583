"""Queries of NVML. Any of them may be unsupported, missing from an old driver, or hang."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, TypeVar

from lit_gpuguard.diagnosis.evidence import GpuLoad
from lit_gpuguard.system import log
from lit_gpuguard.system.deadline import call_within

T = TypeVar("T")
ANSWER_WITHIN_S = 10.0
"""Without persistence mode, the first call takes seconds."""
_P2P_READ, _P2P_NVLINK, _P2P_OK = 0, 2, 0  # pynvml's own constant for the first is a tuple by mistake
_COMPUTE_PROHIBITED = 2
# The driver reserves some memory on an unused GPU, and a desktop takes more.
_IDLE_MIB, _RESERVED_SHARE, _DESKTOP_SHARE = 1024, 0.02, 0.2
_BUSY_PERCENT = 50
_unanswered: list[object] = []
_THROTTLE_REASONS = {
    0x2: "a clock limit that was set",
    0x8: "a hardware slowdown",
    0x20: "its temperature",
    0x40: "overheating",
    0x80: "the power supply's brake",
}
"""A sound GPU at full load runs at its power limit, so that is left out."""


class Unavailable(Exception):
    """There is no driver, or it does not answer."""

    def __init__(self, reason: str, hung: bool = False) -> None:
        super().__init__(reason)
        self.hung = hung


class User(NamedTuple):
    pid: int
    """In a container, an old driver gives the host's pid, so it is never taken as proof of whose a process is."""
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
    memory_utilisation: int | None = None
    drives_display: bool = False
    refuses_compute: bool = False
    users: list[User] | None = None
    architecture: int | None = None
    """As 86 for compute capability 8.6."""

    def is_shared_beyond(self, pids: Container[int]) -> bool:
        users = self.users or []
        return len(users) > 1 and any(user.pid not in pids for user in users)

    @property
    def has_hidden_user(self) -> bool:
        """Current drivers do not list the processes of other containers. Their memory and their load still show."""
        used_mib, total_mib = self.memory_used_mib or 0, self.memory_total_mib or 0
        if self.users != []:
            return False
        if self.drives_display:
            return used_mib > max(_IDLE_MIB, total_mib * _DESKTOP_SHARE)
        return used_mib > max(_IDLE_MIB, total_mib * _RESERVED_SHARE) or (self.utilisation or 0) >= _BUSY_PERCENT


class Link(NamedTuple):
    peer_to_peer: bool | None
    nvlink: bool
    distance: int | None
    """From 0, on one scope, to 50, across sockets."""


def list_gpus() -> list[Gpu]:
    return _ask(lambda: [_read_gpu(index) for index in _indices()])


def list_uuids() -> list[str]:
    return _ask(lambda: [_uuid(index) or "" for index in _indices()])


def driver_version() -> str | None:
    return _ask(lambda: _text(_library().nvmlSystemGetDriverVersion()))


def list_links(indices: list[int]) -> dict[tuple[int, int], Link]:
    """The link between each ordered pair of GPUs."""
    return _ask(lambda: {(a, b): _read_link(_handle(a), _handle(b)) for a in indices for b in indices if a != b})


def find_link(one: str, other: str) -> Link | None:
    """The link between two entries of ``CUDA_VISIBLE_DEVICES``."""
    with log.ignoring(Unavailable):
        return _ask(lambda: _read_link(_handle(_find_index(one)), _handle(_find_index(other))))
    return None


def describe(name: str | None) -> dict[str, object]:
    """One GPU's state, for a report."""
    try:
        gpu = _find(name)
    except Unavailable as error:
        log.ignored(error)
        return {}
    return {**dataclasses.asdict(gpu), "users": len(gpu.users or ())} if gpu else {}


def read_pace(name: str | None, pids: Container[int]) -> tuple[int | None, list[str]]:
    """A GPU's utilisation, unless that may be another program's, and what holds its clocks down."""

    def read() -> tuple[int | None, list[str]]:
        index = _find_index(name)
        if index is None or (gpu := _read_gpu(index)).is_shared_beyond(pids):
            return None, []
        bits = _query("GetCurrentClocksThrottleReasons", _handle(index)) or 0
        return gpu.utilisation, [reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit]

    with log.ignoring(Unavailable):
        return _ask(read, within_s=1.0)
    return None, []


def read_load(name: str | None, pids: Container[int]) -> GpuLoad | None:
    """What these processes do on a GPU. ``None`` if the GPU is unknown, or its load may be another program's."""
    gpu = _find(name)
    if gpu is None or gpu.utilisation is None:
        return None
    if gpu.utilisation == 0:
        return GpuLoad.IDLE
    if gpu.drives_display or gpu.is_shared_beyond(pids):
        return None
    return GpuLoad.COMPUTING if gpu.memory_utilisation else GpuLoad.BUSY


def list_users(name: str | None) -> list[User]:
    """The processes on a GPU, as far as the driver tells."""
    with log.ignoring(Unavailable):
        gpu = _find(name)
        return (gpu.users if gpu else None) or []
    return []


def _find(name: str | None) -> Gpu | None:
    """The sentinel calls it, and must never wait long."""

    def find() -> Gpu | None:
        index = _find_index(name)
        return None if index is None else _read_gpu(index)

    return _ask(find, within_s=1.0)


def _find_index(name: str | None) -> int | None:
    """Find a GPU by the start of its UUID, or by CUDA's number."""
    if name is not None and name.isdigit():
        # CUDA puts faster models first, and otherwise counts as NVML does.
        models = {_query("GetName", _handle(index)) for index in _indices()}
        counts_alike = len(models) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        found = [index for index in _indices() if index == int(name) and counts_alike]
    else:
        found = [index for index in _indices() if (_uuid(index) or "").startswith(name or "")]
    return found[0] if len(found) == 1 else None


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
    except Exception as error:  # for a function that the driver lacks, pynvml raises an error outside its own hierarchy
        log.ignored(error)
        return None


def _indices() -> range:
    return range(_library().nvmlDeviceGetCount())


def _handle(index: int | None) -> Any:
    return _query("GetHandleByIndex", index)


def _uuid(index: int) -> str | None:
    return _text(_query("GetUUID", _handle(index)))


def _read_gpu(index: int) -> Gpu:
    handle = _handle(index)
    memory, rates = _query("GetMemoryInfo", handle), _query("GetUtilizationRates", handle)
    users, capability = None, _query("GetCudaComputeCapability", handle)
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
        memory_utilisation=rates.memory if rates else None,
        drives_display=bool(_query("GetDisplayActive", handle)),  # the display *mode* is on for datacentre cards too
        refuses_compute=_query("GetComputeMode", handle) == _COMPUTE_PROHIBITED,
        users=users,
        architecture=capability and 10 * capability[0] + capability[1],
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
