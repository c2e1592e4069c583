"""``rescue.ckpt``: the zip archive that ``torch.load`` reads, with further entries that it passes over.

=========================  ===========================================================
``data.pkl``, ``data/*``   an ordinary checkpoint, and the memory of every tensor
``gpuguard/manifest``      whose state it is, and how far it had come
``gpuguard/RANK/*``        that rank's pickles, its place in the data, and its next step
``gpuguard/inode``         the file's own inode, which a copy of it does not have
=========================  ===========================================================
"""

from __future__ import annotations

import json
import os
import struct
import sys
import zipfile
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lit_gpuguard.system import codec, log
from lit_gpuguard.system.files import replacing

FORMAT = 2
CHECKPOINT_ENTRY, MANIFEST_ENTRY, _INODE_ENTRY = "data.pkl", "gpuguard/manifest", "gpuguard/inode"
_ALIGNMENT = 64
"""``torch.load(mmap=True)`` uses the tensors where they lie in the file."""
_FIXED_HEADER_BYTES = 30 + 20 + 4
"""Before an entry's data: zip's own header, the sizes of zip64, and the start of the padding."""
_READ_BYTES = 16 << 20


class Milestone(str, Enum):
    """Where in its fit a copy was taken."""

    BEFORE_BATCH = "before a batch"
    TRAINED = "after the last batch"
    FINISHED = "after the closing hooks"


class Manifest(NamedTuple):
    fit: str
    step: int
    batch: int
    milestone: Milestone
    world_size: int
    began_afresh: bool = True
    """Whether the fit had loaded no checkpoint at its start. The changes in a copy count from that start."""
    has_hooks_state: bool = True
    """Whether the ordinary checkpoint has all that the script's save hooks would add."""
    token: str = ""
    """The same on all nodes for one copy, and different for any other."""
    has_all_ranks: bool = True
    ranks_on_node: int = 1
    entries: dict[str, str] = {}  # noqa: RUF012
    """The entry of each storage that the ordinary checkpoint refers to by its number."""

    @property
    def progress(self) -> tuple[int, int]:
        return self.batch, list(Milestone).index(self.milestone)

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **codec.encode(self)}).encode()

    @classmethod
    def decode(cls, content: bytes | bytearray | memoryview) -> Manifest:
        return codec.decode(cls, json.loads(bytes(content)))

    def entry_of(self, key: str) -> str:
        return self.entries.get(key) or f"data/{key}"


def entry_of_rank(rank: int, name: str) -> str:
    return f"gpuguard/{rank}/{name}"


def write(files: Mapping[str, memoryview], path: Path) -> None:
    """The file appears whole or not at all."""
    with replacing(path) as partial, open(partial, "wb") as file:
        inode = str(os.fstat(file.fileno()).st_ino).encode()
        about: dict[str, Any] = {"version": b"3\n", "byteorder": sys.byteorder.encode(), _INODE_ENTRY: inode}
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in [*files.items(), *about.items()]:
                entry = zipfile.ZipInfo(f"archive/{name}")
                padding = -(file.tell() + _FIXED_HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
                entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                with archive.open(entry, "w", force_zip64=True) as target:
                    target.write(content)
        file.flush()
        os.fsync(file.fileno())


class Archive:
    """An open file. It stays readable when a newer copy takes its name."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._zip = zipfile.ZipFile(file)
        self.manifest = Manifest.decode(self.read(MANIFEST_ENTRY))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Archive | None:
        """``None`` if there is no such file, or it is no whole copy of this format."""
        with log.ignoring(OSError):
            file = open(path, "rb")  # noqa: SIM115
            with log.ignoring(zipfile.BadZipFile, KeyError, ValueError, TypeError):
                return cls(file)
            file.close()
        return None

    @property
    def is_original(self) -> bool:
        """Whether this user's own job wrote this very file. Its pickles can run any code, so no other is trusted."""
        stat = os.fstat(self.file.fileno())
        return stat.st_uid == os.geteuid() and self.read(_INODE_ENTRY) == str(stat.st_ino).encode()

    def close(self) -> None:
        self.file.close()

    def has_rank(self, rank: int) -> bool:
        return f"archive/{entry_of_rank(rank, 'about')}" in self._zip.namelist()

    def read(self, name: str) -> bytearray:
        """It checks the entry's CRC."""
        content = bytearray()
        with self._zip.open(f"archive/{name}") as entry:
            while chunk := entry.read(_READ_BYTES):
                content += chunk
        return content


class RankPart:
    """What an archive has of one rank."""

    def __init__(self, archive: Archive, rank: int) -> None:
        self._archive, self._rank = archive, rank
        self.about: dict[str, Any] = json.loads(self._read("about"))
        """Plain data, which is safe to read from any file."""

    @property
    def afterwards(self) -> dict[str, Any]:
        """What the rank noted after it had taken the copy. It is empty if the rank did not come that far."""
        with log.ignoring(KeyError, ValueError):
            return json.loads(self._read("afterwards"))
        return {}

    def read_pickle(self, name: str) -> bytes:
        return bytes(self._read(name))

    def read_storage(self, index: int) -> bytearray:
        return self._archive.read(self._archive.manifest.entry_of(self.about["storages"][index]))

    def _read(self, name: str) -> bytearray:
        return self._archive.read(entry_of_rank(self._rank, name))
