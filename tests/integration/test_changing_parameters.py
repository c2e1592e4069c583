"""``SafeDDP`` goes on reducing parameters that all ranks change alike, and leaves any other change as stock does."""

import re

import pytest
from conftest import on_each_device, stock_is_too_old
from harness import PROGRAMS, TORCH, torchrun

CHANGES = ["replace", "resize", "add", "remove", "unfreeze", "by_views+together"]
PLACES = ["", "+in_step", "+manual", "+manual+in_step+unused", "+accumulating+unused", "+views"]
OTHERS = ["replace+alone", "replace+static", "replace+hook", "attach", "attach_and_replace"]
OTHERS += ["budget", "average", "average+manual", "unfreeze+checkpointed"]
if TORCH >= (2, 3):  # on torch 2.0, stock DDP loses such gradients in every step
    OTHERS += ["add+accumulating+unused+early", "replace+accumulating+unused+early"]


def run(lab, ranks, variants, device="cpu", **env):
    job = lab.run(*torchrun(ranks), PROGRAMS / "changing.py", ranks, *variants, env={"TEST_DEVICE": device} | env)
    return job, dict(re.findall(r"(?m)^([\w+]+): ([a-z ]+)\. Sums", job.output))


def assert_all_match(lab, ranks, variants, device):
    job, facts = run(lab, ranks, variants, device)
    assert facts == {variant: "equal matches freed" + " hooked" * ("hook" in variant) for variant in variants}, (
        job.output
    )
    lab.assert_healthy(job)


@pytest.mark.nccl_in_ci
@on_each_device
def test_equal_changes_train_as_one_process_does(lab, device):
    assert_all_match(lab, 2, [change + place for change in CHANGES for place in PLACES] + OTHERS, device)


@pytest.mark.oldest
@on_each_device
def test_on_three_ranks_and_in_fabric(lab, device):
    assert_all_match(lab, 3, [*CHANGES, *(f"{change}+fabric" for change in [*CHANGES, "replace+preview"])], device)


@stock_is_too_old
def test_replicas_stay_equal_where_the_arithmetic_is_another(lab):
    job, facts = run(lab, 2, ["replace+mixed", "replace+powersgd", "resize+fabric+compiled", "replace+after_loss"])
    assert [found.split()[0] for found in facts.values()] == ["equal"] * 4, job.output
    lab.assert_healthy(job)


@on_each_device
@pytest.mark.parametrize(
    "variant",
    [
        "by_views+unused",
        "permute+alone",
        "replace+on_rank_1+unused",
        "unfreeze+on_rank_1",
        "replace+on_rank_1+unused+fabric",
    ],
)
def test_other_changes_end_as_under_stock_with_a_warning(lab, variant, device):
    job, _ = run(lab, 2, [variant], device)
    assert "same_on_all_ranks" in lab.assert_warning(job, "replicas differ")
    stock, _ = run(lab, 2, [variant], device, GPUGUARD_DISABLE="1")
    (ending,) = re.findall(r"different.*", stock.output)
    assert ending in job.output


def test_a_parameter_that_ddp_ignores_stays_each_ranks_own(lab):
    job, facts = run(lab, 2, ["replace+ignored"])
    lab.assert_healthy(job)
    assert facts == {"replace+ignored": "different freed"}


@pytest.mark.parametrize("variant", ["by_views", "resize+on_rank_1"])
def test_where_ddp_fails_over_it_the_fix_is_not_to_find_unused_parameters(lab, variant):
    job, _ = run(lab, 2, [variant])
    advice = lab.reports()[0]["verdict"]["advice"]
    assert job.status and "same_on_all_ranks" in advice[0] and len(advice) == 1, job.output


def test_a_statistic_in_a_buffer_is_refused(lab):
    job, _ = run(lab, 2, ["by_views+together+buffer"])
    assert job.status and "`scene.pull` is a buffer" in job.output, job.output


TOGETHER = """
import random, numpy, pytest, torch, torch.distributed as dist
from lit_gpuguard import SettingError, same_on_all_ranks
dist.init_process_group("gloo")
rank = dist.get_rank()
def seed(number):
    random.seed(number), numpy.random.seed(number), torch.manual_seed(number)
def draw():
    return random.random(), numpy.random.rand(), torch.rand(()).item()
def are_equal(value):
    dist.all_gather_object(values := [None, None], value)
    return values[0] == values[1]
seed(rank); expected = [draw(), draw()]; seed(rank)
counts, seen, columns = torch.tensor([1, rank]), torch.tensor([rank == 1, False]), torch.ones(2, 2)
with same_on_all_ranks(sum=[counts, columns[:, 0], torch.zeros(0)], max=seen):
    assert are_equal(draw())
assert (counts.tolist(), seen.tolist(), columns.tolist()) == ([2, 1], [True, False], [[2, 1], [2, 1]])
assert draw() == expected[1 - rank]
seed(7)
with same_on_all_ranks():
    draw()
assert are_equal(draw())
with pytest.raises(SettingError, match="on rank 1"), same_on_all_ranks(sum=[torch.zeros(rank + 1)]):
    pass
dist.barrier()
dist.destroy_process_group()  # or gloo's threads run on into Python's exit, which can abort
"""


def test_same_on_all_ranks_needs_no_guard_and_gives_each_rank_its_generator_back(lab):
    job = lab.run(*torchrun(2), lab.script(TOGETHER))
    assert job.status == 0, job.output
