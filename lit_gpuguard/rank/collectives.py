"""The collectives that this process has issued, from torch's flight recorder and sequence counters."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from lit_gpuguard.diagnosis import recorder, stacks
from lit_gpuguard.diagnosis.evidence import UNNUMBERED, Collective, Group, Stack
from lit_gpuguard.diagnosis.recorder import Entry
from lit_gpuguard.link.messages import History
from lit_gpuguard.rank.frames import walk, with_code

_C10D = "torch.distributed.distributed_c10d"
_DUMPERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_BLOCKING = {
    *("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"),
    *("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "barrier"),
}
_NEVER_RECORDED_BY_GLOO = {"send", "recv", "monitored_barrier"}


def turn_recorder_on() -> None:
    """Call before the first process group. Until torch 2.11 the recorder is off by default."""
    names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    if not any(name in os.environ for name in names):
        has_new_name = hasattr(_bindings(), _DUMPERS["gloo"])
        os.environ[names[0] if has_new_name else names[1]] = "2000"


def read_counters() -> dict[str, int]:
    """For each group, how many calls this process has issued. It takes about a microsecond a group."""
    counters = {}
    for group, name in _group_names().items():
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            counters[name] = group._get_sequence_number_for_group()
    return counters


def read_progress() -> object:
    """Changes whenever a call is issued. NCCL's counter leaves sends and receives out, and its recorder does not."""
    counters = read_counters()
    if counters and (dump := getattr(_bindings(), _DUMPERS["nccl"], None)):
        with contextlib.suppress(TypeError, RuntimeError):
            return counters, pickle.loads(dump(False, False, False)).get("pg_status")
    return counters


def shortest_timeout() -> float | None:
    return min((group.timeout_s for group in describe_groups().values() if group.timeout_s), default=None)


def describe_groups() -> dict[str, Group]:
    described = {}
    for group, name in _group_names().items():
        world = sys.modules[_C10D]._world
        with contextlib.suppress(KeyError):  # being made or destroyed
            backends = str(world.pg_map[group][0])
            backend = "nccl" if "nccl" in backends else "gloo"
            described[name] = Group(tuple(world.pg_group_ranks[group]), backend, _timeout(group))
            if backend == "nccl" and "gloo" in backends:
                described[name + recorder.GLOO_HALF] = described[name]._replace(backend="gloo")
    return described


class Recorder:
    """Reads the history, and keeps the last dump: taking one holds the GIL for tens of milliseconds."""

    def __init__(self) -> None:
        self._dumped_at: object = None
        self._entries: list[Entry] = []

    def history(self, top: FrameType | None, stack: Stack, full: bool) -> History:
        """``top`` and ``stack`` are the training thread's."""
        groups = describe_groups()
        entries = self._dump(read_counters(), full) if groups else []
        issued = read_counters()  # read last, so that no entry of a living group is ahead of it
        calls, issued = recorder.read(entries, groups, issued, time.time_ns(), recorder.KEPT_PER_GROUP if full else 1)
        history = History(list(map(_with_users_code, calls)), issued, groups)
        if unrecorded := _unrecorded_call(top, stack, history, recorded=bool(entries)):
            history.collectives.append(unrecorded)
        return history

    def _dump(self, issued: dict[str, int], full: bool) -> list[Entry]:
        dumpers = [getattr(_bindings(), name) for name in _DUMPERS.values() if hasattr(_bindings(), name)]
        try:
            moment = (issued, full, [dump(False, False, False) for dump in dumpers])
            if full or moment != self._dumped_at:
                with _without_importing_inductor():
                    dumps = [pickle.loads(dump(True, full, False)) for dump in dumpers]
                self._entries = [entry for dump in dumps for entry in dump.get("entries", ())]
                self._dumped_at = moment
        except TypeError:  # before torch 2.4 the dump takes no options, and its entries name no group
            return []
        return self._entries


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """A dump asks whether ``torch._inductor`` exists, which imports it and takes seconds. This thread hears no."""
    torch, thread = vars(sys.modules["torch"]), threading.get_ident()
    if (lazy := torch.get("__getattr__")) is None:
        yield
        return

    def unless_dumping(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == thread:
            raise AttributeError(name)
        return lazy(name)

    torch["__getattr__"] = unless_dumping
    try:
        yield
    finally:
        torch["__getattr__"] = lazy


def _with_users_code(call: Collective) -> Collective:
    return call._replace(frames=tuple(with_code(f) if stacks.is_user_file(f.file) else f for f in call.frames))


def _unrecorded_call(top: FrameType | None, stack: Stack, history: History, recorded: bool) -> Collective | None:
    """The call that the training thread stands in, where the recorder has no entry for it."""
    names = _group_names()
    world = getattr(getattr(sys.modules.get(_C10D), "_world", None), "default_pg", None)
    if not recorded and stacks.in_backward(stack) and world in names:
        return Collective(names[world], UNNUMBERED, "backward", frames=stack)
    for frame in walk(top):
        op = frame.f_code.co_name
        if frame.f_globals.get("__name__") != _C10D or op not in _BLOCKING | _NEVER_RECORDED_BY_GLOO:
            continue
        arguments = frame.f_locals
        name = names.get(arguments.get("group") or world)
        if name not in history.groups:
            return None
        call = Collective(name, UNNUMBERED, op, frames=stack)
        is_gloo = history.groups[name].backend == "gloo"
        if op in ("send", "recv"):
            peer = _peer(arguments, "dst" if op == "send" else "src", history.groups[name])
            return call._replace(peer=peer) if peer is not None and (is_gloo or not recorded) else None
        if not recorded and not is_gloo and history.issued[name] == 1:
            return call._replace(seq=1)
        if not recorded or op == "monitored_barrier":
            return call
        # NCCL records a call only once its communicator exists, and making that can hang.
        last = max((call.seq for call in history.collectives if call.group == name), default=0)
        is_connecting = not is_gloo and last < history.issued[name]
        return call._replace(seq=history.issued[name], op="unknown") if is_connecting else None
    return None


def _peer(arguments: dict[str, Any], name: str, group: Group) -> int | None:
    within_group = arguments.get(f"group_{name}")
    return group.members[within_group] if within_group is not None else arguments.get(name)


def _group_names() -> dict[Any, str]:
    world = getattr(sys.modules.get(_C10D), "_world", None)
    return dict(getattr(world, "pg_names", {}))


def _bindings() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")


def _timeout(group: Any) -> float | None:
    torch = sys.modules["torch"]
    for device in ("cuda", "cpu"):
        with contextlib.suppress(RuntimeError, AttributeError):
            return group._get_backend(torch.device(device)).options._timeout.total_seconds()
    return None
