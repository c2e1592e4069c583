"""``gpuguard run`` and ``gpuguard status``."""

import json
import os
import pty
import signal
import subprocess
import sys

import builds
import pytest
from harness import GPUGUARD, IMPATIENT, PROGRAMS, assert_verdict_is_last, free_port, line_of, torchrun, wait_for

from lit_gpuguard.cli import status

RUN = [*GPUGUARD, "run"]
COUNT_SIGNALS = """
import signal, sys, time
got = []
for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(signum, lambda number, frame: got.append(number))
print("ready", sys.stdin.isatty(), flush=True)
while signal.SIGUSR1 not in got: time.sleep(0.01)
time.sleep(0.5)
print("got", sorted(got))
"""


def splat(lab, method, fault, *options, **more):
    command = [sys.executable, PROGRAMS / "splat.py", method, fault]
    return lab.start(*RUN, *options, "--", *command, env={"MASTER_ADDR": "127.0.0.1"}, **more)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.oldest), "spawn"])
def test_a_rank_raises_and_the_parent_joins(lab, method):
    job = splat(lab, method, "illegal_access")
    lab.assert_verdict(job, "rank_exception", [1], "illegal_access")
    assert job.status == 124
    assert_verdict_is_last(job)


def test_a_stall_with_a_timeout(lab):
    lab.assert_verdict(splat(lab, "fork", "block", "--barrier-timeout=2"), "rank_stalled", [1], "block")


@pytest.mark.recorder
def test_a_deadlock_with_none(lab):
    report = lab.assert_verdict(splat(lab, "fork", "barrier"), "collective_mismatch", [1], "barrier")
    assert "rank check `if rank == 1 and step == 3" in report["verdict"]["advice"][0]


def test_a_rank_that_fails_before_it_joins(lab):
    lab.assert_verdict(splat(lab, "fork", "throw_early"), "rank_exception", [1], "throw")


@pytest.mark.recorder
def test_the_ranks_agree_on_auto(lab):
    lab.environment["TEST_BACKEND"] = "cpu:gloo"  # plain gloo is not probed
    choosing = "from lit_gpuguard.gpu import auto\nauto.choose = lambda gpus: 'no-p2p'"
    lab.environment["TEST_STARTUP_FILE"] = str(lab.script(choosing))
    report = lab.assert_verdict(splat(lab, "fork", "throw", "--nccl=auto"), "rank_exception", [1])
    assert [rank["environment"]["NCCL_P2P_DISABLE"] for rank in report["ranks"]] == ["1", "1"]


def test_a_program_that_goes_on_alone_after_a_failed_rendezvous(lab):
    code = f"""
import datetime, time, torch.distributed as dist
try:
    dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", datetime.timedelta(seconds=1), 2, rank=0)
except RuntimeError:
    print("alone")
    time.sleep(9)
"""
    job = lab.start(*RUN, "--startup-timeout=6", "--hang-timeout=2", "--", sys.executable, "-c", code)
    lab.assert_healthy(job)
    assert "alone" in job.output


@pytest.mark.recorder
def test_each_of_several_launches_on_one_port_is_guarded(lab):
    code = f"""
import torch, torch.distributed as dist, torch.multiprocessing as mp
def main(rank, is_faulty):
    dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=3)
    if is_faulty and rank == 1:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
    dist.barrier()  # gloo can finish that call on one rank alone, which must not leave with its history
    dist.destroy_process_group()
for launch in range(6):
    mp.start_processes(main, (launch == 5,), nprocs=3, start_method="fork")
"""
    job = lab.start(*RUN, "--", sys.executable, lab.script(code))
    lab.assert_verdict(job, "collective_mismatch", [1])
    assert job.output.count("gpuguard: on.") == 6 and "unguarded" not in job.output, job.output


def test_loading_cameras_is_no_hang(lab):
    lab.assert_healthy(splat(lab, "fork", "load_cameras", constants=IMPATIENT))


@pytest.mark.oldest
def test_collectives_are_progress_and_the_timers_stop_with_the_group(lab):
    lab.assert_healthy(splat(lab, "fork", "steady", "--hang-timeout=3"))


@pytest.mark.recorder
def test_stock_lightning_is_guarded(lab):
    job = lab.train(
        [*RUN, "--", sys.executable], guard=None, start="popen", ranks=2, faults=[["log_synced", "step", 0, 3]]
    )
    lab.assert_verdict(job, "collective_mismatch", [0], "log_synced")
    assert job.status == 124


def test_stock_lightning_under_torchrun_stays_healthy_through_all_calls(lab, stock_weights):
    command = [*RUN, "--hang-timeout=5", "--", *torchrun(2)]
    job = lab.train(command, guard=None, start="popen", ranks=2, story="all", faults=[["nap", "after_fit", 0, None]])
    lab.assert_healthy(job)
    assert lab.weights() == stock_weights(ranks=2)


