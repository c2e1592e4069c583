"""A rank's random state and its place in its training data, which Lightning's checkpoints lack.

A loader with ``state_dict`` keeps its own place. Any other is taken through the epoch again, from the state that the
epoch began with, and so comes to the same batch.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.recovery.reloads import Reloads
from lit_gpuguard.frameworks.trainer.recovery.state import is_stateful, list_loaders
from lit_gpuguard.rank.call import Task
from lit_gpuguard.recovery import objects, random_state
from lit_gpuguard.recovery.random_state import RandomState
from lit_gpuguard.system.boundary import contained

_REPLAY_WORKERS_FOR_S = 10.0
_MOST_NESTED_DATASETS = 4


class _Moment:
    """The generators' state, and the plain numbers in the loaders' parts, such as a sampler's count of epochs."""

    def __init__(self, state: RandomState, numbers: list[dict[str, Any]]) -> None:
        self.state, self.numbers = state, numbers

    @functools.cached_property
    def encoded(self) -> str:
        return self.state.encode()


class Position(Task):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.reloads = Reloads(trainer)
        self._at_iteration: _Moment | None = None
        self._at_first_batch: _Moment | None = None
        """A sampler draws its seed only when it is first asked for an index."""
        self._orders: dict[tuple[int, str], Any] = {}
        """The lists and arrays of the samplers as the epoch began. A sampler may shuffle its last order."""
        self._has_new_workers = True
        self._has_loaded_states = False

    @contained
    def before_iteration(self) -> None:
        loaders = list_loaders(self._trainer)
        if self._has_loaded_states:
            self._has_loaded_states = False
            for loader in loaders:
                _stop_restoring(loader)
        self._at_iteration, self.due = self._take_moment(), 0
        self._orders = {
            place: order.clone() if torch.is_tensor(order) else order.copy()
            for place, order in self._read_orders().items()
        }
        self._has_new_workers = all(upstream.PERSISTENT_ITERATOR.find(loader) is None for loader in loaders)

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf
        self._at_first_batch = self._take_moment()

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        state = RandomState.take(self._default_generators)
        try:
            yield
        finally:
            state.put(self._default_generators)

    def describe(self) -> dict[str, Any]:
        """The part that is plain data."""
        moments = (self._at_iteration, self._at_first_batch, self._take_moment())
        return {
            "random": [moment and moment.encoded for moment in moments],
            "numbers": [moment and moment.numbers for moment in moments],
            "has_new_workers": self._has_new_workers,
            "batches": upstream.find_batch_counter(self._trainer).current.ready,
            "fetched": getattr(self._fetcher, "fetched", 0),
            "loaders_made": self.reloads.made,
        }

    def describe_objects(self) -> dict[str, Any]:
        """The part that has to be pickled."""
        loaders = list_loaders(self._trainer)
        states = [loader.state_dict() for loader in loaders] if all(map(is_stateful, loaders)) else None
        now = self._read_orders()
        orders = {place: order for place, order in self._orders.items() if not _is_same(order, now.get(place))}
        return {"loaders": states, "prefetched": list(getattr(self._fetcher, "batches", ())), "orders": orders}

    def go_to_batch(self, saved: dict[str, Any]) -> None:
        """Bring the loaders to where they were."""
        at_iteration, at_first_batch, _ = _decode_moments(saved)
        fetcher = self._fetcher
        if at_iteration is None or at_first_batch is None or not hasattr(fetcher, "batches"):
            return  # a `dataloader_iter` is the user's own
        self._put_moment(at_iteration, saved)
        parts = self._list_parts()
        for (index, name), order in saved.get("orders", {}).items():
            vars(parts[index])[name] = order
        self._iterate(saved)
        self._put_moment(at_first_batch, saved)
        if saved["loaders"] is None:
            self._replay(saved["batches"])
        fetcher.fetched = saved["fetched"]
        fetcher.batches = saved["prefetched"] or fetcher.batches
        self._at_first_batch, self.due = at_first_batch, math.inf

    def put_random_state(self, saved: dict[str, Any]) -> None:
        now = _decode_moments(saved)[-1]
        assert now is not None
        self._put_moment(now, saved)

    @property
    def _fetcher(self) -> Any:
        return upstream.LOOPS_FETCHER.of(self._trainer.fit_loop)

    @property
    def _default_generators(self) -> list[Any]:
        return list(random_state.list_default_generators(self._trainer.strategy.root_device))

    def _list_parts(self) -> list[Any]:
        """The loaders with their samplers, and then their data sets."""
        samplers, datasets = [], []
        for loader in list_loaders(self._trainer):
            sampler, batched_sampler, batch_sampler = _list_samplers(loader)
            samplers += [loader, sampler, batched_sampler]
            datasets.append(batch_sampler)
            part = loader
            for _ in range(_MOST_NESTED_DATASETS):
                part = getattr(part, "__dict__", {}).get("dataset")
                datasets.append(part)
        return list({id(part): part for part in samplers + datasets if hasattr(part, "__dict__")}.values())

    def _list_generators(self, parts: list[Any]) -> list[Any]:
        """The order is stored. torch's own attribute comes first, as it did in format 1."""
        usual = [vars(part).get("generator") for part in parts]
        others = [value for part in parts for value in vars(part).values()]
        own = [value for value in usual + others if value is not None and objects.is_generator(value)]
        return list({id(generator): generator for generator in self._default_generators + own}.values())

    def _read_orders(self) -> dict[tuple[int, str], Any]:
        parts = self._list_parts()
        loaders = [loader for loader in list_loaders(self._trainer) if not is_stateful(loader)]
        samplers = {id(sampler) for loader in loaders for sampler in _list_samplers(loader)}
        return {
            (index, name): value
            for index, part in enumerate(parts)
            if id(part) in samplers
            for name, value in vars(part).items()
            if _is_order(value)
        }

    def _take_moment(self) -> _Moment:
        parts = self._list_parts()
        numbers = [{name: n for name, n in vars(part).items() if type(n) in (int, float, bool)} for part in parts]
        return _Moment(RandomState.take(self._list_generators(parts)), numbers)

    def _put_moment(self, moment: _Moment, saved: dict[str, Any]) -> None:
        """Only the numbers that moved within the epoch are set. A user who resumes by hand may have edited others."""
        parts = self._list_parts()
        moment.state.put(self._list_generators(parts))
        for index, (part, numbers) in enumerate(zip(parts, moment.numbers)):
            for name, value in numbers.items():
                if not is_stateful(part) and any(each and each[index].get(name) != value for each in saved["numbers"]):
                    vars(part)[name] = value

    def _iterate(self, saved: dict[str, Any]) -> None:
        fetcher, loaders = self._fetcher, list_loaders(self._trainer)
        for loader, state in zip(loaders, saved["loaders"] or ()):
            loader.load_state_dict(state)
        for loader in loaders:
            if saved["has_new_workers"] and isinstance(loader, DataLoader):  # starting workers draws their seed
                setattr(loader, upstream.PERSISTENT_ITERATOR.name, None)
        usual = fetcher.prefetch_batches
        if saved["loaders"] is not None and saved["prefetched"]:
            fetcher.prefetch_batches = 0  # the loader's state is from after that batch
        try:
            iter(fetcher)
        finally:
            fetcher.prefetch_batches = usual
        self._has_loaded_states = saved["loaders"] is not None

    def _replay(self, batches: int) -> None:
        loaders = list_loaders(self._trainer)
        if all(map(_is_endless_random_stream, loaders)):
            return
        fetcher, began = self._fetcher, time.monotonic()
        can_skip = len(loaders) == 1 and _is_map_style(loaders[0])
        while batches > 0 and not fetcher.done:
            next(fetcher)
            batches -= 1
            # Workers have generators of their own, which only the real work brings to the same state.
            if can_skip and (not loaders[0].num_workers or time.monotonic() - began > _REPLAY_WORKERS_FOR_S):
                batches, can_skip = self._skip_indices(batches), False

    def _skip_indices(self, batches: int) -> int:
        """Pass over batches without loading them. Returns how many are left, since workers have been given them."""
        iterator = upstream.COMBINED_ITERATOR.of(upstream.TRAINING_LOADER.of(self._trainer.fit_loop)).iterators[0]
        given = (upstream.BATCHES_REQUESTED.find(iterator) or 0) - (upstream.BATCHES_RECEIVED.find(iterator) or 0)
        collections.deque(itertools.islice(upstream.SAMPLER_ITERATOR.of(iterator), max(0, batches - given)), maxlen=0)
        return min(batches, given)


