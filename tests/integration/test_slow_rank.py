"""The warning of a slow rank, in real jobs. ``unit/test_checks.py`` has its limits."""

import json

import pytest
from conftest import on_each_device
from harness import GPUGUARD, LIGHTNING, PROGRAMS

PACED = PROGRAMS / "paced.py"


@on_each_device
@pytest.mark.parametrize("part", ["loader", "host code"])
def test_a_slow_rank_is_named_with_where_its_time_goes(lab, device, part):
    reads = ["read"] * (LIGHTNING < (2, 5, 2))  # or no host would ever wait for its GPU
    warning = lab.assert_warning(lab.run(PACED, part, 28, *reads, env={"TEST_DEVICE": device}), "slow rank")
    assert "Rank 1 is" in warning and f"The time goes into rank 1's {part}." in warning, warning


@on_each_device
@pytest.mark.parametrize("lookalike", ["in turn", "logging", "late start"])
def test_a_rank_that_is_slow_now_and_then_is_not(lab, device, lookalike):
    lab.assert_healthy(lab.run(PACED, lookalike, 28, env={"TEST_DEVICE": device}))


@pytest.mark.gpu(count=3)
@pytest.mark.virtual_gpus
@pytest.mark.parametrize("host", ["runs ahead", "read"])
def test_a_hot_gpu_is_named_while_the_job_runs(lab, host):
    slow_gpu = {"TEST_DEVICE": "cuda", "VGPU_KERNEL_US": "10000,13000", "VGPU_HOT": "1"}
    job = lab.start(PACED, "GPU", 10**6, host, env=slow_gpu).wait_for_output("The run goes on.")
    assert "Rank 1 is" in job.output and "rank 1's GPU" in job.output and "temperature" in job.output, job.output


def test_status_shows_who_waits(lab):
    job = lab.start(PACED, "loader", 10**6).wait_for_output("The run goes on.")
    (listed,) = json.loads(lab.run(*GPUGUARD, "status", job.pid, "--json").output)["jobs"]
    waiting, slow = (rank["waiting_share"] for rank in listed["ranks"])
    assert waiting > slow + 0.1


@pytest.mark.gpu(count=3)
@pytest.mark.virtual_gpus
def test_equal_gpus_get_no_warning(lab):
    lab.assert_healthy(lab.run(PACED, "GPU", 40, env={"TEST_DEVICE": "cuda", "VGPU_KERNEL_US": "10000,10000"}))
