"""Checksums of values that are too long, or too closed, to follow object by object. One that changes is saved whole."""

from __future__ import annotations

import pickle
import zlib
from typing import Any, Callable

import torch

from lit_gpuguard import upstream
from lit_gpuguard.recovery import fingerprints, objects, random_state
from lit_gpuguard.system import boundary, log

_MOST_ENTRIES, _MOST_NUMBERS = 1 << 14, 1 << 20
"""Past these, only an even sample is read. All of a large dataset would take seconds in each copy."""


def of_value(value: Any, is_followed: Callable[[Any], object]) -> object:
    """It holds only within this process. ``is_followed`` tells the objects whose changes are found anyway."""
    try:
        if _is_table_of_scalars(value):  # such as a million file names, which hash far quicker than they pickle
            with log.ignoring(TypeError):
                return hash(tuple(_list_entries(value)))
        checksum = _Checksum()
        _Summary(checksum, is_followed).dump(_thin_out(value))
        return checksum.value
    except Exception as error:
        if boundary.is_from_signal_handler(error):
            raise
        log.ignored(error)
        return object()  # it equals nothing, so the value counts as changed


def _is_table_of_scalars(value: Any) -> bool:
    if not isinstance(value, (list, tuple, dict)):
        return False
    first = next(iter(_list_entries(value)))
    return all(map(objects.is_scalar, first if isinstance(first, tuple) else [first]))


def _list_entries(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _thin_out(value: Any) -> Any:
    """An entry that is replaced still shows, by its id."""
    if not isinstance(value, objects.CONTAINERS) or len(value) <= _MOST_ENTRIES:
        return value
    entries = list(_list_entries(value))
    return hash(tuple(map(id, entries))), entries[:: 1 + len(entries) // _MOST_ENTRIES]


def _sample(closed: Any) -> Any:
    if hasattr(closed, "iloc"):
        return closed.shape, closed.iloc[:: 1 + len(closed) // _MOST_ENTRIES]
    if hasattr(closed, "flat"):
        return closed.shape, closed.flat[:: 1 + closed.size // _MOST_NUMBERS]
    return closed


class _Checksum:
    """A file that keeps nothing of what is written to it but this."""

    value = 0

    def write(self, content: bytes) -> None:
        self.value = zlib.crc32(content, self.value)


class _Summary(pickle.Pickler):
    """Walks plain containers at the speed of C. The pickle is never read, so each other object becomes a short note."""

    def __init__(self, file: _Checksum, is_followed: Callable[[Any], object]) -> None:
        super().__init__(file, protocol=4)
        self._is_followed = is_followed

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, (), self._describe(value))

    def _describe(self, value: Any) -> object:
        if objects.is_scalar(value):
            return hash(value)
        if isinstance(value, objects.CONTAINERS):
            return objects.read_content(value)
        if objects.is_closed(value):
            return zlib.crc32(pickle.dumps(_sample(value)))
        if self._is_followed(value) or objects.is_script_scope(value):
            return id(value)
        if isinstance(value, torch.Tensor):
            return id(value), None if value.is_inference() else upstream.TENSOR_VERSION.of(value)
        if objects.is_array(value):
            return fingerprints.sample_array(value)
        if objects.is_generator(value):
            return random_state.read(value)
        return objects.read_fields(value) if objects.has_fields(value) else id(value)
