"""Taking a fit back to the very batch at which it was copied, and checking that it goes on as it did."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from lit_gpuguard import upstream
from lit_gpuguard.errors import ResumeError
from lit_gpuguard.frameworks.trainer.recovery.state import LIMIT_ROOTS, list_loaders, read_counters, write_counters
from lit_gpuguard.rank import resume_points, slow
from lit_gpuguard.recovery import fingerprints, first_step
from lit_gpuguard.recovery.archive import Archive, Milestone, RankPart
from lit_gpuguard.recovery.first_step import Likeness, Step
from lit_gpuguard.recovery.overlay import LoadedState, MissingObjectError, Overlay
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.terminal import say, write

if TYPE_CHECKING:
    from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery

_DIFFERENCES = {
    Likeness.OTHER_DATA: "the order of the data or its random augmentation differs",
    Likeness.OTHER_RANDOMNESS: "the random numbers differ, since a step draws some that no seed decides",
    Likeness.OTHER_LOSS: "the first step gave another loss than before",
}


def tell(fit: FitRecovery, message: str) -> None:
    """Say it once for the job, on a line of its own beside a progress bar."""
    if fit.trainer.is_global_zero:
        write("\n" if fit.trainer.progress_bar_callback else "")
        say(message)


def refuse(fit: FitRecovery, reason: str) -> NoReturn:
    """End the fit. All ranks call it together."""
    tell(fit, f"cannot resume: {reason}.")
    raise ResumeError(f"The fit cannot resume: {reason}.")


class Resume:
    """The state comes back in three stages. A subclass knows where it comes from.

    1. Before ``on_train_start``: the weights and the counts, which is what that hook sees in any resumed run.
    2. After it: everything, so that the loaders are made and read as they were.
    3. Before the first batch: everything again, which undoes what reading them has changed.
    """

    milestone = Milestone.BEFORE_BATCH
    is_restart = False
    """A restart must give the same run. A user who resumes by hand may have edited the script."""

    def __init__(self, fit: FitRecovery, path: str, saved_position: dict[str, Any]) -> None:
        self._fit, self.path, self._saved_position = fit, path, saved_position
        self._position = fit.follow_position()
        self._step = 0
        self._is_epoch_ahead = True
        self._step_before = Step()
        self._caveat: str | None = None
        self._unsaved: list[str] = []
        self._watching = contextlib.ExitStack()
        self._entropy: list[int] = []

    def put_weights_and_counts(self) -> None:
        raise NotImplementedError

    def put_state(self, is_last: bool) -> None:
        raise NotImplementedError

    def begin(self) -> Resume | None:
        """Call it before the start hooks. Returns what to go on with."""
        fit = self._fit
        with self._restoring():
            upstream.clear_restart_flags(fit.trainer)
            self.put_weights_and_counts()
        self._step = fit.trainer.global_step
        if self.milestone is Milestone.FINISHED:
            self.put_back_for_good()
        resume_points.note_checkpoint(self.path, self._step)
        if self.milestone is not Milestone.BEFORE_BATCH:
            tell(self._fit, f"resumed exactly: this fit had finished at step {self._step}, and is not trained again")
        return self

    def enter_epoch(self) -> bool:
        """Do what the start of an epoch does, without its hooks. What they had set is in the state."""
        if not self._is_epoch_ahead:
            return False
        self._is_epoch_ahead = False
        trainer = self._fit.trainer
        with self._restoring():
            self.put_state(is_last=False)
        if made := self._saved_position.get("loaders_made"):
            self._remake_loaders(made)
        for loader in list_loaders(trainer):
            upstream.set_sampler_epoch(trainer, loader)
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        return True

    def go_to_batch(self) -> None:
        fit = self._fit
        with self._restoring():
            fit.is_replaying = True
            self._position.go_to_batch(self._saved_position)
            fit.is_replaying = False
        self.put_back_for_good()
        fit.step_notes.open()
        self._entropy = self._watching.enter_context(first_step.watching_entropy())

    def put_back_for_good(self) -> None:
        with self._restoring():
            self.put_state(is_last=True)
            self._position.put_random_state(self._saved_position)

    def check_first_step(self) -> None:
        fit, trainer = self._fit, self._fit.trainer
        self._watching.close()
        fit.step_notes.close()
        if self.milestone is not Milestone.BEFORE_BATCH:
            return
        device = trainer.strategy.root_device
        tolerance = first_step.find_tolerance(device, "16" in str(trainer.precision))
        is_unrepeatable = bool(self._entropy) or first_step.has_cudnn_dropout(trainer.lightning_module, device)
        own = first_step.compare(self._step_before, fit.step_notes.step, tolerance, is_unrepeatable)
        everyones = fit.call.peers.gather((own, self._step_before.loss, fit.step_notes.step.loss, self._unsaved))
        likeness, before, now, _ = max(everyones, key=lambda each: each[0])
        if any(each[0] is Likeness.OTHER_DATA for each in everyones):  # a loss may depend on all ranks' batches
            likeness = Likeness.OTHER_DATA
        unsaved = [name for each in everyones for name in each[3]]
        if unsaved and likeness is not Likeness.SAME and self.is_restart:
            refuse(fit, f"{unsaved[0]} could not be saved, and step {self._step} did not go as before")
        if likeness is Likeness.OTHER_LOSS and self.is_restart:
            refuse(fit, f"step {self._step} gave the loss {now} where it had given {before}, so some state is lost")
        caveat = _DIFFERENCES.get(likeness, self._caveat)
        if caveat is None:
            tell(self._fit, f"resumed exactly, from step {self._step}, with {self.path}")
        else:
            tell(self._fit, f"resumed, but {caveat}. It goes on from step {self._step}, with {self.path}")

    def _remake_loaders(self, made: dict[str, Any]) -> None:
        reloads, peers = self._position.reloads, self._fit.call.peers
        with self._restoring():
            held = peers.gather(reloads.list_restored() if self.is_restart else set())
            own = reloads.remake(made, set.intersection(*held))  # the script's own hook may hold a collective
        differing = [name for names in peers.gather(own) for name in names]
        if differing and self.is_restart:
            refuse(self._fit, f"its reloaded {differing[0]} data could not be saved, and now comes out otherwise")

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """A rank that has been restored only in part must not train."""
        try:
            with slow.paused("resuming"):
                yield
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            reason = f"putting back the state of rank {self._fit.trainer.global_rank} raised {error!r}"
            say(f"cannot resume: {reason}.")
            raise ResumeError(f"The fit cannot resume: {reason}.") from error


class ResumeFromCopy(Resume):
    """From one of the guard's copies, which has all of each rank's state."""

    def __init__(self, fit: FitRecovery, path: str, archive: Archive, is_restart: bool) -> None:
        self.part = RankPart(archive, fit.trainer.global_rank)
        super().__init__(fit, path, self.part.about["position"])
        self.manifest, self.milestone, self.is_restart = archive.manifest, archive.manifest.milestone, is_restart
        self.before_training: Callable[[], None] = lambda: None
        """It is called once the state is back for good."""
        self._archive, self._unsaved = archive, self.part.about["unsaved"]
        self._step_before = Step(*self.part.afterwards.get("step", ()))
        self._overlay: Overlay | None = None
        self._loaded: LoadedState | None = None
        if not is_restart:  # the user may have raised the limits, and so want more training
            self.milestone = Milestone.BEFORE_BATCH

    def find_problem(self) -> str | None:
        """Read the copy, and say why it cannot be used, if it cannot. All ranks agree, and nothing has changed."""
        with slow.paused("reading the rescued state"):
            problems = self._fit.call.peers.gather(self._find_own_problem())
        return next(filter(None, problems), None)

    def put_weights_and_counts(self) -> None:
        assert self._overlay is not None and self._loaded is not None
        self._overlay.apply_values(self._loaded, LIMIT_ROOTS)
        write_counters(self._fit.trainer, self._loaded.extras["counters"])

    def put_state(self, is_last: bool) -> None:
        state = self._fit.state
        assert self._overlay is not None and state is not None
        loaded, self._loaded = self._loaded or self._overlay.load(), None
        self._overlay.apply(loaded)
        state.write_extras(loaded.extras)
        self._saved_position |= loaded.extras["position"]
        if is_last:
            state.write_wrapper(loaded.extras)
            self.before_training()
            self._archive.close()
            self._overlay = None

    def _find_own_problem(self) -> str | None:
        fit = self._fit
        if fit.state is None:
            return fit.problem
        if self.is_restart and self.milestone is Milestone.BEFORE_BATCH:
            if iterators := self.part.about["iterators"]:
                return f"{iterators[0]} is an iterator, and Python cannot save how far it has come"
            if self._unsaved and self._step_before.loss is None:
                return f"{self._unsaved[0]} could not be saved, and no step has shown that it does not matter"
        self._overlay = Overlay(fit.state.graph, self.part, fit.trainer.strategy.root_device, self.is_restart)
        try:
            self._loaded = self._overlay.load()
        except MissingObjectError as error:
            return str(error)
        except Exception as error:
            log.debug("the copy cannot be read", exc_info=error)
            return f"reading {self.path} raised {error!r}"
        trained = [content.value for content in self._loaded.changes.contents if content.requires_grad]
        return f"the weights in {self.path} hold NaN" if fingerprints.has_nan(trained) else None


class ResumeFromCheckpoint(Resume):
    """From the ordinary part of a rescued checkpoint, which Lightning has loaded, and its place in the data."""

    def __init__(self, fit: FitRecovery, path: str, saved_position: dict[str, Any], caveat: str) -> None:
        super().__init__(fit, path, saved_position)
        self._caveat = caveat
        # The load hooks have had their say, and `on_fit_start` has not. threestudio builds its first shape there.
        module = fit.trainer.lightning_module
        weights = [*module.named_parameters(), *module.named_buffers()]
        self._weights = {name: weight.detach().to("cpu", copy=True) for name, weight in weights}
        self._counters: list[dict[str, Any]] = []

    def put_weights_and_counts(self) -> None:
        trainer = self._fit.trainer
        self._counters = read_counters(trainer)
        self._saved_position["batches"] = upstream.find_batch_counter(trainer).current.ready
        self.put_state(is_last=False)

    def put_state(self, is_last: bool) -> None:
        module = self._fit.trainer.lightning_module
        for name, weight in [*module.named_parameters(), *module.named_buffers()]:
            if name in self._weights and weight.shape == self._weights[name].shape:
                weight.detach().copy_(self._weights[name])
        write_counters(self._fit.trainer, self._counters)

    def enter_epoch(self) -> bool:
        """The checkpoint lacks what the epoch's start hooks had set, so they run again."""
        return False
