"""``EvenSteps``, written once for both of Lightning's namespaces."""

from __future__ import annotations

from typing import Any

from lit_gpuguard.settings import is_disabled


class EvenStepsLogic:
    """Has all ranks leave a loop together, as soon as one runs out of batches or sets ``trainer.should_stop``.

    It says once how many training batches were left over. In validation and test each rank finishes its share, or
    ``EvenStepsError`` says why that would hang. Each step costs one small collective. ``predict`` is left alone.

    Example::

        Trainer(strategy=SafeDDP(), callbacks=[EvenSteps()])
    """

    def __init__(self) -> None:
        self._is_on = not is_disabled()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._is_on and trainer.world_size > 1 and stage != "predict":
            from lit_gpuguard.frameworks.trainer import patches
            from lit_gpuguard.frameworks.trainer.call import TrainerCall
            from lit_gpuguard.frameworks.trainer.lockstep import Lockstep

            pl_module.allow_zero_length_dataloader_with_multiple_devices = True
            patches.patch_for_lockstep(trainer)
            call = TrainerCall.open(trainer)
            call.lockstep = Lockstep(trainer, call.peers)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(trainer)

    def _end(self, trainer: Any) -> None:
        if self._is_on:
            from lit_gpuguard.frameworks.trainer.call import current

            call = current.get()
            if call is not None and call.trainer is trainer and call.lockstep is not None:
                call.lockstep.close()
                call.lockstep = None
                if call.progress is None:  # otherwise the guard closes it
                    call.close()
