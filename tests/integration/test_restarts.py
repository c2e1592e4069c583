"""Jobs that are started again after an incident, by ``gpuguard run``, torchrun or a scheduler, and resume unedited."""

import json
import os
import shutil
import signal
import sys

import pytest
from conftest import on_each_device
from harness import ENDED, GPUGUARD, free_port, torchrun
from resuming import RESUMABLE, first_steps, start, undisturbed

RESCUE = {"rescue": True}


def restarting(times, *options):
    return [*GPUGUARD, "run", f"--restarts={times}", *options, "--", sys.executable]


@on_each_device
def test_a_stock_script_outlives_a_stall_and_a_kill(lab, device):
    weights = undisturbed(lab, device=device, saves_every=6)
    faults = [["block", "step", 1, 5], ["kill_in_next_save", "step", 0, 16]]
    limit = f"--barrier-timeout={4 if device == 'cpu' else 20}"
    job = start(lab, restarting(3, limit), device, guard=None, saves_every=6, faults=faults).wait()
    assert job.status == 0 and lab.weights() == weights and first_steps(job) == [0, 5, 17], job.output
    assert [report["verdict"]["cause"] for report in lab.reports()] == ["rank_stalled", "rank_killed"]
    assert "restarting the job (2 of 3)." in job.output
    lab.assert_nothing_left()
    assert not list(lab.folder.glob("cache/gpuguard/restarts/*"))


def test_the_rank_that_launched_the_others_can_be_the_killed_one(lab):
    weights = undisturbed(lab)
    job = start(lab, restarting(1), guard=None, start="popen", faults=[["kill", "step", 0, 5]]).wait()
    assert job.status == 0 and lab.weights() == weights and first_steps(job) == [0, 5], job.output
    lab.assert_nothing_left()


def test_the_guards_copy_is_taken_although_the_scripts_checkpoint_is_newer(lab):
    weights = undisturbed(lab, saves_every=6)
    job = start(lab, restarting(1), guard=None, saves_every=6, faults=[["kill", "batch_end", 0, 6]]).wait()
    assert job.status == 0 and first_steps(job) == [0, 5] and lab.weights() == weights, job.output
    assert "resumed exactly" in job.output and not list(lab.folder.rglob("rescue*"))


def test_with_no_copy_the_scripts_own_checkpoint_is_taken_and_said_to_be_inexact(lab):
    options = {"settings": RESCUE, "saves_every": 6, "faults": [["kill", "step", 1, 11]]}
    options["constants"] = {"recovery.slots._USABLE_SHARE_OF_FREE": 0}
    for restarts in "01":
        job = start(lab, env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts}, **options).wait()
        lab.assert_nothing_left()
    assert job.status == 0 and first_steps(job) == [6], job.output
    assert "resumed, but from the script's own checkpoint" in job.output


def test_only_the_failed_program_of_a_shell_script_is_restarted_also_under_nohup(lab):
    weights = undisturbed(lab)
    options = json.dumps({"guard": None, "faults": [["wait_for_file", "step", 0, 3], ["kill", "step", 1, 11]]})
    script = lab.script('echo before\n"$@"\necho "after $?"\n', "night.sh")
    job = lab.start("nohup", *restarting(1)[:-1], "sh", script, sys.executable, RESUMABLE, options)
    job.wait_for_output("planted")
    os.killpg(job.pid, signal.SIGHUP)
    lab.script("", "go")
    assert job.wait().status == 0 and lab.weights() == weights and "resumed exactly" in job.output, job.output
    assert job.output.count("before\n") == job.output.count("after 0\n") == 1
    lab.assert_nothing_left()


def test_a_shell_goes_on_after_a_job_that_is_not_restarted(lab):
    options = json.dumps({"guard": None, "start": "popen", "faults": [["throw", "step", 1, 3]]})
    script = lab.script('"$@"\nsleep 3\necho went on\n', "sweep.sh")
    job = lab.run(*GPUGUARD, "run", "--", "sh", script, sys.executable, RESUMABLE, options)
    assert job.status == 0 and "Cause: rank_exception" in job.output and "went on" in job.output, job.output


