"""A rank's random state and its place in its training data, which Lightning's checkpoints lack.

A loader with ``state_dict`` keeps its own place. Any other is taken through the epoch again, from the random state
that the epoch began with, and so comes to the same batch.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import math
import time
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.rescue.random_state import RandomState
from lit_gpuguard.frameworks.trainer.schedule import Task
from lit_gpuguard.system.boundary import contained

_REPLAY_WORKERS_FOR_S = 10.0
_LARGEST_KEPT_BATCH = 16 << 20


class Position(Task):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_iteration: RandomState | None = None
        self._at_first_batch: RandomState | None = None
        """A sampler draws its seed only when it is first asked for an index."""
        self._has_new_workers = True

    @contained
    def before_iteration(self) -> None:
        self._at_iteration, self.due = self.take_random_state(), 0
        self._has_new_workers = all(upstream.PERSISTENT_ITERATOR.find(loader) is None for loader in self._loaders)

    @contained
    def before_batch(self, batch: int) -> None:
        self.due = math.inf
        self._at_first_batch = self.take_random_state()

    def take_random_state(self) -> RandomState:
        return RandomState.take(self._generators())

    def put_random_state(self, state: RandomState) -> None:
        state.put(self._generators())

    def describe(self) -> dict[str, Any]:
        fetcher, states = self._fetcher, (self._at_iteration, self._at_first_batch, self.take_random_state())
        prefetched = getattr(fetcher, "batches", None)
        return {
            "random": [state and state.encode() for state in states],
            "has_new_workers": self._has_new_workers,
            "loaders": [loader.state_dict() for loader in self._loaders] if self._is_stateful else None,
            "fetched": fetcher.fetched,
            "prefetched": list(prefetched) if prefetched and _count_bytes(prefetched) <= _LARGEST_KEPT_BATCH else None,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        at_iteration, at_first_batch, now = (text and RandomState.decode(text) for text in saved["random"])
        fetcher = self._fetcher
        if at_iteration and at_first_batch and hasattr(fetcher, "batches"):  # a `dataloader_iter` is the user's own
            self.put_random_state(at_iteration)
            self._iterate(saved)
            self.put_random_state(at_first_batch)
            if saved["loaders"] is None:
                self._replay(upstream.find_batch_counter(self._trainer).current.ready)
            fetcher.fetched = saved["fetched"]
            fetcher.batches = saved["prefetched"] or fetcher.batches
            self._at_first_batch, self.due = at_first_batch, math.inf
        self.put_random_state(now)

    @property
    def _fetcher(self) -> Any:
        return upstream.LOOPS_FETCHER.of(self._trainer.fit_loop)

    @property
    def _loaders(self) -> list[Any]:
        return upstream.TRAINING_LOADER.of(self._trainer.fit_loop).flattened

    @property
    def _is_stateful(self) -> bool:
        return all(hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") for loader in self._loaders)

    def _generators(self) -> list[torch.Generator]:
        device = self._trainer.strategy.root_device
        found = [torch.default_generator]
        found += [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
        for loader in self._loaders:
            batch_sampler = getattr(loader, "batch_sampler", None)
            owners = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
            found += [own for owner in owners if isinstance(own := getattr(owner, "generator", None), torch.Generator)]
        return list({id(generator): generator for generator in found}.values())

    def _iterate(self, saved: dict[str, Any]) -> None:
        fetcher = self._fetcher
        for loader, state in zip(self._loaders, saved["loaders"] or ()):
            loader.load_state_dict(state)
        for loader in self._loaders:
            if saved["has_new_workers"] and isinstance(loader, DataLoader):  # starting workers draws their seed
                setattr(loader, upstream.PERSISTENT_ITERATOR.name, None)
        usual = fetcher.prefetch_batches
        if saved["loaders"] is not None and saved["prefetched"]:
            fetcher.prefetch_batches = 0  # the loader's state is from after that batch
        try:
            iter(fetcher)
        finally:
            fetcher.prefetch_batches = usual

    def _replay(self, batches: int) -> None:
        if all(map(_is_endless_random_stream, self._loaders)):
            return
        fetcher, began = self._fetcher, time.monotonic()
        draw = inspect.unwrap(type(fetcher).__next__)  # without the collective of EvenSteps
        can_skip = len(self._loaders) == 1 and _is_map_style(self._loaders[0])
        while batches > 0 and not fetcher.done:
            draw(fetcher)
            batches -= 1
            # Workers have generators of their own, which only the real work brings to the same state.
            if can_skip and (not self._loaders[0].num_workers or time.monotonic() - began > _REPLAY_WORKERS_FOR_S):
                batches, can_skip = self._skip_indices(batches), False

    def _skip_indices(self, batches: int) -> int:
        """Pass over batches without loading them. Returns how many are left, since workers have been given them."""
        iterator = upstream.COMBINED_ITERATOR.of(upstream.TRAINING_LOADER.of(self._trainer.fit_loop)).iterators[0]
        given = (upstream.BATCHES_REQUESTED.find(iterator) or 0) - (upstream.BATCHES_RECEIVED.find(iterator) or 0)
        collections.deque(itertools.islice(upstream.SAMPLER_ITERATOR.of(iterator), max(0, batches - given)), maxlen=0)
        return min(batches, given)


def _is_map_style(loader: Any) -> bool:
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _is_endless_random_stream(loader: Any) -> bool:
    """threestudio's datasets draw each camera from the global generators, and so have no place to go back to."""
    dataset = getattr(loader, "dataset", None)
    is_threestudios = any(kind.__module__.startswith("threestudio.data") for kind in type(dataset).__mro__)
    return is_threestudios and isinstance(dataset, IterableDataset) and not loader.num_workers


def _count_bytes(batch: Any) -> float:
    """Infinite for a batch with a class in it, which ``torch.load(weights_only=True)`` would refuse."""
    if type(batch) is torch.Tensor and batch.layout is torch.strided and batch.is_cpu:
        return batch.untyped_storage().nbytes()
    if type(batch) in (list, tuple, dict):
        return sum(map(_count_bytes, batch.values() if isinstance(batch, dict) else batch))
    return 0 if batch is None or type(batch) in (bool, int, float, str) else math.inf
