"""Reading numbers from a GPU with no wait: they are copied behind its queue, and taken once the copy is done."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import Any, Callable, NamedTuple


class _Unread(NamedTuple):
    parts: list[tuple[list[int], Any]]
    """For each device and type, the places of its numbers in the list, and their copy."""
    events: list[Any]
    use: Callable[[list[Any]], None]


class Readings:
    """Only for the training thread. Results come in the order in which they were asked for."""

    def __init__(self) -> None:
        self._unread: deque[_Unread] = deque()

    @property
    def is_waiting(self) -> bool:
        return bool(self._unread)

    def start(self, scalars: list[Any], use: Callable[[list[Any]], None]) -> None:
        """Have ``collect`` call ``use`` with the values of these tensors, which have no dimension."""
        torch = sys.modules["torch"]
        places: dict[tuple[Any, Any], list[int]] = {}
        for place, scalar in enumerate(scalars):
            places.setdefault((scalar.device, scalar.dtype), []).append(place)
        parts, events = [], []
        for (device, _), own in places.items():
            stacked = torch.stack([scalars[place] for place in own])
            parts.append((own, stacked.to("cpu", non_blocking=device.type == "cuda")))
            if device.type == "cuda":
                events.append(torch.cuda.current_stream(device).record_event())
        self._unread.append(_Unread(parts, events, use))

    def collect(self, within_s: float = 0.0) -> None:
        deadline = time.monotonic() + within_s
        while self._unread:
            if all(event.query() for event in self._unread[0].events):
                parts, _, use = self._unread.popleft()
                values = {place: value for places, copy in parts for place, value in zip(places, copy.tolist())}
                use([values[place] for place in range(len(values))])
            elif time.monotonic() < deadline:
                time.sleep(0.001)
            else:
                return
