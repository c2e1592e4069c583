"""Loaders that Lightning asks the script for anew during a fit, with ``reload_dataloaders_every_n_epochs``.

They may hold what the model predicted in that epoch, so a copy has the loaders themselves. Where it cannot, the
script is asked again as it was last asked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.recovery import random_state
from lit_gpuguard.recovery.objects import Attributes
from lit_gpuguard.recovery.random_state import RandomState
from lit_gpuguard.system.patching import replaced

_LOOPS = ("training", "validation")


class Reloads:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.made: dict[str, tuple[int, str]] = {}
        """For each loop, the epoch and the random state in which its loaders were last made."""
        self.training: tuple[Any, str] | None = None
        self.validation: tuple[Any, str] | None = None
        """The loaders, and the mode in which Lightning combines them."""

    def as_root(self) -> Attributes:
        return Attributes(self, *_LOOPS, is_data=True)

    def list_held(self) -> set[str]:
        return {name for name in _LOOPS if getattr(self, name) is not None}

    @contextlib.contextmanager
    def noting(self, loop: Any) -> Iterator[None]:
        """Encloses a loop's ``setup_data``."""
        trainer = self._trainer
        if not trainer.reload_dataloaders_every_n_epochs or trainer.current_epoch == 0:
            yield
            return
        before, state = upstream.TRAINING_LOADER.of(loop), RandomState.take(self._generators)
        yield
        combined = upstream.TRAINING_LOADER.of(loop)
        if combined is not before:
            name = "training" if loop is trainer.fit_loop else "validation"
            self.made[name] = trainer.current_epoch, state.encode()
            keeps_own_state = any(hasattr(loader, "state_dict") for loader in combined.flattened)
            setattr(self, name, None if keeps_own_state else (combined.iterables, upstream.COMBINING_MODE.of(combined)))

    def remake(self, made: dict[str, tuple[int, str]], from_copy: set[str]) -> None:
        """``from_copy`` names the loops whose loaders the copy has put back, on every rank."""
        trainer = self._trainer
        loops = {"training": trainer.fit_loop, "validation": trainer.fit_loop.epoch_loop.val_loop}
        combine = type(upstream.TRAINING_LOADER.of(trainer.fit_loop))
        _, epochs = upstream.find_step_counters(trainer)
        present_epoch, stage = epochs.completed, trainer.state.stage
        for name, (epoch, state) in sorted(made.items()):
            source = upstream.DATA_SOURCE.of(loops[name])
            ask = _returning(combine(*getattr(self, name))) if name in from_copy else source.dataloader
            RandomState.decode(state).put(self._generators)
            epochs.completed, trainer.validating = epoch, name == "validation"
            setattr(loops[name], upstream.TRAINING_LOADER.name, None)
            with replaced(source, "dataloader", ask):
                loops[name].setup_data()
            epochs.completed, trainer.state.stage = present_epoch, stage

    @property
    def _generators(self) -> list[Any]:
        return list(random_state.list_default_generators(self._trainer.strategy.root_device))


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value
