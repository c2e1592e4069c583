"""Going on from a checkpoint: choosing it after a restart, and taking up a rescued one at its very batch."""

from __future__ import annotations

import inspect
import math
import os
from typing import Any, Callable, NamedTuple

import torch.distributed as dist

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.agreement import gather
from lit_gpuguard.frameworks.trainer.rescue import CHECKPOINT_KEY
from lit_gpuguard.frameworks.trainer.rescue.position import Position
from lit_gpuguard.frameworks.trainer.schedule import Task
from lit_gpuguard.rank import slow
from lit_gpuguard.recovery import RESCUE_FILE, notes
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.terminal import say


class _Candidate(NamedTuple):
    """Of two with the same step a rescue is the better, and then the one that the lower rank has."""

    step: int
    is_rescue: bool
    negative_rank: int
    path: str


class Resuming(Task):
    def __init__(self, trainer: Any, position: Position, restarts: dict[str, int]) -> None:
        """``restarts`` has the name of each note that may lead to a checkpoint, and its engine's count of restarts."""
        self._trainer, self._position, self._restarts = trainer, position, restarts
        self._saved: dict[str, Any] | None = None
        self._weights: dict[str, Any] = {}
        self.has_loaded = False
        self.path = ""

    def load(self, load: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for Lightning's first reading of a checkpoint, which ``load`` does. The ranks have met by then."""
        self.has_loaded = True
        if self._restarts and any(gather(self._trainer, any(self._restarts.values()))):
            path = self._load_newest(load, path, *args, **kwargs)
        else:
            load(path, *args, **kwargs)
        self.path = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""
        self._keep_own_part()

    def before_batch(self, batch: int) -> None:
        self.due = math.inf
        try:
            with slow.paused("going back to its place in the data"):
                self._take_up()
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.debug("the exact resume has failed", exc_info=error)
            say(f"rank {self._trainer.global_rank} goes on, but not from its very batch: {error!r}.")
        self._saved, self._weights = None, {}

    @property
    def _loaded(self) -> dict[str, Any]:
        return upstream.LOADED_CHECKPOINT.of(upstream.CHECKPOINT_CONNECTOR.of(self._trainer))

    def _load_newest(self, load: Callable[..., None], own_path: Any, *args: Any, **kwargs: Any) -> Any:
        rank, failure = self._trainer.global_rank, None
        try:
            load(own_path, *args, **kwargs)
        except Exception as error:  # the script's own file may be the one that was being written
            failure = error
        own_step = self._loaded.get("global_step", -1) if failure is None else -1
        own = _Candidate(own_step, CHECKPOINT_KEY in self._loaded, -rank, str(own_path))
        everyones = gather(self._trainer, [own, *self._find_noted(spoilt=own_path if failure else None)])
        best = max(candidate for candidates in everyones for candidate in candidates)
        if best.step < 0 and failure is not None:
            raise failure
        if all(candidates[0].step == best.step and candidates[0][1] == best.is_rescue for candidates in everyones):
            return own_path
        has_file = os.path.exists(best.path) or rank == -best.negative_rank
        if has_file:  # this job wrote it, so it can be trusted with any class
            load(best.path, **{"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {})
        if not all(gather(self._trainer, has_file)):
            self._share(source=-best.negative_rank)
        if rank == 0:
            say(f"resuming from step {best.step}, with {best.path}")
            if not best.is_rescue:
                say("that is the script's own checkpoint, which has no random state and no place in the data.")
        return best.path

    def _find_noted(self, spoilt: Any) -> list[_Candidate]:
        noted = {path: step for note in self._restarts for path, step in notes.read(note).items()}
        return [
            _Candidate(step, os.path.basename(path) == RESCUE_FILE, -self._trainer.global_rank, path)
            for path, step in noted.items()
            if os.path.exists(path) and not (spoilt and path == os.path.abspath(spoilt))
        ]

    def _share(self, source: int) -> None:
        """Send the checkpoint to the nodes that cannot see its file."""
        parcel = [self._loaded]
        dist.broadcast_object_list(parcel, source)
        setattr(upstream.CHECKPOINT_CONNECTOR.of(self._trainer), upstream.LOADED_CHECKPOINT.name, parcel[0])

    def _keep_own_part(self) -> None:
        ranks = self._loaded.get(CHECKPOINT_KEY, {}).get("ranks", ())
        if len(ranks) == self._trainer.world_size:
            self._saved, self._weights, self.due = ranks[self._trainer.global_rank], self._loaded["state_dict"], 0

    def _take_up(self) -> None:
        assert self._saved is not None
        fit_loop = self._trainer.fit_loop
        # The copy was made right here, before a batch. A restarting loop would repeat or skip what came before that.
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            setattr(loop, upstream.IS_RESTARTING.name, False)
        self._position.restore(self._saved)
        # Lightning loads the weights before on_fit_start, where threestudio's systems initialise their geometry.
        self._trainer.lightning_module.load_state_dict(self._weights, strict=False)
