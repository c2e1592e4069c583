"""Faults in the guard's own surroundings. Training goes on, or the verdict still reaches the terminal."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import GPUGUARD, ONLY_THIS_LAB, PROGRAMS, TRAIN, line_of, wait_for

STALL = {"faults": [["block", "step", 1, 3]], "settings": {"hang_timeout": 2}}


def at_start(name):
    return {"TEST_STARTUP_FILE": str(PROGRAMS / "surroundings.py"), "TEST_SURROUNDINGS": name}


def assert_printed(lab, job, marker="block"):
    assert job.wait().status == 124, job.output
    lab.assert_nothing_left()
    assert "Rank 1 has made no progress" in job.output and f"faults.py:{line_of(marker)}" in job.output, job.output


def test_the_sentinel_is_killed(lab, stock_weights):
    planted = [["wait_for_welcome", "step", "all", 1], ["wait_for_file", "step", 1, 3]]
    job = lab.train(faults=planted).wait_for_output("planted wait_for_file")
    lab.sentinels()[0].kill()
    job.wait_for_output("Training goes on")
    lab.script("", "go")
    assert job.wait().status == 0 and lab.weights() == stock_weights() and job.output.count("Training goes on") == 1


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("close_the_guards_socket", "rank 1 has closed its connection"),
        ("break_the_guards_thread", "rank 1 failed with ZeroDivisionError"),
        ("break_the_next_call", "rank 1 failed with TypeError"),
    ],
)
def test_the_guard_fails_inside_one_rank(lab, stock_weights, fault, warning):
    planted = [[fault, "step", 1, 2], ["wait_for_file", "step", 1, 3]]
    job = lab.train(faults=planted, constants={"sentinel.processes._DYING_WITHIN_S": 1}).wait_for_output(warning)
    wait_for(lambda: not lab.sentinels())
    lab.script("", "go")
    assert job.wait().status == 0 and lab.weights() == stock_weights() and not lab.reports()
    assert job.output.count("Training goes on") == 1


@pytest.mark.parametrize(("guard", "ranks"), [("SafeDDP", 2), ("HangWatchdog", 1)])
def test_the_call_after_the_sentinel_was_killed_is_guarded_again(lab, guard, ranks):
    planted = [["wait_for_welcome", "step", "all", 0], ["kill_the_sentinel", "after_fit", "all", None]]
    planted.append(["block", "test", ranks - 1, None])
    job = lab.train(guard=guard, ranks=ranks, start="popen", story="all", faults=planted, settings={"hang_timeout": 3})
    lab.assert_verdict(job, "rank_stalled", [ranks - 1], "block")
    assert job.output.count("Training goes on") == 1


def test_the_call_after_the_guard_failed_at_the_end_of_one_is_guarded_again(lab):
    planted = [["break_the_final_history", "step", 0, 1], ["block", "test", 0, None]]
    job = lab.train(guard="HangWatchdog", ranks=1, story="all", faults=planted, settings={"hang_timeout": 3})
    lab.assert_verdict(job, "rank_stalled", [0], "block")
    assert job.output.count("Training goes on") == 1


def test_the_report_folder_cannot_be_made(lab):
    lab.script("", "gpuguard")
    assert_printed(lab, job := lab.train(**STALL))
    assert "No dumps could be saved" in job.output and "cannot be written" in job.output.partition("planted")[0]


@pytest.mark.root
@pytest.mark.parametrize(("options", "reason"), [("ro", "Read-only"), ("size=4k", "No space left")])
def test_the_report_folder_is_read_only_or_full(lab, options, reason):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    mount = f'mkdir gpuguard && mount -t tmpfs -o {options} none gpuguard && exec "$@"'
    assert_printed(lab, job := lab.train(["unshare", "--mount", "sh", "-c", mount, "sh", sys.executable], **STALL))
    assert reason in job.output


@pytest.mark.parametrize(
    ("planted", "cause", "workers"),
    [
        (["hold_gil", "step", 1, 3], "rank_stalled", 0),
        (["hold_gil", "fit_end", 1, None], "rank_stalled", 0),
        (["stop", "step", 1, 3], "rank_stopped", 0),
        (["hold_gil", "loader", 1, 5], "dataloader_stalled", 1),
    ],
    ids=["gil", "gil after teardown", "stopped", "worker"],
)
def test_with_ptrace_forbidden(lab, planted, cause, workers):
    job = lab.train(faults=[planted], workers=workers, settings={"hang_timeout": 3}, env=at_start("no_ptrace"))
    lab.assert_verdict(job, cause, [1], planted[0])


def test_ptrace_really_is_forbidden_there(lab):
    code = "from lit_gpuguard.cli.doctor.host import _stacks; print(_stacks().text)"
    assert "cannot read" in lab.run(sys.executable, "-c", code, env=at_start("no_ptrace")).output


@pytest.mark.root
def test_an_unprivileged_user(lab):
    """It keeps only the right to read files, since the interpreter may be in root's home."""
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    lab.folder.chmod(0o777)
    rights = [
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    job = lab.train(
        ["setpriv", *rights, sys.executable], faults=[["hold_gil", "step", 1, 3]], settings={"hang_timeout": 2}
    )
    assert_printed(lab, job, "hold_gil")
    assert next(lab.folder.rglob("report.json")).stat().st_uid == 65534


@pytest.mark.root
@pytest.mark.parametrize(("fault", "cause"), [("hold_gil", "rank_stalled"), ("throw", "rank_exception")])
def test_the_main_process_is_pid_1(lab, fault, cause):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs pid namespaces")
    options = {"start": "popen", "ranks": 2, "faults": [[fault, "step", 0, 3]], "settings": {"hang_timeout": 3}}
    report = lab.assert_verdict(lab.train([*container, sys.executable], **options), cause, [0], fault)
    assert report["ranks"][0]["pid"] == 1


def test_two_jobs_share_a_folder(lab):
    healthy = lab.train(faults=[["wait_for_file", "step", 0, 3]]).wait_for_output("planted")
    failing = [lab.train(faults=[["throw", "step", rank, 3]]) for rank in (1, 2)]
    assert [job.wait().status for job in failing] == [1, 1]
    lab.script("", "go")
    assert healthy.wait().status == 0
    assert sorted(report["verdict"]["culprit_ranks"] for report in lab.reports()) == [[1], [2]]


def test_standard_error_is_closed(lab):
    job = lab.train(["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable], **STALL).wait()
    lab.assert_nothing_left()
    assert job.status == 124 and lab.reports()[0]["verdict"]["culprit_ranks"] == [1]


def test_nobody_reads_standard_error(lab):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, TRAIN, json.dumps(STALL)]
    job = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=write_end, cwd=lab.folder, env=lab.environment)
    assert job.returncode != 0 and lab.reports()[0]["verdict"]["culprit_ranks"] == [1]


def test_the_wall_clock_jumps(lab, stock_weights):
    job = lab.train(faults=[["doze", "step", 1, 2]], settings={"barrier_timeout": 30}, env=at_start("jumping_clock"))
    lab.assert_healthy(job)
    assert lab.weights() == stock_weights()
    lab.assert_verdict(lab.train(env=at_start("jumping_clock"), **STALL), "rank_stalled", [1], "block")


def test_paths_with_spaces_and_accents(lab):
    folder = lab.folder / "mes données à"
    shutil.copytree(PROGRAMS, folder)
    options = {"faults": [["segfault", "step", 1, 3]], "settings": {"report_dir": "rapports d'été"}}
    report = lab.assert_verdict(lab.start(folder / "train.py", json.dumps(options)), "rank_killed", [1], "segfault")
    assert report["verdict"]["location"]["file"] == str(folder / "faults.py")
    explained = lab.run(*GPUGUARD, "explain", "rapports d'été", env={"PYTHONIOENCODING": "ascii"})
    assert explained.status == 0 and "SIGSEGV" in explained.output


@pytest.mark.parametrize(("guard", "ranks"), [("SafeDDP", 3), ("HangWatchdog", 1)])
def test_a_notebooks_kernel_is_never_ended(lab, guard, ranks):
    settings = {"faults": [["wait_for_file", "step", ranks - 1, 3]], "settings": {"hang_timeout": 2}}
    cell = f"""
import runpy, sys, lit_gpuguard
sys.ps1, sys.argv[1:] = ">>>", [{json.dumps({"guard": guard, "ranks": ranks, "start": None, **settings})!r}]
sys.path.insert(0, {str(PROGRAMS)!r})
try:
    runpy.run_path({str(TRAIN)!r}, run_name="__main__")
except lit_gpuguard.RunEndedError as error:
    print("raised:", error)
print("the kernel lives")
"""
    job = lab.start(lab.script(cell)).wait_for_output("Cause: rank_stalled")
    lab.script("", "go")
    assert job.wait().status == 0 and "the kernel lives" in job.output
    assert ("raised:" if ranks > 1 else "Nothing was ended") in job.output


def test_leftovers_are_those_of_a_job_that_lost_both_its_sentinel_and_its_main_process(lab):
    from lit_gpuguard.link import ownership

    def leftovers():
        return {process.pid for process in ownership.leftovers()} & {process.pid for process in lab.processes()}

    planted = [["wait_for_welcome", "step", "all", 0], ["start_helpers", "step", 0, 1], ["start_server", "step", 0, 1]]
    job = lab.train(start="popen", ranks=2, faults=[*planted, ["block", "step", "all", 3]])
    job.wait_for_output("planted block", times=2)
    lab.sentinels()[0].kill()
    job.wait_for_output("Training goes on")
    assert not leftovers()
    os.kill(job.pid, 9)
    orphans = wait_for(lambda: job.status and leftovers())
    assert len(orphans) == 3
    environment = ONLY_THIS_LAB
    assert lab.run(*GPUGUARD, "clean", env=environment).output.count("leftover process") == 3 and leftovers()
    assert lab.run(*GPUGUARD, "clean", "--yes", env=environment).status == 0 and not leftovers()