PLAIN_LOOP = """
import os, signal, sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("started with", sys.argv[1:], os.environ["GPUGUARD_RESTART_COUNT"])
if not os.path.exists("killed"):
    open("killed", "w").close()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("options", "second_start"),
    [([], None), (["--resume-args=--resume 'a b'"], "['--resume', 'a b'] 1"), (["--resume-args="], "[] 1")],
)
def test_a_plain_loop_is_restarted_only_with_resume_args(lab, options, second_start):
    job = lab.run(*restarting(1, *options), lab.script(PLAIN_LOOP))
    if second_start is None:
        assert job.status == ENDED and job.output.count("started with") == 1, job.output
        assert "gpuguard: cannot resume" in job.output and "--resume-args" in job.output
    else:
        assert job.status == 0 and f"started with {second_start}" in job.output, job.output


def test_a_kill_in_the_data_modules_setup_is_restarted(lab):
    code = """
import os, signal, lightning.pytorch as pl
from common import QUIET, Base, loader
class Data(pl.LightningDataModule):
    def setup(self, stage):
        if not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
    def train_dataloader(self):
        return loader()
pl.Trainer(accelerator="cpu", devices=1, max_epochs=1, **QUIET).fit(Base(), Data())
"""
    path = os.pathsep.join([lab.environment["PYTHONPATH"], str(RESUMABLE.parent)])
    job = lab.run(*restarting(1), lab.script(code), env={"PYTHONPATH": path})
    assert job.status == 0 and lab.weights() and "Cause: rank_killed" in job.output, job.output


@pytest.mark.parametrize(
    ("faults", "starts", "reason"),
    [
        ([["segfault", "step", 1, 5]], [0, 5], "the same cause, rank_killed, came back at the same line"),
        ([["throw", "step", 1, 5]], [0], "a restart does not cure rank_exception"),
    ],
)
def test_it_gives_up_and_says_why(lab, faults, starts, reason):
    job = start(lab, restarting(5), faults=faults, recurring=True).wait()
    assert job.status in (1, ENDED) and first_steps(job) == starts and f"giving up: {reason}" in job.output, job.output
    lab.assert_nothing_left()


def test_a_job_that_is_told_to_stop_is_not_restarted(lab):
    job = start(lab, restarting(5), faults=[["compute", "step", 0, 5]]).wait_for_output("planted")
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait().status != 0 and first_steps(job) == [0] and "restarting" not in job.output, job.output
    lab.assert_nothing_left()


def test_torchrun_restarts_and_the_job_resumes(lab):
    weights = undisturbed(lab)
    options = {"start": "popen", "settings": RESCUE, "faults": [["kill", "step", 1, 11]]}
    job = start(lab, torchrun(2, "--max-restarts=1", "--monitor-interval=0.2"), **options).wait()
    assert job.status == 0 and first_steps(job) == [0, 11] and lab.weights() == weights, job.output


def test_only_a_requeue_of_the_same_job_resumes(lab):
    def submit(job_id, restarts):
        env = {"SLURM_JOB_ID": job_id, "SLURM_RESTART_COUNT": restarts}
        job = start(lab, env=env, settings=RESCUE, faults=[["kill", "step", 1, 11]]).wait()
        lab.assert_nothing_left()
        return first_steps(job)

    assert [submit("7", None), submit("8", "1"), submit("7", None), submit("7", "1")] == [[0], [0], [0], [11]]


@pytest.mark.oldest
def test_two_nodes_resume_from_one_step_although_only_the_second_has_a_checkpoint(lab):
    def submit(restarts):
        job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "x", "SLURM_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
        job |= {"SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "SLURM_RESTART_COUNT": restarts}
        job |= {"MASTER_PORT": str(free_port()), "GPUGUARD_RESCUE": "1"}
        options = {"start": "popen", "ranks": 1, "trainer": {"num_nodes": 2}, "faults": [["segfault", "step", 0, 11]]}
        tasks = []
        for node in "01":
            own = {"SLURM_PROCID": node, "SLURM_NODEID": node, "XDG_CACHE_HOME": f"{lab.folder}/node{node}"}
            tasks.append(start(lab, env=job | own | {"GPUGUARD_REPORT_DIR": f"node{node}"}, **options))
        statuses = [task.wait().status for task in tasks]
        lab.assert_nothing_left()
        return statuses, tasks[0]

    weights = undisturbed(lab)
    assert 0 not in submit(None)[0]
    shutil.rmtree(lab.folder / "node0")
    statuses, first = submit("1")
    assert statuses == [0, 0] and first_steps(first) in ([10], [11]) and lab.weights() == weights, first.output
