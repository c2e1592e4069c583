"""A NaN gets a warning by default, and its line with ``on_nan="stop"``. A run that still learns gets neither."""

import json
import sys

import pytest
from conftest import on_each_device, stock_is_too_old
from harness import GPUGUARD, PROGRAMS, TORCH, line_of, wait_for

needs_scaler = pytest.mark.skipif(TORCH < (2, 3), reason="the virtual GPUs lack the scaler's kernels there")
NANS = PROGRAMS / "nans.py"
STOP = {"GPUGUARD_ON_NAN": "stop"}
ORIGINS = {
    "equal_samples": "a NaN with `div`",
    "angle": "in the gradient of `acos`",
    "dropped_exponential": "in the gradient of `exp`",
    "dropped_division": "in the gradient of `div`",
    "spread_of_one": "a NaN with `std`",
    "one_gaussian": "a NaN with `div`",
    "huge_scale": "an infinity with `exp`",
    "opaque_kernel": "a NaN with `Kernel`",
    "zero_normal": "in the gradient of `sqrt`",
    "guidance": "a NaN with `log`",
    "masked_row": "a NaN with `softmax`",
}
HEALTHY = ["empty_slice", "all_labels_ignored", "cleaned_afterwards", "dead_gaussian"]


def assert_stopped(lab, job, name, rank=1, step=9):
    verdict = lab.assert_verdict(job, "non_finite", [rank], statuses=(1, 124))["verdict"]
    assert verdict["location"]["line"] == line_of(name, NANS), job.output
    assert f"{ORIGINS[name]}, in step {step}." in verdict["summary"], job.output
    assert "weights finite" in job.output and "weights spoilt" not in job.output, job.output


@pytest.mark.parametrize("loop", ["trainer", "fabric"])
@pytest.mark.parametrize("name", ORIGINS)
def test_stop_names_the_rank_and_the_line(lab, name, loop):
    assert_stopped(lab, lab.run(NANS, name, loop, env=STOP), name)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("loop", "ranks", "step"), [("manual", 2, 9), ("accumulating", 3, 2), ("trainer", 1, 9), ("fabric", 2, 9)]
)
@on_each_device
def test_stop_in_each_kind_of_loop(lab, loop, ranks, step, device):
    job = lab.run(NANS, "zero_normal", loop, ranks, env=STOP | {"TEST_DEVICE": device})
    assert_stopped(lab, job, "zero_normal", ranks - 1, step)


@pytest.mark.parametrize("loop", ["trainer", "fabric"])
def test_stop_names_the_key_of_the_batch_that_brought_it(lab, loop):
    job = lab.run(NANS, "depth_from_a_sensor", loop, env=STOP)
    assert (
        "got a NaN from `batch['depth']`"
        in lab.assert_verdict(job, "non_finite", [1], statuses=(1, 124))["verdict"]["summary"]
    )


