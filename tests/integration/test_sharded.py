"""Jobs other than plain DDP get the same verdicts, and go on from their own checkpoints."""

import importlib.util
import re
import sys

import pytest
from harness import GPUGUARD, PROGRAMS, ROOT, TORCH, line_of, torchrun
from resuming import first_steps

SHARDED = PROGRAMS / "sharded.py"
FABRIC = ROOT / "examples" / "fabric_resume.py"
needs_fsdp2 = pytest.mark.skipif(TORCH < (2, 6), reason="FSDP2 is public from torch 2.6")


def run(lab, *arguments, options=(), env=None):
    return lab.run(*GPUGUARD, "run", *options, "--", sys.executable, *arguments, env=env)


@needs_fsdp2
@pytest.mark.gpu(count=3)
@pytest.mark.parametrize(
    ("kind", "fault", "ranks", "culprit", "fix"),
    [
        ("fsdp", "generate", 2, 0, "out of the rank check"),
        ("fsdp", "generate", 3, 0, "out of the rank check"),
        ("fsdp2", "generate", 2, 0, "out of the rank check"),
        ("fsdp", "skip", 2, 1, "the same modules"),
        pytest.param("fsdp2", "skip", 2, 1, "the same modules", marks=pytest.mark.nccl_in_ci),
        ("syncbn", "skip", 2, 1, "SyncBatchNorm"),
        ("fsdp", "gather", 2, 0, "write its result on rank 0 alone"),
        ("fsdp2", "gather", 2, 0, "write its result on rank 0 alone"),
    ],
)
def test_a_mistake_is_named_and_its_fix_works(lab, kind, fault, ranks, culprit, fix):
    job = run(lab, SHARDED, kind, fault, ranks)
    verdict = lab.assert_verdict(job, "collective_mismatch", [culprit])["verdict"]
    assert verdict["location"]["line"] == line_of(fault, SHARDED) and fix in verdict["advice"][0], job.output
    lab.clear()
    lab.assert_healthy(run(lab, SHARDED, kind, fault, ranks, env={"FIXED": "1"}))


@needs_fsdp2
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("kind", ["fsdp", pytest.param("fsdp2", marks=pytest.mark.nccl_in_ci), "zero2", "zero3"])
def test_a_sharded_fit_goes_on_from_its_own_checkpoint(lab, kind):
    if kind.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    (loss,) = re.findall("last loss is .*", run(lab, SHARDED, kind, "none").output)
    lab.clear()
    job = run(lab, SHARDED, kind, "kill", options=["--restarts", "1"])
    assert job.status == 0 and first_steps(job) == [0, 10] and loss in job.output, job.output
    assert "resumed, but from the script's own checkpoint" in job.output


def test_fabric_goes_on_through_resume_args(lab):
    (weights,) = re.findall("the weights add up to .*", lab.run(FABRIC).output)
    lab.clear()
    job = run(lab, FABRIC, options=["--restarts", "1", "--resume-args", "{checkpoint}"])
    assert job.status == 0 and first_steps(job) == [0, 20] and weights in job.output, job.output


CUT_SHORT = """
import os, sys, time, torch
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
if sys.argv[1:]:
    sys.exit(print("given", os.path.basename(sys.argv[1]), flush=True))
def write_half(checkpoint, path, **_):
    open(path, "w").close()
    os.kill(os.getpid(), 9)
for name in {}:
    fabric.save(name, {{}})
fabric.strategy.checkpoint_io.save_checkpoint = write_half
fabric.save("b.ckpt", {{}})
"""


@pytest.mark.parametrize(
    ("saved", "given"), [(["a.ckpt"], "a.ckpt"), (["a.ckpt", "b.ckpt"], "a.ckpt"), (["b.ckpt"], "")]
)
def test_a_checkpoint_that_was_cut_short_is_never_used(lab, saved, given):
    job = run(lab, lab.script(CUT_SHORT.format(saved)), options=["--restarts", "1", "--resume-args", "{checkpoint}"])
    assert (f"given {given}" if given else "cannot resume") in job.output and (job.status == 0) == bool(given), (
        job.output
    )


TRANSFORMERS = """
import os, sys, torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
class Model(torch.nn.Linear):
    def forward(self, points):
        return {"loss": super().forward(points).square().mean()}
class Fault(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            print("first step is", state.global_step, flush=True)
    def on_step_end(self, args, state, control, **_):
        step = 3 if sys.argv[1] == "early" else 17
        if (state.global_step, args.process_index) == (step, 1) and "--resume" not in sys.argv:
            control.should_training_stop = sys.argv[1] == "stop"
            if sys.argv[1] in ("kill", "early"):
                os.mkdir("out/checkpoint-17")
                os.kill(os.getpid(), 9)
set_seed(0)
model, rows = Model(4, 1), [{"points": row} for row in torch.randn(400, 4)]
args = TrainingArguments("out", max_steps=20, save_steps=5, save_total_limit=2, report_to=[], use_cpu=True)
Trainer(model, args, train_dataset=rows, callbacks=[Fault()]).train(resume_from_checkpoint="--resume" in sys.argv)
print(f"the weights add up to {model.weight.sum().item()}\\n", end="")
torch.distributed.destroy_process_group()
"""


def run_transformers(lab, fault, *options):
    pytest.importorskip("transformers")
    return lab.run(*GPUGUARD, "run", *options, "--", *torchrun(2), lab.script(TRANSFORMERS), fault)


def test_transformers_goes_on_from_its_last_whole_checkpoint(lab):
    weights, _ = re.findall("the weights add up to .*", run_transformers(lab, "none").output)
    lab.clear()
    job = run_transformers(lab, "kill", "--restarts", "1", "--resume-args=--resume")
    assert job.status == 0 and first_steps(job) == [0, 15] and weights in job.output, job.output
    assert "trainer.train(resume_from_checkpoint=" in job.output


def test_transformers_does_not_go_on_from_an_earlier_runs_checkpoint(lab):
    assert run_transformers(lab, "none").status == 0
    job = run_transformers(lab, "early", "--restarts", "1", "--resume-args=--resume")
    assert job.status and first_steps(job) == [0] and "No valid checkpoint" in job.output, job.output


def test_one_rank_of_transformers_that_stops_is_named(lab):
    job = run_transformers(lab, "stop")
    verdict = lab.reports()[0]["verdict"]
    assert verdict["culprit_ranks"] == [1] and "Pad to one size" not in job.output, job.output
