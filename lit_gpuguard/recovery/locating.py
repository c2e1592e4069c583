"""Finding one copy of a fit from which every rank can go on. The nodes may share no disk, and some may be new."""

from __future__ import annotations

import tempfile
from pathlib import Path

from lit_gpuguard.rank.peers import Peers
from lit_gpuguard.recovery import journal
from lit_gpuguard.recovery.archive import Archive
from lit_gpuguard.recovery.journal import FitRecord

_SENT_AT_ONCE = 32 << 20
"""Under NCCL it passes through the GPU."""


def find_copy(record: FitRecord, peers: Peers) -> tuple[str, Archive] | None:
    """The path and this rank's file of the newest copy that has every rank. All ranks call it together."""
    journal.wait_for_copies(record.fit)
    own: dict[str, tuple[str, Archive]] = {}
    for file in sorted(Path(record.folder).glob("rescue*.ckpt")):
        archive = Archive.open(file)
        if archive is not None and archive.manifest.fit == record.fit and archive.has_rank(peers.rank):
            own[archive.manifest.token] = str(file), archive
    everyones = peers.gather(
        {token: (path, archive.manifest._replace(entries={})) for token, (path, archive) in own.items()}
    )
    seen = {token: found for theirs in everyones for token, found in theirs.items()}
    for token in sorted(seen, key=lambda token: (seen[token][1].progress, token), reverse=True):
        holders = [rank for rank, theirs in enumerate(everyones) if token in theirs]
        if len(holders) == peers.world_size:
            return own[token]
        path, manifest = seen[token]
        if manifest.has_all_ranks:
            return path, _send(own[token][1] if token in own else None, holders[0], peers)
    return None


def _send(archive: Archive | None, source: int, peers: Peers) -> Archive:
    """Give the file to the ranks that cannot see it."""
    received = tempfile.TemporaryFile()  # noqa: SIM115
    is_source = archive is not None and peers.rank == source
    if archive is not None and is_source:
        archive.file.seek(0)
    while chunk := peers.broadcast(archive.file.read(_SENT_AT_ONCE) if archive and is_source else b"", source):
        if archive is None:
            received.write(chunk)
    return archive or Archive(received)
