"""``lit_gpuguard.fabric.SafeDDP``"""

import pytest
from conftest import on_each_device
from harness import PROGRAMS, line_of, torchrun

LOOP = PROGRAMS / "fabric_loop.py"


@on_each_device
@pytest.mark.oldest
def test_a_healthy_loop_has_the_weights_of_stock(lab, device):
    assert lab.run(LOOP, "fork", "stock", env={"TEST_DEVICE": device}).status == 0
    weights = lab.weights()
    lab.clear()
    lab.assert_healthy(lab.run(LOOP, "fork", "doze", env={"TEST_DEVICE": device}))
    assert lab.weights() == weights and len(weights) == 2


@on_each_device
@pytest.mark.recorder
@pytest.mark.parametrize("launcher", ["fork", "spawn", "popen", "torchrun"])
def test_a_save_on_one_rank_is_a_deadlock_with_each_launcher(lab, launcher, device):
    command = [*torchrun(2), LOOP, "popen"] if launcher == "torchrun" else [LOOP, launcher]
    job = lab.run(*command, "save", env={"TEST_DEVICE": device})
    report = lab.assert_verdict(job, "collective_mismatch", [1])
    assert report["verdict"]["location"]["line"] == line_of("save", LOOP)
    assert "fabric.save must run on every rank" in job.output and report["ranks"][1]["step"] == 3
    assert report["ranks"][0]["step"] == 3 + (device == "cuda")  # under NCCL its host runs ahead
    assert "Last checkpoint: early.ckpt (step 2, 1 step lost)" in job.output and "Resume: fabric.load(" in job.output


@on_each_device
@pytest.mark.oldest
@pytest.mark.parametrize(("fault", "cause"), [("block", "rank_stalled"), ("throw", "rank_exception")])
def test_a_stall_and_an_exception(lab, fault, cause, device):
    settings = {"GPUGUARD_BARRIER_TIMEOUT": "3" if device == "cpu" else "8", "TEST_DEVICE": device}
    lab.assert_verdict(lab.run(LOOP, "fork", fault, env=settings), cause, [1], fault)


def test_replicas_that_differ_get_their_warning(lab):
    assert "`bias`" in lab.assert_warning(lab.run(LOOP, "fork", "drift"), "replicas differ")


@pytest.mark.parametrize("option", ["strategy=SafeDDP()", "callbacks=[HangWatchdog()]"])
def test_the_trainers_classes_say_what_to_write(lab, option):
    source = f"from lightning.fabric import Fabric\nfrom lit_gpuguard import *\nFabric(accelerator='cpu', {option})"
    assert "Fabric(strategy=lit_gpuguard.fabric.SafeDDP())" in lab.run(lab.script(source)).output


EVALUATES_ALONE = """
import sys, torch
from lightning.fabric import Fabric
from lit_gpuguard.fabric import SafeDDP
def train(fabric):
    model = fabric.setup(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    for _ in range(4):
        fabric.backward(model(torch.rand(4, 2)).sum())
    if fabric.is_global_zero:
        with torch.no_grad():
            (model.module if sys.argv[1:] else model)(torch.rand(4, 2))
    fabric.barrier()
Fabric(accelerator="cpu", devices=2, strategy=SafeDDP(start_method="fork")).launch(train)
"""


@pytest.mark.recorder
def test_one_rank_that_evaluates_through_the_wrapper_is_named(lab):
    job = lab.run(lab.script(EVALUATES_ALONE))
    assert "`.module`" in lab.assert_verdict(job, "collective_mismatch", [0])["verdict"]["advice"][0]
    lab.clear()
    lab.assert_healthy(lab.run(lab.script(EVALUATES_ALONE), "fixed"))
