"""The checks for silent faults, on seeded measurements."""

import random

import pytest

from lit_gpuguard.checks.comparison import Checks
from lit_gpuguard.checks.measurements import Digest, Glance, Measurements, Place, Reduction

pytestmark = pytest.mark.oldest
RANKS = 4


def warnings_within_a_minute(step_s, extra_s, rng, **facts):
    """``extra_s(rank, step)`` is a rank's time beyond the usual. Each of ``facts`` gives a field by rank."""
    checks, found, now, step = Checks(), [], 0.0, 0
    glance_at, unsent, sent_at = [0.0] * RANKS, [[] for _ in range(RANKS)], 0.0
    while now < 60:
        busy = [step_s * rng.uniform(0.97, 1.03) + extra_s(rank, step) for rank in range(RANKS)]
        for rank in range(RANKS):
            while glance_at[rank] < now + max(busy):
                place = Place.HOST if glance_at[rank] < now + busy[rank] else Place.WAITING
                unsent[rank].append(Glance(step, glance_at[rank], place))
                glance_at[rank] += rng.uniform(0.7, 1.3) * (0.04 if now < 8 else 0.125)
        now, step = now + max(busy), step + 1
        if now - sent_at >= 1:
            for rank in range(RANKS):
                own = {name: value(rank) for name, value in facts.items()}
                found += checks.add(Measurements(rank, RANKS, 1, glances=unsent[rank], **own))
            unsent, sent_at = [[] for _ in range(RANKS)], now
    return found


@pytest.mark.parametrize("step_s", [0.02, 0.2, 1.5])
def test_a_rank_that_is_30_percent_slower_is_named_once_within_a_minute(step_s):
    rng = random.Random(0)
    for slow in range(RANKS):
        (fault,) = warnings_within_a_minute(step_s, lambda rank, _, slow=slow: 0.3 * step_s * (rank == slow), rng)
        assert fault.summary.startswith(f"Rank {slow} is ") and 15 <= int(fault.summary.split()[4][:-1]) <= 45


@pytest.mark.parametrize(
    "extra_s",
    [
        lambda rank, step: 0.0,
        lambda rank, step: 0.05 * (rank == step % RANKS),
        lambda rank, step: 0.05 * random.Random(step * RANKS + rank).random(),
        lambda rank, step: 2.0 * (rank == 0 and step % 10 == 0),
        lambda rank, step: 0.004 * (rank == 0),
        lambda rank, step: 0.05 * (rank == 2 and step < 100),
    ],
    ids=["even", "in turn", "by chance", "rank 0 saves", "rank 0 draws the bar", "a slow start"],
)
def test_lookalikes_of_a_slow_rank_get_no_warning(extra_s):
    assert not any(warnings_within_a_minute(0.02, extra_s, random.Random(seed)) for seed in range(5))


@pytest.mark.parametrize(("load", "warnings"), [(70, 1), (100, 0), (None, 0)])
def test_a_slow_host_counts_only_if_its_gpu_is_seen_to_rest(load, warnings):
    facts = {"gpu": lambda rank: f"{rank} GPU-{rank}", "gpu_utilisation": lambda rank: load if rank == 1 else 100}
    assert len(warnings_within_a_minute(0.2, lambda rank, _: 0.06 * (rank == 1), random.Random(0), **facts)) == warnings


@pytest.mark.parametrize(("hot", "load", "warnings"), [([1], 100, 1), ([1], 40, 0), (range(RANKS), 100, 0)])
def test_a_throttled_gpu_counts_if_it_is_fully_loaded_and_others_are_not_throttled(hot, load, warnings):
    facts = {"gpu_utilisation": lambda _: load, "throttle_reasons": lambda rank: ["its temperature"] * (rank in hot)}
    assert len(warnings_within_a_minute(0.2, lambda *_: 0.0, random.Random(0), **facts)) == warnings


@pytest.mark.parametrize("seed", range(10))
def test_keys_are_compared_by_their_place_however_the_messages_interleave(seed):
    rng, checks, found = random.Random(seed), Checks(), []
    unsent = {rank: [Reduction(number, "abc"[number % 3], number) for number in range(30)] for rank in range(RANKS)}
    if seed % 2:
        unsent[2][17] = Reduction(17, "odd", 17)
    while ranks := [rank for rank in unsent if unsent[rank]]:
        rank, size = rng.choice(ranks), rng.randint(1, 9)
        found += checks.add(Measurements(rank, RANKS, 1, unsent[rank][:size]))
        del unsent[rank][:size]
    assert [fault.details for fault in found] == [["ranks 0-1, 3: `c`", "rank 2: `odd`"]] * (seed % 2)


def test_digests_of_different_calls_or_points_are_never_compared():
    checks = Checks()
    for rank, call, point in ((0, 1, 4), (1, 2, 4), (1, 1, 8)):
        digest = Digest(point, point, {"weight": f"{call} {point}"}, [], [], point, {}, True)
        assert not checks.add(Measurements(rank, 2, call, digests=[digest]))
    assert checks.add(Measurements(1, 2, 1, digests=[Digest(4, 4, {"weight": "other"}, [], [], 4, {}, True)]))
