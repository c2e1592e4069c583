"""Copying the training state into the slots. All ranks do so before the same batch, and agree on the next one."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, TypeVar

import torch

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.agreement import gather, largest
from lit_gpuguard.frameworks.trainer.rescue import CHECKPOINT_KEY
from lit_gpuguard.frameworks.trainer.rescue.position import Position
from lit_gpuguard.frameworks.trainer.rescue.serialising import Serialised
from lit_gpuguard.frameworks.trainer.schedule import Task, is_between_steps
from lit_gpuguard.link import messages
from lit_gpuguard.rank.session import session
from lit_gpuguard.recovery import slots
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.terminal import say

T = TypeVar("T")
_SHARE_OF_TIME = 0.009
"""A little under 1%, since a copy also empties the caches for the next step."""


class Copying(Task):
    """A rank that has a problem still takes part in each collective, so that all ranks give up together."""

    def __init__(self, trainer: Any, position: Position, note_names: list[str]) -> None:
        self._trainer, self._position, self._note_names = trainer, position, note_names
        self._slots: list[slots.Slot] = []
        """Only a node's first rank has any. The next one to fill comes first."""
        self._problem: str | None = None
        self._last_batch, self._last_copy_at = 0, 0.0
        self._step_before: tuple[int, int] | None = None

    @boundary.contained
    def start(self, batch: int) -> None:
        self.due = batch + 1  # an optimizer has its state only after its first step
        self._problem = self._attempt(self._find_sharding) or self._problem
        self._attempt(self._make_slots)

    def close(self) -> None:
        """The sentinel keeps the memory, for a failure in what the script does next."""
        while self._slots:
            self._slots.pop().close()

    def hurry(self) -> None:
        """Copy before the next batch. A restart goes on from the newest state, and only a copy resumes exactly."""
        if self.due < math.inf:
            self.due = 0

    def before_batch(self, batch: int) -> None:
        if not self._has_just_stepped(batch):
            return
        trainer = self._trainer
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()  # the steps that it still has queued are no cost of the copy
        began = time.perf_counter()
        batch_s = (began - self._last_copy_at) / max(1, batch - self._last_batch)
        own = self._attempt(self._position.describe)
        described = time.perf_counter()
        positions = gather(self._trainer, own)
        gathered = time.perf_counter()
        one_off_s = (self._attempt(lambda: self._copy(positions)) if all(positions) else None) or 0.0
        cost_s = time.perf_counter() - began - (gathered - described) - one_off_s
        # The rank that came last to the collective has waited for nobody, and so knows what one costs.
        complaint = trainer.world_size - trainer.global_rank if self._problem else 0
        cost_s, batch_s, least_wait_s, complaint = largest(trainer, [cost_s, batch_s, described - gathered, complaint])
        if complaint:
            return self._give_up(speaks=complaint == trainer.world_size - trainer.global_rank)
        is_first = not self._last_copy_at  # no batch has been timed yet
        gap = 1 if is_first else (cost_s + 1.5 * -least_wait_s) / (_SHARE_OF_TIME * batch_s)
        self.due, self._last_batch, self._last_copy_at = batch + math.ceil(gap), batch, time.perf_counter()

    def _has_just_stepped(self, batch: int) -> bool:
        """A checkpoint has no gradients, so none may be waiting for their step."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return is_between_steps(trainer)
        before, self._step_before = self._step_before, (batch, trainer.global_step)
        if before is None or before[0] != batch - 1:
            return False
        return not largest(trainer, [before[1] == trainer.global_step])[0]

    def _copy(self, positions: list[Any]) -> float:
        """Return the time that went into taking memory, which later copies will not need."""
        trainer, random_state = self._trainer, self._position.take_random_state()
        try:
            checkpoint = upstream.CHECKPOINT_CONNECTOR.of(trainer).dump_checkpoint(weights_only=False)
        finally:
            self._position.put_random_state(random_state)  # the user's hooks may have drawn from it
        if not self._slots:
            return 0.0
        serialised = Serialised({**checkpoint, CHECKPOINT_KEY: {"format": 1, "ranks": positions}})
        began = time.perf_counter()
        is_new = self._make_room(serialised.sizes)
        one_off_s = time.perf_counter() - began if is_new else 0.0
        with log.ignoring(BlockingIOError), self._slots[0].filling(serialised.sizes, trainer.global_step) as files:
            serialised.copy_to(files)
            self._slots.reverse()
        return one_off_s

    def _make_room(self, sizes: dict[str, int]) -> bool:
        """Grow the slot that is filled next. Returns whether it was empty."""
        slot, is_new = self._slots[0], self._slots[0].is_empty
        if slot.missing_bytes(sizes):
            needed, spare = sum(each.missing_bytes(sizes) for each in self._slots), slots.spare_memory()
            if needed > spare:
                raise MemoryError(f"two copies need {needed >> 20} MiB more memory, and {spare >> 20} MiB are spare")
            slot.grow(slot.missing_bytes(sizes))
        return is_new

    def _make_slots(self) -> None:
        if self._trainer.local_rank == 0 and session.reporter is not None:
            self._slots = [slots.Slot(), slots.Slot()]
            session.reporter.send(messages.RescueSlots(2, self._note_names), [slot.fd for slot in self._slots])

    def _find_sharding(self) -> str | None:
        strategy = self._trainer.strategy
        bases = {kind.__name__ for kind in type(strategy).__mro__}
        if not bases & {"DDPStrategy", "SingleDeviceStrategy"} or "DeepSpeedStrategy" in bases:
            return f"{type(strategy).__name__} shards the training state"
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self._trainer.optimizers):
            return "the optimizer shards its state"
        return None

    def _give_up(self, speaks: bool) -> None:
        self.due = math.inf
        if speaks:
            say(f"rescue is off from step {self._trainer.global_step}: {self._problem}. Training goes on.")

    def _attempt(self, function: Callable[[], T]) -> T | None:
        if self._problem is None:
            try:
                return function()
            except Exception as error:
                if boundary.is_from_signal_handler(error):
                    raise
                log.debug("a copy has failed", exc_info=error)
                self._problem = (
                    str(error) if isinstance(error, MemoryError) else f"taking a checkpoint raised {error!r}"
                )
        return None
