"""A fit's record in its job's journal, and what a restart does with the record of an earlier start."""

from __future__ import annotations

import itertools
import os
import sys
from typing import TYPE_CHECKING, Any, Callable

from lit_gpuguard import launchers, upstream
from lit_gpuguard.checks.loop import list_trained, to_local
from lit_gpuguard.checks.model_state import as_ddp
from lit_gpuguard.frameworks.trainer.recovery import curves, identification, outputs
from lit_gpuguard.frameworks.trainer.recovery.checkpoint import restore_late
from lit_gpuguard.frameworks.trainer.recovery.resume import Resume, ResumeFromCopy, refuse, tell
from lit_gpuguard.frameworks.trainer.recovery.state import has_sharding_strategy
from lit_gpuguard.launchers import slurm
from lit_gpuguard.rank import resume_points, slow
from lit_gpuguard.recovery import RESCUE_FILE, Place, choice, fingerprints, journal, locating
from lit_gpuguard.recovery.archive import Milestone
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.recovery.journal import FitRecord, Save
from lit_gpuguard.system import boundary, log

if TYPE_CHECKING:
    from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery

_fits = itertools.count()
_LOSES = "which has no random state and no place in the data"


def prepare_loggers(trainer: Any, report_dir: str | None) -> None:
    """Call it before any logger begins, also in a call that is no fit."""
    if trainer.is_global_zero and _find_open_records(report_dir):
        curves.keep_csv_rows(upstream.find_namespace(trainer))


