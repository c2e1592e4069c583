"""``HangWatchdog``, written once for both of Lightning's namespaces."""

from __future__ import annotations

import os
from typing import Any, Optional

from lit_gpuguard.api.functions import guard_jit
from lit_gpuguard.api.strategy import SafeDDPLogic
from lit_gpuguard.errors import SettingError
from lit_gpuguard.frameworks import wrong_class
from lit_gpuguard.frameworks.trainer.progress import Progress
from lit_gpuguard.settings import NAMES, Duration, Folder, Settings, Urls, is_disabled, reject_unknown_keys
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.terminal import say_once

SETTINGS = tuple(name for name in NAMES if name not in ("startup_timeout", "nccl"))


class HangWatchdogLogic:
    """The watch of ``SafeDDP`` as a callback, for one device, stock DDP or FSDP. It starts after the rendezvous.

    Args:
        hang_timeout: end the run when no rank has made progress for this long.
        barrier_timeout: end the run when a rank has waited this long for the others.
        action: ``"end"``, or ``"warn"`` to write the verdict and end nothing.
        report_dir: where reports go. The default is ``gpuguard/`` in the Trainer's root folder.
        rescue: keep a copy of the training state in memory, and write it as a checkpoint however the job ends.
        notify: one or more Apprise URLs, which get a message about each incident.
        on_incident: a shell command, which gets ``report.json`` on its standard input.
        checks: ``False`` turns off the warnings of faults that hang nothing, such as a NaN or growing memory.
        on_nan: ``"warn"``, or ``"stop"`` to raise before a NaN reaches the weights, and name its line.

    Example::

        Trainer(devices=1, callbacks=[HangWatchdog(hang_timeout="10min")])
    """

    is_for_trainer = True

    def __init__(
        self,
        *,
        hang_timeout: Optional[Duration] = None,
        barrier_timeout: Optional[Duration] = None,
        action: Optional[str] = None,
        report_dir: Optional[Folder] = None,
        rescue: Optional[bool] = None,
        notify: Optional[Urls] = None,
        on_incident: Optional[str] = None,
        checks: Optional[bool] = None,
        on_nan: Optional[str] = None,
        **unknown: object,
    ) -> None:
        if misplaced := [name for name in unknown if name in NAMES]:
            raise SettingError(f"HangWatchdog starts after the rendezvous, too late for {misplaced[0]}. Use SafeDDP.")
        reject_unknown_keys("HangWatchdog", unknown, SETTINGS)
        self._guard_settings = Settings.resolve(
            hang_timeout=hang_timeout,
            barrier_timeout=barrier_timeout,
            action=action,
            report_dir=report_dir,
            rescue=rescue,
            notify=notify,
            on_incident=on_incident,
            checks=checks,
            on_nan=on_nan,
        )
        self._is_guarded = not is_disabled()
        self._progress = Progress()
        self._prepare_process()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This is the only code of a callback that a spawned rank runs before its rendezvous."""
        vars(self).update(state)
        self._prepare_process()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._start_watch(trainer)

    @contained
    def _start_watch(self, trainer: Any) -> None:
        """The guard's patches call it before any ``setup``, unless the callback has only just been added."""
        if isinstance(trainer.strategy, SafeDDPLogic):
            if self._guard_settings not in (trainer.strategy._guard_settings, Settings.resolve()):
                say_once("SafeDDP guards this run, so HangWatchdog's settings are unused. Give them to SafeDDP.")
        elif self._is_guarded and self._progress.call is None:
            from lit_gpuguard.frameworks.jobs import greet, make_spec
            from lit_gpuguard.frameworks.trainer import guard
            from lit_gpuguard.rank import jobs

            spec = make_spec(trainer.strategy, self._guard_settings, os.fspath(trainer.default_root_dir))
            guard.begin(self._progress, trainer, jobs.shared_job(spec), spec, joined=True)
            greet(trainer.global_rank, spec)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress.train_start()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._progress.train_batch(batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._progress.keep_loss(loss.detach())

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress.evaluation_start("validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress.evaluation_start("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress.evaluation_start("predict")

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._progress.evaluation_batch()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @contained
    def _prepare_process(self) -> None:
        if self._is_guarded:
            from lit_gpuguard.frameworks.trainer import patches
            from lit_gpuguard.rank import collectives, subprocesses

            patches.patch_entries()
            guard_jit()
            wrong_class.check_fabrics()
            collectives.turn_recorder_on()
            subprocesses.follow_children()  # under spawn or fork, no hook of a callback sees a rank's exception

    def _end(self, error: BaseException | None) -> None:
        if self._progress.call is not None:
            from lit_gpuguard.frameworks.trainer import guard

            guard.end(self._progress, error)
