"""Noticing that NaN has spoilt a run.

A NaN in the loss or in a few weights proves nothing: scalers skip such steps, and dead Gaussians are pruned. A run is
spoilt once most of a parameter is NaN, or once its weights stand still because every step is skipped.
"""

from __future__ import annotations

import functools
import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import CheckedLoop, list_trained, name_trained, to_local
from lit_gpuguard.checks.measurements import Spoilt
from lit_gpuguard.checks.pace import Pace
from lit_gpuguard.checks.readings import Readings
from lit_gpuguard.rank import cuda
from lit_gpuguard.rank.call import Task
from lit_gpuguard.rank.outputs import find_instances
from lit_gpuguard.system.boundary import contained

SPOILT_SHARE = 0.5
COLLAPSED_SCALE = 2.0**-10
"""A gradient scaler halves its scale in each step that it skips, from 65536. No sound run comes this far down."""
_SHARE_OF_TIME = 0.001
_LONGEST_GAP_S = 1.0
_GPU_BYTES_PER_S = 300e9
_MOST_UNREAD_LOSSES = 4096
_STREAK_BRIDGES = 4
"""A GAN's second loss, or a few finite batches of one accumulation, do not end a streak of NaN."""
_SKIPPED_LOSSES = 20
_TURNS_FOR_SUSPICION = 4


class _Loss(NamedTuple):
    step: int
    value: Any
    terms: list[tuple[str, Any]]
    """What its batch has logged."""


@dataclass
class _Streak:
    """Losses that were not finite, up to the latest."""

    step: int
    value: float
    length: int = 1
    finite_since: int = 0
    terms: list[str] = field(default_factory=list)