def _list_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None), batch_sampler]


def _is_order(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and type(value[0]) is int
    is_array = objects.is_array(value) or isinstance(value, torch.Tensor)
    return is_array and value.ndim == 1 and "int" in str(value.dtype)


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is not type(now) or len(before) != len(now):
        return False
    return before == now if type(before) is list else bool((before == now).all())


def _decode_moments(saved: dict[str, Any]) -> list[_Moment | None]:
    """Format 1 has no numbers."""
    numbers = saved.get("numbers") or [[], [], []]
    return [_Moment(RandomState.decode(text), each) if text else None for text, each in zip(saved["random"], numbers)]


def _stop_restoring(loader: Any) -> None:
    """litdata's loader stops restoring only once it is read past its end, which Lightning never does.

    It would begin the next epoch in the middle too. See ``StreamingDataLoader.__iter__`` in
    https://github.com/Lightning-AI/litdata/blob/main/src/litdata/streaming/dataloader.py
    """
    if any(kind.__module__.startswith("litdata.") for kind in type(loader).__mro__):
        loader.restore = False


def _is_map_style(loader: Any) -> bool:
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _is_endless_random_stream(loader: Any) -> bool:
    """threestudio's datasets draw each camera from the global generators, and so have no place to go back to."""
    dataset = getattr(loader, "dataset", None)
    is_threestudios = any(kind.__module__.startswith("threestudio.data") for kind in type(dataset).__mro__)
    return is_threestudios and isinstance(dataset, IterableDataset) and not loader.num_workers
