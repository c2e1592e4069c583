"""Entering and leaving a guarded Trainer call, for the strategy and the watchdog alike."""

from __future__ import annotations

from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.checks.measurer import Measurer
from lit_gpuguard.frameworks.jobs import patch_child_observer
from lit_gpuguard.frameworks.trainer import patches
from lit_gpuguard.frameworks.trainer.call import TrainerCall
from lit_gpuguard.frameworks.trainer.logged_values import LoggedValues
from lit_gpuguard.frameworks.trainer.progress import Progress
from lit_gpuguard.frameworks.trainer.recovery.fit import FitRecovery
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import resume_points, subprocesses
from lit_gpuguard.rank.outputs import LastingFilesTask
from lit_gpuguard.rank.session import Stage, session
from lit_gpuguard.rank.training import OWN_LOOP
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap

_FABRIC = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


@contained
def begin(progress: Progress, trainer: Any, job_id: JobId, spec: JobSpec, joined: bool) -> None:
    """Begin a call, unless it is inside another. It is then a part of the outer one."""
    if session.training.is_framework:
        return
    call = TrainerCall.open(trainer)
    if call.progress is not None or call.is_inside_guarded_call:
        return
    call.progress, progress.call = progress, call
    _attach_parts(call, spec)
    had_own_loop = session.training.has_stepped
    progress.follows_optimizers = spec.world_size > 1
    reporter = session.begin_call(job_id, spec, trainer.global_rank, joined, progress)
    if reporter is None:
        return
    progress.attach(trainer, reporter.heartbeat, session)
    subprocesses.follow_children()
    _patch_lightning(trainer)
    reporter.note_groups()
    session.note_device()
    if not had_own_loop:  # the script has only made the process group for its Trainer
        resume_points.clear_obstacle(OWN_LOOP)


def end(progress: Progress, error: BaseException | None = None) -> None:
    _end_call(progress, error)
    if progress.call is not None:
        contained(progress.call.close)()
    progress.detach()


def _attach_parts(call: TrainerCall, spec: JobSpec) -> None:
    """Lightning 2.0 does not tell yet whether this call is a fit. The tasks run only in one."""
    trainer, settings = call.trainer, spec.settings
    patches.patch_loops(trainer)
    call.recovery = FitRecovery(call, settings)
    call.tasks.append(LastingFilesTask(session.note_lasting_files))
    if settings.checks:
        call.measurer = Measurer(call, trainer.global_rank, trainer.world_size, spec.local_ranks)
        call.tasks += [call.measurer.finite, call.measurer.memory]
        call.tasks += [call.measurer.digests] * (trainer.world_size > 1)
    if settings.on_nan == "stop":
        from lit_gpuguard.frameworks.trainer.replay import Replay

        call.replay = Replay(trainer)
        patches.patch_for_replay(trainer)
    if trainer.world_size > 1:
        patches.patch_logged_values(trainer)
        call.logged = LoggedValues(trainer, call.measurer)


@contained
def _end_call(progress: Progress, error: BaseException | None) -> None:
    if session.training is progress:
        has_tuned = type(error).__name__ == upstream.TUNER_EXIT.name  # how the Tuner leaves `fit` when it is done
        session.end_call(None if has_tuned else error)


def _patch_lightning(trainer: Any) -> None:
    connector = type(upstream.SIGNAL_CONNECTOR.of(trainer))
    wrap(connector, "teardown", _rearm_after)
    patch_child_observer(_FABRIC[connector.__module__.partition(".")[0]])


def _rearm_after(teardown: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Install the native handlers again. Lightning's ``_SignalConnector.teardown`` resets every signal's handler."""
    teardown(*args, **kwargs)
    if session.reporter is not None and session.stage is not Stage.UNGUARDED:
        session.reporter.native.arm()
        session.reporter.unwinder.arm()
