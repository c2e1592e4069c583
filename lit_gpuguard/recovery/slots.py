"""Memory for one rank's part of a copy. It is a file with no name, and lasts while any process holds it.

A rank fills two slots in turn, so that one is whole at any moment. A slot holds named files, which become the
entries of the archive.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping, Sequence

import psutil

from lit_gpuguard.system import cgroup, cuda_driver, log
from lit_gpuguard.system.descriptors import anonymous_file

Files = dict[str, memoryview]
_HEADER = struct.Struct("=2q")
"""The copy's serial number, or zero while it is not whole, and the length of the table that follows."""
_ALIGNMENT = 64
_SPARE_BYTES = 1 << 18
"""The pickled part grows a little from copy to copy."""
_USABLE_SHARE_OF_FREE = 0.8
_MAP_POPULATE = 0x8000  # in the module `mmap` only from Python 3.10


class Slot:
    """The rank's end. With ``is_for_gpu``, its memory is pinned, so that a GPU copies at the speed of the bus."""

    def __init__(self, is_for_gpu: bool = False) -> None:
        self.fd = anonymous_file("gpuguard-rescue")
        self._memory = memoryview(b"")
        self._is_for_gpu = is_for_gpu
        self._pinned_address: int | None = None

    @property
    def size(self) -> int:
        return len(self._memory)

    def close(self) -> None:
        self._unmap()
        os.close(self.fd)

    def reserve(self, wait: bool) -> bool:
        """Keep the sentinel out until ``release``. Returns ``False`` while it writes this slot to disk."""
        with log.ignoring(BlockingIOError):
            fcntl.flock(self.fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def release(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def missing_bytes(self, sizes: Mapping[str, int]) -> int:
        return max(0, _lay_out(sizes)[1] - self.size)

    def grow(self, missing_bytes: int) -> None:
        """Take the memory now. A write to a page that cannot be had would kill the process."""
        size = self.size + missing_bytes + max(_SPARE_BYTES, self.size // 8)
        os.posix_fallocate(self.fd, 0, size)
        self._unmap()
        self._memory = memoryview(mmap.mmap(self.fd, size, flags=mmap.MAP_SHARED | _MAP_POPULATE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if self._is_for_gpu and cuda_driver.pin(address, size):
            self._pinned_address = address

    @contextlib.contextmanager
    def filling(self, sizes: Mapping[str, int], serial: int) -> Iterator[Files]:
        """Give the place of each file."""
        table, _ = _lay_out(sizes)
        _HEADER.pack_into(self._memory, 0, 0, len(table))
        self._memory[_HEADER.size : _HEADER.size + len(table)] = table
        yield _find_files(self._memory)
        _HEADER.pack_into(self._memory, 0, serial, len(table))

    def _unmap(self) -> None:
        if self._pinned_address is not None:
            cuda_driver.unpin(self._pinned_address)
        self._memory, self._pinned_address = memoryview(b""), None


@contextlib.contextmanager
def newest_copy(slots_by_rank: Sequence[Sequence[int]]) -> Iterator[Files | None]:
    """The sentinel's end: the newest copy that every rank has whole. The ranks leave it alone meanwhile."""
    with contextlib.ExitStack() as locks:
        parts = [dict(filter(None, (_open_whole(fd, locks) for fd in fds))) for fds in slots_by_rank]
        serials = set.intersection(*map(set, parts))
        if not serials:
            yield None
            return
        files: Files = {}
        for part in parts:
            for serial, fd in part.items():
                if serial == max(serials):
                    files.update(_find_files(memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))))
                else:
                    fcntl.flock(fd, fcntl.LOCK_UN)
        yield files


def spare_memory() -> int:
    """How many bytes the copies may take, without bringing on the out-of-memory killer."""
    free = [psutil.virtual_memory().available, cgroup.spare_memory(os.getpid())]
    return int(_USABLE_SHARE_OF_FREE * min(size for size in free if size is not None))


def _open_whole(passed_fd: int, locks: contextlib.ExitStack) -> tuple[int, int] | None:
    """Lock a slot, and return its serial number and a descriptor. ``None`` if it is empty or being filled."""
    # Opened anew, since a descriptor that was passed shares its lock with the sender's.
    fd = os.open(f"/proc/self/fd/{passed_fd}", os.O_RDONLY)
    locks.callback(os.close, fd)
    with log.ignoring(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        locks.callback(fcntl.flock, fd, fcntl.LOCK_UN)
        serial, _ = _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
        if serial:
            return serial, fd
        fcntl.flock(fd, fcntl.LOCK_UN)
    return None


def _lay_out(sizes: Mapping[str, int]) -> tuple[bytes, int]:
    """The table of a copy, and the bytes that all of it needs."""
    table = json.dumps(sizes).encode()
    return table, sum(map(_aligned, (_HEADER.size + len(table), *sizes.values())))


def _find_files(memory: memoryview) -> Files:
    table_end = _HEADER.size + _HEADER.unpack_from(memory)[1]
    files, start = {}, _aligned(table_end)
    for name, size in json.loads(bytes(memory[_HEADER.size : table_end])).items():
        files[name] = memory[start : start + size]
        start += _aligned(size)
    return files


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
