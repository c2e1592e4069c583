"""How ``EvenSteps`` keeps the ranks' loops together.

A training loader with a length gets the shortest rank's, from which Lightning works out when to validate. Beyond that,
the ranks agree at each fetch. In validation and test no sample is left out: a rank that has finished its share waits.
``patches`` calls in from Lightning's loops.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.words import count, name_ranks
from lit_gpuguard.errors import EvenStepsError
from lit_gpuguard.rank import refusal
from lit_gpuguard.rank.peers import Peers
from lit_gpuguard.recovery import random_state
from lit_gpuguard.system import log
from lit_gpuguard.system.terminal import say

_COUNT_LEFTOVERS_FOR_S = 2.0
_END = object()
_NO_BATCH = (
    "A rank has no batch of a validation or test loader, so it would not join the reduction of the metrics. "
    "Give every rank at least one batch of each loader, or evaluate on one device."
)
_SURPLUS_COLLECTIVE = (
    "Rank {} has more validation or test batches than a peer, and calls a collective in each, which would hang. "
    "Leaving those batches out would make the metric wrong. Reduce once, at the epoch's end: log with on_step=False, "
    "or update a metric in the step and compute it in on_validation_epoch_end. Or give the ranks equally many batches."
)


class _Stopping(Exception):
    """Leaves a batch unrun. Unlike ``StopIteration``, it lets Lightning validate once more, as it does on a stop."""


class Lockstep:
    """The agreement of one Trainer call."""

    def __init__(self, trainer: Any, peers: Peers) -> None:
        self.trainer, self._peers = trainer, peers
        self._wants_to_stop = self._has_agreed_to_stop = False
        self._has_told = False
        self._thread = threading.get_ident()
        self._loader_in_use: float | None = None
        """The evaluation loader from which all ranks have had a batch."""

    def run_batch(self, advance: Callable[[], None]) -> None:
        with log.ignoring(_Stopping):
            advance()
        self.hide_stop()

    def fetch(self, fetcher: Any, draw: Callable[[Any], Any]) -> Any:
        trainer = self.trainer
        if fetcher is upstream.LOOPS_FETCHER.of(trainer.fit_loop):
            return self.fetch_for_training(fetcher, draw)
        if fetcher is upstream.LOOPS_FETCHER.of(trainer.predict_loop):
            return draw(fetcher)
        return self.fetch_for_evaluation(fetcher, draw)

    def close(self) -> None:
        if self._refuse_collective in refusal.objections:
            refusal.objections.remove(self._refuse_collective)

    def shorten(self, length: float, parse: Callable[[float], float]) -> float:
        """The number of training batches that every rank can give."""
        lengths = self._peers.gather(length)
        batches = parse(min(lengths))
        if max(lengths) < math.inf and batches == min(lengths):  # or a limit leaves out more anyway
            self._tell([(int(own - batches), True) for own in lengths])
        return batches

    def fetch_for_training(self, fetcher: Any, draw: Callable[[Any], Any]) -> Any:
        batch = _draw(fetcher, draw)
        is_out, is_last, stops = self._peers.largest([batch is _END, fetcher.done, self.hide_stop()])
        if stops and self._stop():
            raise _Stopping
        if is_out or is_last:
            self._count_leftovers(fetcher, draw, in_hand=bool(is_out) and batch is not _END)
            fetcher.done = True  # so that Lightning steps the optimizer, and validates, as after any last batch
        if is_out:
            raise StopIteration
        return batch

    def check_evaluation_length(self, batches: float) -> None:
        """Lightning skips the whole loop on a rank that has no batch, so there would be no fetch to agree at."""
        is_empty, has_batches = self._peers.largest([batches == 0, batches > 0])
        if is_empty and has_batches:
            raise EvenStepsError(_NO_BATCH)

    def fetch_for_evaluation(self, fetcher: Any, draw: Callable[[Any], Any]) -> Any:
        """Loaders come in turn. A rank that has left one waits here, while the others run their further batches."""
        self.close()
        item = _draw(fetcher, draw)
        loader = math.inf if item is _END else item[2]
        while True:
            furthest, hindmost = self._peers.largest([loader, -loader])
            if furthest != -hindmost and self._loader_in_use != -hindmost:
                raise EvenStepsError(_NO_BATCH)
            if loader == -hindmost:
                break
        self._loader_in_use = None if item is _END else loader
        if item is _END:
            raise StopIteration
        if furthest > loader:
            refusal.install()
            refusal.objections.append(self._refuse_collective)
        return item

    def _refuse_collective(self) -> None:
        if threading.get_ident() == self._thread:
            self.close()
            raise EvenStepsError(_SURPLUS_COLLECTIVE.format(self._peers.rank))

    def agree_on_stop(self) -> None:
        if self._peers.largest([self.hide_stop()])[0]:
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

    def _count_leftovers(self, fetcher: Any, draw: Callable[[Any], Any], in_hand: bool) -> None:
        """A stream tells its length only to whoever reads it, and may have no end."""
        if self._has_told:
            return
        generators = random_state.list_default_generators(self._peers.device)
        before = random_state.RandomState.take(generators)
        left, deadline, is_all = int(in_hand), time.monotonic() + _COUNT_LEFTOVERS_FOR_S, False
        while not is_all and time.monotonic() < deadline:
            is_all = _draw(fetcher, draw) is _END
            left += not is_all
        before.put(generators)  # how many batches it has read depends on the clock
        self._tell(self._peers.gather((left, is_all)))

    def _tell(self, leftovers: list[tuple[int, bool]]) -> None:
        """``leftovers`` has each rank's count, and whether that is all of them."""
        ranks_by_count = defaultdict(list)
        for rank, (left, is_all) in enumerate(leftovers):
            if left:
                ranks_by_count[("" if is_all else "at least ") + count(left, "batch", "batches")].append(rank)
        if not ranks_by_count or self._has_told:
            return
        self._has_told = True
        if self.trainer.global_rank == 0:
            counts = "; ".join(f"{left} on {name_ranks(ranks)}" for left, ranks in list(ranks_by_count.items())[:6])
            say(f"EvenSteps ends each training loop with its shortest rank. Left over: {counts}.")


def _draw(fetcher: Any, draw: Callable[[Any], Any]) -> Any:
    with log.ignoring(StopIteration):
        return draw(fetcher)
    return _END
