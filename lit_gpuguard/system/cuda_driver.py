"""The few things that torch cannot ask of CUDA's driver. None loads or starts it."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from lit_gpuguard.system import log

_NOT_INITIALIZED, _STUB_LIBRARY = 3, 34
_CAPTURE_MODE_RELAXED = 2
_PORTABLE = 1


def has_started() -> bool:
    """Whether anything in this process has started the driver, which reads ``CUDA_VISIBLE_DEVICES`` only then."""
    count_devices = _function("cuDeviceGetCount")
    return bool(count_devices) and count_devices(ctypes.byref(ctypes.c_int())) not in (_NOT_INITIALIZED, _STUB_LIBRARY)


def ignore_graph_captures() -> None:
    """Let this thread query streams while another captures a CUDA graph. By default, that spoils the capture."""
    if exchange_mode := _function("cuThreadExchangeStreamCaptureMode"):
        exchange_mode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


def pin(address: int, size: int) -> bool:
    """Lock host memory for copies from a GPU. Unlike the runtime's call, a refusal leaves no error behind."""
    register = _function("cuMemHostRegister_v2")
    return bool(register) and register(ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE) == 0


def unpin(address: int) -> None:
    _function("cuMemHostUnregister")(ctypes.c_void_p(address))


def _function(name: str) -> Any:
    try:
        return getattr(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD), name)
    except (OSError, AttributeError) as error:
        log.ignored(error)
        return None
