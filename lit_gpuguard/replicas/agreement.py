"""Finding out whether all ranks have made the same change. They talk through the store, since a collective could hang.

A rank that has changed nothing takes no part, and goes on to reduce its gradients. There it waits for the rank that
has. A thread then tells the store how far it has come, so that the other stops waiting. No outcome rests on a timeout.
"""

from __future__ import annotations

import atexit
import json
import math
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.rank import cuda, frames, groups
from lit_gpuguard.rank.store_scope import StoreScope
from lit_gpuguard.system import log

_LOOK_EVERY_S = 0.5
_FIRST_POLL_S, _LONGEST_POLL_S = 0.0005, 0.1


class Change(NamedTuple):
    lost: list[str]
    """The names of the parameters that DDP reduces, and that are gone, replaced or resized."""
    gained: dict[str, str]
    """By name, a checksum of each that it would have to reduce."""


def compare(changes: list[Change]) -> set[str] | None:
    """The gained parameters that all ranks have alike. ``None`` if the ranks differ in what DDP has reduced so far."""
    first = changes[0]
    agreed = {name for name in first.gained if all(other.gained.get(name) == first.gained[name] for other in changes)}
    for change in changes:
        if change.lost != first.lost or (change.gained.keys() - agreed).intersection(change.lost):
            return None
    return agreed


class Agreement:
    """Of one wrapper. A change is known by the number of the reduction that it comes before."""

    def __init__(self, group: Any) -> None:
        self.reductions = 0
        """The backward passes that have begun. A forward pass does not count: one rank may run a preview alone."""
        members = dist.get_process_group_ranks(group)
        store = upstream.DEFAULT_STORE.of(sys.modules[upstream.C10D])()
        self._scope = StoreScope(store, f"parameters/{hash(tuple(members))}")
        self._rank, self._size = group.rank(), group.size()
        self._thread = threading.get_ident()
        self._posted: list[tuple[int, Change]] = []
        self._seen = self._told = 0
        self._telling = threading.Lock()
        if self._size > 1:
            _Teller(self).start()

    def find_agreed(self, own: Change) -> set[str] | None:
        """As ``compare``, and ``None`` too if a rank has gone past this reduction with no change."""
        number = self.reductions
        self._posted = [*self._posted[-1:], (number, own)]  # a slow peer may not have read the one before
        self._scope.set(f"changes/{self._rank}", json.dumps(self._posted))
        timeout_s = max((group.timeout_s or math.inf for group in groups.describe().values()), default=math.inf)
        deadline, changes = time.monotonic() + timeout_s, []
        for peer in range(self._size):
            change = own if peer == self._rank else self._wait_for(peer, number, deadline)
            if change is None:
                return None
            changes.append(change)
        return compare(changes)

    def withdraw(self) -> None:
        """This rank will take no part again, so nobody need wait for it."""
        self._tell(sys.maxsize)

    def tell_if_waiting(self) -> None:
        """For the teller's thread. A rank that waits for nobody stays silent: the store may be gone with rank 0."""
        seen, self._seen = self._seen, self.reductions
        if seen == self._seen > self._told:
            stack = frames.stack_of(sys._current_frames().get(self._thread))
            if stacks.at_blocking_call(stack) or cuda.is_stream_busy():
                self._tell(seen)

    def _tell(self, reductions: int) -> None:
        with self._telling:
            self._told = max(self._told, reductions)
            self._scope.set(f"reductions/{self._rank}", str(self._told))

    def _wait_for(self, peer: int, number: int, deadline: float) -> Change | None:
        delay_s = _FIRST_POLL_S
        while time.monotonic() < deadline:
            has_passed = int(self._scope.get(f"reductions/{peer}") or 0) > number  # first, since it is written last
            posted = dict(json.loads(self._scope.get(f"changes/{peer}") or "[]"))
            if number in posted:
                return Change(*posted[number])
            if has_passed or max(posted, default=-1) > number:
                return None
            time.sleep(delay_s)
            delay_s = min(1.2 * delay_s, _LONGEST_POLL_S)
        raise RuntimeError(f"Timed out waiting for rank {peer} to come to its backward pass.")


class _Teller(threading.Thread):
    """It needs no sentinel, and ends with its agreement."""

    def __init__(self, agreement: Agreement) -> None:
        super().__init__(name="gpuguard-replicas", daemon=True)
        self._agreement, self._is_over = weakref.ref(agreement), threading.Event()
        weakref.finalize(agreement, self._is_over.set)

    def run(self) -> None:
        atexit.register(self._end)  # a daemon thread that is inside torch at shutdown aborts Python
        while not self._is_over.wait(_LOOK_EVERY_S):
            with log.ignoring(RuntimeError):  # the store has gone
                self._look()
        atexit.unregister(self._end)

    def _look(self) -> None:
        if (agreement := self._agreement()) is not None:
            agreement.tell_if_waiting()

    def _end(self) -> None:
        self._is_over.set()
        self.join(_LOOK_EVERY_S)
