"""Installed extensions of torch, and whether each can run here. Nothing of theirs is imported into this process."""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import json
import mmap
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lit_gpuguard.system import log
from lit_gpuguard.system.children import python_running

_NOT_EXTENSIONS = re.compile(r"torch$|nvidia|triton|cuda|lit.gpuguard", re.IGNORECASE)
_OFTEN_EDITABLE = ("diff_gaussian_rasterization", "simple_knn", "gsplat", "nerfacc", "tinycudann_bindings")
"""Installed with ``pip install -e``, their files are in no distribution's list."""
_LIBRARY_NAMES_WITHIN = 16 << 20
_OF_ANOTHER_TORCH = re.compile(
    r"undefined symbol: _ZNK?(3c10|2at|5torch|6caffe2)\w*|lib(cudart|c10_cuda)\.so[.\d]*: cannot"
)
_LOAD_WITHIN_S = 120
# A fat binary begins with its magic number, version and header size. It is followed by entries, one for each GPU.
_FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_ENTRY = struct.Struct("<HHIQ12xI")
_PTX, _MACHINE_CODE = 1, 2


class Code(NamedTuple):
    architecture: int
    """As 86 for compute capability 8.6."""
    is_ptx: bool

    def runs_on(self, gpu: int) -> bool:
        """The driver compiles PTX for any later GPU. Machine code runs only within its generation."""
        return self.architecture <= gpu and (self.is_ptx or self.architecture // 10 == gpu // 10)


def find_extensions() -> dict[str, list[Path]]:
    """By package, the libraries that link against torch."""
    found: dict[str, set[Path]] = {}
    for distribution in importlib.metadata.distributions():
        name = distribution.metadata["Name"] or ""
        if not _NOT_EXTENSIONS.match(name):
            files = (Path(str(distribution.locate_file(f))) for f in distribution.files or () if f.suffix == ".so")
            found[name] = set(filter(_links_against_torch, files))
    for name in _OFTEN_EDITABLE:
        spec = importlib.util.find_spec(name)
        files = (
            file for folder in (spec and spec.submodule_search_locations) or () for file in Path(folder).glob("*.so")
        )
        found.setdefault(name, set()).update(set(filter(_links_against_torch, files)).difference(*found.values()))
    return {name: sorted(files) for name, files in found.items() if files}


def list_code(library: Path) -> set[Code]:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return set(_read_entries(content))


def find_load_errors(libraries: list[Path]) -> dict[Path, str]:
    """Of those that do not fit this torch. Another error may only mean that the package loads more first."""
    try:
        given = json.dumps(list(map(str, libraries)))
        done = subprocess.run(
            python_running(__name__), input=given, capture_output=True, text=True, timeout=_LOAD_WITHIN_S
        )
    except subprocess.TimeoutExpired as error:
        log.ignored(error)
        return {}
    errors = (line.partition("\t") for line in done.stdout.splitlines())
    return {Path(path): found[0] for path, _, error in errors if (found := _OF_ANOTHER_TORCH.search(error))}


def main() -> None:
    import torch  # noqa: F401

    for library in json.load(sys.stdin):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            print(f"{library}\t{error}", flush=True)
    os._exit(0)


def _links_against_torch(library: Path) -> bool:
    with log.ignoring(OSError), open(library, "rb") as file:
        return b"libc10.so\0" in file.read(_LIBRARY_NAMES_WITHIN)
    return False


def _read_entries(content: mmap.mmap) -> Iterator[Code]:
    start = content.find(_FAT_BINARY)
    while 0 <= start < len(content) - 16:
        at = start + 16
        end = min(at + struct.unpack_from("<Q", content, start + 8)[0], len(content))
        while at + _ENTRY.size <= end:
            kind, _, header_size, size, architecture = _ENTRY.unpack_from(content, at)
            if header_size < _ENTRY.size:
                break
            if kind in (_PTX, _MACHINE_CODE):
                yield Code(architecture, kind == _PTX)
            at += header_size + size
        start = content.find(_FAT_BINARY, min(at, end))
