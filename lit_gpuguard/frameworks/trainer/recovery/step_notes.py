"""Watching the one batch that follows a copy or a resume."""

from __future__ import annotations

from typing import Any, Callable

import torch

from lit_gpuguard.recovery import first_step
from lit_gpuguard.recovery.first_step import Step
from lit_gpuguard.system.boundary import contained


class StepNotes:
    """``on_change`` is told at once of each thing that is noted, since the rank may die within the batch."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.is_open = False
        self.step = Step()
        self._on_change = on_change

    def open(self) -> None:
        self.is_open = True

    def reset(self) -> None:
        self.step = Step()

    def close(self) -> None:
        self.is_open = False

    @contained
    def note_batch(self, batch: Any) -> None:
        if self.step.batch is None:
            self.step = self.step._replace(batch=first_step.digest_batch(batch))
            self._on_change()

    def note_loss(self, loss: Any) -> None:
        """It waits for the GPU, whose errors are the job's."""
        if self.step.loss is None and isinstance(loss, torch.Tensor) and not loss.is_complex():
            self.step = self.step._replace(loss=loss.detach().float().sum().item())
            self._on_change()
