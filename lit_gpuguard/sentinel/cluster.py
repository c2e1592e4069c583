"""This sentinel's link to those of the other nodes. On one node it has none, and only hands verdicts back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from lit_gpuguard.checks.measurements import Measurements
from lit_gpuguard.diagnosis import policy
from lit_gpuguard.diagnosis.evidence import Rank
from lit_gpuguard.diagnosis.verdict import RenderedVerdict
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.store_transport import CoordinatorCommand, NodeStatus, StoreTransport
from lit_gpuguard.supervisor.actions import Publish, Sample
from lit_gpuguard.supervisor.cluster_view import with_sample
from lit_gpuguard.supervisor.observation import Cluster, Depth, RemoteNode

_FOREIGN_AFTER_S = 3.0
"""Where the launcher does not say which ranks are local, one that stays unseen for this long is on another node."""
_ANSWER_WITHIN_S = 8.0
_VERDICT_WITHIN_S = 2.0


class ClusterLink:
    """On the coordinator it asks the other nodes for samples and gives them verdicts. Elsewhere it answers."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._transport: StoreTransport | None = None
        self._is_coordinator = True
        self._began_at = table.clock.now()
        self._verdict: RenderedVerdict | None = None
        self._request: CoordinatorCommand | None = None
        """The command whose sample the supervisor was last told of."""
        self._samples_taken = self._verdicts_heard = 0

    @property
    def has_verdict(self) -> bool:
        return self._verdict is not None

    def take_verdict(self) -> RenderedVerdict | None:
        verdict, self._verdict = self._verdict, None
        return verdict

    def observe(self) -> Cluster | None:
        transport, now = self._connect(), self._table.clock.now()
        if transport is None:
            return None
        cluster = Cluster(self._is_coordinator, now - self._began_at, transport.is_connected, transport.has_failed)
        for status, sample, heard_at in transport.nodes.values():
            is_unguarded = status.node_id in transport.unguarded
            facts = (status.unmoved, now - heard_at, status.wants_sample, status.is_last, is_unguarded)
            cluster.nodes.append(RemoteNode(status.evidence, sample, *facts))
        if transport.coordinator_heard_at is not None:
            command = transport.command
            cluster.coordinator_silent_s, cluster.paused = now - transport.coordinator_heard_at, command.paused
            cluster.coordinator_is_unguarded = command.node_id in transport.unguarded
            if command.sample != self._samples_taken:
                self._request, cluster.requested = command, command.depth
            if command.verdicts != self._verdicts_heard:
                self._verdicts_heard, self._verdict = command.verdicts, command.verdict
        return cluster

    @contextlib.contextmanager
    def sampling(self, sample: Sample) -> Iterator[None]:
        """Encloses this node's own sampling, so that the other nodes take theirs at the same time."""
        transport = self._transport
        if transport is None or not self._is_coordinator or sample.this_node_only:
            yield
            if self._request is not None and sample.depth >= self._request.depth:
                self._samples_taken, self._request = self._request.sample, None
            return
        number = transport.command.sample + 1
        transport.command = replace(transport.command, sample=number, depth=max(sample.depth, Depth.BRIEF))
        yield
        self._table.wait_until(lambda: all(status.sample == number for status in self._heard()), _ANSWER_WITHIN_S)

    def publish(self, news: Publish) -> None:
        transport = self._transport
        assert transport is not None
        if self._is_coordinator:
            transport.command = replace(transport.command, paused=news.paused)
            return
        posted, sample = transport.outgoing
        if posted.sample != self._samples_taken:
            sample = news.evidence
        status = replace(
            posted, wants_sample=news.wants_sample, sample=self._samples_taken, verdicts=self._verdicts_heard
        )
        if news.is_last:  # it carries all that is known of the ranks that have gone
            transport.outgoing = (replace(status, evidence=news.evidence, unmoved=[], is_last=True), sample)
            rounds = transport.rounds
            self._table.wait_until(lambda: transport.rounds > rounds + 1 or not transport.is_connected, 1.0)
        else:
            brief = replace(news.evidence, ranks=[with_sample(rank, Rank()) for rank in news.evidence.ranks])
            transport.outgoing = (replace(status, evidence=brief, unmoved=news.unmoved), sample)

    def exchange(self, own: list[Measurements]) -> list[Measurements]:
        """Pass this node's measurements on to the coordinator. There, return those of the other nodes."""
        transport = self._transport
        if transport is None:
            return []
        if not self._is_coordinator:
            transport.measurements += own
            return []
        return [transport.measurements.popleft() for _ in range(len(transport.measurements))]

    def announce(self, verdict: RenderedVerdict) -> None:
        """Hand a verdict to every node, this one too."""
        self._verdict, transport = verdict, self._transport
        if transport is not None and self._is_coordinator:
            transport.command = replace(transport.command, verdicts=transport.command.verdicts + 1, verdict=verdict)

    def wait_until_all_nodes_know(self) -> None:
        """Call it before ending anything. The store may end with this node."""
        transport, wait_until = self._transport, self._table.wait_until
        if transport is None:
            return
        if not self._is_coordinator:
            wait_until(lambda: transport.command.known_to_all >= self._verdicts_heard, _VERDICT_WITHIN_S)
            return
        number = transport.command.verdicts
        wait_until(lambda: all(status.verdicts == number for status in self._heard()), _VERDICT_WITHIN_S)
        transport.command, rounds = replace(transport.command, known_to_all=number), transport.rounds
        wait_until(lambda: transport.rounds > rounds + 2 or not self._heard(), 1.0)

    def _connect(self) -> StoreTransport | None:
        """The transport, once it is known that there are other nodes."""
        table, spec = self._table, self._table.spec
        if self._transport is not None and spec is not None and spec.store != self._transport.address:
            self._transport.close()  # the ranks have made their group again, somewhere else
            self._transport, self._request, self._samples_taken, self._verdicts_heard = None, None, 0, 0
        if self._transport is not None or spec is None or spec.store is None or not table.registered:
            return self._transport
        if spec.local_ranks:
            has_other_nodes = len(spec.local_ranks) < spec.world_size
        else:
            has_waited = table.clock.now() - self._began_at > _FOREIGN_AFTER_S
            has_other_nodes = has_waited and len(table.ranks) < spec.world_size
        if has_other_nodes:
            self._is_coordinator = 0 in (spec.local_ranks or table.registered)
            self._began_at = table.clock.now()
            self._transport = StoreTransport(spec.store, table.node_id, self._is_coordinator, table.clock.now)
        return self._transport

    def _heard(self) -> list[NodeStatus]:
        """The other nodes that still have ranks, and still speak."""
        assert self._transport is not None
        oldest = self._table.clock.now() - policy.NODE_SILENT_AFTER_S
        nodes = self._transport.nodes.values()
        return [node.status for node in nodes if node.heard_at >= oldest and not node.status.is_last]
