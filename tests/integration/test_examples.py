"""The examples and the demo, as a user runs them."""

import json
import re
from collections import Counter

import pytest
from harness import GPUGUARD, ROOT, torchrun

EXAMPLES = ROOT / "examples"


@pytest.mark.oldest
def test_minimal(lab):
    lab.assert_healthy(job := lab.start(EXAMPLES / "minimal.py"))
    assert "gpuguard: on." in job.output


def test_lightning_cli(lab):
    pytest.importorskip("jsonargparse")
    lab.assert_healthy(
        job := lab.start(EXAMPLES / "lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    )
    assert "gpuguard: on." in job.output
    assert "barrier_timeout: 10min" in next(lab.folder.rglob("config.yaml")).read_text()


def test_fabric(lab):
    lab.assert_healthy(lab.start(EXAMPLES / "fabric_loop.py"))


def test_optuna_goes_on_after_a_trial_that_hangs(lab):
    pytest.importorskip("optuna")
    job = lab.run(EXAMPLES / "optuna_sweep.py")
    lab.assert_verdict(job, "rank_stalled", [1], statuses=(0,))
    assert "Trials: COMPLETE COMPLETE FAIL" in job.output


def test_hydra_guards_each_trial_in_its_own_folder(lab):
    pytest.importorskip("hydra")
    lab.assert_healthy(job := lab.start(EXAMPLES / "hydra_sweep.py", "--multirun", "width=8,32", cold=True))
    assert re.findall(r"Reports go to .*/multirun/.*/(\d)/gpuguard/", job.output) == ["0", "1"]


def test_accelerate_gets_a_verdict_with_steps(lab):
    pytest.importorskip("accelerate")
    job = lab.run(
        *GPUGUARD, "run", "--barrier-timeout=8", "--", *torchrun(2), EXAMPLES / "accelerate_loop.py", "--hang"
    )
    assert [rank["step"] for rank in lab.assert_verdict(job, "rank_stalled", [1])["ranks"]] == [3, 3]


def test_the_sdf_converges_to_a_closed_mesh(lab):
    lab.assert_healthy(job := lab.start(EXAMPLES / "sdf" / "train.py", "--steps=150"))
    before, after = map(float, re.search(r"View error: (\S+) -> (\S+)\.", job.output).groups())
    assert after < before / 5
    assert (lab.folder / "outputs/views.png").read_bytes().startswith(b"\x89PNG")
    faces = re.findall(r"^f (\d+) (\d+) (\d+)", (lab.folder / "outputs/mesh.obj").read_text(), re.MULTILINE)
    edges = Counter(edge for a, b, c in faces for edge in ((a, b), (b, c), (c, a)))
    assert len(faces) > 1000 and all(count == 1 and edges[b, a] == 1 for (a, b), count in edges.items())


@pytest.mark.parametrize(
    "fault", [pytest.param("deadlock", marks=pytest.mark.recorder), pytest.param("loader", marks=pytest.mark.oldest)]
)
def test_the_demo_catches_its_fault(lab, fault):
    job = lab.run(*GPUGUARD, "demo", f"--fault={fault}", "--json")
    assert job.status == 0 and "train.py:" in job.output
    assert json.loads(job.output.splitlines()[-1])["verdict"]["culprit_ranks"] == [1]


def test_the_demo_rescues_a_run(lab):
    job = lab.run(*GPUGUARD, "demo", "--fault=crash", "--restart")
    assert job.status == 0 and "resumed exactly" in job.output and "finished all 100 steps" in job.output, job.output


def test_the_splatting_example_fits_its_picture_with_equal_replicas(lab):
    job = lab.run(ROOT / "examples" / "splatting.py")
    lab.assert_healthy(job)
    first, second = re.findall(r"rank \d: (\d+) Gaussians, PSNR ([\d.]+)", job.output)
    assert first == second and int(first[0]) > 50 and float(first[1]) > 25
    assert (lab.folder / "splatting.ppm").stat().st_size > 48 * 48 * 3


def test_the_nan_example_does_what_its_page_says(lab):
    assert "step 20" in lab.assert_warning(lab.run(ROOT / "examples" / "nan_loss.py"), "NaN")
    job = lab.run(ROOT / "examples" / "nan_loss.py", env={"GPUGUARD_ON_NAN": "stop"})
    assert ".sqrt()" in lab.assert_verdict(job, "non_finite", [1], statuses=(1, 124))["verdict"]["location"]["code"]
