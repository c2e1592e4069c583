"""When a fit's state is copied, and when a copy goes to disk."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING

from lit_gpuguard.frameworks.trainer.recovery.checkpoint import CheckpointMaker
from lit_gpuguard.link import messages
from lit_gpuguard.rank import slow
from lit_gpuguard.rank.call import Task
from lit_gpuguard.rank.session import session
from lit_gpuguard.recovery import Place, fingerprints, pickles
from lit_gpuguard.recovery.archive import Manifest, Milestone
from lit_gpuguard.recovery.rank_state import RankState
from lit_gpuguard.recovery.snapshotter import Part, Round, Snapshotter
from lit_gpuguard.system.terminal import say, say_once

if TYPE_CHECKING:
    from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery

_SHARE_OF_TIME = 0.009
"""A little under 1%, since a copy also empties the caches for the next step."""
_FIRST_DISK_GAP_S, _LONGEST_DISK_GAP_S = 10.0, 180.0


class CopyTask(Task):
    """All ranks copy before the same batch, and agree on the next one."""

    def __init__(self, fit: FitRecovery, place: Place) -> None:
        self._fit, self._place = fit, place
        self._peers = fit.call.peers
        self._snapshotter = Snapshotter(self._peers)
        self._snapshotter.problem = fit.problem
        self._rank_state = RankState(fit.state.graph) if fit.state else None
        self._checkpoints = CheckpointMaker(fit.trainer)
        self._last_batch: int | None = None
        self._next_on_disk_s, self._disk_gap_s = 0.0, _FIRST_DISK_GAP_S
        """Both count the time that the ranks agree to have trained."""
        self._is_for_disk = False
        session.send(messages.RescueSlots(place, self._peers.is_first_on_node), self._snapshotter.fds)

    @property
    def is_on(self) -> bool:
        return self.due < math.inf

    def start(self, batch: int) -> None:
        self.due = batch + 1  # an optimizer has its state only after its first step

    def close(self) -> None:
        self._snapshotter.close()

    def copy_soon(self) -> None:
        """Copy before the next batch. ``ModelCheckpoint`` may have deleted the file that older copies know as best."""
        if self.is_on and self._last_batch is not None:
            self.due = 0

    def before_batch(self, batch: int) -> None:
        fit = self._fit
        if fit.trainer.lightning_module.automatic_optimization and not fit.call.is_between_steps:
            return
        outcome = self._take(Milestone.BEFORE_BATCH)
        if outcome.failed_rank is not None:
            return
        if self._last_batch is None:  # the first batch is slower than the others, and so is the first copy
            gap = 1.0
        else:
            gap = outcome.cost_s / _SHARE_OF_TIME / (outcome.since_last_s / max(1, batch - self._last_batch))
        self.due, self._last_batch = batch + math.ceil(gap), batch
        self._next_on_disk_s -= outcome.since_last_s
        if outcome.is_taken:
            fit.step_notes.open()
            self._is_for_disk = self._next_on_disk_s <= 0

    def after_batch(self) -> None:
        """The copy goes to disk only now, with what its first step gave."""
        self._fit.step_notes.close()
        if self._is_for_disk:
            self._is_for_disk = False
            self._next_on_disk_s, self._disk_gap_s = self._disk_gap_s, min(2 * self._disk_gap_s, _LONGEST_DISK_GAP_S)
            self._ask_for_write(is_final=False)

    def take_last(self, milestone: Milestone, is_needed: bool = True) -> None:
        """Copy a fit that is over, so that a restart need not train it again."""
        if self.is_on and is_needed:
            self._take(milestone)
        if milestone is Milestone.FINISHED:
            self._ask_for_write(is_final=True)

    def note_afterwards(self) -> None:
        fit = self._fit
        self._snapshotter.note_afterwards({"step": fit.step_notes.step, "uploads": fit.curves.count_uploads()})

    def _ask_for_write(self, is_final: bool) -> None:
        if self._peers.is_first_on_node:
            session.send(messages.WriteCopy(is_final))

    def _take(self, milestone: Milestone) -> Round:
        fit, step = self._fit, self._fit.trainer.global_step
        is_last = milestone is not Milestone.BEFORE_BATCH
        with slow.paused("waiting for the disk") if is_last else contextlib.nullcontext():
            outcome = self._snapshotter.take(lambda: self._make_part(milestone), waits_for_disk=is_last)
        if outcome.is_taken:
            fit.step_notes.reset()
            self.note_afterwards()
        if outcome.has_nan and self._peers.rank == 0:
            say_once("rescue keeps the last copy from before a weight became NaN, and takes none while one is.")
        if outcome.failed_rank is not None:
            self.due = math.inf
            fit.note_end_of_copies()
            if outcome.failed_rank == self._peers.rank:
                say(f"rescue is off from step {step}: {self._snapshotter.problem}. Training goes on.")
        return outcome

    def _make_part(self, milestone: Milestone) -> Part:
        fit, state, storages = self._fit, self._fit.state, pickles.Storages()
        assert fit.position is not None and state is not None and self._rank_state is not None
        is_first = self._peers.is_first_on_node
        # Every rank makes the checkpoint, since a callback's `state_dict` may hold a collective.
        with fit.position.keeping_random_state():
            checkpoint = self._checkpoints.make(runs_hooks=is_first)
        pickled = pickles.dump_checkpoint(checkpoint, storages) if is_first else None
        checkpoint_storages, gradients = len(storages.all), state.list_gradients()
        storages.kept_whole = {gradient.untyped_storage().data_ptr() for gradient in gradients}
        files = self._rank_state.dump(state.read_extras() | {"position": fit.position.describe_objects()}, storages)
        about = {
            "position": fit.position.describe(),
            "curves": fit.curves.mark(),
            "saves": [save.path for save in fit.saves.all if not fit.saves.is_superseded(save.path)],
            "unsaved": self._rank_state.unsaved,
            "iterators": self._rank_state.iterators,
        }
        manifest = Manifest(
            self._place.fit,
            fit.trainer.global_step,
            fit.call.batches.completed,
            milestone,
            self._peers.world_size,
            fit.began_afresh,
            self._checkpoints.has_hooks_state,
        )
        reduced = state.find_reduced()
        return Part(
            *(manifest, storages, files, about, pickled, checkpoint_storages),
            replicated=[*state.list_weights(), *gradients, *state.list_moments()],
            is_reduced=lambda tensor: id(tensor) in reduced,
            has_nan=fingerprints.has_nan([weight for weight in state.list_trained() if weight.requires_grad]),
        )
