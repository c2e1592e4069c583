"""Ranks that raise, die or leave. None of these needs a timeout."""

import os
import signal

import psutil
import pytest
from conftest import TORCH, memory_cgroup
from harness import ENDED, IMPATIENT, assert_verdict_is_last, free_port, line_of, torchrun, wait_for


@pytest.mark.parametrize(
    ("fault", "rank", "start", "cause"),
    [
        pytest.param("throw", 1, "fork", "rank_exception", marks=pytest.mark.oldest),
        ("throw", 0, "popen", "rank_exception"),
        pytest.param("throw", 2, "popen", "rank_exception", marks=pytest.mark.oldest),
        ("segfault", 0, "popen", "rank_killed"),
        pytest.param("segfault", 2, "fork", "rank_killed", marks=pytest.mark.oldest),
        ("kill", 0, "fork", "rank_killed"),
        ("kill", 1, "popen", "rank_killed"),
        ("exit_zero", 1, "popen", "rank_exited"),
        ("exit_zero", 0, "fork", "rank_exited"),
        ("vanish", 2, "fork", "rank_exited"),
    ],
)
def test_the_first_failure_is_the_verdict_and_the_last_word(lab, fault, rank, start, cause):
    job = lab.train(start=start, faults=[[fault, "step", rank, 3]])
    statuses = [-signal.SIGSEGV] * ((fault, rank) == ("segfault", 0))  # the main process itself has crashed
    report = lab.assert_verdict(job, cause, [rank], fault if fault not in ("kill", "vanish") else None, statuses)
    assert_verdict_is_last(job)
    if fault == "throw":
        assert "ValueError: the mesh has no faces" in report["verdict"]["summary"]
        assert "Traceback" in job.output and "Connection" not in job.output
    if fault == "throw" and TORCH >= (2, 8):  # without a history, a wait in backward takes a second look to see
        assert "working" not in [entry["state"] for entry in report["ranks"]]


@pytest.mark.parametrize(("fault", "cause"), [("throw", "rank_exception"), ("kill", "rank_killed")])
def test_under_torchrun(lab, fault, cause):
    lab.assert_verdict(lab.train(torchrun(3), start="popen", faults=[[fault, "step", 1, 3]]), cause, [1])


def test_under_spawn_and_the_other_namespace(lab):
    job = lab.train(start="spawn", ranks=2, namespace="pytorch_lightning", faults=[["throw", "step", 1, 3]], cold=True)
    lab.assert_verdict(job, "rank_exception", [1], "throw")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_watchdog_sees_an_exception(lab, ranks):
    job = lab.train(guard="HangWatchdog", ranks=ranks, faults=[["throw", "step", ranks - 1, 3]])
    lab.assert_verdict(job, "rank_exception", [ranks - 1], "throw")
    assert job.status == 1


def test_ranks_that_all_raise_keep_their_own_status(lab):
    job = lab.train(start="popen", ranks=2, faults=[["throw", "step", "all", 3]])
    lab.assert_verdict(job, "rank_exception", [0, 1], "throw")
    assert job.status == 1


def test_an_exception_before_the_rendezvous(lab):
    job = lab.train(start="popen", ranks=2, faults=[["throw", "script", 1, None]])
    lab.assert_verdict(job, "rank_exception", [1], "throw")


def test_an_exception_that_one_rank_handles_leaves_the_others_waiting(lab):
    planted = [["throw", "step", 1, 3], ["block", "handled", 1, None]]
    short_clean_up = {"diagnosis.policy.CLEAN_UP_S": 3.0}  # its `except` block looks like an upload
    job = lab.train(start="popen", ranks=2, story="handle", faults=planted, constants=short_clean_up)
    lab.assert_verdict(job, "rank_exception", [1], "throw")


def test_an_exception_in_a_loader_worker_is_its_ranks(lab):
    report = lab.assert_verdict(lab.train(workers=1, faults=[["throw", "loader", 1, 4]]), "rank_exception", [1])
    assert "the mesh has no faces" in report["verdict"]["summary"]


