"""Copying the ranks' states into their slots, all at the same batch.

What several ranks of a node hold alike is copied once, and they share that work.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, TypeVar

import torch

from lit_gpuguard.rank.peers import Peers
from lit_gpuguard.recovery import archive, fingerprints, pickles, slots
from lit_gpuguard.recovery.archive import Manifest
from lit_gpuguard.system import boundary, log

T = TypeVar("T")
_AFTERWARDS_BYTES = 512
_LARGEST_SENT_PART, _MOST_SENT_BYTES = 1 << 20, 32 << 20
"""A part that is larger stays on its node, since a collective would take it through every GPU."""


@dataclass
class Part:
    """What one rank has for a copy."""

    manifest: Manifest
    storages: pickles.Storages
    pickles: dict[str, bytes]
    about: dict[str, Any]
    checkpoint: bytes | None = None
    """The ordinary checkpoint, on a node's first rank. Its storages come first."""
    checkpoint_storages: int = 0
    replicated: Sequence[torch.Tensor] = ()
    """Tensors that other ranks may hold too."""
    is_reduced: Callable[[torch.Tensor], bool] = lambda tensor: False
    """Whether DDP keeps such a tensor equal. On the CPU, a sample of it is then enough to compare."""
    has_nan: bool = False
    keys: list[str] = field(default_factory=list)
    """A name for each storage, which is the same on ranks that hold it alike."""


class _Offer(NamedTuple):
    """What a rank tells the others before the copy."""

    node: int
    token: str
    shared_keys: list[str]
    checkpoint_keys: list[str]
    """Those of the ordinary checkpoint's storages, in the order of their numbers."""
    is_ready: bool
    has_nan: bool


class Round(NamedTuple):
    """How a copy went. Each field has one value on all ranks."""

    is_taken: bool
    has_nan: bool
    cost_s: float
    """What the slowest rank needed, with no waiting for peers and no taking of memory."""
    since_last_s: float
    """The longest time that any rank has trained since the round before."""
    failed_rank: int | None
    """The first rank that has a ``problem``. No rank takes a copy after that."""


