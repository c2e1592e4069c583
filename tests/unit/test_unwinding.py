"""Which step each rank gets while the job ends, and how long its clean-up may take."""

import pytest
from fake_job import SCALAR, SITE, FakeJob, idle, waiting, working
from simulation import ANY_LINE, PLANTED, WAITING

from lit_gpuguard.diagnosis.evidence import Failure, Frame, Thread
from lit_gpuguard.supervisor.actions import Abandon, Deliver, Interrupt, ShowVerdict, Unwind

pytestmark = pytest.mark.oldest
RAISED = {"failure": Failure("ValueError", "no faces", trainer_call=1, uncaught=True), "leaving": True}
PARKED = Frame("/lib/python3.11/threading.py", 1, "wait", "waiter.acquire()")
IDLE_WORKER = Frame("/lib/python3.11/concurrent/futures/thread.py", 1, "_worker")
SHUTDOWN = Frame("/lib/python3.11/threading.py", 1, "_shutdown", "lock.acquire()")
CHECKPOINT_SHARDS = Frame(f"{SITE}/torch/distributed/checkpoint/filesystem.py", 1, "write_data")


def time_to_end(job):
    return job.ended_at - job.times_of(Deliver)[0]


def ranks_that_got(kind, job):
    return {action.rank for action in job.actions_of(kind)}


@pytest.mark.parametrize(("backend", "step"), [("gloo", Interrupt), ("nccl", Abandon)])
def test_a_job_with_nothing_to_clean_up_is_gone_at_once(backend, step):
    job = FakeJob(waiting(), waiting(SCALAR), waiting(), backend=backend).run(10)
    assert time_to_end(job) < 0.5 and ranks_that_got(step, job) == {0, 1, 2} and not job.actions_of(ShowVerdict)


@pytest.mark.parametrize(
    "peer",
    [
        idle(is_handling=True),
        working(is_handling=True),
        idle(reading={"is_writing": True}),
        idle(facts=RAISED, lingers=True),
        idle(facts=RAISED, lingers=True, at=(CHECKPOINT_SHARDS,)),
        idle(facts=RAISED, lingers=True, at=(SHUTDOWN,), side_threads=[Thread("upload", (PLANTED,), is_daemon=False)]),
    ],
    ids=["an idle finally", "a working finally", "an open output", "an exit handler", "shards", "a thread"],
)
def test_clean_up_is_left_alone_for_5_min(peer):
    job = FakeJob(peer, idle(facts=RAISED)).run(330, tick_s=1)
    assert 300 <= time_to_end(job) <= 305 and not job.actions_of(Interrupt)
    assert job.times_of(Deliver)[0] < 3 and job.times_of(ShowVerdict)[0] < 7


@pytest.mark.parametrize("top", [PARKED, IDLE_WORKER])
def test_a_thread_that_only_waits_for_work_is_not_waited_for(top):
    rank = idle(facts=RAISED, lingers=True, at=(SHUTDOWN,), side_threads=[Thread("pool", (top,), is_daemon=False)])
    assert time_to_end(FakeJob(rank).run(20)) < 6


def test_a_thread_goes_on_while_the_main_one_is_stuck_behind_its_gpu():
    uploading = waiting(side_threads=[Thread("upload", (PLANTED,), is_daemon=False)])
    job = FakeJob(uploading, waiting(SCALAR), waiting()).run(60, tick_s=0.5)
    assert job.ended_at is None and ranks_that_got(Abandon, job) == {1, 2}
    uploading.side_threads = []
    assert job.run(1).ended_at


@pytest.mark.parametrize("at", [(WAITING, PLANTED), (ANY_LINE,)], ids=["in a collective", "behind one"])
def test_clean_up_that_waits_for_nccl_does_not_bring_the_hang_back(at):
    stuck = waiting(is_handling=True)
    stuck.at = at
    assert time_to_end(FakeJob(stuck, idle(facts=RAISED)).run(20)) < 5


def test_clean_up_may_wait_in_a_collective_for_a_peer_that_still_cleans_up():
    job = FakeJob(waiting(is_handling=True), idle(facts=RAISED, lingers=True), backend="gloo").run(60, tick_s=0.5)
    assert not job.actions_of((Interrupt, Abandon))


@pytest.mark.parametrize(("was_ever_free", "seconds"), [(False, 5), (True, 305)])
def test_clean_up_spins_for_a_stuck_kernel_or_works_on_a_sound_gpu(was_ever_free, seconds):
    rank = working(facts={"device": "cuda:0"}, lingers=True, reading={"stream_busy": not was_ever_free})
    job = FakeJob(rank, hang_timeout=5)
    while not job.actions_of(Interrupt):
        job.run(0.001)
    rank.reading["stream_busy"] = True
    assert time_to_end(job.run(320, tick_s=0.5)) == pytest.approx(seconds, abs=5)


def test_a_rank_that_stalled_in_an_except_block_is_interrupted():
    job = FakeJob(idle(is_handling=True), hang_timeout=5).run(10)
    assert time_to_end(job) < 1 and job.actions_of(Unwind)[0].is_hang


def test_after_a_failure_a_peer_at_work_goes_on_for_as_long_as_under_stock():
    job = FakeJob(working(), idle(facts=RAISED)).run(20)
    assert 4 <= time_to_end(job) < 5 and job.actions_of(Unwind)[0].keeping_status == (1,)
