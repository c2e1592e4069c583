"""What a rank can tell of its own GPUs. Nothing here starts CUDA, makes a context, or waits for a device."""

from __future__ import annotations

import os
import sys
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.system import cuda_driver, log


def current_device() -> int | None:
    """The calling thread's current GPU, or ``None`` before CUDA has started."""
    return _torch().cuda.current_device() if has_started() else None


def working_device() -> int | None:
    """The device that this process works on, if its contexts tell. One on device 0 is often made by accident."""
    devices = _devices_with_context()
    chosen = [device for device in devices if device != 0] or devices
    return chosen[0] if len(chosen) == 1 else None


def identify(device: int) -> str:
    """The GPU's UUID. Before torch 2.5, its entry in ``CUDA_VISIBLE_DEVICES``, or else its number."""
    if uuid := getattr(_torch().cuda.get_device_properties(device), "uuid", None):
        return f"GPU-{uuid}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return (visible[device].strip() if device < len(visible) else "") or str(device)


def name_gpu(device: int) -> str:
    """Its number in this process, and what tells it from any other."""
    return f"{device} {identify(device)}"


def list_other_gpus_in_use() -> dict[str, int]:
    """The most that this process has held on each GPU besides its current one."""
    others = set(_devices_with_context()) - {current_device()}
    peaks = {name_gpu(device): _torch().cuda.max_memory_allocated(device) for device in others}
    return {name: peak for name, peak in peaks.items() if peak}


def is_capturing() -> bool:
    """Whether the calling thread records a CUDA graph."""
    return has_started() and _torch().cuda.is_current_stream_capturing()


def is_stream_busy() -> bool | None:
    """Whether a default stream has unfinished work. Only for the guard's own thread, whose device it changes."""
    with log.ignoring(RuntimeError):
        return _query_streams()
    return None


def find_fault() -> RuntimeError | None:
    """The error that has ended this process's work on a GPU. Only for the guard's own thread."""
    try:
        _query_streams()
    except RuntimeError as error:
        return error
    return None


def _query_streams() -> bool | None:
    devices = _devices_with_context()
    if not devices:
        return None
    cuda_driver.ignore_graph_captures()
    for device in devices:
        _torch().cuda.set_device(device)  # or the query would switch back to device 0, and make a context there
        if not _torch().cuda.default_stream(device).query():
            return True
    return False


def _devices_with_context() -> list[int]:
    has_context = upstream.HAS_CONTEXT.find(upstream.BINDINGS.of(_torch())) if has_started() else None
    return [device for device in range(_torch().cuda.device_count()) if has_context(device)] if has_context else []


def has_started() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _torch() -> Any:
    return sys.modules["torch"]
