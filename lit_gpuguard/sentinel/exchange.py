"""Sentinels talk through the job's own c10d store, a few small operations per node and tick.

The node of rank 0 is the hub: it reads a bulletin from each other node, and posts orders for them all. A thread does
the talking, because an operation on a cut link blocks.
"""

from __future__ import annotations

import json
import threading
import time
import zlib
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Optional, TypeVar

from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.link.messages import Store
from lit_gpuguard.sentinel.observer import Depth
from lit_gpuguard.system import codec

T = TypeVar("T")
_EVERY_S = 0.2


class Announcement(NamedTuple):
    text: str
    where: str
    """Where the report is."""
    ends_job: bool


@dataclass
class Orders:
    sample: int = 0
    """Counts the samples asked for."""
    depth: Depth = Depth.BRIEF
    paused: Optional[str] = None
    verdicts: int = 0
    verdict: Optional[Announcement] = None


@dataclass
class Bulletin:
    """A node's clocks and states. Stacks and histories travel apart, once per sample."""

    evidence: Evidence = field(default_factory=lambda: Evidence([]))
    unmoved: list[int] = field(default_factory=list)
    """The ranks whose last sample is still current."""
    wants_sample: bool = False
    sample: int = 0
    verdicts: int = 0
    last: bool = False
    """The node's ranks are all gone, and its silence from here on is no fault."""


@dataclass
class Node:
    bulletin: Bulletin
    sample: Evidence
    heard_at: float


class Exchange:
    """The sentinel's loop sets the outgoing attributes and reads the incoming ones."""

    def __init__(self, store: Store, is_hub: bool) -> None:
        self.orders = Orders()
        self.outgoing = (Bulletin(), Evidence([]))
        self.nodes: dict[int, Node] = {}
        self.hub_heard_at: float | None = None
        self.connected = self.has_failed = False
        self.began_at = time.monotonic()
        self.someone_is_unguarded = False
        self.rounds = 0
        self._store = store
        self._client: Any = None
        self._seen: dict[str, bytes] = {}
        self._index = 0
        self._posted_sample = 0
        talk = self._collect if is_hub else self._post
        threading.Thread(target=self._run, args=(talk,), daemon=True).start()

    def _run(self, talk: Any) -> None:
        from torch.distributed import TCPStore

        while True:
            try:
                if self._client is None:
                    self._client = TCPStore(self._store.host, self._store.port, timeout=timedelta(seconds=5))
                self.connected = True
                talk()
                self.someone_is_unguarded = bool(self._read("unguarded"))
                self.rounds += 1
            except (RuntimeError, OSError):
                self._client, self.connected, self.has_failed = None, False, True
                self._index = self._posted_sample = 0  # the next store may be a new one
            time.sleep(_EVERY_S)

    def _collect(self) -> None:
        self._write("orders", self.orders)
        for index in range(1, self._client.add(self._store.key("nodes"), 0) + 1):
            if (bulletin := self._read_news(f"bulletin/{index}", Bulletin)) and bulletin.evidence.ranks:
                node = bulletin.evidence.ranks[0].rank
                known = self.nodes.get(node) or Node(Bulletin(), Evidence([]), 0.0)
                data = self._read(f"sample/{index}") if bulletin.sample != known.bulletin.sample else None
                sample = _unpack(data, Evidence) if data else known.sample
                self.nodes = {**self.nodes, node: Node(bulletin, sample, time.monotonic())}

    def _post(self) -> None:
        self._index = self._index or self._client.add(self._store.key("nodes"), 1)
        bulletin, sample = self.outgoing
        if bulletin.sample != self._posted_sample:
            self._write(f"sample/{self._index}", sample)
            self._posted_sample = bulletin.sample
        self._write(f"bulletin/{self._index}", bulletin)
        if orders := self._read_news("orders", Orders):
            self.orders, self.hub_heard_at = orders, time.monotonic()

    def _write(self, name: str, value: object) -> None:
        # The round makes each value new, which is how a reader knows that the writer lives.
        self._client.set(self._store.key(name), zlib.compress(json.dumps([self.rounds, codec.encode(value)]).encode()))

    def _read(self, name: str) -> bytes:
        return self._client.compare_set(self._store.key(name), "", "")  # unlike get, it does not wait for the key

    def _read_news(self, name: str, kind: type[T]) -> T | None:
        """Only a change is news. What is there at first may be from an attempt before torchrun's last restart."""
        data = self._read(name)
        is_news = data and data != self._seen.get(name, data)
        self._seen[name] = data
        return _unpack(data, kind) if is_news else None


def _unpack(data: bytes, kind: type[T]) -> T:
    return codec.decode(kind, json.loads(zlib.decompress(data))[1])
