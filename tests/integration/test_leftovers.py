"""What a killed, unguarded run leaves is found. A living job with no parent is not."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest
from harness import GPUGUARD, IMPATIENT, ONLY_THIS_LAB, PROGRAMS, free_port, torchrun, wait_for

TRAINING = """
import multiprocessing, os, sys, time, filelock
def encode():
    with filelock.FileLock("download.lock"):
        print(f"encoder {os.getpid()}", flush=True)
        time.sleep(0 if "second" in sys.argv else 999)
if __name__ == "__main__":
    from common import Base, loader, make_trainer
    class Model(Base):
        def on_fit_start(self):
            print(f"rank {self.global_rank} is {os.getpid()}\\n", end="", flush=True)
            if self.global_rank == 0:
                if sys.argv[1] == "fork":  # on one core, a pipe that the fork makes is numbered next to its parent's
                    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
                    os.register_at_fork(after_in_child=os.pipe)
                (encoder := multiprocessing.get_context(sys.argv[1]).Process(target=encode)).start()
                encoder.join()
            elif "second" not in sys.argv:
                time.sleep(999)  # as under NCCL, where a dead peer wakes nobody
    make_trainer(start="popen").fit(Model(), loader())
"""
STOCK = {"GPUGUARD_DISABLE": "1"}


def start(lab, *arguments, prefix=(), env=STOCK, **options):
    env = env | {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}", "MASTER_PORT": None}
    return lab.start(*prefix, sys.executable, lab.script(TRAINING), *arguments, env=env, **options)


def read_pid(job, words):
    return int(job.wait_for_output(words).output.partition(words)[2].split()[0])


def list_leftovers(lab):
    found = json.loads(lab.run(*GPUGUARD, "clean", "--json", env=ONLY_THIS_LAB).output)["processes"]
    return {each["pid"]: each for each in found}


def leave_orphans(lab, method="spawn", **options):
    job = start(lab, method, **options)
    encoder, rank = read_pid(job, "encoder "), read_pid(job, "rank 1 is ")
    assert not list_leftovers(lab)
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    return encoder, rank


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.oldest), "fork"])
def test_ranks_and_helpers_are_listed_and_ended_only_when_told(lab, method):
    encoder, rank = leave_orphans(lab, method)
    found = list_leftovers(lab)
    assert set(found) == {encoder, rank} and f"the lock {lab.folder}/download.lock" in found[encoder]["holds"]
    assert "local rank 1" in found[rank]["evidence"] and "script.py" in found[rank]["command"]
    doctor = lab.run(*GPUGUARD, "doctor", env=ONLY_THIS_LAB)
    assert doctor.status == 1 and f"process {encoder} " in doctor.output and "No problem" not in doctor.output
    assert psutil.pid_exists(encoder) and psutil.pid_exists(rank)
    assert lab.run(*GPUGUARD, "clean", "--yes", env=ONLY_THIS_LAB).status == 0
    lab.assert_nothing_left()


def test_a_run_that_waits_for_a_leftovers_lock_names_it_and_does_not_wait_long(lab):
    encoder, _ = leave_orphans(lab)
    constants = IMPATIENT | {"diagnosis.policy.IDLE_CULPRIT_S": 300, "diagnosis.policy.IDLE_LEFTOVER_S": 8}
    job = start(lab, "spawn", "second", env={}, constants=constants).wait()
    notices, _, verdict = job.output.partition("gpuguard: stall")
    assert f"held by process {encoder}" in notices and f"Fix: End process {encoder}" in verdict, job.output
    assert psutil.pid_exists(encoder)


@pytest.mark.gpu(count=2)
def test_a_run_says_at_its_start_that_a_leftover_holds_its_gpu(lab):
    _, rank = leave_orphans(lab, env=STOCK | {"TEST_DEVICE": "cuda"})
    assert list_leftovers(lab)[rank]["holds"][0].startswith("GPU 1")
    job = start(lab, "spawn", "second", env={"TEST_DEVICE": "cuda"})
    job.wait_for_output("holds the GPU of rank 1")
    assert f"process {rank}" in job.output


@pytest.mark.parametrize("shell", ["nohup {} &", "setsid {} &", "(({} &) &)", "tmux -S socket new -d '{}'"])
def test_a_living_job_with_no_parent_is_not_listed(lab, shell):
    if "tmux" in shell and not shutil.which("tmux"):
        pytest.skip("needs tmux")
    command = shell.format(f"{sys.executable} {lab.script(TRAINING)} spawn > out 2>&1")
    lab.run("sh", "-c", command, env=STOCK | {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}"})
    wait_for(lambda: (lab.folder / "out").exists() and "encoder" in (lab.folder / "out").read_text())
    assert not list_leftovers(lab)


RANK = """
import os, time, torch, torch.distributed as dist
if "DAEMON" in os.environ and os.fork():
    os._exit(0)
if "HELPER" in os.environ:
    (helper := torch.multiprocessing.get_context("fork").Process(target=int)).start()
    helper.join()
if "RANK" in os.environ and "ALONE" not in os.environ:
    dist.init_process_group("gloo")
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
print(f"ready {os.environ.get('RANK')} {os.getpid()}\\n", end="", flush=True)
time.sleep(999)
"""


@pytest.mark.parametrize(
    "each", ["RANK=$i LOCAL_RANK=$i", "RANK=$i LOCAL_RANK=1 ALONE=1", "DAEMON=1", "DAEMON=1 HELPER=1"]
)
def test_other_lookalikes_are_not_listed(lab, each):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    job = lab.run("sh", "-c", f"for i in 0 1; do {each} {sys.executable} {lab.script(RANK)} & done", env=env)
    wait_for(lambda: job.output.count("ready") == 2)
    assert not list_leftovers(lab)


FINISHING = """
import multiprocessing, os, sys, time
def finish():
    import torch
    print(f"finisher {os.getpid()}", flush=True)
    while True:
        eval(sys.argv[1])
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=finish).start()
    os._exit(0)
"""


@pytest.mark.parametrize("work", ["open('shard', 'a').write('x'), time.sleep(0.1)", "sum(range(9999))"])
def test_a_leftover_that_is_still_at_work_is_not_ended(lab, work):
    job = lab.run(sys.executable, lab.script(FINISHING), work)
    wait_for(lambda: "finisher " in job.output)
    pid = read_pid(job, "finisher ")
    assert f"`kill {pid}`" in lab.run(*GPUGUARD, "clean", "--yes", env=ONLY_THIS_LAB).output
    assert psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_torchruns_workers_are_leftovers_once_one_is_missing_too(lab):
    job = lab.start(*torchrun(2), lab.script(RANK))
    first, second = read_pid(job, "ready 0 "), read_pid(job, "ready 1 ")
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    assert not list_leftovers(lab)  # they could train on together
    os.kill(first, signal.SIGKILL)
    (worker,) = psutil.Process(second).children()
    wait_for(lambda: set(list_leftovers(lab)) == {second, worker.pid})
