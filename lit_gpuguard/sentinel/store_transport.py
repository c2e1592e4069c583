"""How sentinels talk: through the job's own c10d store, with a few small operations per node and tick.

The coordinator reads each other node's status, and posts one command for them all. A thread does the talking,
because an operation on a cut link blocks.
"""

from __future__ import annotations

import json
import threading
import zlib
from collections import deque
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Callable, NamedTuple, Optional, TypeVar

from lit_gpuguard.checks.measurements import Measurements
from lit_gpuguard.diagnosis.evidence import Evidence
from lit_gpuguard.diagnosis.verdict import RenderedVerdict
from lit_gpuguard.link.messages import StoreAddress
from lit_gpuguard.supervisor.observation import Depth
from lit_gpuguard.system import codec, log

T = TypeVar("T")
_EVERY_S = 0.2
_MOST_QUEUED_MEASUREMENTS = 4096


@dataclass
class CoordinatorCommand:
    node_id: str = ""
    """The sender's. It differs between nodes and between attempts."""
    sample: int = 0
    """Counts the samples asked for."""
    depth: Depth = Depth.BRIEF
    paused: Optional[str] = None
    verdicts: int = 0
    verdict: Optional[RenderedVerdict] = None
    known_to_all: int = 0
    """The number of the last verdict that every node has got."""


@dataclass
class NodeStatus:
    """A node's timers and states. Stacks and histories travel apart, once per sample."""

    node_id: str = ""
    evidence: Evidence = field(default_factory=lambda: Evidence([]))
    unmoved: list[int] = field(default_factory=list)
    wants_sample: bool = False
    sample: int = 0
    """The last sample that it has taken."""
    verdicts: int = 0
    """How many verdicts it has got."""
    is_last: bool = False
    measurements: int = 0
    """How many it has posted."""


class HeardNode(NamedTuple):
    status: NodeStatus
    sample: Evidence
    heard_at: float


class StoreTransport:
    """The sentinel's loop sets what goes out and reads what has come in. Each is replaced whole, so needs no lock."""

    def __init__(self, address: StoreAddress, node_id: str, is_coordinator: bool, now: Callable[[], float]) -> None:
        self.address = address
        self.command = CoordinatorCommand(node_id if is_coordinator else "")
        self.outgoing = (NodeStatus(node_id), Evidence([]))
        """This node's status, and its last sample."""
        self.nodes: dict[int, HeardNode] = {}
        """By their first rank."""
        self.measurements: deque[Measurements] = deque(maxlen=_MOST_QUEUED_MEASUREMENTS)
        """On their way to the coordinator's checks."""
        self.coordinator_heard_at: float | None = None
        self.unguarded: frozenset[str] = frozenset()
        """The ids of the nodes whose ranks have said that their guard has failed."""
        self.is_connected = self.has_failed = False
        self.rounds = 0
        self._node_id, self._now = node_id, now
        self._client: Any = None
        self._seen: dict[str, bytes] = {}
        self._slot = self._posted_sample = self._posted_measurements = 0
        self._talk = self._collect if is_coordinator else self._post
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop talking. The thread ends once its present operation does, which a cut link can block."""
        self._is_closed.set()
        self._thread.join(2 * _EVERY_S)

    def _run(self) -> None:
        from torch.distributed import TCPStore

        while not self._is_closed.is_set():
            try:
                if self._client is None:
                    self._client = TCPStore(*self.address, timeout=timedelta(seconds=5))
                self.is_connected = True
                self._talk()
                self.rounds += 1
            except Exception as error:  # if this thread ended, the node would look cut off
                log.ignored(error)
                self._client, self.is_connected, self.has_failed = None, False, True
                self._slot = self._posted_sample = 0  # the next store may be a new one
            self._is_closed.wait(_EVERY_S)

    def _collect(self) -> None:
        self._write("command", self.command)
        for slot in range(1, self._client.add(self.address.key("nodes"), 0) + 1):
            status = self._read_news(f"status/{slot}", NodeStatus)
            if status is None or not status.evidence.ranks:
                continue
            first_rank = status.evidence.ranks[0].rank
            known = self.nodes.get(first_rank) or HeardNode(NodeStatus(), Evidence([]), 0.0)
            data = self._read(f"sample/{slot}") if status.sample != known.status.sample else None
            sample = _unpack(data, Evidence) if data else known.sample
            for number in range(known.status.measurements, status.measurements):
                if measurements := self._read(f"measurements/{status.node_id}/{number}"):
                    self.measurements.append(_unpack(measurements, Measurements))
                    self._client.delete_key(self.address.key(f"measurements/{status.node_id}/{number}"))
            self.nodes = self.nodes | {first_rank: HeardNode(status, sample, self._now())}
        for node in self.nodes.values():
            self._ask_if_unguarded(node.status.node_id, node.heard_at)

    def _post(self) -> None:
        self._slot = self._slot or self._claim_slot()
        status, sample = self.outgoing
        if status.sample != self._posted_sample:
            self._write(f"sample/{self._slot}", sample)
            self._posted_sample = status.sample
        while self.measurements:
            self._write(f"measurements/{self._node_id}/{self._posted_measurements}", self.measurements.popleft())
            self._posted_measurements += 1
        self._write(f"status/{self._slot}", replace(status, measurements=self._posted_measurements))
        command = self._read_news("command", CoordinatorCommand)
        if command is not None:
            self.command, self.coordinator_heard_at = command, self._now()
        if self.coordinator_heard_at is not None:
            self._ask_if_unguarded(self.command.node_id, self.coordinator_heard_at)

    def _claim_slot(self) -> int:
        """The coordinator reads every slot that was ever claimed, so a node that reconnects takes its old one."""
        name = f"slot/{self._node_id}"
        slot = int(self._read(name) or self._client.add(self.address.key("nodes"), 1))
        self._client.set(self.address.key(name), str(slot))
        return slot

    def _ask_if_unguarded(self, node_id: str, heard_at: float) -> None:
        if self._now() - heard_at > 5 * _EVERY_S and self._client.compare_set(self.address.unguarded(node_id), "", ""):
            self.unguarded |= {node_id}

    def _write(self, name: str, value: object) -> None:
        # The round makes each value new, which is how a reader knows that the writer lives.
        self._client.set(self.address.key(name), zlib.compress(json.dumps([self.rounds, codec.encode(value)]).encode()))

    def _read(self, name: str) -> bytes:
        return self._client.compare_set(self.address.key(name), "", "")  # unlike get, it does not wait for the key

    def _read_news(self, name: str, kind: type[T]) -> T | None:
        """The value, if it has changed. What is there at first may be from before torchrun's last restart."""
        data = self._read(name)
        is_news = data and data != self._seen.get(name, data)
        self._seen[name] = data
        return _unpack(data, kind) if is_news else None


def _unpack(data: bytes, kind: type[T]) -> T:
    return codec.decode(kind, json.loads(zlib.decompress(data))[1])