@pytest.mark.parametrize("on_nan", ["warn", "stop"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_run_that_still_learns_is_left_alone(lab, name, on_nan):
    job = lab.run(NANS, name, "trainer", env={"GPUGUARD_ON_NAN": on_nan})
    lab.assert_healthy(job)
    assert job.output.count("weights finite") == 2


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("on_nan", ["warn", "stop"])
@needs_scaler
def test_a_step_that_the_scaler_skips_is_healthy(lab, on_nan):
    lab.assert_healthy(lab.run(NANS, "equal_samples", "scaled", env={"GPUGUARD_ON_NAN": on_nan, "TEST_DEVICE": "cuda"}))


@on_each_device
@pytest.mark.parametrize("loop", [pytest.param("trainer", marks=pytest.mark.oldest), "manual", "fabric"])
def test_the_warning_gives_the_step_and_the_rank_and_is_sent_as_an_alert(lab, loop, device):
    env = {"TEST_DEVICE": device, "GPUGUARD_ON_INCIDENT": "cat > alert.tmp; mv alert.tmp alert.json"}
    warning = lab.assert_warning(lab.run(NANS, "equal_samples", loop, env=env), "NaN")
    assert "The loss was first NaN on rank 1 at step 9." in warning and "net.weight`" in warning, warning
    assert ("logged values: `loss_extra`." in warning) == (loop != "fabric"), warning
    wait_for((lab.folder / "alert.json").exists)
    alert = json.loads((lab.folder / "alert.json").read_text())
    assert (alert["warning"], alert["verdict"]["cause"], alert["verdict"]["culprit_ranks"]) == (
        "NaN",
        "non_finite",
        [1],
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_warning_of_a_gradient_gives_its_step(lab, ranks):
    assert "step 9" in lab.assert_warning(lab.run(NANS, "zero_normal", "trainer", ranks), "NaN")


SCRIPT = """
import itertools, time, torch
from common import Base, loader, make_trainer
calls = itertools.count()
class Model(Base):
    def training_step(self, batch, index):
        is_faulty = (self.global_rank, self.global_step) == (1, 9)
        loss = self.loss(batch)
        {}
        return loss
make_trainer({}).fit(Model(), loader(400))
"""


def run_script(lab, line, options="", **arguments):
    env = STOP | {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}"} | arguments.pop("env", {})
    return lab.run(lab.script(SCRIPT.format(line, options)), env=env, **arguments)


def test_the_data_is_not_blamed_for_what_the_step_does_to_it_in_place(lab):
    job = run_script(lab, "rays = batch[:1]; rays /= 1 - is_faulty; loss = self.loss(batch)")
    assert "made an infinity with `div`" in job.output, job.output


SCALED = """
import itertools, time, torch
from lightning.fabric import Fabric
from lit_gpuguard.fabric import SafeDDP
fabric = Fabric(accelerator="cpu", devices=2, strategy=SafeDDP(start_method="fork"))
def train(_):
    model = fabric.setup_module(torch.nn.Linear(6, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for step in itertools.count():
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(4, 6)).mean() * (torch.nan if step >= 30 else 1)).backward()
        scaler.step(optimizer), scaler.update(), time.sleep(0.01)
fabric.launch(train)
"""


@stock_is_too_old
def test_an_own_loop_is_warned_while_its_scaler_skips_every_step(lab):
    assert "on every rank at step 30" in lab.start(sys.executable, lab.script(SCALED)).wait_for_output("goes on").output


def test_a_nan_that_does_not_recur_blames_no_rank(lab):
    job = run_script(lab, "loss = loss * (torch.nan if next(calls) == 9 and self.global_rank else 1)")
    verdict = lab.assert_verdict(job, "non_finite", [], statuses=(1, 124))["verdict"]
    assert "did not recur" in verdict["details"][0] and verdict["location"] is None


def test_a_step_with_a_collective_is_run_again_on_all_ranks(lab):
    job = run_script(lab, "loss = loss * self.all_gather(loss).mean() / (not is_faulty)")
    assert "`div`" in lab.assert_verdict(job, "non_finite", [1], statuses=(1, 124))["verdict"]["summary"]


def test_the_search_is_given_up_in_time(lab):
    line = "loss = [loss * 1 for _ in range(10**7 if next(calls) > 9 else 1)][0] / (not is_faulty)"
    job = run_script(lab, line, constants={"non_finite.stop.SEARCH_WITHIN_S": 2})
    assert "took more than 2 s" in lab.assert_verdict(job, "non_finite", [], statuses=(1, 124))["verdict"]["details"][0]


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("on_nan", ["warn", "stop"])
@needs_scaler
def test_a_scaler_that_skips_every_step_is_noticed(lab, on_nan):
    line = "time.sleep(0.05); loss = loss / (index < 9 or self.global_rank == 0)"
    job = run_script(lab, line, "precision='16-mixed'", env={"GPUGUARD_ON_NAN": on_nan, "TEST_DEVICE": "cuda"})
    if on_nan == "stop":
        assert "scaler" in lab.assert_verdict(job, "non_finite", [1], statuses=(1, 124))["verdict"]["details"][-1]
    else:
        assert "on rank 1 at step 9" in lab.assert_warning(job, "NaN")


def test_the_last_finite_copy_is_offered_and_a_restart_is_not_tried(lab):
    job = lab.run(
        *GPUGUARD, "run", "--restarts", "2", "--on-nan", "stop", "--", sys.executable, NANS, "angle", "trainer"
    )
    kept = lab.assert_verdict(job, "non_finite", [1], statuses=(1, 124))["checkpoint"]
    assert kept["is_rescue"] and kept["step"] <= 9 and "a restart does not cure non_finite" in job.output, job.output
