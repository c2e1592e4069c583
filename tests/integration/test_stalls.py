"""A rank that is alive and does not come."""

import json
import re
import sys

import pytest
from harness import IMPATIENT, PROGRAMS, assert_verdict_is_last, line_of, torchrun, wait_for

QUICK_NOTICE = {"diagnosis.policy.NOTICE_AFTER_S": 1.5}


@pytest.mark.parametrize(
    ("fault", "rank", "settings", "cause"),
    [
        pytest.param("block", 1, {"hang_timeout": 2}, "rank_stalled", marks=pytest.mark.oldest),
        pytest.param("hold_gil", 2, {"barrier_timeout": 2}, "rank_stalled", marks=pytest.mark.oldest),
        ("spin_in_python", 1, {"hang_timeout": 2}, "rank_stalled"),
        ("spin", 0, {"barrier_timeout": 2}, "rank_stalled"),
        ("stop", 0, {"hang_timeout": 2}, "rank_stopped"),
    ],
)
def test_a_stuck_rank_is_named_with_its_line(lab, fault, rank, settings, cause):
    job = lab.train(faults=[[fault, "step", rank, 3]], settings=settings)
    report = lab.assert_verdict(job, cause, [rank], fault)
    assert [entry["step"] for entry in report["ranks"]] == [3, 3, 3]
    assert_verdict_is_last(job)


@pytest.mark.parametrize(("fault", "cause"), [("hold_gil", "rank_stalled"), ("stop", "rank_stopped")])
def test_the_rank_that_launched_the_others_can_be_the_stuck_one(lab, fault, cause):
    job = lab.train(start="popen", faults=[[fault, "step", 0, 3]], settings={"hang_timeout": 2})
    lab.assert_verdict(job, cause, [0], fault)


def test_all_ranks_are_blamed_when_all_block(lab):
    job = lab.train(faults=[["block", "fit_start", "all", None]], settings={"hang_timeout": 2})
    report = lab.assert_verdict(job, "rank_stalled", [0, 1, 2], "block")
    assert {rank["hook"] for rank in report["ranks"]} == {"on_fit_start"}


def test_barrier_timeout_covers_a_raw_barrier(lab):
    planted = [["block", "fit_start", 1, None], ["barrier", "fit_start", "all", None]]
    lab.assert_verdict(lab.train(faults=planted, settings={"barrier_timeout": 2}), "rank_stalled", [1], "block")


STUCK_WORKER = """
import os, sys, time, torch
from common import Base, make_trainer
class Frames(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 5:
            with open(sys.argv[1], "w"):
                time.sleep(999)
        return torch.ones(6)
try:
    trainer = make_trainer(devices=1, start="popen")
    trainer.fit(Base(), torch.utils.data.DataLoader(Frames(), num_workers=1))
finally:
    print(f"a worker gets {torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL} s")
"""


@pytest.mark.parametrize(("output", "seconds"), [("/dev/null", 0.5), ("cached.npy", 5.0)])
def test_a_stuck_worker_is_not_waited_for_unless_it_writes_a_file(lab, output, seconds):
    env = {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}", "GPUGUARD_HANG_TIMEOUT": "3"}
    job = lab.start(lab.script(STUCK_WORKER), output, env=env)
    lab.assert_verdict(job, "dataloader_stalled", [0])
    assert f"a worker gets {seconds} s" in job.output, job.output


@pytest.mark.oldest
def test_a_blocked_loader_worker_gives_the_workers_line(lab):
    job = lab.train(workers=1, faults=[["block", "loader", 2, 5]], settings={"hang_timeout": 3})
    report = lab.assert_verdict(job, "dataloader_stalled", [2], "block")
    assert all(rank["children"][0]["threads"] for rank in report["ranks"])
    assert "Ended 3 ranks and 3 workers" in job.output


