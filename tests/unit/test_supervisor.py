"""The supervisor's phases: how a job is ended, and what is never ended."""

import copy
import random

import pytest
from fake_job import SAVING, SCALAR, SITE, FakeJob, FakeRank, idle, waiting, working
from simulation import PLANTED

from lit_gpuguard.diagnosis import proofs, rules
from lit_gpuguard.diagnosis.evidence import Exit, Failure, FailureKind, Frame, Pause
from lit_gpuguard.diagnosis.verdict import Outcome
from lit_gpuguard.supervisor import ending, machine
from lit_gpuguard.supervisor.actions import (
    Abandon,
    AnnounceEnd,
    Deliver,
    GrantExit,
    Interrupt,
    Notice,
    Print,
    QuitLauncher,
    Rescue,
    Terminate,
    Unwind,
    WriteReport,
)
from lit_gpuguard.supervisor.observation import Cluster, ExitRequest
from lit_gpuguard.supervisor.state import Phase

pytestmark = pytest.mark.oldest
OUTSIDE = {"in_trainer_call": False}
RAISED = {"failure": Failure("ValueError", "no faces", trainer_call=1, uncaught=True), "leaving": True}
EXIT = Failure("SystemExit", "0", trainer_call=1, kind=FailureKind.EXIT, exit_status=0)
EXITS_WITH_ZERO = {"failure": EXIT, "leaving": True}


def deadlock(**settings):
    return FakeJob(waiting(), waiting(SCALAR), waiting(), **settings)


def test_a_deadlock_passes_through_these_phases_and_is_reported_before_it_is_ended():
    job = deadlock().run(10)
    assert " ".join(phase.name for phase in job.phases) == "WATCHING CONFIRMING REPORTING UNWINDING ENDED DONE"
    kinds = [type(action) for _, action in job.done if isinstance(action, (WriteReport, Deliver, Unwind, Terminate))]
    assert kinds[:4] == [WriteReport, Deliver, Unwind, Terminate] and kinds.count(Deliver) == 1


def test_a_step_changes_neither_the_state_nor_the_observation():
    job = deadlock()
    while job.state.phase is not Phase.DONE:
        observation = job.observe()
        before = copy.deepcopy((job.state, observation))
        assert machine.step(job.state, observation, job.now + 0.01) == machine.step(*before, job.now + 0.01)
        assert (job.state, observation) == before
        job.run(0.001)


def test_a_rule_that_raises_still_ends_a_proved_hang(monkeypatch):
    monkeypatch.setattr(rules, "apply_rules", lambda evidence: {}["rule"])
    job = deadlock().run(10)
    assert job.verdicts == [("unknown", [])] and job.ended_at


def test_a_proof_that_raises_is_told_once_and_leaves_the_limits_and_the_pauses(monkeypatch):
    monkeypatch.setattr(proofs, "prove_deadlock", lambda waits: {}["proof"])
    job = deadlock(hang_timeout=20).run(25)
    assert 20 <= job.ended_at <= 25 and len(job.actions_of(Print)) == 1
    assert FakeJob(waiting(), idle(pauses=[Pause(0, "meshing")]), hang_timeout=20).run(60).ended_at is None


def test_an_overdue_block_that_makes_progress_gets_one_warning():
    job = FakeJob(FakeRank(pauses=[Pause(0, "fitting", 5.0)]), action="warn").run(60)
    assert len(job.verdicts) == 1


def test_two_workers_slow_blocks_are_timed_apart():
    job = FakeJob(working(), hang_timeout=20)
    first, second = (Pause(0, "decoding", 60.0, pid) for pid in (201, 202))
    for pauses, seconds in (([first], 30), ([first, second], 10), ([second], 40)):
        job.ranks[0].pauses = pauses
        job.run(seconds, tick_s=1)
    assert not job.verdicts


def test_a_signal_that_was_handled_long_ago_does_not_hide_a_crash():
    job = FakeJob(FakeRank(facts={"signal": "SIGTERM"}, signal_age_s=600)).run(5)
    job.ranks[0] = idle(facts={"signal": "SIGTERM", "exit": Exit(signal="SIGSEGV")}, signal_age_s=605)
    assert job.run(10).verdicts == [("rank_killed", [0])]


def test_the_timers_stop_for_a_peer_that_has_yet_to_register_with_a_new_sentinel():
    job = FakeJob(waiting(facts={"trainer_call": 2}), hang_timeout=20)
    job.group = job.group._replace(members=(0, 1))
    job.extra |= {"unregistered": [1], "local_ranks": (0, 1)}
    assert not job.run(120, tick_s=1).verdicts


def test_a_node_whose_ranks_call_exit_zero_leaves_the_verdict_to_the_coordinator():
    job = FakeJob(idle(facts=EXITS_WITH_ZERO))
    job.extra |= {"unregistered": [1], "cluster": Cluster(is_coordinator=False, coordinator_silent_s=0.1)}
    assert not job.run(30).verdicts and job.ended_at is None


def test_time_that_the_sentinel_spends_on_a_sample_counts():
    assert FakeJob(waiting(), working(), hang_timeout=30).run(60, tick_s=2.5).ended_at <= 35


