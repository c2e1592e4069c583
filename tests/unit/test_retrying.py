"""When a job is started again."""

import pytest

from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.diagnosis.verdict import Attempt, Cause, Verdict
from lit_gpuguard.recovery.retry import decide

pytestmark = pytest.mark.oldest


def verdict(cause=Cause.RANK_STALLED, line=7, summary=""):
    return Verdict(cause, [1], summary, [], Frame("train.py", line, "step"))


@pytest.mark.parametrize(
    ("incident", "is_retried"),
    [
        *((verdict(Cause(name)), True) for name in ("rank_stalled", "rank_killed", "transport_stalled")),
        (verdict(Cause.NODE_UNREACHABLE), True),
        (verdict(Cause.COLLECTIVE_MISMATCH), False),
        (verdict(Cause.RANK_EXCEPTION, summary="KeyError: 'depth'"), False),
        (verdict(Cause.RANK_EXCEPTION, summary="CUDA error: device-side assert triggered"), False),
        (verdict(Cause.RANK_EXCEPTION, summary="CUDA error: uncorrectable ECC error encountered"), True),
    ],
)
def test_only_what_a_restart_can_cure_is_retried(incident, is_retried):
    assert (decide(incident, 10, Attempt("job", 3)).next_attempt is not None) == is_retried


@pytest.mark.parametrize(
    ("second", "step", "is_retried"),
    [
        (verdict(), 10, False),
        (verdict(), 11, True),
        (verdict(line=8), 10, True),
        (verdict(Cause.RANK_KILLED), 10, True),
    ],
)
def test_the_same_cause_at_the_same_line_needs_progress_between(second, step, is_retried):
    attempt = decide(verdict(), 10, Attempt("job", 3)).next_attempt
    assert (decide(second, step, attempt).next_attempt is not None) == is_retried


def test_the_number_of_restarts_is_kept():
    attempt = decide(verdict(), 10, Attempt("job", 1)).next_attempt
    assert decide(verdict(), 20, attempt) == (None, "giving up: the job has had its 1 restart.")