ONE_RANK_STAYS_AWAY = """
import os, pathlib, threading, time
if os.environ.get("LOCAL_RANK") == "1":
    threading.Event().wait()  # <away>
import lit_gpuguard, train
trainer = train.make_trainer()
set_up = trainer.strategy.setup_environment
def set_up_together():
    pathlib.Path(f"imported{os.getpid()}").touch()
    with lit_gpuguard.expect_slow("imports"):  # or the verdict would depend on how long those of rank 2 take
        while len(list(pathlib.Path().glob("imported*"))) < 2:
            time.sleep(0.02)
    set_up()
trainer.strategy.setup_environment = set_up_together
trainer.fit(train.Model())
"""


@pytest.mark.parametrize("launcher", ["popen", "torchrun"])
def test_a_rank_that_never_reaches_the_rendezvous(lab, launcher):
    script = lab.script(ONE_RANK_STAYS_AWAY)
    options = json.dumps({"start": "popen", "settings": {"startup_timeout": 5}})
    env = {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}"}
    job = lab.start(*(torchrun(3) if launcher == "torchrun" else ()), script, options, env=env)
    location = lab.assert_verdict(job, "rendezvous_incomplete", [1])["verdict"]["location"]
    assert (location["file"], location["line"]) == (str(script), line_of("away", script))


def test_a_late_rank_is_not_held_to_the_other_timeouts(lab):
    settings = {"hang_timeout": 3, "barrier_timeout": 3}
    lab.assert_healthy(lab.train(start="popen", ranks=2, faults=[["nap", "script", 1, None]], settings=settings))


@pytest.mark.parametrize("point", ["validation", "test", "predict"])
def test_every_kind_of_trainer_call_is_watched(lab, point):
    job = lab.train(story="all", faults=[["block", point, 1, None]], settings={"hang_timeout": 2})
    report = lab.assert_verdict(job, "rank_stalled", [1], "block")
    assert report["ranks"][1]["hook"] == f"{point}_step"


def test_by_default_an_idle_rank_gets_a_notice_and_then_the_end(lab):
    job = lab.train(faults=[["block", "step", 1, 3]], constants=IMPATIENT)
    lab.assert_verdict(job, "rank_stalled", [1], "block")
    assert re.search(r"notice at [\d: -]+\. Rank 1 has kept the others waiting", job.output)
    assert "idle for" in job.output
    (folder,) = (lab.folder / "gpuguard").iterdir()
    assert {file.name for file in folder.iterdir()} == {
        "notice.txt",
        "report.json",
        "run.json",
        "verdict.txt",
        *(f"rank{n}.txt" for n in range(3)),
    }


@pytest.mark.recorder
def test_by_default_a_working_rank_is_blamed_once_gloos_timeout_has_ended_its_peers(lab):
    job = lab.train(faults=[["spin_in_python", "step", 1, 3]], ddp={"timeout": 20}, constants=IMPATIENT)
    report = lab.assert_verdict(job, "rank_stalled", [1], "spin_in_python")
    assert "group's own timeout" in report["reason"] and job.output.count("gpuguard: notice") > 1


@pytest.mark.recorder
@pytest.mark.parametrize(
    ("fault", "cause", "settings"),
    [("barrier", "collective_mismatch", {}), ("block", "rank_stalled", {"hang_timeout": 3})],
)
def test_a_thread_that_pings_its_peers_hides_no_hang(lab, fault, cause, settings):
    planted = [["ping_from_thread", "setup", "all", None], [fault, "step", 1, 3]]
    lab.assert_verdict(lab.train(faults=planted, settings=settings), cause, [1], fault)


def test_a_notice_of_a_stalled_loader_has_the_workers_line_and_the_fix(lab):
    job = lab.train(workers=1, faults=[["wait_for_file", "loader", 1, 4]], constants=QUICK_NOTICE)
    job.wait_for_output(f"faults.py:{line_of('wait_for_file')}").wait_for_output("num_workers=0")
    lab.script("", "go")
    lab.assert_healthy(job)


def test_a_rank_that_waits_for_a_peers_own_code_gets_a_notice(lab):
    planted = [["wait_for_file", "after_fit", 0, None]]
    job = lab.train(start="popen", ranks=2, story="all", faults=planted, constants=IMPATIENT)
    job.wait_for_output("Rank 0 has kept the others waiting").wait_for_output("in wait_for_file, step")
    lab.script("", "go")
    lab.assert_healthy(job)