def test_warn_gives_one_verdict_for_each_standstill():
    job = FakeJob(waiting(), idle(), hang_timeout=10, action="warn").run(600, tick_s=2)
    job.ranks[:] = [FakeRank(), FakeRank()]
    job.run(5).ranks[:] = [idle(), waiting()]
    assert job.run(60).verdicts == [("rank_stalled", [1]), ("rank_stalled", [0])] and job.ended_at is None
    assert {action.outcome for action in job.actions_of(Deliver)} == {Outcome.NOTHING_ENDED}


def random_rank(rng):
    facts = rng.choice(
        [{}, {}, OUTSIDE, RAISED, {"signal": "SIGINT"}, {"signal": "SIGTERM"}, {"stopped": True}]
        + [{"exit": exit} for exit in (Exit(status=0), Exit(signal="SIGKILL"))]
    )
    fake = rng.choice([FakeRank, idle, working, waiting, lambda **options: waiting(SCALAR, **options)])(facts=facts)
    fake.pauses = [Pause(0, "meshing", 5.0)] * (rng.random() < 0.1)
    return fake


@pytest.mark.parametrize("restraint", [{"action": "warn"}, {"rank_is_notebook": True}])
def test_whatever_happens_nothing_is_ended_where_the_guard_may_only_warn(restraint):
    verdicts = 0
    for seed in range(40):
        rng = random.Random(seed)
        job = FakeJob(FakeRank(), FakeRank(), hang_timeout=8, action=restraint.get("action", "end"))
        job.extra["rank_is_notebook"] = "rank_is_notebook" in restraint
        for _ in range(4):
            job.ranks[:] = [random_rank(rng)] * 2 if rng.random() < 0.3 else [random_rank(rng), random_rank(rng)]
            job.extra["is_orphaned"] = rng.random() < 0.1
            job.run(12, tick_s=1)
        assert not job.actions_of((Terminate, Unwind, Interrupt, Abandon, QuitLauncher)), seed
        verdicts += len(job.verdicts)
    assert verdicts > 20


def test_nothing_is_signalled_after_a_healthy_run():
    job = FakeJob(FakeRank(), FakeRank()).run(5)
    job.ranks[:] = [idle(facts=OUTSIDE | {"exit": Exit(status=0), "leaving": True}) for _ in range(2)]
    assert job.run(5).state.phase is Phase.DONE and not job.done


def test_a_rank_that_fails_during_the_closer_look_is_held_until_its_verdict():
    job = deadlock()
    while job.state.phase is not Phase.CONFIRMING:
        job.run(0.001)
    job.ranks[1] = idle(facts=RAISED)
    job.extra["exit_requests"] = [ExitRequest(101)]
    job.ranks[0] = job.ranks[2] = working()
    assert job.run(10).times_of(GrantExit)[0] >= job.times_of(WriteReport)[0]


@pytest.mark.parametrize("limit_s", [0.4, 0.7, 0.9, 1.2, 2.5])
def test_a_rank_that_computes_beside_its_call_is_no_part_of_a_cycle_whenever_the_limit_falls(limit_s):
    busy = working(unfinished=SCALAR, group="1", computes_with_gil=True)
    assert FakeJob(busy, waiting(), waiting(), hang_timeout=limit_s).run(10).verdicts == [("rank_stalled", [0])]


def test_ranks_that_all_raise_keep_their_own_exit():
    job = FakeJob(idle(facts=RAISED), idle(facts=RAISED)).run(2)
    assert [action.outcome for action in job.actions_of(Deliver)] == [Outcome.ENDED_ITSELF]
    assert job.actions_of(Unwind)[0].keeping_status == (0, 1) and not job.actions_of((Interrupt, Abandon))


def test_ranks_that_all_call_exit_zero_are_no_incident_unless_a_launcher_waits():
    job = FakeJob(idle(facts=EXITS_WITH_ZERO), idle(facts=EXITS_WITH_ZERO)).run(60)
    assert not job.verdicts and job.ended_at is None
    job.extra["has_launcher"] = True  # it would wait for their result for ever
    assert job.run(5).verdicts == [("rank_exited", [0, 1])]


@pytest.mark.parametrize(
    "writer",
    [
        SAVING,
        *(
            Frame(f"{SITE}/lightning/pytorch/strategies/{name}.py", 1, "save_checkpoint")
            for name in ("strategy", "fsdp", "deepspeed", "model_parallel")
        ),
    ],
    ids=lambda frame: frame.file.rpartition("/")[2],
)
def test_the_verdict_comes_at_once_and_a_checkpoint_is_finished_first(writer):
    job = FakeJob(working(at=(writer, PLANTED)), idle(facts=RAISED)).run(20, tick_s=0.5)
    assert job.times_of(Deliver)[0] < 5 and job.ended_at is None
    job.ranks[0].at = (PLANTED,)
    assert job.run(2).ended_at


def test_a_checkpoint_gets_5_min_and_none_if_it_is_stuck_behind_a_collective():
    assert 300 < FakeJob(working(at=(SAVING,)), idle(facts=RAISED)).run(320, tick_s=2).ended_at < 310
    stuck = waiting()
    stuck.at = (SAVING, PLANTED)
    assert FakeJob(stuck, idle(facts=RAISED)).run(10).ended_at


