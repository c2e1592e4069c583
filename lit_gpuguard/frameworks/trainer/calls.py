"""Entering and leaving a guarded Trainer call, for the strategy and the watchdog alike."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.following import Following
from lit_gpuguard.frameworks.trainer.progress import Progress
from lit_gpuguard.frameworks.trainer.schedule import Schedule
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import jobs, subprocesses
from lit_gpuguard.rank.session import Stage, session
from lit_gpuguard.settings import Settings
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.files import can_make_files_in
from lit_gpuguard.system.patching import wrap
from lit_gpuguard.system.terminal import say_once

_FABRIC = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def make_spec(strategy: Any, settings: Settings, root: str) -> JobSpec:
    settings = settings.reporting_under(os.curdir if "://" in root else root)
    cluster = getattr(strategy, "cluster_environment", None)
    if cluster is None or strategy.world_size == 1:
        return jobs.make_spec(settings, 1, None)
    first = strategy.node_rank * len(strategy.parallel_devices)
    local_ranks = range(first, min(first + len(strategy.parallel_devices), strategy.world_size))
    return jobs.make_spec(settings, strategy.world_size, local_ranks, (cluster.main_address, int(cluster.main_port)))


@contained
def begin(progress: Progress, trainer: Any, job_id: JobId, spec: JobSpec, joined: bool) -> None:
    """Begin a call, unless it is inside another. It is then a part of the outer one."""
    if session.training.is_framework or Schedule.running is not None:
        return
    progress.following = Following(trainer, spec.settings, f"{progress.number}.{progress.calls}", progress.note_stop)
    progress.follows_optimizers = spec.world_size > 1
    reporter = session.begin_call(job_id, spec, trainer.global_rank, joined, progress)
    if reporter is None:
        return
    progress.attach(trainer, reporter.heartbeat)
    subprocesses.follow_children()
    _patch_lightning(trainer)
    reporter.note_groups()
    session.note_device()


def end(progress: Progress, error: BaseException | None = None) -> None:
    _end_call(progress, error)
    contained(progress.detach)()


@contained
def _end_call(progress: Progress, error: BaseException | None) -> None:
    if session.training is progress:
        if error is None and progress.following and progress.following.measurer:
            progress.following.measurer.collect()
        has_tuned = type(error).__name__ == upstream.TUNER_EXIT.name  # how the Tuner leaves `fit` when it is done
        session.end_call(None if has_tuned else error)


@contained
def greet(rank: int, spec: JobSpec) -> None:
    if rank != 0 or session.stage is Stage.UNGUARDED:
        return
    folder = spec.settings.report_dir or os.curdir
    if can_make_files_in(folder):
        say_once(f"on. Reports go to {folder}/")
    else:
        say_once(f"on, but {folder}/ cannot be written, so a verdict would only be printed. Set report_dir.")


def _patch_lightning(trainer: Any) -> None:
    connector = type(upstream.SIGNAL_CONNECTOR.of(trainer))
    wrap(connector, "teardown", _rearm_after)
    patch_child_observer(_FABRIC[connector.__module__.partition(".")[0]])


def patch_child_observer(fabric: str) -> None:
    observer = upstream.CHILD_OBSERVER.find(sys.modules.get(f"{fabric}.strategies.launchers.subprocess_script"))
    if observer is not None:  # since Lightning 2.1
        wrap(observer, upstream.CHECK_CHILDREN.name, _ask_before_killing)


def _rearm_after(teardown: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Install the native handlers again. Lightning's ``_SignalConnector.teardown`` resets every signal's handler."""
    teardown(*args, **kwargs)
    if session.reporter is not None and session.stage is not Stage.UNGUARDED:
        session.reporter.native.arm()


def _ask_before_killing(check_children: Callable[..., bool], observer: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Let the sentinel look first. Lightning's ``_ChildProcessObserver`` kills every rank once one has failed."""
    reporter = session.reporter
    if reporter is not None and any(child.poll() for child in upstream.OBSERVED_CHILDREN.of(observer)):
        reporter.request_exit()
        if reporter.job_is_over:
            return True
    return check_children(observer, *args, **kwargs)
