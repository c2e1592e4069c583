"""Logs into which the guard has printed: verdicts, notices, warnings and restarts."""

import pytest
from log_samples import FINISHED, bar, cancelled, started, torchrun_ends, traceback
from log_variants import assert_reads_as

VERDICT = """
gpuguard: stall. Rank 1 has kept the others waiting for 5 min.

  rank 1  fit.py:31 in training_step, step 4, idle for 5 min
            lock.acquire()

  Fix: Find what holds
       the lock.
{}  Cause: rank_stalled. Culprit: rank 1 at fit.py:31 in training_step. Time: 2026-12-26 03:12:45.
{}  Ended 2 ranks. Dumps: gpuguard/20261226-031245-0a0a/
{}"""
KEPT_WORK = """\
  Rescued: rescue.ckpt, from step 4.
  Last checkpoint: last.ckpt, from step 2.
  Resume: trainer.fit(model, ckpt_path="rescue.ckpt")
"""
NOTICE = """
gpuguard: notice{}. Rank 1 has kept the others waiting for 30 s.
  rank 1  fit.py:31 in training_step, step 400, idle for 30 s
            wait_unless(error)
  The run goes on. Dumps: gpuguard/20261226-031245-0a0a/
"""
WARNING = "gpuguard: warning at 2026-12-26 03:12:45. The weights of rank 1 differ.\n  rank 1  a relative error\n"
RESTART = "gpuguard: restarting the job, attempt 2 of 3.\n"
STALL = started(2) + VERDICT.format("", "", "") + torchrun_ends(0, 124)


@pytest.mark.parametrize("place", range(3))
def test_a_verdict_keeps_its_time_and_what_was_saved(place):
    log = started(2) + VERDICT.format(*(KEPT_WORK * (index == place) for index in range(3))) + torchrun_ends(0, 124)
    verdict = assert_reads_as(log, "rank_stalled", [1]).verdict
    assert verdict.advice == ["Find what holds the lock."] and verdict.location.line == 31
    assert {"Time: 2026-12-26 03:12:45.", *map(str.strip, KEPT_WORK.splitlines())} < set(verdict.details)


@pytest.mark.parametrize("time", ["", " at 2026-12-26 03:12:45"])
def test_a_notice_is_shown_unless_the_run_went_on(time):
    log = started(2) + NOTICE.format(time)
    assert "fit.py:31" in "".join(assert_reads_as(log + cancelled("DUE TO TIME LIMIT "), "unknown", []).quotes)
    assert not assert_reads_as(log + bar(2), "unknown", []).quotes
    assert_reads_as(log + traceback("KeyError: 3", 0), "rank_exception", [0])


def test_a_warning_is_no_verdict_and_hides_no_error():
    verdict = assert_reads_as(started(2) + WARNING + FINISHED, "unknown", []).verdict
    assert "no error ended" in verdict.summary and "weights of rank 1" in verdict.details[-1]
    assert_reads_as(started(2) + WARNING + torchrun_ends(0, -9), "rank_killed", [0])


@pytest.mark.parametrize(
    ("later", "cause", "ranks", "detail"),
    [
        ("", "rank_stalled", [1], "restarted after this."),
        (RESTART + started(2) + FINISHED, "rank_stalled", [1], "restarted after this. Training finished"),
        (started(2) + traceback("KeyError: 3", 0), "rank_exception", [0], "Before that: Rank 1 has kept"),
    ],
    ids=["nothing", "success", "failure"],
)
def test_of_several_attempts_the_last_failure_is_explained(later, cause, ranks, detail):
    assert detail in assert_reads_as(STALL + RESTART + later, cause, ranks).verdict.details[-1]


@pytest.mark.parametrize(
    "reason", ["the job is being stopped from outside", "this node has a copy of the training state too"]
)
def test_a_rescue_without_a_verdict_is_shown(reason):
    verdict = assert_reads_as(started(2) + f"gpuguard: {reason}.\n{KEPT_WORK}", "unknown", []).verdict
    assert "no verdict" in verdict.summary and set(map(str.strip, KEPT_WORK.splitlines())) < set(verdict.details)


def test_why_the_job_was_not_restarted_is_shown():
    verdict = assert_reads_as(STALL + "gpuguard: giving up: it failed twice.\n", "rank_stalled", [1]).verdict
    assert verdict.details[-1] == "The guard said: giving up: it failed twice."


def test_an_error_that_the_guard_quotes_and_outlives_is_no_failure():
    log = started(2) + "gpuguard: rescue is off from step 3: No space left on device. Training goes on.\n"
    assert not assert_reads_as(log, "unknown", []).quotes


def test_a_one_line_verdict_points_to_its_report_and_yields_to_a_later_error():
    brief = "gpuguard: stall. Rank 1 has kept the others waiting for 5 min. Dumps: gpuguard/1-a/\n"
    assert "explain gpuguard/1-a/`" in assert_reads_as(started(2) + brief, "rank_stalled", []).verdict.advice[0]
    assert_reads_as(started(2) + brief + traceback("KeyError: 3", 0), "rank_exception", [0])
    assert assert_reads_as(STALL + brief, "rank_stalled", [1]).verdict.advice == ["Find what holds the lock."]
