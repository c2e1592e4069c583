"""The checks for silent faults, on seeded measurements."""

import random

import pytest

from lit_gpuguard.checks.comparison import Checks
from lit_gpuguard.checks.measurements import Digest, Measurements, Reduction, StepTiming

pytestmark = pytest.mark.oldest
RANKS = 4


def warnings_within_a_minute(step_s, extra_s, rng):
    """``extra_s(rank, step)`` is a rank's time beyond the usual. Each rank times one step of its own every 0.4 s."""
    checks, found, gap = Checks(), [], max(1, round(0.4 / step_s))
    for first in range(0, int(60 / (1.3 * step_s)), gap):
        for rank in range(RANKS):
            step = first + rng.randrange(gap)
            busy = [step_s * rng.uniform(0.97, 1.03) + extra_s(other, step) for other in range(RANKS)]
            timing = StepTiming(step, step * step_s, max(busy), max(busy) - busy[rank], 0.0, busy[rank])
            found += checks.add(Measurements(rank, RANKS, 1, timings=[timing]))
    return found


@pytest.mark.parametrize("step_s", [0.02, 0.2, 1.5])
def test_a_rank_that_is_30_percent_slower_is_named_once_within_a_minute(step_s):
    rng = random.Random(0)
    for slow in range(RANKS):
        (fault,) = warnings_within_a_minute(step_s, lambda rank, _, slow=slow: 0.3 * step_s * (rank == slow), rng)
        assert fault.summary.startswith(f"Rank {slow} is ") and 25 <= int(fault.summary.split()[3][:-1]) <= 35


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
        digest = Digest(point, point, {"weight": f"{call} {point}"}, [])
        assert not checks.add(Measurements(rank, 2, call, digests=[digest]))
    assert checks.add(Measurements(1, 2, 1, digests=[Digest(4, 4, {"weight": "other"}, [])]))
