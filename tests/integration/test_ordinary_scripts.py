"""Ordinary scripts, each killed once and started again, end as their undisturbed runs do, or say why they cannot.

A requeue stands in for the launcher, since it needs only two variables and so no new interpreter.
"""

import json
import re

import pytest
from harness import PROGRAMS

MAIN = PROGRAMS / "ordinary" / "main.py"
EXACT = [
    name
    for file in (
        "algorithms",
        "behind_tensors",
        "hidden_state",
        "reloaded_loaders",
        "several_fits",
        "stock_features",
        "workflows",
    )
    for name in re.findall(r"@case\ndef (\w+)", MAIN.with_name(f"{file}.py").read_text())
]
EXACT.append("killed_after_a_nan")
ON_OLDEST = {
    *("curriculum_reloaded_every_two_epochs", "epoch_means_and_rows", "layers_added_while_training"),
    *("seeds_that_skip_what_is_done", "shape_is_built_at_the_start_of_fit", "buffers_and_weights_of_each_rank"),
    *("snapshot_ensemble_killed_in_export", "own_resume_from_last", "gradients_between_steps"),
    "pseudo_labels_in_reloaded_loaders",
}


def results(lab):
    lines = (lab.folder / "results").read_text().splitlines()
    return {key: value for line in lines for key, value in json.loads(line).items()}


def undisturbed(lab, name):
    lab.environment |= {"WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(lab.folder)}
    job = lab.run(MAIN, name)
    assert job.status == 0, job.output
    expected = results(lab)
    lab.clear()
    return expected


def submit(lab, name, restarts):
    env = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts), "GPUGUARD_RESCUE": "1", "TEST_DISTURB": "1"}
    job = lab.run(MAIN, name, env=env)
    lab.assert_nothing_left()
    assert (job.status != 0 or restarts) and list(lab.folder.glob("fault-*")), job.output
    return job


def outcomes(job):
    return re.findall(r"^gpuguard: (resumed exactly|resumed, but|cannot resume)", job.output.replace("\r", "\n"), re.M)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.oldest] * (name in ON_OLDEST)) for name in EXACT]
)
def test_a_restart_gives_the_undisturbed_results(lab, name):
    expected = undisturbed(lab, name)
    killed, restarted = submit(lab, name, 0), submit(lab, name, 1)
    assert restarted.status == 0 and results(lab) == expected, killed.output + restarted.output
    assert set(outcomes(restarted)) == {"resumed exactly"}, restarted.output
    assert "rescue is off" not in killed.output + restarted.output


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("noise_without_seed", "resumed, but the random numbers differ"),
        ("augmentation_in_persistent_workers", "resumed, but the order of the data or its random augmentation differs"),
        (
            "killed_in_the_first_step",
            "cannot resume: no copy of its state is left",
        ),
        ("unseeded_split_with_nothing_saved", "in its training data. It begins again"),
    ],
)
def test_it_goes_on_and_says_what_differs(lab, name, line):
    expected = undisturbed(lab, name)
    submit(lab, name, 0)
    job = submit(lab, name, 1)
    assert job.status == 0 and results(lab) == expected and line in job.output, job.output
    assert len(outcomes(job)) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unseeded_split_with_checkpoints", "in its training data. Beginning again could overwrite its checkpoints"),
        ("second_stream_read_by_hand", "model.others is an iterator"),
        ("pseudo_labels_that_cannot_be_saved", "its reloaded training data could not be saved"),
        ("state_outside_python", "so some state is lost"),
    ],
)
def test_it_refuses_and_destroys_nothing(lab, name, reason):
    submit(lab, name, 0)
    saved = {file: file.read_bytes() for file in lab.folder.rglob("*.ckpt")}
    job = submit(lab, name, 1)
    assert job.status != 0 and outcomes(job) == ["cannot resume"] and reason in job.output, job.output
    assert len(saved) == 2 and {file: file.read_bytes() for file in lab.folder.rglob("*.ckpt")} == saved