def test_expect_slow_has_its_own_limit(lab):
    report = lab.assert_verdict(lab.train(faults=[["overstay", "step", 2, 1]]), "rank_stalled", [2], "overstay")
    assert "meshing" in report["reason"]


def test_a_child_that_waits_for_a_lock_is_shown_with_the_holder(lab):
    code = (
        "import filelock, time; lock = filelock.FileLock('model.lock'); lock.acquire(); print('held'); time.sleep(999)"
    )
    holder = lab.start(sys.executable, "-c", code).wait_for_output("held")
    job = lab.train(faults=[["join_blocked_child", "fit_start", 0, None]], constants=IMPATIENT).wait()
    assert f"faults.py:{line_of('take_lock')}" in job.output
    assert f"model.lock, held by process {holder.pid}" in job.output
    assert lab.reports()[0]["verdict"]["culprit_ranks"] == [0] and holder.status is None


def test_warn_writes_the_verdict_and_ends_nothing(lab, stock_weights):
    job = lab.train(faults=[["wait_for_file", "step", 1, 3]], settings={"hang_timeout": 2, "action": "warn"})
    job.wait_for_output("Nothing was ended")
    lab.script("", "go")
    assert job.wait().status == 0 and lab.weights() == stock_weights()
    assert [report["verdict"]["culprit_ranks"] for report in lab.reports()] == [[1]]


def test_a_rule_that_raises_still_ends_a_hung_job(lab):
    breaking = "from lit_gpuguard.diagnosis import rules\nrules.apply_rules = lambda evidence: {}['rule']"
    environment = {"TEST_STARTUP_FILE": str(lab.script(breaking))}
    job = lab.train(faults=[["block", "step", 1, 3]], settings={"hang_timeout": 2}, env=environment)
    assert "KeyError('rule')" in lab.assert_verdict(job, "unknown", [])["verdict"]["details"][0]


def test_the_debug_log_has_each_change_of_phase_with_its_reason(lab):
    job = lab.train(faults=[["block", "step", 1, 3]], settings={"hang_timeout": 2}, env={"GPUGUARD_LOG_LEVEL": "Debug"})
    lab.assert_verdict(job, "rank_stalled", [1])
    changes = re.findall(r"gpuguard DEBUG .*: (\w+) -> (\w+): (.+)", job.output)
    assert ("WATCHING", "CONFIRMING", "a limit has expired") in changes and changes[-1][1] == "DONE"
    assert all(earlier[1] == later[0] for earlier, later in zip(changes, changes[1:]))


def test_a_slow_reader_of_stacks_does_not_stop_the_timers(lab):
    slowing = "import time\nfrom lit_gpuguard.sentinel import stack_readers as readers\n"
    slowing += "readers.read_with_py_spy = lambda pid: time.sleep(4) or []"
    environment = {"TEST_STARTUP_FILE": str(lab.script(slowing))}
    job = lab.train(faults=[["hold_gil", "step", 1, 3]], settings={"hang_timeout": 2}, env=environment)
    report = lab.assert_verdict(job, "rank_stalled", [1])
    assert report["ranks"][1]["quiet_s"] >= 8  # two readings, and the timer ran through both


def test_a_checkpoint_that_is_being_written_is_finished_first(lab):
    job = lab.train(faults=[["save_slowly", "step", 0, 3], ["block", "step", 0, 3]], settings={"barrier_timeout": 2})
    wait_for(lab.reports)
    lab.assert_verdict(job, "rank_stalled", [0])
    assert (lab.folder / "slow.pt").stat().st_size > 0
    assert (lab.folder / "saved").exists()


@pytest.mark.parametrize(("ranks", "start"), [(1, "popen"), (3, "fork")])
def test_the_watchdog_guards_other_strategies(lab, ranks, start):
    planted = [["block", "step", ranks - 1, 3]]
    job = lab.train(guard="HangWatchdog", ranks=ranks, start=start, faults=planted, settings={"hang_timeout": 2}).wait()
    lab.assert_verdict(job, "rank_stalled", [ranks - 1], "block")
