"""Evidence about the whole job: this node's, joined with what the other nodes tell."""

from __future__ import annotations

from dataclasses import replace

from lit_gpuguard.diagnosis import completion, policy
from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.supervisor.observation import Depth, Observation, RemoteNode

SAMPLED_FIELDS = (
    "threads",
    "children",
    "collectives",
    "issued",
    "loops",
    "record",
    "lock",
    "gpu",
    "gpu_users",
    "environment",
    "nccl_warnings",
)
"""The large fields of ``Rank``. They travel between nodes once per sample, and the others several times a second."""


def is_coordinator(observation: Observation) -> bool:
    return observation.cluster is None or observation.cluster.is_coordinator


def decides_here(observation: Observation) -> bool:
    """The coordinator decides for all. A node that does not hear it decides for itself."""
    silent_s = observation.cluster.coordinator_silent_s if observation.cluster else None
    return silent_s is None or silent_s > policy.NODE_SILENT_AFTER_S


def is_discovering(observation: Observation) -> bool:
    """Whether the sentinels have yet to find one another, which takes each an import of torch."""
    cluster = observation.cluster
    if (
        cluster is None
        or cluster.has_failed
        or cluster.age_s > policy.DISCOVER_WITHIN_S
        or not _has_joined(observation)
    ):
        return False
    if cluster.is_coordinator:
        return sum(len(node.status.ranks) for node in cluster.nodes) < len(observation.unregistered)
    return cluster.coordinator_silent_s is None


def wants_sample(observation: Observation) -> bool:
    nodes = observation.cluster.nodes if observation.cluster else []
    return any(node.wants_sample and not node.has_finished and not _is_silent(node) for node in nodes)


def join(local: Evidence, observation: Observation) -> Evidence:
    """Add the other nodes' ranks to this node's evidence.

    A rank of which nothing is known gets an entry with no process.
    """
    evidence = replace(local, ranks=list(map(replace, local.ranks)), groups=dict(local.groups), notes=list(local.notes))
    is_sample = observation.depth >= Depth.BRIEF
    for node in observation.cluster.nodes if observation.cluster else ():
        if _is_silent(node):
            evidence.ranks += [_unheard(rank.rank, rank, local, observation) for rank in node.status.ranks]
            continue
        is_fresh = is_sample and not node.has_finished
        sampled = {rank.rank: rank for rank in node.sample.ranks if is_fresh or rank.rank in node.unmoved}
        evidence.ranks += [with_sample(rank, sampled.get(rank.rank, rank)) for rank in node.status.ranks]
        evidence.groups |= node.status.groups
        if is_sample:
            evidence.notes += node.sample.notes
    known = {rank.rank for rank in evidence.ranks}
    evidence.ranks += [_unheard(rank, None, local, observation) for rank in _expected(observation) if rank not in known]
    evidence.ranks.sort(key=lambda rank: rank.rank)
    evidence.cut_off_s = _longest_silence(observation)
    return completion.settle(evidence)


def with_sample(rank: Rank, sampled: Rank) -> Rank:
    return replace(rank, **{name: getattr(sampled, name) for name in SAMPLED_FIELDS})


def _is_silent(node: RemoteNode) -> bool:
    return node.silent_s > policy.NODE_SILENT_AFTER_S and not node.has_finished


def _longest_silence(observation: Observation) -> float:
    cluster = observation.cluster
    if cluster is None:
        return 0.0
    silences = [node.silent_s for node in cluster.nodes if _is_silent(node) and not node.is_unguarded]
    if cluster.coordinator_silent_s and decides_here(observation) and not cluster.coordinator_is_unguarded:
        silences.append(cluster.coordinator_silent_s)
    return max(silences, default=0.0)


def _expected(observation: Observation) -> list[int]:
    """The unregistered ranks that belong in the evidence.

    Until the rendezvous, only a coordinator that has reached the store can tell who is missing on other nodes.
    """
    cluster = observation.cluster
    if cluster is None or _has_joined(observation) or (cluster.is_coordinator and cluster.is_connected):
        return observation.unregistered
    return [rank for rank in observation.unregistered if rank == 0 or rank in observation.local_ranks]


def _has_joined(observation: Observation) -> bool:
    return any(reading.rank.joined for reading in observation.readings)


def _unheard(number: int, last_heard: Rank | None, local: Evidence, observation: Observation) -> Rank:
    stalled_s = min((rank.stalled_s for rank in local.ranks if rank.alive and rank.trainer_call), default=0.0)
    joined = _has_joined(observation)
    if last_heard is None:
        return Rank(rank=number, joined=joined, reachable=not joined, stalled_s=stalled_s)
    host, pause = last_heard.host, last_heard.pause
    return Rank(rank=number, host=host, joined=joined, reachable=False, pause=pause, stalled_s=stalled_s)
