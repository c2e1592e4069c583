"""The patches of torch that feed ``call_log``. Each passes its arguments, its result and any exception through.

They run in every step, so they catch their own errors in place of ``boundary.around``.
"""

from __future__ import annotations

import functools
import os
import sys
from types import CodeType, FrameType, ModuleType
from typing import Any, Callable, NamedTuple

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.recorder import TYPE_NAMES
from lit_gpuguard.link import call_ring
from lit_gpuguard.link.call_ring import NONE
from lit_gpuguard.rank import call_log, groups
from lit_gpuguard.rank.call_log import BACKWARD, CallLog, DDPSection, Numbering, Site
from lit_gpuguard.system import boundary, patching
from lit_gpuguard.system.patching import after_import, wrap

_DEEPEST_SITE = 32

log: CallLog | None = None
"""``None`` where torch's flight recorder serves."""


class _Method(NamedTuple):
    op: bytes
    sized_argument: int | None = None
    """The argument whose tensors must add up to the same size on every member."""
    has_part_per_member: bool = False


METHODS = {
    "allreduce": _Method(b"all_reduce", 0),
    "broadcast": _Method(b"broadcast", 0),
    "reduce": _Method(b"reduce", 0),
    "allgather": _Method(b"all_gather", 0, True),
    upstream.ALLGATHER_BASE.name: _Method(b"all_gather", 0, True),
    "reduce_scatter": _Method(b"reduce_scatter", 1, True),
    upstream.REDUCE_SCATTER_BASE.name: _Method(b"reduce_scatter", 1, True),
    "allreduce_coalesced": _Method(b"all_reduce"),
    "allgather_into_tensor_coalesced": _Method(b"all_gather"),
    "reduce_scatter_tensor_coalesced": _Method(b"reduce_scatter"),
    "gather": _Method(b"gather"),
    "scatter": _Method(b"scatter"),
    "alltoall": _Method(b"all_to_all"),
    "alltoall_base": _Method(b"all_to_all"),
    "barrier": _Method(b"barrier"),
    "send": _Method(b"send"),
    "recv": _Method(b"recv"),
}
# These are no calls, yet torch 2.2 to 2.5 advance the counter in them, also for a batch of sends and receives.
_UNNUMBERED_METHODS = (upstream.START_COALESCING.name, upstream.END_COALESCING.name)