class Snapshotter:
    """A rank that has a problem still takes part in each collective, so that all ranks give up together."""

    def __init__(self, peers: Peers) -> None:
        self.problem: str | None = None
        self._peers = peers
        self._slots = [slots.Slot(torch.device(peers.device).type == "cuda") for _ in range(2)]
        """The next one to fill comes first."""
        self._serial = 0
        self._afterwards: memoryview | None = None
        self._finished_at = time.perf_counter()
        self._unpaid_s = 0.0
        """The time in this round that a later one will not need."""

    @property
    def fds(self) -> list[int]:
        return [slot.fd for slot in self._slots]

    def close(self) -> None:
        """The sentinel keeps the memory, for a failure in what the script does next."""
        self._afterwards = None
        while self._slots:
            self._slots.pop().close()

    def take(self, make_part: Callable[[], Part], waits_for_disk: bool = False) -> Round:
        """Take a copy, unless the sentinel still writes the slot that is next, or a weight is NaN."""
        self._synchronize()  # the steps that the GPU still has queued are no cost of the copy
        slot = self._slots[0]
        is_free = slot.reserve(waits_for_disk)
        began, self._unpaid_s = time.perf_counter(), 0.0
        try:
            part = self.attempt(lambda: self._name_storages(make_part()))
            offers, waited_s = self._exchange(part, is_free)
            has_nan = any(offer.has_nan for offer in offers)
            is_taken = all(offer.is_ready for offer in offers) and not has_nan
            if part is not None and is_taken:
                self._copy(part, offers)
        finally:
            slot.release()
        own_cost_s = time.perf_counter() - began - waited_s - self._unpaid_s
        return self._agree(is_taken, has_nan, own_cost_s, waited_s, began - self._finished_at)

    def note_afterwards(self, notes: dict[str, Any]) -> None:
        """Add to the newest copy what has happened since it was taken."""
        if self._afterwards is not None:
            self._afterwards[:] = json.dumps(notes).encode().ljust(_AFTERWARDS_BYTES)

    def attempt(self, function: Callable[[], T]) -> T | None:
        """Run a part of the work, unless an earlier part has failed. An error becomes the ``problem``."""
        if self.problem is not None:
            return None
        try:
            return function()
        except MemoryError as error:
            self.problem = str(error) or "there is too little memory"
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.debug("a copy has failed", exc_info=error)
            self.problem = f"taking a checkpoint raised {error!r}"
        return None

    def _name_storages(self, part: Part) -> Part:
        part.keys = [f"rank{self._peers.rank}-{index}" for index in range(len(part.storages.all))]
        if self._peers.world_size == 1:
            return part
        replicated = {_address(t.untyped_storage()): t for t in part.replicated if fingerprints.is_dense(t)}
        indices: list[int] = []
        summed = set()
        for index, storage in enumerate(part.storages.all):
            tensor = replicated.get(_address(storage))
            if tensor is not None:
                if tensor.is_cuda or not part.is_reduced(tensor):
                    summed.add(len(indices))
                indices.append(index)
        seen: Counter[str] = Counter()
        for index, digest in zip(indices, fingerprints.of_storages([part.storages.all[i] for i in indices], summed)):
            part.keys[index] = f"{digest}-{seen[digest]}"  # equal tensors of one rank stay apart
            seen[digest] += 1
        return part

    def _exchange(self, part: Part | None, is_free: bool) -> tuple[list[_Offer], float]:
        """Return each rank's offer, and how long this rank waited for them."""
        offer = _Offer(self._peers.node, os.urandom(8).hex(), [], [], is_ready=False, has_nan=False)
        if part is not None:
            offer = offer._replace(
                shared_keys=[key for key in part.keys if not key.startswith("rank")],
                checkpoint_keys=part.keys[: part.checkpoint_storages],
                is_ready=is_free,
                has_nan=part.has_nan,
            )
        began = time.perf_counter()
        offers = self._peers.gather(offer)
        return offers, time.perf_counter() - began

    def _copy(self, part: Part, offers: list[_Offer]) -> None:
        peers = self._peers
        about = json.dumps({**part.about, "storages": part.keys}).encode()
        own = {archive.entry_of_rank(peers.rank, name): data for name, data in {**part.pickles, "about": about}.items()}
        from_afar, has_all_ranks = self._send_to_other_nodes(part, own, offers)
        local = {rank: offer for rank, offer in enumerate(offers) if offer.node == peers.node}
        entries = {key: f"data/{number}" for number, key in enumerate(local[min(local)].checkpoint_keys)}
        manifest = part.manifest._replace(
            token=offers[0].token, has_all_ranks=has_all_ranks, ranks_on_node=len(local), entries=entries
        )
        copiers = _share_out({rank: offer.shared_keys for rank, offer in local.items()})
        storages = {
            manifest.entry_of(key): storage
            for key, storage in zip(part.keys, part.storages.all)
            if copiers.get(key, peers.rank) == peers.rank
        }
        if part.checkpoint is not None:
            own |= {name: data for name, data in from_afar.items() if name.removeprefix("data/") not in copiers}
            own |= {archive.CHECKPOINT_ENTRY: part.checkpoint, archive.MANIFEST_ENTRY: manifest.encode()}
        self.attempt(lambda: self._fill(own, storages))

    def _send_to_other_nodes(
        self, part: Part, own: dict[str, bytes], offers: list[_Offer]
    ) -> tuple[dict[str, bytes], bool]:
        """Exchange what only some nodes have, if it is small. Any one node's file is then enough to resume.

        Returns the files from the other nodes, and whether all ranks have sent theirs.
        """
        peers = self._peers
        nodes = {offer.node for offer in offers}
        if len(nodes) == 1:
            return {}, True
        holders = Counter(key for _, key in {(offer.node, key) for offer in offers for key in offer.shared_keys})
        rare = {key: storage for key, storage in zip(part.keys, part.storages.all) if holders[key] < len(nodes)}
        size = sum(map(len, own.values())) + sum(storage.nbytes() for storage in rare.values())
        parcel = None
        if size <= min(_LARGEST_SENT_PART, _MOST_SENT_BYTES // peers.world_size):
            parcel = self.attempt(lambda: own | {f"data/{key}": _read(storage) for key, storage in rare.items()})
        parcels = peers.gather(parcel)
        files: dict[str, bytes] = {}
        for offer, theirs in zip(offers, parcels):
            if theirs is not None and offer.node != peers.node:
                files |= theirs
        return files, None not in parcels

    def _fill(self, files: dict[str, bytes], storages: dict[str, torch.UntypedStorage]) -> None:
        afterwards = archive.entry_of_rank(self._peers.rank, "afterwards")
        files = {**files, afterwards: b" " * _AFTERWARDS_BYTES}
        sizes = {name: len(data) for name, data in files.items()}
        sizes |= {name: storage.nbytes() for name, storage in storages.items()}
        self._make_room(sizes)
        with self._slots[0].filling(sizes, self._serial + 1) as places:
            for name, data in files.items():
                places[name][:] = data
            _copy_storages(storages, places)
            self._synchronize()
        self._afterwards = places[afterwards]
        self._serial += 1
        self._slots.reverse()

    def _make_room(self, sizes: dict[str, int]) -> None:
        slot, began = self._slots[0], time.perf_counter()
        if not slot.missing_bytes(sizes):
            return
        needed, spare = sum(each.missing_bytes(sizes) for each in self._slots), slots.spare_memory()
        if needed > spare:
            raise MemoryError(f"two copies need {needed >> 20} MiB more memory, and {spare >> 20} MiB are spare")
        was_empty = slot.size == 0
        slot.grow(slot.missing_bytes(sizes))
        if was_empty:
            self._unpaid_s = time.perf_counter() - began

    def _agree(self, is_taken: bool, has_nan: bool, cost_s: float, waited_s: float, since_last_s: float) -> Round:
        peers = self._peers
        failed_rank = peers.rank if self.problem else peers.world_size
        # The collective gives the largest of each value, so one whose smallest is wanted goes in negated.
        cost_s, since_last_s, *negated = peers.largest([cost_s, since_last_s, -waited_s, -failed_rank])
        # The rank that came last has waited for nobody, and so knows what the exchange costs. This one costs half.
        exchange_s, failed_rank = -negated[0], int(-negated[1])
        self._finished_at = time.perf_counter()
        if failed_rank < peers.world_size:
            return Round(False, has_nan, cost_s, since_last_s, failed_rank)
        return Round(is_taken, has_nan, cost_s + 1.5 * exchange_s, since_last_s, None)

    def _synchronize(self) -> None:
        if torch.device(self._peers.device).type == "cuda":
            torch.cuda.synchronize(self._peers.device)


def _copy_storages(storages: dict[str, torch.UntypedStorage], places: slots.Files) -> None:
    for name, storage in storages.items():
        if storage.nbytes():
            torch.frombuffer(places[name], dtype=torch.uint8).copy_(fingerprints.as_bytes(storage), non_blocking=True)


def _share_out(keys_by_rank: dict[int, list[str]]) -> dict[str, int]:
    """Choose for each storage one of the ranks that hold it, so that all have about as much to copy."""
    holders: dict[str, list[int]] = {}
    for rank, keys in keys_by_rank.items():
        for key in keys:
            holders.setdefault(key, []).append(rank)
    load: Counter[int] = Counter()
    copiers = {}
    for key in sorted(holders, key=lambda key: (len(holders[key]), -_size_in(key), key)):
        copiers[key] = min(reversed(holders[key]), key=load.__getitem__)
        load[copiers[key]] += _size_in(key)
    return copiers


def _size_in(key: str) -> int:
    return int(key.split("-")[1])


def _address(storage: torch.UntypedStorage) -> tuple[torch.device, int]:
    return storage.device, storage.data_ptr()


def _read(storage: torch.UntypedStorage) -> bytes:
    return bytes(fingerprints.to_bytes(fingerprints.as_bytes(storage)))
