"""Fingerprints of the first batches of each loader, taken as they leave it and are still on the CPU."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.checks.loop import CheckedLoop
from lit_gpuguard.checks.measurements import Data
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.system import boundary
from lit_gpuguard.system.patching import wrap

_FIRST_BATCHES = 6
_EQUAL_EPOCHS = 3
"""A search for the learning rate makes two."""
_MOST_EPOCHS, _MOST_LOADERS, _MOST_PARTS, _MOST_VALUES = 6, 16, 64, 65521
_MOST_PASSES_IN_BATCH = 8
_FETCHED = upstream.BATCHES_YIELDED.name
_watch: Callable[[], BatchWatch | None] = lambda: None  # noqa: E731


@dataclasses.dataclass
class _Epoch:
    order: int | None
    """The epoch that a sampler which shuffles was told."""
    shuffles: bool
    first_pass: int
    number: int | None
    """The loop's own."""
    is_over: bool = False
    passes: int = 0
    batches: list[int | None] = dataclasses.field(default_factory=list)
    """``None`` for one with a part that cannot be read."""
    samples: set[int] = dataclasses.field(default_factory=set)
    """The fingerprints without indices and labels, which is all that a dummy loader gives."""

    @property
    def has_trained_on_data(self) -> bool:
        """A loader for previews is read too, and far more seldom than the model is trained."""
        return len(self.samples) > 1 and 0 < self.passes <= _MOST_PASSES_IN_BATCH * len(self.batches)


class BatchWatch:
    def __init__(self, loop: CheckedLoop) -> None:
        global _watch
        self._loop = loop
        self._epochs: dict[int, list[_Epoch]] = {}
        """By the id of each dataset."""
        self._told: Data | None = None
        self._is_ready = False
        _watch = weakref.ref(self)
        _follow_loaders()

    def note(self, iterator: Any, batch: Any, number: int) -> None:
        key = id(upstream.ITERATORS_DATASET.of(iterator))
        epochs = self._epochs.setdefault(key, []) if len(self._epochs) < _MOST_LOADERS else self._epochs.get(key)
        if epochs is None or len(epochs) > _MOST_EPOCHS or not self._loop.may_be_training:
            return
        if number == 1 and epochs and self._loop.epoch is not None and epochs[-1].number == self._loop.epoch:
            epochs[-1].is_over = True  # Lightning cycles the shorter of two loaders
        elif number == 1:
            epochs.append(_begin_epoch(upstream.ITERATORS_SAMPLER.of(iterator), self._loop))
        if epochs and not epochs[-1].is_over:
            epoch, parts = epochs[-1], list(_list_parts(batch))[:_MOST_PARTS]
            prints = list(map(_take_fingerprint, parts))
            epoch.passes = self._loop.passes - epoch.first_pass
            epoch.batches.append(None if None in prints else hash(tuple(prints)))
            epoch.samples.add(hash(tuple(found for part, found in zip(parts, prints) if _is_sample(part))))
            if epoch.has_trained_on_data and (number == _FIRST_BATCHES or len(epochs) > 1):
                # Ranks that are no replicas of one another may need the same batches.
                self._is_ready |= any(wrapper.reductions and wrapper.is_of_all for wrapper in wrappers.list_all())

    def take(self) -> Data | None:
        """For the reporter's thread."""
        if not self._is_ready:
            return None
        loaders = [[epoch for epoch in epochs if epoch.has_trained_on_data] for epochs in list(self._epochs.values())]
        firsts = [epochs[0].batches for epochs in loaders if epochs]
        is_known = not any(None in batches for batches in firsts)
        repeating = next(filter(_repeats, loaders), None)
        data = Data(
            repr(firsts) if is_known else None, bool(repeating), bool(repeating and repeating[0].order is not None)
        )
        news, self._told = (None if data == self._told else data), data
        return news


def _repeats(epochs: list[_Epoch]) -> bool:
    if len(epochs) < _EQUAL_EPOCHS or not epochs[0].shuffles:
        return False
    if epochs[0].order is not None:
        return len({epoch.order for epoch in epochs}) == 1
    starts = [epoch.batches for epoch in epochs if len(epoch.batches) == _FIRST_BATCHES and None not in epoch.batches]
    return bool(starts) and starts.count(starts[-1]) >= _EQUAL_EPOCHS


def _begin_epoch(sampler: Any, loop: CheckedLoop) -> _Epoch:
    data = sys.modules["torch.utils.data"]
    sampler = getattr(sampler, "sampler", sampler)
    if type(sampler) is data.DistributedSampler:  # a subclass may shuffle by rules of its own
        return _Epoch(hash((sampler.epoch, sampler.seed)), sampler.shuffle, loop.passes, loop.epoch)
    shuffles = isinstance(sampler, data.RandomSampler) or getattr(sampler, "shuffle", None) is True
    return _Epoch(None, shuffles, loop.passes, loop.epoch)


def _list_parts(value: Any, depth: int = 4) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        value = vars(value)
    if depth and isinstance(value, (Mapping, list, tuple)):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_MOST_PARTS]:
            yield from _list_parts(item, depth - 1)
    else:
        yield value


def _is_sample(part: Any) -> bool:
    return len(getattr(part, "shape", ())) > 1 and max(part.shape[1:]) > 1


def _take_fingerprint(part: Any) -> int | None:
    torch = sys.modules["torch"]
    if part is None or isinstance(part, (str, bytes, int, float)):
        return zlib.crc32(repr(part).encode())
    if type(part).__name__ == "ndarray":
        return zlib.crc32(part.flat[:: 1 + part.size // _MOST_VALUES].tobytes())
    if (
        type(part) is not torch.Tensor
        or part.device.type != "cpu"
        or part.layout is not torch.strided
        or part.is_nested
    ):
        return None
    sampled = part.detach().reshape(-1)[:: 1 + part.numel() // _MOST_VALUES].contiguous()
    return zlib.crc32(ctypes.string_at(sampled.data_ptr(), sampled.numel() * sampled.element_size()))


@functools.cache
def _follow_loaders() -> None:
    iterator = upstream.LOADER_ITERATOR.of(sys.modules[upstream.LOADER_ITERATOR.owner])
    wrap(iterator, "__next__", _fetch, is_hot=True)


def _fetch(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    batch = fetch(iterator)
    number = getattr(iterator, _FETCHED)
    if number <= _FIRST_BATCHES and (watch := _watch()) is not None:
        try:
            watch.note(iterator, batch, number)
        except Exception as error:
            boundary.absorb(error)
    return batch
