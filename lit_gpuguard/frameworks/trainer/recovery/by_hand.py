"""Going on from a ``rescue.ckpt`` that the script was given as its ``ckpt_path``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.recovery import CHECKPOINT_KEY
from lit_gpuguard.frameworks.trainer.recovery.checkpoint import restore_late, without_hooks
from lit_gpuguard.frameworks.trainer.recovery.resume import Resume, ResumeFromCheckpoint, ResumeFromCopy, tell
from lit_gpuguard.recovery.archive import Archive, Milestone, RankPart
from lit_gpuguard.system import log

if TYPE_CHECKING:
    from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery

_ONLY_CHECKPOINT = "with only what Lightning's checkpoint has, the random state and the place in the data"


def load(fit: FitRecovery, load_stock: Callable[[Any], None], path: Any) -> Resume | None:
    """Load a checkpoint as far as that is Lightning's job. Returns the rest of the job, if the file is a rescue."""
    archive = Archive.open(path) if isinstance(path, (str, os.PathLike)) else None
    if archive is None:
        load_stock(path)
        return _resume_format_1(fit, path)
    path, manifest = os.fspath(path), archive.manifest
    own = _find_own_archive(archive, path, fit.trainer.global_rank)
    fits = manifest.world_size == fit.trainer.world_size and manifest.milestone is Milestone.BEFORE_BATCH
    has_part = fits and own is not None
    everyones = fit.call.peers.gather((has_part, has_part and own is not None and own.is_original))
    if own is not None and all(is_original for _, is_original in everyones):
        if not manifest.began_afresh:
            _load_ordinary_part(fit, lambda: load_stock(path), manifest.has_hooks_state)
        return _ResumeByHand(fit, path, own, is_restart=False)
    _load_ordinary_part(fit, lambda: load_stock(path), manifest.has_hooks_state)
    if own is not None and all(has_part for has_part, _ in everyones):
        position = RankPart(own, fit.trainer.global_rank).about["position"] | {"loaders": None, "prefetched": None}
        caveat = f"{_ONLY_CHECKPOINT}, since the file is a copy of the one that the guard wrote"
        return ResumeFromCheckpoint(fit, path, position, caveat)
    return None


class _ResumeByHand(ResumeFromCopy):
    def begin(self) -> Resume | None:
        """Where the script has changed too much for the copy, the ordinary checkpoint may still do."""
        problem, fit = self.find_problem(), self._fit
        if problem is None:
            return super().begin()
        if self.manifest.began_afresh:
            _load_ordinary_part(fit, lambda: restore_late(fit.trainer, self.path), self.manifest.has_hooks_state)
        tell(fit, f"resumed, but only as Lightning does from {self.path}, since {problem}.")
        return None


def _find_own_archive(archive: Archive, path: str, rank: int) -> Archive | None:
    """Each node has a file of its own, where the ranks' states are large and differ."""
    if archive.has_rank(rank):
        return archive
    for other in filter(None, map(Archive.open, Path(path).resolve().parent.glob("rescue-node*.ckpt"))):
        if other.manifest.token == archive.manifest.token and other.has_rank(rank):
            return other
    return None


def _load_ordinary_part(fit: FitRecovery, load_it: Callable[[], None], has_hooks_state: bool) -> None:
    """A load hook that misses what its save hook would have added raises ``KeyError``."""
    if not has_hooks_state:
        with log.ignoring(KeyError):
            return load_it()
        with without_hooks(fit.trainer):
            return load_it()
    load_it()


def _resume_format_1(fit: FitRecovery, path: Any) -> Resume | None:
    """Release 0.2 kept each rank's place in the data inside the ordinary checkpoint."""
    loaded = upstream.LOADED_CHECKPOINT.of(upstream.CHECKPOINT_CONNECTOR.of(fit.trainer))
    ranks = loaded.get(CHECKPOINT_KEY, {}).get("ranks", ())
    if len(ranks) != fit.trainer.world_size:
        return None
    caveat = f"{_ONLY_CHECKPOINT}, since the file is of release 0.2"
    return ResumeFromCheckpoint(fit, str(path), dict(ranks[fit.trainer.global_rank]), caveat)