class FiniteWatch(Task):
    """A step only keeps its loss. The losses and the weights' norms are read now and then."""

    def __init__(self, loop: CheckedLoop, readings: Readings) -> None:
        self.spoilt: Spoilt | None = None
        self.losses: list[tuple[int, Any, list[tuple[str, Any]]]] = []
        """The adapter adds each step's number, detached loss and logged values, as in ``_Loss``."""
        self._loop, self._readings, self._pace = loop, readings, Pace()
        self._streak: _Streak | None = None
        self._norms: list[float] = []
        self._moved_at = self._losses_since_move = self._suspicious_turns = 0
        self._finite_at: dict[int, int] = {}
        """By each parameter's place in the optimizers, the last step that began with it finite."""
        self._bad_at: dict[int, int] = {}
        self._masks: set[int] | None = None
        """The parameters that had an infinity before the first step."""
        self._cost_s, self._weights_due_at = math.inf, 0.0

    def keep_loss(self, step: int, loss: Any) -> None:
        """For a loop that may never step, and so never have its losses read."""
        if len(self.losses) < _MOST_UNREAD_LOSSES:
            self.losses.append((step, loss, []))

    def start(self, batch: int) -> None:
        self.due = batch

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf  # in case this fails
        if cuda.is_capturing():
            self.losses.clear()
            self.due = batch + 1
            return
        began = time.monotonic()
        self._read_losses()
        if began >= self._weights_due_at or self._has_new_suspicion():
            gpu_s = self._read_weights()
            self._cost_s = min(time.monotonic() - began + gpu_s, 2 * self._cost_s)  # one slow turn is no measure
            self._weights_due_at = began + self._cost_s / _SHARE_OF_TIME
        self._readings.collect()
        self.due = self._pace.find_next(batch, min(_LONGEST_GAP_S, self._cost_s / _SHARE_OF_TIME))

    @contained
    def finish(self) -> None:
        """The training is over, so a last look may wait for the GPU."""
        if self._masks is not None:
            self._read_losses()
            for _ in range(2):
                self._read_weights()
                self._readings.collect(within_s=0.5)

    def _has_new_suspicion(self) -> bool:
        """A large model's weights are read seldom. A few more turns settle a suspicion, and it may then last."""
        is_suspicious = self._streak is not None or bool(self._bad_at)
        self._suspicious_turns = self._suspicious_turns + 1 if is_suspicious else 0
        return 0 < self._suspicious_turns <= _TURNS_FOR_SUSPICION

    def _read_losses(self) -> None:
        losses = [_Loss(*row) for row in self.losses[-_MOST_UNREAD_LOSSES:] if row[1].numel() == 1]
        self.losses.clear()
        if losses and self.spoilt is None:
            self._readings.start([_as_scalar(loss.value) for loss in losses], functools.partial(self._follow, losses))
            self._readings.collect()

    def _follow(self, losses: list[_Loss], values: list[float]) -> None:
        self._losses_since_move += len(losses)
        if self._streak is None and math.isfinite(sum(values)):
            return
        for loss, value in zip(losses, values):
            streak = self._streak
            if streak is not None:
                streak.finite_since = streak.finite_since + 1 if math.isfinite(value) else 0
                streak.length += 1
                self._streak = streak if streak.finite_since < _STREAK_BRIDGES else None
            elif not math.isfinite(value):
                self._streak = _Streak(loss.step, value)
                terms = {name: term for name, term in loss.terms if term is not None and term.numel() == 1}
                note = functools.partial(_note_terms, self._streak, list(terms))
                self._readings.start([_as_scalar(term) for term in terms.values()], note)

    def _read_weights(self) -> float:
        """Return about how long the GPU takes for it."""
        parameters = [p for p in list_trained(self._loop.list_optimizers()) if p.numel()]
        if not parameters or self.spoilt is not None:
            return 0.0
        local = list(map(to_local, parameters))
        suspects = [place for place in self._bad_at if place < len(local)]
        shares = [1 - local[place].isfinite().sum() / local[place].numel() for place in suspects]
        scales = self._list_scales() if self._losses_since_move >= _SKIPPED_LOSSES else []
        judge = functools.partial(self._judge, self._loop.step, list(map(id, parameters)), suspects)
        self._readings.start([*upstream.FOREACH_NORM.of(sys.modules["torch"])(local), *shares, *scales], judge)
        return sum(part.numel() * part.element_size() for part in local if part.is_cuda) / _GPU_BYTES_PER_S

    def _judge(self, step: int, ids: list[int], suspects: list[int], values: list[float]) -> None:
        norms, shares, scales = values[: len(ids)], values[len(ids) :][: len(suspects)], values[len(ids + suspects) :]
        if self._masks is None:
            self._masks = {place for place, norm in enumerate(norms) if math.isinf(norm)}
        for place, norm in enumerate(norms):
            if math.isfinite(norm) or (place in self._masks and math.isinf(norm)):
                self._finite_at[place] = step
                self._bad_at.pop(place, None)
            else:
                self._bad_at.setdefault(place, step)
        if repr(norms) != repr(self._norms):  # a NaN equals nothing, so the numbers would always differ
            self._norms, self._moved_at, self._losses_since_move = norms, step, 0
        lost = [place for place, share in zip(suspects, shares) if share >= SPOILT_SHARE and place in self._bad_at]
        has_streak = self._streak is not None and self._streak.length >= _SKIPPED_LOSSES
        is_skipping = has_streak or min(scales, default=1.0) < COLLAPSED_SCALE
        if self.spoilt is None and (lost or (is_skipping and self._losses_since_move >= _SKIPPED_LOSSES)):
            self.spoilt = self._describe(lost, ids)

    def _describe(self, lost: list[int], ids: list[int]) -> Spoilt:
        names, streak = name_trained(self._loop), self._streak
        lost = sorted(lost, key=self._bad_at.__getitem__)
        return Spoilt(
            loss_step=streak.step if streak else None,
            is_loss_infinite=streak is not None and math.isinf(streak.value),
            terms=streak.terms if streak else [],
            parameters=[names.get(ids[place], "a parameter that was replaced") for place in lost],
            finite_at=self._finite_at.get(lost[0]) if lost else self._moved_at,
            bad_at=self._bad_at[lost[0]] if lost else None,
        )

    def _list_scales(self) -> list[Any]:
        scales = (upstream.SCALE.find(scaler) for scaler in self._scalers)
        return [_as_scalar(scale) for scale in scales if scale is not None]

    @functools.cached_property
    def _scalers(self) -> list[Any]:
        return find_scalers()


def find_scalers() -> list[Any]:
    torch = sys.modules["torch"]
    return find_instances(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))


def _as_scalar(tensor: Any) -> Any:
    tensor = to_local(tensor) if tensor.requires_grad or hasattr(tensor, "to_local") else tensor
    return tensor.reshape(()) if tensor.dim() else tensor


def _note_terms(streak: _Streak, names: list[str], values: list[float]) -> None:
    streak.terms = [name for name, value in zip(names, values) if not math.isfinite(value)]
