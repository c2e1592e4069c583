"""Loaders that Lightning asks the script for anew during a fit, with ``reload_dataloaders_every_n_epochs``.

They may hold what the model predicted in that epoch, so a copy has the loaders themselves. Where it cannot, the
script is asked again as it was last asked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.recovery import journal, random_state, summaries
from lit_gpuguard.recovery.objects import Attributes
from lit_gpuguard.recovery.random_state import RandomState
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import replaced


class Reloads:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.made: dict[str, tuple[int, str, str]] = {}
        """For each loop, the epoch and the random state in which its loaders were last made, and their digest."""
        self._restored: dict[str, tuple[Any, str]] = {}

    @property
    def loaders(self) -> dict[str, tuple[Any, str]]:
        """For each such loop, its loaders and the mode in which Lightning combines them. A resume sets it."""
        found = {name: upstream.TRAINING_LOADER.of(self._loops[name]) for name in self.made}
        return {
            name: (combined.iterables, upstream.COMBINING_MODE.of(combined))
            for name, combined in found.items()
            if combined is not None and not _keeps_own_state(combined)
        }

    @loaders.setter
    def loaders(self, restored: dict[str, tuple[Any, str]]) -> None:
        self._restored = restored

    def as_root(self) -> Attributes:
        return Attributes(self, "loaders", is_optional=True)

    def list_restored(self) -> set[str]:
        return set(self._restored)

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
            self.made[name] = trainer.current_epoch, state.encode(), _digest(combined)

    def remake(self, made: dict[str, tuple[int, str, str]], from_copy: set[str]) -> list[str]:
        """Return the loops for which the script has made other data than before.

        ``from_copy`` names those whose loaders the copy has put back, on every rank.
        """
        trainer, loops = self._trainer, self._loops
        combine = type(upstream.TRAINING_LOADER.of(trainer.fit_loop))
        _, epochs = upstream.find_step_counters(trainer)
        present_epoch, stage = epochs.completed, trainer.state.stage
        for name, (epoch, state, _) in sorted(made.items()):
            source = upstream.DATA_SOURCE.of(loops[name])
            ask = _returning(combine(*self._restored[name])) if name in from_copy else source.dataloader
            RandomState.decode(state).put(self._generators)
            epochs.completed, trainer.validating = epoch, name == "validation"
            setattr(loops[name], upstream.TRAINING_LOADER.name, None)
            with replaced(source, "dataloader", ask):
                loops[name].setup_data()
            epochs.completed, trainer.state.stage = present_epoch, stage
        return [name for name in made.keys() - from_copy if self.made.get(name, made[name])[-1] != made[name][-1]]

    @property
    def _loops(self) -> dict[str, Any]:
        fit_loop = self._trainer.fit_loop
        return {"training": fit_loop, "validation": fit_loop.epoch_loop.val_loop}

    @property
    def _generators(self) -> list[Any]:
        return list(random_state.list_default_generators(self._trainer.strategy.root_device))


def _keeps_own_state(combined: Any) -> bool:
    return any(hasattr(loader, "state_dict") for loader in combined.flattened)


@contained
def _digest(combined: Any) -> str:
    if _keeps_own_state(combined):
        return ""
    return journal.digest(repr([summaries.of_data(loader) for loader in combined.flattened]))


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value