def test_a_users_error_in_the_words_of_a_lost_peer_is_the_users(lab):
    job = lab.train(faults=[["fail_to_download", "step", 1, 3]])
    lab.assert_verdict(job, "rank_exception", [1], "fail_to_download")


@pytest.mark.parametrize("point", ["after_fit", "step"])
def test_the_stack_of_a_crash_is_printed_as_the_users_faulthandler_would(lab, point):
    planted = [["segfault", point, 0, None]]
    job = lab.train(guard="HangWatchdog", ranks=1, faults=planted, env={"PYTHONFAULTHANDLER": "1"}, cold=True).wait()
    lab.assert_nothing_left()
    assert job.status == -signal.SIGSEGV and job.output.count("Fatal Python error: Segmentation fault") == 1, job.output
    assert f'faults.py", line {line_of("segfault")} in segfault' in job.output


def test_the_main_process_holds_its_exit_for_as_long_as_a_peer_is_in_its_call(lab):
    constants = {"rank.reporter._UNRESPONSIVE_SENTINEL_S": 1}
    job = lab.train(start="popen", ranks=2, faults=[["block", "fit_end", 1, None]], constants=constants | IMPATIENT)
    lab.assert_verdict(job, "rank_stalled", [1], "block", statuses=[ENDED])


def test_the_main_process_does_not_wait_for_a_stopped_sentinel(lab):
    constants = {"rank.reporter._UNRESPONSIVE_SENTINEL_S": 1}
    job = lab.train(start="popen", ranks=2, faults=[["wait_for_file", "step", 0, 3]], constants=constants)
    job.wait_for_output("planted")
    lab.sentinels()[0].suspend()
    lab.script("", "go")
    assert job.wait().status == 0


def test_warn_ends_no_child_after_ctrl_c(lab):
    planted = [["start_helpers", "step", 0, 1], ["block", "step", 0, 3]]
    job = lab.train(guard="HangWatchdog", ranks=1, faults=planted, settings={"action": "warn"})
    os.killpg(job.wait_for_output("planted block").pid, signal.SIGINT)
    job.wait()
    wait_for(lambda: not lab.sentinels())
    assert [process.name() for process in lab.processes()] == ["sleep", "sleep"]


def test_an_illegal_memory_access_gets_its_advice(lab):
    job = lab.train(faults=[["illegal_access", "step", 1, 0]])
    assert "DeviceGuard" in lab.assert_verdict(job, "rank_exception", [1], "illegal_access")["verdict"]["advice"][0]


def test_sigterm_to_one_rank_is_a_killed_rank(lab):
    lab.assert_verdict(lab.train(faults=[["terminate", "step", 1, 3]]), "rank_killed", [1])


@pytest.mark.root
def test_the_out_of_memory_killer_is_named(lab):
    with memory_cgroup(1 << 30) as cgroup:
        joining = lab.script(
            f"import os\nopen({str(cgroup / 'cgroup.procs')!r}, 'w').write(str(os.getpid()))", "join.py"
        )
        job = lab.train(faults=[["eat_memory", "step", 1, 3]], env={"TEST_STARTUP_FILE": str(joining)})
        report = lab.assert_verdict(job, "rank_killed", [1])
    assert "out-of-memory killer" in report["verdict"]["summary"]


def start_and_wait_in_a_step(lab, start, fault="block"):
    planted = [["start_helpers", "step", "all", 1], ["doze", "step", 0, 2], [fault, "step", 1, 3]]
    return lab.train(start=start, workers=1, faults=planted).wait_for_output(f"planted {fault}")


@pytest.mark.parametrize("start", ["popen", "fork"])
def test_nothing_survives_kill_9_of_the_main_process(lab, start):
    os.kill(start_and_wait_in_a_step(lab, start).pid, signal.SIGKILL)
    lab.assert_nothing_left()
    assert [report["verdict"]["culprit_ranks"] for report in lab.reports()] == ([[0]] if start == "popen" else [])


