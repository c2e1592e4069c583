"""When a job is started again."""

import pytest

from lit_gpuguard.diagnosis import deaths, failures
from lit_gpuguard.diagnosis.evidence import Frame, Rank
from lit_gpuguard.diagnosis.verdict import Attempt, Cause, Verdict
from lit_gpuguard.recovery.retry import Standing, decide

pytestmark = pytest.mark.oldest
NCCL = "NCCL error in: NCCLUtils.cpp:77, {} (run with NCCL_DEBUG=INFO for details), NCCL version 2.26.2\n{}"


def verdict(cause=Cause.RANK_STALLED, line=7):
    return Verdict(cause, [1], "", [], Frame("train.py", line, "step"))


def is_restarted(incident, standing=None, attempt=None):
    return decide(incident, standing or Standing("a", 10), attempt or Attempt("job", 3)).next_attempt is not None


@pytest.mark.parametrize("cause", ["rank_stalled", "rank_killed", "transport_stalled", "node_unreachable"])
def test_a_fault_of_the_machine_is_retried_and_a_deadlock_is_not(cause):
    assert is_restarted(verdict(Cause(cause))) and not is_restarted(verdict(Cause.COLLECTIVE_MISMATCH))


@pytest.mark.parametrize(
    ("kind", "message", "is_retried"),
    [
        ("KeyError", "'depth'", False),
        ("RuntimeError", "CUDA error: device-side assert triggered", False),
        ("RuntimeError", "CUDA error: no kernel image is available for execution on the device", False),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", False),
        ("DistBackendError", NCCL.format("invalid usage", "ncclInvalidUsage: This usually reflects"), False),
        ("RuntimeError", "CUDA error: uncorrectable ECC error encountered", True),
        ("DistBackendError", NCCL.format("unhandled system error", "ncclSystemError: System call failed."), True),
        ("DistBackendError", NCCL.format("unhandled cuda error", "ncclUnhandledCudaError:\nGPU is lost"), True),
        ("RuntimeError", "CUDA driver error: unknown error", True),
        ("RuntimeError", "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", True),
        ("RuntimeError", "Triton Error [CUDA]: unspecified launch failure", True),
        ("RuntimeError", "Cuda error: 719[cudaStreamSynchronize(stream);]", True),
        ("OSError", "[Errno 107] Transport endpoint is not connected: '/data/1.png'", True),
        ("TimeoutError", "The read operation timed out", True),
        ("gaierror", "[Errno -3] Temporary failure in name resolution", True),
    ],
)
def test_an_exception_is_retried_if_it_comes_from_the_machine(kind, message, is_retried):
    failure = failures.describe(kind, message, (Frame("train.py", 7, "step"),), trainer_call=1, uncaught=True)
    assert is_restarted(deaths.explain_exception([Rank(1, failure=failure)])) == is_retried


@pytest.mark.parametrize(
    ("second", "standing", "is_retried"),
    [
        (verdict(), Standing("a", 10), False),
        (verdict(), Standing("a", 11), True),
        (verdict(), Standing("b", 10), True),
        (verdict(line=8), Standing("a", 10), True),
        (verdict(Cause.RANK_KILLED), Standing("a", 10), True),
    ],
)
def test_the_same_cause_at_the_same_line_of_one_fit_needs_progress_between(second, standing, is_retried):
    attempt = decide(verdict(), Standing("a", 10), Attempt("job", 3)).next_attempt
    assert is_restarted(second, standing, attempt) == is_retried


@pytest.mark.parametrize(
    ("step", "checkpoint", "is_retried"), [(27, "", True), (32, "b", True), (32, "a", False), (32, "", False)]
)
def test_a_loop_that_resumes_by_itself_counts_its_steps_from_each_start(step, checkpoint, is_retried):
    attempt = decide(verdict(), Standing(None, 32, "a", "own"), Attempt("job", 3, resume_args="")).next_attempt
    assert is_restarted(verdict(), Standing(None, step, checkpoint, "own"), attempt) == is_retried


def test_the_number_of_restarts_is_kept():
    attempt = decide(verdict(), Standing("a", 10), Attempt("job", 1)).next_attempt
    assert decide(verdict(), Standing("a", 20), attempt) == (None, "giving up: the job has had its 1 restart.")


@pytest.mark.parametrize(
    ("resume_args", "checkpoint", "is_retried"),
    [(None, "a.ckpt", False), ("", "", True), ("--from {checkpoint}", "", False), ("--from {checkpoint}", "a", True)],
)
def test_a_job_that_the_guard_cannot_restore_needs_arguments(resume_args, checkpoint, is_retried):
    standing = Standing(step=10, checkpoint=checkpoint, obstacle="it is sharded")
    assert is_restarted(verdict(), standing, Attempt("job", 3, resume_args=resume_args)) == is_retried
