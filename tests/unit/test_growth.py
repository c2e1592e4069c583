"""Which curves of memory count as growth, on a fake clock."""

import math
import random

import pytest

from lit_gpuguard.checks.growth import Sample, find_full_step, find_trend

MIB, CAPACITY = 1 << 20, 24 << 30


def first_warning(used, seed, last_step=math.inf, epoch_steps=0):
    """Ten steps and one sample a second, with the noise of batches that differ in size."""
    rng, samples = random.Random(seed), []
    for step in range(0, 2500, 10):
        samples.append(Sample(step, step / 10, (2 << 30) + int(used(step) * MIB) + rng.randrange(4 * MIB)))
        trend = find_trend(samples)
        if trend and (full := find_full_step(trend, CAPACITY - samples[-1].used, last_step, epoch_steps, True)):
            return step, full
    return None


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pace", [1, 5, 30])
def test_a_leak_is_told_of_early_and_with_its_last_step(seed, pace):
    step, full = first_warning(lambda step: pace * step, seed)
    assert step <= 300 and full == pytest.approx(22 * 1024 / pace, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("used", "options"),
    [
        (lambda step: 0, {}),
        (lambda step: 5 * min(step, 200), {}),
        (lambda step: 3000 * (1 - math.exp(-step / 150)), {}),
        (lambda step: 2000 * (step > 700), {}),
        (lambda step: 2 * (step % 600), {"epoch_steps": 600}),
        (lambda step: step, {"last_step": 10_000}),
    ],
    ids=["flat", "a cache", "levels off", "one jump", "emptied in each epoch", "ends in time"],
)
def test_other_curves_get_no_warning(seed, used, options):
    assert first_warning(used, seed, **options) is None
