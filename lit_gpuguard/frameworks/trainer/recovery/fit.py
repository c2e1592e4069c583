"""One fit's recovery, from its setup to its end. ``patches`` calls the methods in the order in which they stand."""

from __future__ import annotations

import math
import os
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer import patches
from lit_gpuguard.frameworks.trainer.call import TrainerCall
from lit_gpuguard.frameworks.trainer.recovery import by_hand, restart
from lit_gpuguard.frameworks.trainer.recovery.copies import CopyTask
from lit_gpuguard.frameworks.trainer.recovery.curves import Curves
from lit_gpuguard.frameworks.trainer.recovery.position import Position
from lit_gpuguard.frameworks.trainer.recovery.restart import Restart
from lit_gpuguard.frameworks.trainer.recovery.resume import Resume
from lit_gpuguard.frameworks.trainer.recovery.saves import Saves
from lit_gpuguard.frameworks.trainer.recovery.state import TrainerState, find_sharding, has_sharding_strategy
from lit_gpuguard.frameworks.trainer.recovery.step_notes import StepNotes
from lit_gpuguard.rank import resume_points
from lit_gpuguard.rank.call import Task
from lit_gpuguard.recovery.archive import Milestone
from lit_gpuguard.settings import Settings
from lit_gpuguard.system import boundary, log


class FitRecovery(Task):
    """Without ``rescue`` it only follows the script's own checkpoints, unless it is given a rescued one."""

    def __init__(self, call: TrainerCall, settings: Settings) -> None:
        self.call, self.trainer = call, call.trainer
        self.saves = Saves(self.trainer, self._note_saves, self._copy_soon)
        self.step_notes = StepNotes(self._note_afterwards)
        self.has_loaded = self.is_in_stage = self.is_replaying = False
        self.began_afresh = True
        """Whether Lightning has loaded no checkpoint."""
        self.position: Position | None = None
        self.state: TrainerState | None = None
        self.curves = Curves()
        self.problem: str | None = None
        """Why this fit's state can be neither copied nor put back."""
        self._settings = settings
        self._loaded_path = ""
        self._restart: Restart | None = None
        self._resume: Resume | None = None
        self._copies: CopyTask | None = None
        if settings.rescue:
            restart.prepare_loggers(self.trainer, settings.report_dir)

    def before_setup(self) -> None:
        if self._settings.rescue and self._restart is None:
            self.follow_position()
            self._restart = Restart(self, self._settings.report_dir or os.curdir)

    def follow_position(self) -> Position:
        if self.position is None:
            patches.patch_for_recovery(self.trainer)
            self.position = Position(self.trainer)
        return self.position

    def load(self, load: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for ``load``, with which Lightning restores the model from ``ckpt_path``."""
        self.has_loaded = True
        if self._restart is not None:
            path = self._restart.before_loading(path)
        try:
            self._resume = by_hand.load(self, lambda given: load(given, *args, **kwargs), path)
        except Exception as error:
            # The script's own file may be the one that was being written when the job failed.
            if self._restart is None or not self._restart.puts_off(error):
                raise
        connector = upstream.CHECKPOINT_CONNECTOR.of(self.trainer)
        self.began_afresh = not upstream.LOADED_CHECKPOINT.of(connector)
        self._loaded_path = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""

    def before_stage(self) -> None:
        """Setup is over, and so are the Tuner's own loops. The sanity check comes next."""
        self.is_in_stage = True
        resume_points.note_fit(None)
        resume_points.note_start(self._loaded_path, self.trainer.global_step)

    def run(self, run_loop: Callable[[], None]) -> None:
        """Stands in for the whole training loop."""
        if self.position is not None:
            self.trainer.fit_loop.setup_data()  # as the loop is about to. The loaders are a part of the state
            self._prepare()
        if not self._settings.rescue:
            resume_points.note_obstacle("rescue is off")
        self.call.start(self.call.batches.completed)
        milestone = self._resume.milestone if self._resume else Milestone.BEFORE_BATCH
        if self._restart is not None and self._restart.has_nothing_to_train:
            return
        if milestone is Milestone.BEFORE_BATCH:
            run_loop()
        elif milestone is Milestone.TRAINED:
            self._run_closing_hooks()
        if self._restart is not None and self._restart.is_journaled:
            if self._copies is not None:
                self._copies.take_last(Milestone.FINISHED, is_needed=milestone is not Milestone.FINISHED)
            self._restart.note_end()

    def enter_resumed_epoch(self) -> bool:
        """Return whether the epoch that Lightning is about to start had started before the copy."""
        return self._resume is not None and self._resume.enter_epoch()

    def before_iteration(self) -> None:
        if self.position is not None and self.is_in_stage:
            self.position.before_iteration()
            self.call.reschedule()

    def before_batch(self, batch: int) -> None:
        """Only before the first."""
        self.due = math.inf
        if self.state is not None:
            boundary.contained(self.state.graph.settle)()
        if self._resume is not None:
            self._resume.go_to_batch()

    def after_tasks(self) -> None:
        """A batch with a task has been run to its end."""
        resume, self._resume = self._resume, None
        if resume is not None:
            resume.check_first_step()

    def before_closing_hooks(self) -> None:
        self.after_tasks()
        if self._restart is not None and self._copies is not None and self._restart.is_journaled:
            self._copies.take_last(Milestone.TRAINED)

    def close(self) -> None:
        self.curves.close()
        if self._copies is not None:
            self._copies.close()

    def note_end_of_copies(self) -> None:
        if self._restart is not None:
            self._restart.note_end_of_copies()

    def _prepare(self) -> None:
        """Find the state, put an earlier one back if there is any, and begin to copy."""
        assert self.position is not None
        self.problem = find_sharding(self.trainer)
        if self.problem is None:
            self._find_state()
        elif has_sharding_strategy(self.trainer):
            self.curves.follow(self.trainer, self._note_afterwards)
        self.problem = next(filter(None, self.call.peers.gather(self.problem)), None)  # collectives depend on it
        if self.problem is not None:
            self.state = None
        if self._restart is not None:
            self._resume = self._restart.choose(self._resume)
        if self._resume is not None:
            self._resume = self._resume.begin()
        self.due = 0
        self.call.tasks[:0] = [self, self.position]
        goes_on_from_own = self.problem is not None and self._restart is not None and self._restart.is_journaled
        if self._restart is not None:
            resume_points.note_fit(self._restart.place.fit)
        if self._restart is not None and not goes_on_from_own:
            self._copies = CopyTask(self, self._restart.place)
            self.call.tasks.insert(2, self._copies)
        if self.problem is not None and not goes_on_from_own:
            resume_points.note_obstacle(self.problem)

    def _find_state(self) -> None:
        try:
            self.state = TrainerState(self.trainer, self.follow_position().reloads)
            self.curves.follow(self.trainer, self._note_afterwards)
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.debug("the search for the state has failed", exc_info=error)
            self.state, self.problem = None, f"looking for the training state raised {error!r}"

    def _run_closing_hooks(self) -> None:
        """The last batch was over. The start hooks run too, since the closing ones may count on them."""
        assert self._resume is not None
        self.trainer.fit_loop.on_run_start()
        self._resume.put_back_for_good()
        self.trainer.fit_loop.on_run_end()

    def _note_saves(self) -> None:
        if self._restart is not None:
            self._restart.note_saves(self.saves.all)

    def _copy_soon(self) -> None:
        if self._copies is not None:
            self._copies.copy_soon()
            self.call.reschedule()

    def _note_afterwards(self) -> None:
        if self._copies is not None:
            self._copies.note_afterwards()
