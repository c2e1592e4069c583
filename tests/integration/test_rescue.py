"""``rescue``: a checkpoint however the job ends, from which the training goes on as if nothing had happened."""

import lzma
import os
import shutil
import signal
import subprocess

import pytest
import torch
from conftest import on_each_device
from harness import LIGHTNING, ROOT, TORCH, wait_for
from resuming import EACH_STEP, first_steps, start, undisturbed

RESCUE = {"rescue": True}


def rescued(lab):
    (file,) = lab.folder.rglob("rescue.ckpt")
    return file


def assert_resumes_to(lab, weights, step, **options):
    job = start(lab, ckpt_path=str(rescued(lab)), **options).wait()
    assert job.status == 0 and first_steps(job) == [step] and "resumed exactly" in job.output, job.output
    assert lab.weights() == weights


def oldest(*values):
    return pytest.param(*values, marks=pytest.mark.oldest)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        oldest({}, 11),
        ({}, 7),
        oldest({}, 8),
        ({"data": "workers"}, 13),
        oldest({"data": "stateful"}, 11),
        ({"data": "stream"}, 11),
        ({"data": "two"}, 12 if LIGHTNING >= (2, 1) else 10),
        ({"trainer": {"accumulate_grad_batches": 3}}, 4),
        ({"trainer": {"val_check_interval": 3}}, 11),
        ({"variant": "manual"}, 6),
        ({"variant": "densify"}, 12),
        ({"variant": "densify", "ranks": 3}, 12),
        ({"variant": "wraps anew"}, 12),
        ({"variant": "hook collective"}, 11),
        ({"ranks": 1}, 21),
    ],
    ids=str,
)
def test_a_resumed_run_ends_with_the_undisturbed_weights(lab, options, step):
    weights = undisturbed(lab, **options)
    rank, guard = (0, "HangWatchdog") if options.get("ranks") == 1 else (1, "SafeDDP")
    job = start(lab, guard=guard, settings=RESCUE, faults=[["throw", "step", rank, step]], **options)
    kept = lab.assert_verdict(job, "rank_exception", [rank])["checkpoint"]
    assert 0 <= step - kept["step"] == kept["steps_lost"] <= 1, job.output
    assert_resumes_to(lab, weights, kept["step"], guard=guard, **options)


@on_each_device
@pytest.mark.parametrize(
    ("fault", "cause", "culprits"),
    [
        (["block", "step", 1, 11], "rank_stalled", [1]),
        pytest.param(["kill", "step", 0, 11], "rank_killed", [0], marks=pytest.mark.nccl_in_ci),
        (["kill_in_next_copy", "step", 0, 11], "rank_killed", [0]),
    ],
    ids=["stall", "kill", "kill in a copy"],
)
def test_the_verdict_gives_the_checkpoint_and_the_line_that_resumes(lab, device, fault, cause, culprits):
    weights = undisturbed(lab, device=device)
    job = start(lab, device=device, settings=RESCUE | {"barrier_timeout": 3 if device == "cpu" else 8}, faults=[fault])
    lab.assert_verdict(job, cause, culprits)
    assert f"Rescued: {rescued(lab).relative_to(lab.folder)} (step 11, " in job.output, job.output
    assert f"Resume: trainer.fit(..., ckpt_path={str(rescued(lab))!r})" in job.output
    assert_resumes_to(lab, weights, 11, device=device)


def test_sigkill_of_every_rank_leaves_an_ordinary_checkpoint(lab):
    start(lab, start="popen", settings=RESCUE, faults=[["kill_all", "step", "all", 11]]).wait()
    lab.assert_nothing_left()
    checkpoint = torch.load(rescued(lab), **{"weights_only": True, "mmap": True} if TORCH >= (2, 1) else {})
    assert checkpoint["global_step"] == 11 and checkpoint["optimizer_states"][0]["state"][0]["step"] == 11
    job = start(lab, guard=None, ckpt_path=str(rescued(lab))).wait()
    assert job.status == 0 and first_steps(job) == [11], job.output


@pytest.mark.parametrize(("signum", "is_rescued"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_a_preemption_is_rescued_and_ctrl_c_is_not(lab, signum, is_rescued):
    job = start(lab, settings=RESCUE, faults=[["compute", "step", 0, 11]]).wait_for_output("planted")
    os.killpg(job.pid, signum)
    job.wait()
    lab.assert_nothing_left()
    assert ("Rescued: " in job.output) == bool(list(lab.folder.rglob("rescue.ckpt"))) == is_rescued, job.output
    assert not lab.reports()


@on_each_device
@pytest.mark.parametrize("constants", [EACH_STEP, {}], ids=["each step", "by cost"])
def test_a_healthy_run_keeps_its_weights_and_leaves_nothing(lab, device, constants):
    weights = undisturbed(lab, device=device, variant="hook collective")
    lab.assert_healthy(start(lab, device=device, constants=constants, settings=RESCUE, variant="hook collective"))
    assert lab.weights() == weights
    written = {file.name for file in lab.folder.rglob("[!.]*") if file.is_file()} - {"machine"}  # the virtual GPUs'
    assert written == {"weights0.txt", "weights1.txt"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"variant": "sharded"}, "the optimizer shards its state"),
        ({"constants": {"recovery.slots._USABLE_SHARE_OF_FREE": 0}}, "MiB are spare"),
    ],
)
def test_where_it_cannot_work_it_says_so_once_and_trains_on(lab, options, reason):
    job = start(lab, settings=RESCUE, **options)
    lab.assert_healthy(job)
    assert job.output.count("rescue is off from step 1: ") == 1 and reason in job.output, job.output


