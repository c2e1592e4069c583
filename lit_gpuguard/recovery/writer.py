"""Writing a fit's newest copy to disk. The sentinel does it, in the background, and needs no rank and no GPU for it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from lit_gpuguard.recovery import RESCUE_FILE, Place, archive, journal, slots
from lit_gpuguard.recovery.archive import Archive, Manifest
from lit_gpuguard.system import log

_CLAIM_PREFIX = ".copy-"


class Written(NamedTuple):
    path: str
    step: int


class FitWriter:
    """Holds the slots of one fit on this node. Each fit has one file, which a newer copy replaces."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.slots_by_rank: dict[int, list[int]] = {}
        self.is_kept = place.is_kept
        self._lock = contextlib.ExitStack()

    def open(self) -> None:
        self._lock = journal.hold_copies(self.place.fit)

    def find_newest(self) -> Written | None:
        """What ``write`` would write. It does not touch the disk."""
        with slots.newest_copy(list(self.slots_by_rank.values())) as files:
            manifest = self._manifest_in(files)
        return Written(str(self._path_of(manifest)), manifest.step) if manifest else None

    def write(self, is_last: bool = False) -> Written | None:
        """``is_last`` says that the job ends, so that the ranks may have added to a copy that is on disk already."""
        with slots.newest_copy(list(self.slots_by_rank.values())) as files:
            manifest = self._manifest_in(files)
            if files is None or manifest is None:
                return None
            path = self._path_of(manifest)
            path.parent.mkdir(parents=True, exist_ok=True)
            claim = path.with_name(f"{_CLAIM_PREFIX}{path.name}-{manifest.token}-{int(is_last)}")
            if _claim(claim):
                self._replace(files, path, claim)
        if is_last and self.place.link and manifest.has_all_ranks:
            return Written(_link(path, Path(self.place.link)), manifest.step)
        return Written(str(path), manifest.step)

    def close(self) -> None:
        """Free the memory, and remove the file unless something has called for it."""
        for fds in self.slots_by_rank.values():
            for fd in fds:
                os.close(fd)
        if not self.is_kept:
            journal.discard(self.place.fit, self.place.folder, self.place.link)
        self._lock.close()

    def _manifest_in(self, files: slots.Files | None) -> Manifest | None:
        """``None`` unless all of the node's ranks have passed their slots."""
        if files is None or archive.MANIFEST_ENTRY not in files:
            return None
        manifest = Manifest.decode(files[archive.MANIFEST_ENTRY])
        return manifest if manifest.ranks_on_node == len(self.slots_by_rank) else None

    def _path_of(self, manifest: Manifest) -> Path:
        if manifest.has_all_ranks or self.place.node == 0:
            return Path(self.place.folder, RESCUE_FILE)
        return Path(self.place.folder, f"rescue-node{self.place.node}.ckpt")

    def _replace(self, files: slots.Files, path: Path, claim: Path) -> None:
        """Clear away what earlier writes have left first, since a killed one leaves a large file."""
        for old in [*path.parent.glob(f"{_CLAIM_PREFIX}{path.name}-*"), *path.parent.glob(f".{path.name}.*")]:
            if old != claim:
                old.unlink(missing_ok=True)
        try:
            archive.write(files, path)
        except OSError:
            claim.unlink(missing_ok=True)
            raise


def find_on_disk(place: Place) -> Written | None:
    path = Path(place.folder, RESCUE_FILE)
    found = Archive.open(path)
    if found is None:
        return None
    found.close()
    return Written(str(path), found.manifest.step)


def _claim(claim: Path) -> bool:
    """Of the nodes that share a disk, only the first to come writes a copy."""
    with log.ignoring(FileExistsError):
        claim.touch(exist_ok=False)
        return True
    return False


def _link(path: Path, link: Path) -> str:
    with log.ignoring(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            link.unlink()
        link.symlink_to(os.path.relpath(path, link.parent))
        return str(link)
    return str(path)
