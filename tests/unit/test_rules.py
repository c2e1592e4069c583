"""The diagnosis and the policy, on evidence alone."""

import cProfile
import dataclasses
import pstats

import pytest
from simulation import PLANTED, WAITING, simulate

from lit_gpuguard.diagnosis import recorder
from lit_gpuguard.diagnosis.departures import has_certainly_failed
from lit_gpuguard.diagnosis.evidence import Collective, Evidence, Exit, Failure, Frame, Group, Loop, Rank, Thread
from lit_gpuguard.diagnosis.proofs import prove_deadlock
from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.diagnosis.stacks import user_frame
from lit_gpuguard.diagnosis.wait_graph import WaitGraph
from lit_gpuguard.report import text
from lit_gpuguard.report.model import Report
from lit_gpuguard.settings import OFF, Settings
from lit_gpuguard.supervisor.limits import find_expired

pytestmark = pytest.mark.oldest
ITEM = Frame("/home/me/train.py", 30, "training_step", "print(loss.item())")
BACKENDS = ["gloo", "nccl"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", ["stall", "extra", "replace"])
def test_the_planted_rank_is_found_and_no_other(backend, fault):
    for seed in range(200):
        evidence, culprit = simulate(seed, 3 + seed % 9, fault, backend)
        if any(rank.waiting_s for rank in evidence.ranks):
            verdict = diagnose(evidence)
            assert verdict.culprit_ranks == [culprit], (seed, verdict)
            assert verdict.location == PLANTED, (seed, verdict)
            assert bool(prove_deadlock(WaitGraph(evidence))) == (fault != "stall"), seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_nothing_planted_nothing_is_proved_and_nobody_is_blamed(backend):
    for seed in range(200):
        evidence, _ = simulate(seed, 3 + seed % 9, None, backend)
        assert prove_deadlock(WaitGraph(evidence)) is None, seed
        assert diagnose(evidence).culprit_ranks == [], seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_missing_history_never_moves_the_blame(backend):
    for seed in range(200):
        evidence, culprit = simulate(seed, 5 + seed % 7, "stall", backend)
        bystander = evidence.ranks[(culprit + 1) % len(evidence.ranks)]
        bystander.collectives, bystander.issued = [], {}
        assert prove_deadlock(WaitGraph(evidence)) is None, seed
        assert set(diagnose(evidence).culprit_ranks) <= {culprit}, seed


def rank(number, *calls, at=WAITING, **facts):
    """Calls are (operation, bytes); the last is unfinished unless the rank stands elsewhere."""
    last = len(calls) - (at != PLANTED)
    history = [Collective("0", n + 1, op, n < last, size, frames=(WAITING, ITEM)) for n, (op, size) in enumerate(calls)]
    usual = {"trainer_call": 1, "collectives": history, "issued": {"0": len(calls)}, "stalled_s": 5.0}
    return Rank(100 + number, [Thread("main", (at,), main=True)], rank=number, **usual | facts)


def job(*ranks, backend="nccl", **facts):
    return Evidence(list(ranks), {"0": Group(tuple(range(len(ranks))), backend, 1800.0)}, **facts)


SCALAR, GRADIENTS, BARRIER = ("all_reduce", 4), ("all_reduce", 4000), ("barrier", None)


@pytest.mark.parametrize(
    ("backend", "one", "others", "is_proved"),
    [
        ("nccl", BARRIER, SCALAR, False),
        ("gloo", BARRIER, SCALAR, True),
        ("nccl", BARRIER, GRADIENTS, True),
        ("nccl", SCALAR, GRADIENTS, True),
        ("nccl", ("all_to_all", None), ("all_to_all", None), False),
        ("nccl", ("unknown", None), GRADIENTS, False),
    ],
)
def test_which_calls_can_complete_one_another(backend, one, others, is_proved):
    evidence = job(rank(0, one, at=ITEM), rank(1, others, at=ITEM), rank(2, others, at=ITEM), backend=backend)
    assert bool(prove_deadlock(WaitGraph(evidence))) == is_proved
    verdict = diagnose(evidence)
    assert (verdict.cause, verdict.culprit_ranks) == (
        ("collective_mismatch", [0]) if is_proved else ("transport_stalled", [])
    )


def test_a_stalled_transport_points_to_the_probe():
    assert "nccl='auto'" in diagnose(job(rank(0, GRADIENTS), rank(1, GRADIENTS))).advice[0]


def issued_in_orders(backend, *orders):
    """Each rank has one unfinished call in each group, issued in its order."""
    calls = {
        name: Collective(name, 5, "all_reduce", size_bytes=4, frames=(WAITING, ITEM._replace(line=line)))
        for line, name in enumerate("ab", 1)
    }
    ranks = [
        rank(number, at=ITEM, collectives=[calls[name] for name in order], issued={"a": 5, "b": 5})
        for number, order in enumerate(orders)
    ]
    return Evidence(ranks, dict.fromkeys("ab", Group(tuple(range(len(orders))), backend, 1800.0)))


@pytest.mark.parametrize(
    ("backend", "orders", "cause", "culprits"),
    [
        ("nccl", ["ab", "ba", "ab"], "collective_mismatch", [1]),
        ("nccl", ["ba", "ab", "ab", "ab"], "collective_mismatch", [0]),
        ("nccl", ["ab", "ba"], "collective_mismatch", []),
        ("nccl", ["ab", "ab", "ab"], "transport_stalled", []),
        ("gloo", ["ab", "ba", "ab"], "transport_stalled", []),
    ],
)
def test_groups_in_another_order_explain_a_timeout_and_prove_nothing(backend, orders, cause, culprits):
    evidence = issued_in_orders(backend, *orders)
    verdict = diagnose(evidence)
    assert prove_deadlock(WaitGraph(evidence)) is None
    assert (verdict.cause, verdict.culprit_ranks) == (cause, culprits)
    assert not culprits or verdict.location.line == 2


def waiting_for(seconds, **culprit):
    waiter = rank(0, SCALAR, GRADIENTS, stalled_s=seconds, waiting_s=seconds)
    return job(waiter, rank(1, SCALAR, at=PLANTED, **{"stalled_s": seconds} | culprit))


def in_flight(seconds, *calls):
    return job(*(rank(number, *calls, stalled_s=seconds, waiting_s=seconds) for number in range(2)))


def all_outside(seconds, idle_s):
    return job(
        rank(0, at=PLANTED, stalled_s=seconds, idle_s=seconds), rank(1, at=PLANTED, stalled_s=seconds, idle_s=idle_s)
    )


def joining(seconds, idle_s):
    return job(
        rank(0, joined=False, stalled_s=seconds, waiting_s=seconds),
        rank(1, trainer_call=0, joined=False, idle_s=idle_s),
    )


@pytest.mark.parametrize(
    ("survives", "ends", "limits"),
    [
        (waiting_for(299, idle_s=299), waiting_for(300, idle_s=300), Settings()),
        (waiting_for(1789, idle_s=0), waiting_for(1790, idle_s=0), Settings()),
        (in_flight(119, SCALAR), in_flight(120, SCALAR), Settings()),
        (in_flight(1789, SCALAR, SCALAR), in_flight(1790, SCALAR, SCALAR), Settings()),
        (all_outside(99999, idle_s=0), all_outside(1800, idle_s=1800), Settings()),
        (joining(1700, idle_s=0), joining(300, idle_s=300), Settings()),
        (joining(9, idle_s=9), joining(10, idle_s=0), Settings(hang_timeout=1, barrier_timeout=1, startup_timeout=10)),
        (waiting_for(60, stalled_s=1), waiting_for(10), Settings(hang_timeout=10)),
        (all_outside(60, idle_s=60), waiting_for(10, stalled_s=1), Settings(barrier_timeout=10)),
        (waiting_for(599, idle_s=599), waiting_for(600), Settings(barrier_timeout=600)),
    ],
)
def test_each_limit_has_its_edge(survives, ends, limits):
    assert find_expired(survives, WaitGraph(survives), limits) is None
    assert find_expired(ends, WaitGraph(ends), limits)


def test_the_rendezvous_follows_the_groups_own_timeout_and_nccls_connecting_is_a_first_collective():
    patient = dataclasses.replace(joining(5000, idle_s=0), rendezvous=Group((0, 1), "nccl", 7200.0))
    assert find_expired(patient, WaitGraph(patient), Settings()) is None
    for seconds, has_expired in ((119, False), (120, True)):
        ranks = [rank(number, joined=False, stalled_s=seconds, waiting_s=seconds) for number in range(2)]
        connecting = job(*ranks, rendezvous=patient.rendezvous)
        assert bool(find_expired(connecting, WaitGraph(connecting), Settings())) == has_expired
        assert diagnose(connecting).cause == "transport_stalled"


def test_a_clean_exit_with_an_unknown_history_proves_nothing():
    evidence = job(rank(0, SCALAR), rank(1, exit=Exit(status=0), in_trainer_call=False, issued={}))
    assert prove_deadlock(WaitGraph(evidence)) is None
    evidence.ranks[1].issued = {"0": 0}
    assert prove_deadlock(WaitGraph(evidence))


def test_each_backend_of_a_mixed_group_has_its_own_numbers_and_a_remade_group_starts_empty():
    def entry(backend, seq, record):
        name = f"{backend}:all_reduce"
        return {"process_group": ("0", ""), "profiling_name": name, "collective_seq_id": seq, "record_id": record}

    mixed = {"0": Group((0, 1), "nccl"), "0/gloo": Group((0, 1))}
    calls, issued = recorder.read([entry("gloo", 1, 0), entry("gloo", 2, 1), entry("nccl", 1, 0)], mixed, {}, 0, 1)
    assert issued == {"0": 1, "0/gloo": 2} and len(calls) == 3
    assert recorder.read([entry("gloo", 1, 0)], {"0": Group((0, 1))}, {"0": 0}, 0, 1) == ([], {"0": 0})


def test_without_numbers_different_calls_prove_nothing_while_a_member_can_still_come():
    def unnumbered(number, op):
        return rank(number, collectives=[Collective("0", 0, op, frames=(WAITING,))], idle_s=5.0)

    evidence = job(unnumbered(0, "gather"), unnumbered(1, "barrier"), rank(2, at=PLANTED), backend="gloo")
    assert prove_deadlock(WaitGraph(evidence)) is None and diagnose(evidence).culprit_ranks == [2]
    evidence.ranks[2] = unnumbered(2, "barrier")
    assert prove_deadlock(WaitGraph(evidence)) and diagnose(evidence).culprit_ranks == [0]


def test_with_no_history_a_rank_in_backward_is_blamed_only_for_want_of_another():
    backward = Frame("/lib/python3.9/site-packages/torch/autograd/__init__.py", 200, "backward")
    waiter = rank(2, at=backward, collectives=[Collective("0", 0, "backward", frames=(backward,))], idle_s=2.0)
    assert diagnose(job(rank(0, at=PLANTED), rank(1, at=backward), waiter, backend="gloo")).culprit_ranks == [0]
    assert diagnose(job(rank(0, at=backward), rank(1, at=backward), waiter, backend="gloo")).culprit_ranks == [0, 1]
    holds_gil = rank(1, at=PLANTED)
    holds_gil.issued = {}
    assert diagnose(job(rank(0, at=backward), holds_gil, waiter, backend="gloo")).culprit_ranks == [1]


def test_off_means_no_limit():
    for evidence in (
        waiting_for(9999, idle_s=9999),
        in_flight(9999, SCALAR),
        all_outside(9999, 9999),
        joining(9999, 9999),
    ):
        assert find_expired(evidence, WaitGraph(evidence), Settings(OFF, OFF, OFF)) is None


@pytest.mark.parametrize(
    ("facts", "has_failed"),
    [
        ({"exit": Exit(status=1)}, True),
        ({"exit": Exit(status=0)}, False),
        ({"exit": Exit(status=1), "in_trainer_call": False}, False),
        ({"failure": Failure("ValueError", "", trainer_call=1), "in_trainer_call": False}, False),
        ({"failure": Failure("ValueError", "", trainer_call=1, uncaught=True), "in_trainer_call": False}, True),
        ({"failure": Failure("ValueError", "", trainer_call=0, uncaught=True), "in_trainer_call": False}, False),
    ],
)
def test_only_failures_of_a_trainer_call_are_certain(facts, has_failed):
    assert has_certainly_failed(job(rank(0), rank(1, **facts))) == has_failed


def test_epochs_of_different_lengths_do_not_take_the_blame_for_a_later_mismatch():
    def loops(first):
        return [Loop("train", 0, first), Loop("train", 1, 3, ended=False)]

    evidence = job(
        rank(0, SCALAR, loops=loops(8)), rank(1, GRADIENTS, loops=loops(5)), rank(2, GRADIENTS, loops=loops(8))
    )
    assert (diagnose(evidence).cause, diagnose(evidence).culprit_ranks) == ("collective_mismatch", [0])


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/me/torch/train.py", True),
        ("/home/me/lit_gpuguard/train.py", True),
        ("/tmp/ipykernel_1/2.py", True),
        ("/env/lib/python3.11/site-packages/trimesh/base.py", False),
        ("/usr/lib/python3.9/threading.py", False),
        ("/src/pytorch/torch/nn/modules/module.py", False),
    ],
)
def test_whose_line_it_is(file, is_users):
    assert (user_frame((Frame(file, 1, "f"), ITEM)) != ITEM) == is_users


def test_512_ranks_fit_one_screen():
    evidence, _ = simulate(1, 512, "extra", "nccl")
    evidence.ranks = [dataclasses.replace(entry, step=entry.rank % 7) for entry in evidence.ranks]
    assert len(text.render(Report(diagnose(evidence), evidence)).splitlines()) <= 40


def work_per_rank(seed, size, fault):
    """Function calls, which unlike seconds do not depend on the machine."""
    evidence, culprit = simulate(seed, size, fault, "nccl")
    with cProfile.Profile() as profile:
        verdict = diagnose(evidence)
    assert verdict.culprit_ranks == [culprit]
    return pstats.Stats(profile).total_calls / size


@pytest.mark.parametrize("fault", ["stall", "extra", "replace"])
def test_the_work_per_rank_does_not_grow_with_the_job(fault):
    small = max(work_per_rank(seed, 16, fault) for seed in range(24))
    large = max(work_per_rank(seed, 512, fault) for seed in range(6))
    assert large < 2 * small
