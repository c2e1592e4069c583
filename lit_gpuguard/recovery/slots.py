"""Memory for one copy of the training state. It is a file with no name, and lasts while any process holds it.

A rank fills two slots in turn, so that one is whole at any moment. A copy is the list of files that ``torch.save``
would put into its zip archive.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from lit_gpuguard.system import cgroup, log
from lit_gpuguard.system.descriptors import anonymous_file

_HEADER = struct.Struct("=3q")
"""When the copy was finished, or zero while it is not whole; its step; and the length of the table that follows."""
_ALIGNMENT = 64
_SPARE_BYTES = 1 << 18
"""The pickled part grows a little from copy to copy."""
_USABLE_SHARE_OF_FREE = 0.8
_MAP_POPULATE = 0x8000  # in the module `mmap` only from Python 3.10


class Copy(NamedTuple):
    made_at: int
    step: int
    files: dict[str, memoryview]


class Slot:
    """The rank's end."""

    def __init__(self) -> None:
        self.fd = anonymous_file("gpuguard-rescue")
        self._memory = memoryview(b"")

    @property
    def is_empty(self) -> bool:
        return not len(self._memory)

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.close(self.fd)

    def missing_bytes(self, sizes: Mapping[str, int]) -> int:
        return max(0, _lay_out(sizes)[1] - len(self._memory))

    def grow(self, missing_bytes: int) -> None:
        """Take the memory now. A write to a page that cannot be had would kill the process."""
        size = len(self._memory) + missing_bytes + _SPARE_BYTES
        os.posix_fallocate(self.fd, 0, size)
        self._memory = memoryview(mmap.mmap(self.fd, size, flags=mmap.MAP_SHARED | _MAP_POPULATE))

    @contextlib.contextmanager
    def filling(self, sizes: Mapping[str, int], step: int) -> Iterator[dict[str, memoryview]]:
        """Give the place of each file. Raises ``BlockingIOError`` while the sentinel writes this slot to disk."""
        table, _ = _lay_out(sizes)
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            _HEADER.pack_into(self._memory, 0, 0, step, len(table))
            self._memory[_HEADER.size : _HEADER.size + len(table)] = table
            yield _find_files(self._memory)
            struct.pack_into("=q", self._memory, 0, time.monotonic_ns())
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def newest_copy(fds: Sequence[int]) -> Iterator[Copy | None]:
    """The sentinel's end. A rank that trains on leaves the slots alone meanwhile."""
    with contextlib.ExitStack() as locked:
        copies = []
        for fd in fds:
            with log.ignoring(BlockingIOError):  # it is being filled
                # Opened anew, since a descriptor that was passed shares its lock with the sender's.
                file = locked.enter_context(open(f"/proc/self/fd/{fd}", "rb"))
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                locked.callback(fcntl.flock, file, fcntl.LOCK_UN)
                made_at, step, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
                if made_at:
                    memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                    copies.append(Copy(made_at, step, _find_files(memory)))
        yield max(copies, key=lambda copy: copy.made_at, default=None)


def spare_memory() -> int:
    """How many bytes the copies may take, without bringing on the out-of-memory killer."""
    free = [psutil.virtual_memory().available, cgroup.spare_memory(os.getpid())]
    return int(_USABLE_SHARE_OF_FREE * min(size for size in free if size is not None))


def _lay_out(sizes: Mapping[str, int]) -> tuple[bytes, int]:
    """The table of a copy, and the bytes that all of it needs."""
    table = json.dumps(sizes).encode()
    return table, sum(map(_aligned, (_HEADER.size + len(table), *sizes.values())))


def _find_files(memory: memoryview) -> dict[str, memoryview]:
    table_end = _HEADER.size + _HEADER.unpack_from(memory)[2]
    files, start = {}, _aligned(table_end)
    for name, size in json.loads(bytes(memory[_HEADER.size : table_end])).items():
        files[name] = memory[start : start + size]
        start += _aligned(size)
    return files


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