def test_nothing_survives_kill_9_of_torchrun(lab):
    job = lab.train(torchrun(2), start="popen", ranks=2, faults=[["block", "step", 1, 3]]).wait_for_output("planted")
    os.kill(job.pid, signal.SIGKILL)
    lab.assert_nothing_left()


@pytest.mark.parametrize(
    ("start", "signum", "fault"),
    [
        pytest.param("popen", signal.SIGINT, "block", marks=pytest.mark.oldest),
        ("popen", signal.SIGTERM, "hold_gil"),
        ("fork", signal.SIGINT, "hold_gil"),
        ("fork", signal.SIGTERM, "block"),
    ],
)
def test_a_signal_to_the_whole_job_gives_no_report_and_leaves_nothing(lab, start, signum, fault):
    job = start_and_wait_in_a_step(lab, start, fault)
    os.killpg(job.pid, signum)
    job.wait()
    lab.assert_nothing_left()
    assert not lab.reports() and "Cause:" not in job.output and "gpuguard: ending " in job.output, job.output


def test_preemption_of_a_running_job_signals_the_sentinel_too(lab):
    job = lab.train(start="popen", ranks=2, faults=[["doze", "step", "all", None]]).wait_for_output("planted", times=2)
    for process in lab.processes():
        process.terminate()
    job.wait()
    lab.assert_nothing_left()
    assert not lab.reports() and "gpuguard: the sentinel" not in job.output, job.output


def with_a_late_sentinel(lab, until):
    """The sentinel does nothing before the job has printed this, as on a busy machine. It then hears all at once."""
    code = f"""
import glob, os, time
if "sentinel.main" in open("/proc/self/cmdline").read():
    while not any({until!r} in open(log).read() for log in glob.glob(os.environ["TEST_LAB"] + "/.job*.log")):
        time.sleep(0.02)
"""
    return {"TEST_STARTUP_FILE": str(lab.script(code, "late.py"))}


def test_a_fault_after_a_handled_ctrl_c_gets_its_verdict(lab):
    planted = [["interrupt", "step", "all", 2], ["throw", "step", 1, 5]]
    late = with_a_late_sentinel(lab, until="planted throw")
    job = lab.train(torchrun(2), late, start="popen", ranks=2, story="interrupted", faults=planted)
    lab.assert_verdict(job, "rank_exception", [1], "throw")


def test_what_an_earlier_run_with_the_same_rendezvous_left_running_is_spared(lab):
    port = free_port()
    earlier = lab.train(torchrun(2, port=port), start="popen", ranks=2, faults=[["start_helpers", "step", 0, 1]])
    assert earlier.wait().status == 0
    wait_for(lambda: not lab.sentinels())
    helpers = lab.processes()
    late = with_a_late_sentinel(lab, until="closing signal SIGTERM")  # rank 1 has been reaped by then
    later = lab.train(torchrun(2, port=port), late, start="popen", ranks=2, faults=[["kill", "step", 1, 3]])
    assert later.wait().status != 0
    wait_for(lambda: not lab.sentinels())
    assert [report["verdict"]["culprit_ranks"] for report in lab.reports()] == [[1]]
    assert len(helpers) == 2 and lab.processes() == helpers


def test_helpers_do_not_survive_an_incident(lab):
    planted = [["start_helpers", "step", "all", 1], ["kill", "step", 1, 3]]
    lab.assert_verdict(lab.train(workers=1, faults=planted), "rank_killed", [1])


def test_helpers_are_left_alone_after_a_healthy_run(lab):
    job = lab.train(faults=[["start_helpers", "step", 0, 1]]).wait()
    wait_for(lambda: not lab.sentinels())
    assert job.status == 0
    assert [psutil.Process(process.pid).name() for process in lab.processes()] == ["sleep", "sleep"]