class Restart:
    """Make it before the setup hooks. All ranks hold the same records, and so come to the same decisions."""

    def __init__(self, fit: FitRecovery, report_dir: str) -> None:
        self._fit, self._trainer, self._peers = fit, fit.trainer, fit.call.peers
        self._starts = launchers.find_starts()
        self._identity = self._identify(identification.before_setup)
        self._load_error: Exception | None = None
        self._unloaded_path: Any = None
        """The ``ckpt_path`` with which the script means to resume, where a copy does that better."""
        self._is_sharded = has_sharding_strategy(self._trainer)
        self.has_nothing_to_train = False
        self._has_chosen_checkpoint = False
        own_records = _find_open_records(report_dir) if self._peers.is_first_on_node else []
        own_identity = self._identity if self._peers.rank == 0 else None
        everyones = self._peers.gather((own_records, own_identity, os.urandom(4).hex()))
        self._earlier = journal.merge(record for records, _, _ in everyones for record in records)
        _, identity, name = everyones[0]
        assert identity is not None
        self._record = FitRecord(name, self._starts, identity, journal.folder_of(name, report_dir))
        self._is_same_fit = False
        self._is_first_fit = next(_fits) == 0
        self._pinned = choice.find_same(self._earlier, identity)
        if self._pinned is not None:
            outputs.pin(self._trainer, self._pinned.outputs)

    @property
    def is_journaled(self) -> bool:
        """Whether some launcher may start the job again."""
        return bool(self._starts) and (self._fit.problem is None or self._is_sharded)

    @property
    def place(self) -> Place:
        record = self._record
        return Place(record.fit, record.folder, self._peers.node, record.link, is_kept=self._is_same_fit)

    def before_loading(self, path: Any) -> Any:
        """Return the checkpoint that Lightning is to load."""
        self._identity |= self._identify(identification.before_loading)
        if self._is_sharded and self._pinned is not None and (own := self._find_own_checkpoint(self._pinned)):
            self._has_chosen_checkpoint = True  # now, since each of these strategies has its own time for loading
            return own.path
        if not path and self._starts and not self._earlier:
            return self._find_checkpoint_of_0_2() or path
        if path and self._has_copy_of_fresh_start():
            self._unloaded_path = path
            return None
        return path

    def puts_off(self, load_error: Exception) -> bool:
        """Whether a copy may make up for a ``ckpt_path`` that cannot be read. If none does, the error comes then."""
        has_read_it = upstream.LOADED_CHECKPOINT.of(upstream.CHECKPOINT_CONNECTOR.of(self._trainer))
        if self._pinned is not None and not has_read_it and not boundary.is_from_signal_handler(load_error):
            self._load_error = load_error
        return self._load_error is not None

    def choose(self, by_hand: Resume | None) -> Resume | None:
        """Decide how the fit goes on, and enter it in the journal. ``by_hand`` is of the script's ``ckpt_path``."""
        self._record.link = _find_link(self._trainer)
        if not self.is_journaled:
            return by_hand
        has_loaded = not self._fit.began_afresh
        own = self._identity | self._identify(lambda trainer: identification.before_training(trainer, has_loaded))
        identity = self._record.identity = identification.of_job(self._peers.gather(own))
        same, resume = choice.find_same(self._earlier, identity), by_hand
        if self._has_chosen_checkpoint and same is not self._pinned:
            refuse(self._fit, "this fit differs from the one that failed, in its model or its data")
        if same is not None and self._is_sharded:
            self._continue_sharded(same)
        elif same is not None:
            resume = self._continue(same, by_hand)
        elif interrupted := choice.find_interrupted(self._earlier, identity):
            resume = self._give_up_on(interrupted, by_hand)
        if self._unloaded_path is not None and same is not self._pinned and resume is None:
            restore_late(self._trainer, self._unloaded_path)
        if self._load_error is not None and resume is None and self._trainer.global_step == 0:
            raise self._load_error
        self._enter_in_journal()
        return resume

    def note_saves(self, saves: list[Save]) -> None:
        self._record.saves = saves
        self._save(self._record)

    def note_end_of_copies(self) -> None:
        self._record.has_old_copy = True
        self._save(self._record)

    def note_end(self) -> None:
        trainer = self._trainer
        has_converged = any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)
        self._record.last_step = trainer.global_step
        self._record.is_finished, self._record.is_paused = True, bool(trainer.should_stop) and not has_converged
        self._save(self._record)

    def _has_copy_of_fresh_start(self) -> bool:
        record = self._pinned
        if record is None or record.is_paused or record.has_old_copy:
            return False
        with slow.paused("looking for the rescued state"):
            found = locating.find_copy(record, self._peers)
        if found is not None:
            found[1].close()
        return found is not None and found[1].manifest.began_afresh

    def _continue(self, record: FitRecord, by_hand: Resume | None) -> Resume | None:
        """The guard's copy comes first, even if the script's own checkpoint is newer. Only a copy resumes exactly."""
        was_requeued = slurm.is_in_job() and record.starts[0] != self._starts[0]
        self._record, self._is_same_fit = record, True
        record.starts, record.is_abandoned = self._starts, False
        has_own = not self._fit.began_afresh and by_hand is None
        if has_own and record.is_paused and was_requeued:
            record.is_finished = False
            self._go_on_from_own_checkpoint(None)
            return None
        with slow.paused("looking for the rescued state"):
            found = locating.find_copy(record, self._peers)
        own = self._find_own_checkpoint(record)
        if record.is_finished and (found is None or found[1].manifest.milestone is Milestone.BEFORE_BATCH):
            self._begin_again(record, "this fit had finished, and its final state is lost")
            return None
        # A copy cannot take back what a later checkpoint has changed, once the script has loaded that.
        newest_own_step = self._trainer.global_step if has_own else 0
        if record.has_old_copy and own is not None:
            newest_own_step = max(newest_own_step, own.step)
        if found is not None and found[1].manifest.step >= newest_own_step:
            return self._go_on_from_copy(ResumeFromCopy(self._fit, *found, is_restart=True))
        if own is not None and own.step > self._trainer.global_step and by_hand is None:
            self._go_on_from_own_checkpoint(own)
        elif has_own:
            self._go_on_from_own_checkpoint(None)
        elif by_hand is None:
            self._begin_again(record, "no copy of its state is left, or none had been taken yet")
        return by_hand

    def _continue_sharded(self, record: FitRecord) -> None:
        self._record, self._is_same_fit = record, True
        record.starts, record.is_abandoned = self._starts, False
        if record.is_finished and not record.is_paused:
            if self._trainer.global_step != record.last_step:
                self._begin_again(record, "this fit had finished, and no checkpoint has its last step")
                return
            self.has_nothing_to_train = True
        if self._fit.began_afresh:
            self._begin_again(record, "it had saved no whole checkpoint, and sharded state is not copied")
        else:
            record.is_finished = self.has_nothing_to_train
            self._go_on_from_own_checkpoint(None)

    def _go_on_from_copy(self, resume: ResumeFromCopy) -> Resume | None:
        problem = resume.find_problem()
        if problem is not None:
            self._begin_again(self._record, problem)
            return None
        self._fit.saves.continue_from(self._record.saves, resume.part.about["saves"])
        resume.before_training = lambda: self._rewind_curves(resume)
        return resume

    def _go_on_from_own_checkpoint(self, save: Save | None) -> None:
        """With no ``save``, the script has loaded one itself."""
        fit, trainer = self._fit, self._trainer
        if save is not None:
            restore_late(trainer, save.path)
            resume_points.note_checkpoint(save.path, save.step)
        if any(self._peers.gather(fingerprints.has_nan(list(map(to_local, list_trained(trainer.optimizers)))))):
            refuse(fit, "the weights in the script's own checkpoint hold NaN")
        saves = self._record.saves
        fit.saves.continue_from(saves, [save.path for save in saves if save.step <= trainer.global_step])
        fit.curves.rewind_to_step(upstream.LOGGER_STEP.of(trainer.fit_loop.epoch_loop))
        tell(
            self._fit,
            f"resumed, but from the script's own checkpoint, {_LOSES}. It goes on from step {trainer.global_step}.",
        )

    def _give_up_on(self, record: FitRecord, by_hand: Resume | None) -> Resume | None:
        """This fit may be meant as the one that was interrupted, and is not the same."""
        differences = self._record.identity.differences(record.identity)
        reason = f"this fit differs from the one that failed, in its {' and its '.join(differences[:3])}"
        folders = outputs.list_folders(outputs.describe(self._trainer))
        shares_folder = bool(set(folders) & set(outputs.list_folders(record.outputs)))
        self._begin_again(record, reason, may_overwrite=self._peers.broadcast(shares_folder, 0))
        record.is_abandoned = True
        self._save(record)
        is_its_copy = isinstance(by_hand, ResumeFromCopy) and by_hand.manifest.fit == record.fit
        return None if is_its_copy else by_hand

    def _begin_again(self, record: FitRecord, reason: str, may_overwrite: bool = True) -> None:
        saved = [save for save in record.saves if "://" in save.path or os.path.exists(save.path)]
        if may_overwrite and any(self._peers.gather(bool(saved))):
            refuse(self._fit, f"{reason}. Beginning again could overwrite its checkpoints")
        self._fit.curves.set_aside()
        self._record.is_finished = False
        tell(self._fit, f"cannot resume: {reason}. It begins again, which overwrites nothing.")

    def _find_own_checkpoint(self, record: FitRecord) -> Save | None:
        """The newest that every rank can read. It has only rank 0's weights, so all ranks must hold the same."""
        ddp = as_ddp(self._trainer.strategy.model)
        if self._peers.world_size > 1 and not self._is_sharded and (ddp is None or ddp.parameters_to_ignore):
            return None
        readable = [save for save in record.saves if save.can_resume and os.path.exists(save.path)]
        common = set.intersection(*map(set, self._peers.gather(readable)))
        return max(common, key=lambda save: (save.step, save.path), default=None)

    def _find_checkpoint_of_0_2(self) -> str | None:
        """That release numbered a script's fits as they came, which is sure only for the first."""
        trainer, noted = self._trainer, []
        name = repr([sys.argv, "0.1", type(trainer.lightning_module).__qualname__])
        for start in self._starts:
            if start.number and self._is_first_fit:
                noted += journal.read_notes_of_0_2(start.job, name)
        root = os.path.abspath(trainer.default_root_dir)
        folders = (os.path.dirname(self._record.folder), root)
        readable = [save for save in noted if os.path.exists(save.path) and save.path.startswith(folders)]
        common = set.intersection(*map(set, self._peers.gather(readable)))
        newest = max(common, key=lambda save: (save.step, save.path.endswith(RESCUE_FILE)), default=None)
        if newest is not None and not newest.path.endswith(RESCUE_FILE):
            tell(
                self._fit,
                f"resumed, but from the script's own checkpoint, {_LOSES}. It goes on from step {newest.step}.",
            )
        return newest.path if newest else None

    def _rewind_curves(self, resume: ResumeFromCopy) -> None:
        record = self._record
        later = [other for other in self._earlier if other.began > record.began]
        is_last = not any(outputs.share_a_logger(other.outputs, record.outputs) for other in later)
        uploads = resume.part.afterwards.get("uploads", {})
        self._fit.curves.rewind(resume.part.about["curves"], uploads, record.log_writers, is_last)

    def _enter_in_journal(self) -> None:
        record = self._record
        where, writer = self._peers.broadcast((outputs.describe(self._trainer), curves.name_this_writer()), 0)
        record.outputs = where
        record.log_writers.append(writer)
        if self._peers.is_first_on_node:
            journal.prune(self._starts[0].job)
        self._save(record)

    def _save(self, record: FitRecord) -> None:
        if self.is_journaled and self._peers.is_first_on_node and not journal.save(record):
            resume_points.note_obstacle(f"neither {record.folder} nor the user's cache can be written")

    def _identify(self, identify: Callable[[Any], Identity]) -> Identity:
        """A fit that cannot be described is never taken for another."""
        if not self._starts:
            return Identity({}, {}, {})
        try:
            return identify(self._trainer)
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.debug("the fit cannot be identified", exc_info=error)
            return Identity({"model class": os.urandom(8).hex()}, {}, {})


def _find_open_records(report_dir: str | None) -> list[FitRecord]:
    starts = launchers.find_starts()
    if not any(start.number for start in starts):
        return []
    return choice.list_open(journal.find(starts[0].job, report_dir), starts)


def _find_link(trainer: Any) -> str | None:
    """threestudio's next stage looks for the config beside the folder of the checkpoint that it is given."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder and "threestudio" in sys.modules:
        return os.path.abspath(os.path.join(folder, RESCUE_FILE))
    return None
