"""Writing a copy as the zip archive that ``torch.load`` reads."""

from __future__ import annotations

import os
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from lit_gpuguard.system.files import replacing

_ALIGNMENT = 64
"""``torch.load(mmap=True)`` uses the tensors where they lie in the file."""
_FIXED_HEADER_BYTES = 30 + 20 + 4
"""Before an entry's data: zip's own header, the sizes of zip64, and the start of the padding."""
_ABOUT_THE_FORMAT: dict[str, bytes | memoryview] = {"version": b"3\n", "byteorder": sys.byteorder.encode()}


def write(files: Mapping[str, memoryview], path: Path) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, open(partial, "wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in {**files, **_ABOUT_THE_FORMAT}.items():
                entry = zipfile.ZipInfo(f"archive/{name}")
                padding = -(file.tell() + _FIXED_HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
                entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                with archive.open(entry, "w", force_zip64=True) as target:
                    target.write(content)
        file.flush()
        os.fsync(file.fileno())
