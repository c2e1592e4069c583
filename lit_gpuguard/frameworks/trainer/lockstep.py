"""How ``EvenSteps`` keeps the ranks' loops together.

Loaders with a length get the shortest rank's, from which Lightning works out when to validate. Beyond that, the ranks
agree at each fetch. These patches run outside the boundary, since their collectives fail with the job.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.words import count, name_ranks
from lit_gpuguard.frameworks.trainer.agreement import gather, largest
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import wrap
from lit_gpuguard.system.terminal import say

_COUNT_LEFTOVERS_FOR_S = 2.0
_END = object()


class _Stopping(Exception):
    """Leaves a batch unrun. Unlike ``StopIteration``, it lets Lightning validate once more, as it does on a stop."""


class Lockstep:
    """The agreement of one Trainer call."""

    running: Lockstep | None = None

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._wants_to_stop = self._has_agreed_to_stop = False
        self._told: set[str] = set()

    def begin(self) -> None:
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        fetcher = upstream.FETCHER.of(upstream.find_owner(trainer, upstream.FETCHER))
        wrap(upstream.find_owner(trainer, upstream.PARSE_BATCHES), upstream.PARSE_BATCHES.name, _parse, is_hot=True)
        wrap(fetcher, "__next__", _fetch, is_hot=True)
        wrap(type(fit_loop.epoch_loop), "advance", _advance, is_hot=True)
        wrap(type(fit_loop.epoch_loop.val_loop), "run", _then_agree_on_stop, is_hot=True)
        for name in ("on_run_start", "on_advance_start", "on_advance_end"):
            wrap(type(fit_loop), name, _then_agree_on_stop, is_hot=True)
        Lockstep.running = self

    def shorten(self, stage: str, length: float, parse: Callable[[float], float]) -> float:
        """The number of batches that every rank can give."""
        lengths = gather(self.trainer, length)
        batches = parse(min(lengths))
        if max(lengths) < math.inf and batches == min(lengths):  # or a limit leaves out more anyway
            self._tell(stage, [(int(own - batches), True) for own in lengths])
        return batches

    def fetch_for_training(self, fetcher: Any, draw: Callable[[Any], Any]) -> Any:
        batch = _draw(fetcher, draw)
        is_out, is_last, stops = largest(self.trainer, [batch is _END, fetcher.done, self.hide_stop()])
        if stops and self._stop():
            raise _Stopping
        if is_out or is_last:
            self._count_leftovers("training", fetcher, draw, in_hand=bool(is_out) and batch is not _END)
            fetcher.done = True  # so that Lightning steps the optimizer, and validates, as after any last batch
        if is_out:
            raise StopIteration
        return batch

    def fetch_for_evaluation(self, fetcher: Any, draw: Callable[[Any], Any]) -> Any:
        """Loaders come in turn. A rank that is still in one that another has left passes over the rest of it."""
        item, skipped = _draw(fetcher, draw), 0
        while True:
            loader = math.inf if item is _END else item[2]
            furthest, hindmost = largest(self.trainer, [loader, -loader])
            if furthest == -hindmost or furthest == math.inf:
                break
            while item is not _END and item[2] < furthest:
                item, skipped = _draw(fetcher, draw), skipped + 1
            self._tell("evaluation", gather(self.trainer, (skipped, True)))
        if furthest < math.inf:
            return item
        if hindmost > -math.inf:
            self._count_leftovers("evaluation", fetcher, draw, in_hand=item is not _END)
        raise StopIteration

    def agree_on_stop(self) -> None:
        if largest(self.trainer, [self.hide_stop()])[0]:
            self._stop()

    def hide_stop(self) -> bool:
        """Keep Lightning from acting on this rank's wish until the others know of it. Returns whether there is one."""
        if not self._has_agreed_to_stop:
            self._wants_to_stop |= bool(self.trainer.should_stop)
            self.trainer.should_stop = False
        return self._wants_to_stop

    def _stop(self) -> bool:
        """Return whether the loop ends now. ``min_steps`` and ``min_epochs`` can keep it going."""
        self.trainer.should_stop = self._has_agreed_to_stop = True
        return self.trainer.fit_loop.epoch_loop.done

    def _count_leftovers(self, stage: str, fetcher: Any, draw: Callable[[Any], Any], in_hand: bool) -> None:
        """A stream tells its length only to whoever reads it, and may have no end."""
        if stage in self._told:
            return
        left, deadline, is_all = int(in_hand), time.monotonic() + _COUNT_LEFTOVERS_FOR_S, False
        while not is_all and time.monotonic() < deadline:
            is_all = _draw(fetcher, draw) is _END
            left += not is_all
        self._tell(stage, gather(self.trainer, (left, is_all)))

    def _tell(self, stage: str, leftovers: list[tuple[int, bool]]) -> None:
        """``leftovers`` has each rank's count, and whether that is all of them."""
        ranks_by_count = defaultdict(list)
        for rank, (left, is_all) in enumerate(leftovers):
            if left:
                ranks_by_count[("" if is_all else "at least ") + count(left, "batch", "batches")].append(rank)
        if not ranks_by_count or stage in self._told:
            return
        self._told.add(stage)
        if self.trainer.global_rank == 0:
            counts = "; ".join(f"{left} on {name_ranks(ranks)}" for left, ranks in list(ranks_by_count.items())[:6])
            say(f"EvenSteps ends each {stage} loop with its shortest rank. Left over: {counts}.")


def _draw(fetcher: Any, draw: Callable[[Any], Any]) -> Any:
    with log.ignoring(StopIteration):
        return draw(fetcher)
    return _END


def _parse(parse: Callable[..., float], stage: Any, length: float, limit: float) -> float:
    if Lockstep.running is None:
        return parse(stage, length, limit)
    name = "training" if stage == "train" else "evaluation"
    return Lockstep.running.shorten(name, length, lambda shortest: parse(stage, shortest, limit))


def _fetch(draw: Callable[[Any], Any], fetcher: Any) -> Any:
    lockstep = Lockstep.running
    if lockstep is None:
        return draw(fetcher)
    trainer = lockstep.trainer
    if fetcher is upstream.LOOPS_FETCHER.of(trainer.fit_loop):
        return lockstep.fetch_for_training(fetcher, draw)
    loops = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    if any(fetcher is upstream.LOOPS_FETCHER.of(loop) for loop in loops):
        return lockstep.fetch_for_evaluation(fetcher, draw)
    return draw(fetcher)  # of another Trainer, inside a hook


def _advance(advance: Callable[..., None], loop: Any, /, *args: Any, **kwargs: Any) -> None:
    with log.ignoring(_Stopping):
        advance(loop, *args, **kwargs)
    if Lockstep.running is not None and Lockstep.running.trainer is loop.trainer:
        Lockstep.running.hide_stop()


def _then_agree_on_stop(method: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks outside the batches may ask to stop too, and Lightning looks at the flag before it next fetches."""
    result = method(loop, *args, **kwargs)
    if Lockstep.running is not None and Lockstep.running.trainer is loop.trainer:
        Lockstep.running.agree_on_stop()
    return result
