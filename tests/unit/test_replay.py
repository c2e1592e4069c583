"""The verdicts on evidence that real NCCL jobs left, on each torch. It takes no GPU, and no time."""

import copy
import random

import pytest
import recorded
from nccl_cases import FAULTS, WATCHED_WHILE_HEALTHY

from lit_gpuguard.diagnosis.departures import has_certainly_failed
from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.diagnosis.proofs import prove_deadlock
from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.diagnosis.wait_graph import WaitGraph
from lit_gpuguard.settings import Settings
from lit_gpuguard.supervisor.limits import find_expired

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_verdict(name):
    case, reports = FAULTS[name], recorded.load(name)
    assert reports
    for torch, report in reports.items():
        verdict = diagnose(report.evidence)
        assert (verdict.cause, verdict.culprit_ranks) == (case.cause, case.culprits), torch
        assert case.line is None or verdict.location.code.endswith(f"# <{case.line}>"), torch
        if case.cause != "rank_exited" and not has_certainly_failed(report.evidence):  # its peers wait in vain
            assert bool(prove_deadlock(WaitGraph(report.evidence))) == case.is_deadlock, torch


@pytest.mark.parametrize("name", FAULTS)
def test_the_guards_own_frames_in_a_call_change_no_verdict(name):
    """A step in which one rank has a task due runs under more of them."""
    own, rng = Frame("/site-packages/lit_gpuguard/frameworks/trainer/patches.py", 161, "<lambda>"), random.Random(0)
    for torch, report in recorded.load(name).items():
        before, evidence = diagnose(report.evidence), copy.deepcopy(report.evidence)
        for rank in evidence.ranks:
            rank.collectives = [
                call._replace(frames=(*call.frames[:4], own, *call.frames[4:]))
                if call.frames[4:] and rng.random() < 0.3
                else call
                for call in rank.collectives
            ]
        after = diagnose(evidence)
        assert (after.culprit_ranks, after.location) == (before.culprit_ranks, before.location), torch


@pytest.mark.parametrize("name", WATCHED_WHILE_HEALTHY)
def test_a_healthy_standstill_is_no_deadlock(name):
    reports = recorded.load(name)
    assert reports
    for torch, report in reports.items():
        waits = WaitGraph(report.evidence)
        assert waits.held_by and prove_deadlock(waits) is None, torch
        assert find_expired(report.evidence, waits, Settings()) is None, torch