def is_needed() -> bool:
    """Whether NCCL's flight recorder is missing or unfit.

    Before torch 2.2 there is none. Until 2.6 it counts a batch of sends and receives as a collective, so that healthy
    ranks disagree. In blocking-wait mode, through 2.14, nothing retires its entries, and a dump reads freed events.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_nccl_available():
        return False
    version = groups.torch_version()
    return version < (2, 6) or (version < (2, 15) and groups.nccl_setting("BLOCKING_WAIT") != "0")


@functools.cache
def install() -> None:
    _start_log()
    os.register_at_fork(after_in_child=_start_log)  # or a forked rank would write into its parent's ring
    distributed = sys.modules["torch.distributed"]
    for name, method in METHODS.items():
        if hasattr(distributed.ProcessGroup, name):
            wrap(distributed.ProcessGroup, name, functools.partial(_logged_call, method), is_hot=True)
    for name in _UNNUMBERED_METHODS:
        wrap(distributed.ProcessGroup, name, _unnumbered_call, is_hot=True)
    wrap(distributed, upstream.VERIFY_PARAMETERS.name, functools.partial(_ddp_call, b"unknown"), is_hot=True)
    wrap(distributed, upstream.BROADCAST_COALESCED.name, functools.partial(_ddp_call, b"broadcast"), is_hot=True)
    owners = [sys.modules[__name__], call_log.CallLog, call_ring.CallRing]
    after_import(upstream.EVAL_FRAME, functools.partial(hide_from_compiler, owners))


def _start_log() -> None:
    global log
    log = CallLog()


def _logged_call(method: _Method, issue: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    assert log is not None
    numbering = peer = None
    try:
        numbering = log.numbering_of(group)
        if numbering is not None:
            peer = _write_call(log, numbering, method, args, sys._getframe(2))
    except Exception as error:
        boundary.absorb(error)
    if numbering is None or peer is None:
        return issue(group, *args, **kwargs)
    log.open_calls += 1
    try:
        return issue(group, *args, **kwargs)
    except Exception:  # torch refused it, as for a type that NCCL lacks
        log.take_back(numbering, method.op, peer)
        raise
    finally:
        _finish_call(log, numbering)


def _unnumbered_call(issue: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    assert log is not None
    numbering = None
    try:
        numbering = log.numbering_of(group)
        if numbering is not None:
            log.write_gap(numbering)
    except Exception as error:
        boundary.absorb(error)
    if numbering is None:
        return issue(group, *args, **kwargs)
    log.open_calls += 1
    try:
        return issue(group, *args, **kwargs)
    finally:
        _finish_call(log, numbering)


def _finish_call(log: CallLog, numbering: Numbering) -> None:
    try:
        numbering.counter = numbering.read_counter()
    except Exception as error:
        boundary.absorb(error)
    log.open_calls -= 1


def _ddp_call(op: bytes, issue: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    assert log is not None
    outer = None
    try:
        numbering = log.numbering_of(args[0]) if args else None
        if numbering is not None:
            if not numbering.has_ddp:
                log.note_ddp(numbering)
                wrap(sys.modules["torch.autograd"], "backward", _backward, is_hot=True)
            outer = log.enter(DDPSection(op, _call_site(sys._getframe(2))))
    except Exception as error:
        boundary.absorb(error)
    try:
        return issue(*args, **kwargs)
    finally:
        _enter(outer)


def _backward(backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _enter(BACKWARD)
    try:
        return backward(*args, **kwargs)
    finally:
        _enter(outer)


def _enter(section: DDPSection | None) -> DDPSection | None:
    try:
        if log is not None and section is not None:
            return log.enter(section)
    except Exception as error:
        boundary.absorb(error)
    return None


def _write_call(log: CallLog, numbering: Numbering, method: _Method, args: Any, caller: FrameType) -> int | None:
    """Return the call's peer, or ``None`` if the call is not NCCL's: in a mixed group, CPU tensors go to gloo."""
    position = method.sized_argument or 0
    tensors = _tensors_in(args[position]) if len(args) > position else []
    if tensors and not tensors[0].is_cuda:
        return None
    peer = NONE
    if method.op in (b"send", b"recv"):
        if len(args) < 2 or args[1] not in range(len(numbering.members)):
            return None
        peer = numbering.members[args[1]]
    dtype, elements, size_bytes = b"", 0, NONE
    if method.op == b"barrier":
        size_bytes = _barrier_bytes()
    elif tensors:
        dtype = _type_name(tensors[0].dtype)
        for tensor in tensors:
            elements += tensor.numel()
        if method.has_part_per_member:
            elements //= len(numbering.members)
        if method.sized_argument is not None:
            size_bytes = elements * tensors[0].element_size()
        if _stream_reader()(tensors[0].get_device()):
            log.uses_default_stream = False
    log.write_gap(numbering)
    log.write_call(numbering, method.op, dtype, elements, size_bytes, peer, _call_site(caller))
    return peer


def _tensors_in(argument: Any) -> list[Any]:
    """The tensors in an argument, which is a tensor, a list of tensors, or a list that holds one such list."""
    while isinstance(argument, (list, tuple)) and argument and isinstance(argument[0], (list, tuple)):
        argument = argument[0]
    tensor_type = sys.modules["torch"].Tensor
    found = []
    for item in argument if isinstance(argument, (list, tuple)) else (argument,):
        if isinstance(item, tensor_type):
            found.append(item)
    return found


def _call_site(frame: FrameType | None) -> Site:
    site: list[tuple[CodeType, int]] = []
    while frame is not None and len(site) < _DEEPEST_SITE:
        code = frame.f_code
        site.append((code, frame.f_lineno))
        if _ends_site(code.co_filename):
            break
        frame = frame.f_back
    return tuple(site)


@functools.cache
def _ends_site(file: str) -> bool:
    """The frames outside the user's line, or outside Lightning's loop, tell nothing more and would cost each step."""
    return stacks.is_user_file(file) or stacks.is_lightning_loop(file)


@functools.cache
def _stream_reader() -> Callable[[int], int]:
    """The function that gives a device's current stream as a number, which is zero for the default stream."""
    return upstream.CURRENT_RAW_STREAM.of(upstream.BINDINGS.of(sys.modules["torch"]))


@functools.cache
def _type_name(dtype: object) -> bytes:
    name = str(dtype).removeprefix("torch.")
    return TYPE_NAMES.get(name, name).encode()


@functools.cache
def _barrier_bytes() -> int:
    """The size of NCCL's barrier.

    ``ProcessGroupNCCL::barrier`` all-reduces one element: a byte, and from 2.5 a float.
    """
    return 1 if groups.torch_version() < (2, 5) else 4


def hide_from_compiler(owners: list[Any], eval_frame: ModuleType) -> None:
    """Have dynamo skip the wrappers.

    After a graph break, torch.compile would compile each of these functions that it sees with a tensor.
    """

    def skip(code: CodeType) -> None:
        eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    for owner in (*owners, patching):
        for function in vars(owner).values():
            if getattr(function, "__module__", "").startswith("lit_gpuguard") and hasattr(function, "__code__"):
                skip(function.__code__)
