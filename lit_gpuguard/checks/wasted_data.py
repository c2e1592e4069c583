"""Ranks that train on the same batches, and epochs that repeat one order."""

from __future__ import annotations

from lit_gpuguard.checks.measurements import Data, Gathering, Measurements, SilentFault

_SHARD = (
    "Give each rank its own share. In an IterableDataset, keep every world_size-th sample from the rank's number on, "
    "as with `itertools.islice(samples, rank, None, world_size)`. Any other dataset needs a DistributedSampler. "
    "If the batches are random, add the rank to the seed."
)
_SET_EPOCH = "Call `sampler.set_epoch(epoch)` before each epoch."
_SEED_ONCE = "Seed the generator once, or add the epoch to its seed."


class SameBatches:
    def __init__(self) -> None:
        self._firsts: Gathering[Data] = Gathering(8)

    def add(self, measurements: Measurements) -> SilentFault | None:
        data = measurements.data
        if data is None or data.first_batches is None or not self._firsts.add(data.first_batches, measurements, data):
            return None
        summary = f"All {measurements.world_size} ranks train on the same batches."
        return SilentFault("same batches", summary, ["So they learn no more from a step than one rank would."], _SHARD)


class SameOrder:
    def add(self, measurements: Measurements) -> SilentFault | None:
        data = measurements.data
        if data is None or not data.repeats_order:
            return None
        summary = "Each epoch repeats the same batches, although the sampler is meant to shuffle."
        if data.lacks_epoch:
            return SilentFault("same order", summary, ["Its DistributedSampler is never told the epoch."], _SET_EPOCH)
        advice = f"If the sampler has the method: {_SET_EPOCH} Otherwise: {_SEED_ONCE}"
        return SilentFault("same order", summary, ["It begins each epoch with the same random numbers."], advice)