@pytest.mark.parametrize(
    ("rank", "allowed_s"),
    [
        (idle(), 300),
        (working(), 300),
        (idle(facts={"signal": "SIGINT"}), 5),
        (working(facts={"signal": "SIGINT"}), 30),
        (idle(facts={"signal": "SIGINT"}, reading={"handles_ctrl_c": True}), 300),
        (waiting(), 5),
        (working(facts=OUTSIDE | {"leaving": True}), 300),
        (idle(facts=OUTSIDE | {"leaving": True}), 300),
        (idle(at=(PLANTED._replace(function="on_exception"),)), 300),
        (waiting(facts=OUTSIDE | {"leaving": True}), 5),
        (idle(at=(), facts=OUTSIDE | {"leaving": True}), 5),
        (working(at=(), facts=OUTSIDE | {"leaving": True}), 30),
    ],
    ids=[
        "idle",
        "working",
        "idle after Ctrl-C",
        "working after Ctrl-C",
        "its own handler of Ctrl-C",
        "in a step's collective",
        "cleaning up",
        "upload at exit",
        "upload in a hook",
        "in a call",
        "destructor",
        "unmeasured",
    ],
)
def test_after_a_signal_to_the_whole_job_work_gets_more_time_and_there_is_no_report(rank, allowed_s):
    job = FakeJob(FakeRank(**vars(rank) | {"facts": {"signal": "SIGTERM"} | rank.facts})).run(allowed_s + 5, 0.5)
    assert allowed_s <= job.ended_at <= allowed_s + 3 and not job.verdicts and not job.actions_of(Notice)
    assert job.actions_of(AnnounceEnd)


def test_a_rank_finishes_its_clean_up_after_the_main_process_has_gone():
    main = idle(facts={"signal": "SIGTERM", "launched_others": True, "exit": Exit(status=1)} | OUTSIDE)
    job = FakeJob(main, idle(facts={"signal": "SIGTERM"} | OUTSIDE)).run(320, tick_s=2)
    assert 300 <= job.ended_at <= 310 and not job.verdicts


def test_a_node_waits_while_the_coordinator_says_that_a_rank_cleans_up():
    job = FakeJob(waiting(facts={"signal": "SIGTERM"}))
    job.extra["cluster"] = Cluster(is_coordinator=False, coordinator_silent_s=0.1, paused=ending.CLEAN_UP)
    assert job.run(60, tick_s=1).ended_at is None
    job.extra["cluster"] = Cluster(is_coordinator=False, coordinator_silent_s=0.1)
    assert job.run(5).ended_at


def test_what_was_started_since_the_signal_is_spared_also_once_the_launcher_has_gone():
    job = FakeJob(working(facts={"signal": "SIGINT"} | OUTSIDE)).run(10)
    job.extra["is_orphaned"] = True
    job.run(10).ranks[0].facts |= {"exit": Exit(status=1)}
    assert job.run(1).actions_of(Terminate)[0].spares_last_s == pytest.approx(21, abs=1)


def test_a_script_that_handles_the_signal_is_watched_again():
    job = FakeJob(working(facts={"signal": "SIGINT"}), hang_timeout=20).run(2)
    job.ranks[0] = working(facts={"trainer_call": 2})
    assert job.run(30).phases[:3] == [Phase.WATCHING, Phase.DRAINING, Phase.WATCHING] and job.verdicts


def test_ranks_do_not_outlive_their_launcher():
    job = FakeJob(FakeRank(), FakeRank()).run(5)
    job.extra["is_orphaned"] = True
    assert job.run(10).ended_at < 12 and not job.verdicts


@pytest.mark.parametrize(
    ("peer", "held_s"),
    [(working(), None), (working(facts=OUTSIDE), 3), (idle(facts=OUTSIDE | {"leaving": True}), 0)],
    ids=["in its call", "in the script's own code", "exiting"],
)
def test_the_main_process_holds_its_exit_while_a_peer_may_need_it(peer, held_s):
    job = FakeJob(idle(facts=OUTSIDE | {"leaving": True}), FakeRank(**vars(peer)))
    job.extra["exit_requests"] = [ExitRequest(100, sets_job_status=True)]
    granted = job.run(300, tick_s=0.5).times_of(GrantExit)
    assert granted == ([] if held_s is None else pytest.approx([held_s + 0.5], abs=0.6))


@pytest.mark.parametrize(
    ("launchers", "ranks", "rescues"),
    [(None, "SIGTERM", 1), (None, "SIGINT", 0), ("SIGINT", "SIGTERM", 0), ("SIGTERM", "SIGINT", 1)],
)
def test_the_launchers_signal_tells_a_preemption_from_ctrl_c(launchers, ranks, rescues):
    job = FakeJob(working(facts={"signal": ranks}), working(facts={"signal": ranks}), rescue=True)
    job.extra["launcher_signal"] = launchers
    assert len(job.run(3).actions_of(Rescue)) == rescues