def test_without_rescue_the_verdict_names_the_last_checkpoint(lab):
    job = start(lab, saves_every=4, faults=[["kill", "step", 1, 11]])
    lab.assert_verdict(job, "rank_killed", [1])
    assert "Last checkpoint: saved/epoch=0-step=8.ckpt (step 8, 3 steps lost)" in job.output, job.output


def test_a_rescue_of_release_0_2_resumes(lab):
    """The file was written by that release at step 11, perhaps on a processor that rounds otherwise."""
    stored = lzma.decompress((ROOT / "tests/fixtures/rescue-format-1.ckpt.xz").read_bytes())
    start(lab, guard=None, saves_every=24).wait()
    expected = torch.load(next(lab.folder.glob("saved/*")))["state_dict"]
    lab.clear()
    (lab.folder / "old.ckpt").write_bytes(stored)
    job = start(lab, ckpt_path="old.ckpt", saves_every=24).wait()
    assert job.status == 0 and first_steps(job) == [11] and "release 0.2" in job.output, job.output
    torch.testing.assert_close(torch.load(next(lab.folder.glob("saved/*")))["state_dict"], expected)


def test_a_copy_of_the_file_resumes_without_running_its_pickles(lab):
    weights = undisturbed(lab)
    start(lab, settings=RESCUE, faults=[["throw", "step", 1, 11]]).wait()
    lab.assert_nothing_left()
    shutil.copy(rescued(lab), lab.folder / "downloaded.ckpt")
    job = start(lab, ckpt_path="downloaded.ckpt").wait()
    assert job.status == 0 and "resumed, but" in job.output and "is a copy of the one" in job.output, job.output
    assert lab.weights() == weights


def test_the_copy_outlives_its_whole_node(lab):
    weights = undisturbed(lab)
    job = start(lab, settings=RESCUE, constants={}, faults=[["block", "step", 0, 11]]).wait_for_output("planted")
    wait_for(lambda: list(lab.folder.rglob("rescue.ckpt")))
    for sentinel in lab.sentinels():
        sentinel.kill()
    os.killpg(job.pid, signal.SIGKILL)
    lab.assert_nothing_left()
    assert_resumes_to(lab, weights, torch.load(rescued(lab))["global_step"])


def test_the_verdict_and_the_alert_do_not_wait_for_the_disk(lab):
    slow_disk = "import os, time\ndef fsync(fd):\n    while not os.path.exists(GO): time.sleep(0.02)\nos.fsync = fsync"
    startup = lab.script(f"GO = {str(lab.folder / 'go')!r}\n{slow_disk}")
    settings = RESCUE | {"on_incident": "touch alerted"}
    env = {"TEST_STARTUP_FILE": str(startup), "TEST_COPIES_WAIT": ""}
    job = start(lab, env=env, settings=settings, faults=[["kill", "step", 1, 11]])
    job.wait_for_output("Rescued: ")
    wait_for((lab.folder / "alerted").exists)
    assert job.status is None and not list(lab.folder.rglob("rescue.ckpt"))
    lab.script("", "go")
    job.wait()
    lab.assert_nothing_left()
    assert f"(step {torch.load(rescued(lab))['global_step']}, " in job.output, job.output


@pytest.fixture
def small_disk(lab):
    disk = lab.folder / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_loses_no_earlier_checkpoint(lab, small_disk):
    settings = RESCUE | {"report_dir": str(small_disk)}
    start(lab, settings=settings, faults=[["kill", "step", 1, 3]]).wait()
    lab.assert_nothing_left()
    earlier = rescued(lab).read_bytes()
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    (lab.folder / "fault0-1").unlink()
    job = start(lab, settings=settings, ckpt_path=str(rescued(lab)), faults=[["kill", "step", 1, 11]]).wait()
    assert "The rescue could not be written: No space left on device." in job.output, job.output
    assert "rescue.ckpt (step 3, 8 steps lost)" in job.output and rescued(lab).read_bytes() == earlier
    assert not [
        file for file in small_disk.rglob("*rescue*") if file.is_file() and file.stat().st_size and file != rescued(lab)
    ]