def test_safeddp_is_guarded_once_and_takes_the_options(lab):
    command = [*RUN, "--hang-timeout=3", "--report-dir=my reports", "--nccl=no-ib", "--", sys.executable]
    job = lab.train(command, faults=[["block", "step", 1, 3]]).wait_for_output("planted")
    assert len(lab.sentinels()) == 1
    report = lab.assert_verdict(job, "rank_stalled", [1], "block")
    assert [job.output.count(line) for line in ("gpuguard: on.", "NCCL preset", "Cause:")] == [1, 1, 1]
    assert report["ranks"][2]["environment"]["NCCL_IB_DISABLE"] == "1" and (lab.folder / "my reports").is_dir()


@pytest.mark.parametrize(("prefix", "is_watched"), [([], True), (["env", "PYTHONPATH=."], False)])
def test_a_command_in_which_nothing_is_watched_is_called_so(lab, prefix, is_watched):
    code = "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
    job = lab.run(*RUN, "--", *prefix, sys.executable, "-c", code)
    assert job.status == 0 and ("nothing in this command was watched" in job.output) != is_watched, job.output


def test_the_jit_guard_is_on(lab):
    job = builds.prepare(lab).run(*RUN, "--", sys.executable, builds.EXTENSION, "plain")
    assert "2 of 2 files done" in job.output and "answer 42" in job.output


def test_input_arguments_and_status_pass_through(lab):
    job = lab.run(
        *RUN, "--", "sh", "-c", 'cat; echo "$0"; exit 7', "$(a b) --json", stdin=lab.script("typed\n", "input")
    )
    assert (job.status, job.output.partition("gpuguard: nothing")[0]) == (7, "typed\n$(a b) --json\n")
    assert lab.run(*RUN, "--", "sh", "-c", "kill -TERM $$").status == -signal.SIGTERM
    assert lab.run(*RUN, "--", "no-such-program").status == 127


def test_python_without_torch_imports_nothing_of_ours_and_keeps_its_sitecustomize(lab):
    ours = "[module for module in sys.modules if module.startswith('lit_')]"
    code = f"import os, sys; print({ours}, os.environ['TEST_SITECUSTOMIZE_RAN_IN'], os.getpid())"
    job = lab.run(*RUN, "--", sys.executable, "-c", code, env={"TEST_PLAIN_IMPORTS": "1"})
    modules, ran_in, pid = job.output.split()[:3]
    assert modules == "[]" and ran_in == pid


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(lab, send):
    job = lab.start(*RUN, "--", sys.executable, "-c", COUNT_SIGNALS).wait_for_output("ready")
    send(job.pid, signal.SIGTERM)
    send(job.pid, signal.SIGUSR1)
    assert job.wait().status == 0 and f"got {[signal.SIGUSR1.value, signal.SIGTERM.value]}" in job.output


def test_the_terminal_and_ctrl_c_pass_through(lab):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *RUN, "--", sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True, env=lab.environment) as job:
        assert job.stdout.readline() == "ready True\n"
        os.write(ours, b"\x03")
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read() == f"got {[signal.SIGINT.value, signal.SIGUSR1.value]}\n"


def test_nothing_survives_kill_9_of_the_wrapper(lab):
    job = splat(lab, "fork", "block")
    wait_for(lambda: own_jobs(lab) and own_jobs(lab)[0]["keeps_others_waiting"])
    os.kill(job.pid, signal.SIGKILL)
    lab.assert_nothing_left()


@pytest.mark.parametrize("options", [[], ["--hang-timeout=soon", "--", "true"], ["--wait=5", "--", "true"]])
def test_bad_use(lab, options):
    job = lab.run(*RUN, *options)
    assert job.status == 2 and job.output.startswith("gpuguard: ")


def own_jobs(lab):
    """Only this test's sentinels are asked, since other tests' jobs may be running."""
    keys = [word for sentinel in lab.sentinels() for word in sentinel.cmdline() if word.startswith("job-")]
    return list(filter(None, (status._ask(key, with_stacks=False) for key in keys)))


def test_status_points_out_the_slow_rank_and_harms_nothing(lab, stock_weights):
    job = lab.train(faults=[["wait_for_file", "step", 2, 3]], trainer={"max_steps": 99}).wait_for_output("planted")
    wait_for(lambda: [rank["state"] for rank in own_jobs(lab)[0]["ranks"]] == ["waiting", "waiting", "idle"])
    listed = json.loads(lab.run(*GPUGUARD, "status", "--json").output)["jobs"]
    (ours,) = [entry for entry in listed if entry["folder"] == str(lab.folder)]
    assert ours["keeps_others_waiting"] == [2] and [rank["step"] for rank in ours["ranks"]] == [3, 3, 3]
    shown, unfolded = (
        lab.run(*GPUGUARD, "status", job.pid, "--stacks", *more).output for more in ([], ["--all-frames"])
    )
    assert shown.startswith("run ") and shown.count(" 3 of 99 ") == 3 and shown.count(f", in {lab.folder}:") == 1, shown
    assert "fit_loop.py" in unfolded and "fit_loop.py" not in shown
    assert lab.run(*GPUGUARD, "status", "nonesuch").status == 2
    assert "Rank 2 keeps the others waiting" in shown and f"faults.py:{line_of('wait_for_file')}" in shown
    lab.script("", "go")
    lab.assert_healthy(job)
    assert lab.weights() == stock_weights()
