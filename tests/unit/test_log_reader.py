"""The log reader, on logs that are written out here."""

import gzip
import io
import random
import re
import sys
import tracemalloc

import pytest
from log_variants import assert_reads_as, read, read_cut_off
from simulation import simulate

from lit_gpuguard import InputError
from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.postmortem import sources
from lit_gpuguard.postmortem.logs import decoding
from lit_gpuguard.report import text
from lit_gpuguard.report.model import Report


def test_any_printed_verdict_reads_back():
    for seed in range(150):
        evidence, _ = simulate(seed, 3 + seed % 9, [None, "stall", "extra", "replace"][seed % 4], "nccl")
        live = diagnose(evidence)
        found = read(text.render(Report(live, evidence))).verdict
        assert (found.cause, found.culprit_ranks, found.advice) == (live.cause, live.culprit_ranks, live.advice), seed
        assert not live.culprit_ranks or found.location[:3] == live.location[:3], seed


@pytest.mark.parametrize(
    ("outcome", "later", "cause", "ranks"),
    [
        ("Ended 8 ranks.", "KeyError: 1", "rank_stalled", [2, 3, 4, 7]),
        ("Nothing was ended.", "KeyError: 1", "rank_exception", [1]),
        ("Nothing was ended.", "RuntimeError: Connection closed by peer", "rank_stalled", [2, 3, 4, 7]),
    ],
)
def test_a_verdict_that_only_warned_yields_to_a_later_error(outcome, later, cause, ranks):
    printed = f"gpuguard: stall. No progress.\n  Cause: rank_stalled. Culprit: ranks 2-4, 7.\n  {outcome}\n"
    assert_reads_as(printed + raised(later), cause, ranks)


def test_text_that_is_no_training_log_is_called_so():
    assert "this is the run's log" in read("eggs\nmilk\n").verdict.advice[0]


def nccl_timeouts(*operations):
    lines = [f"All distributed processes registered. Starting with {len(operations)} processes"]
    work = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType={}, NumelIn=1, Timeout(ms)=600000)"
    return "\n".join(
        lines + [f"[E ProcessGroupNCCL.cpp:1] [Rank {n}] {work.format(op)}" for n, op in enumerate(operations) if op]
    )


def raised(error, rank=1):
    lines = [
        "Traceback (most recent call last):",
        '  File "/home/me/train.py", line 9, in step',
        "    go()",
        *error.splitlines(),
    ]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


# These need a GPU to come about, so they are written out from the libraries' messages.
@pytest.mark.parametrize(
    ("log", "cause", "ranks", "advice"),
    [
        (nccl_timeouts("ALLREDUCE", "BROADCAST", "ALLREDUCE"), "collective_mismatch", [1], "same order"),
        (nccl_timeouts("ALLREDUCE", "ALLREDUCE"), "transport_stalled", [], "doctor"),
        (nccl_timeouts("ALLREDUCE", None, "ALLREDUCE"), "unknown", [], "gpuguard run"),
        (
            raised("torch.distributed.DistBackendError: NCCL error\nDuplicate GPU detected : rank 1"),
            "rank_exception",
            [1],
            "one GPU",
        ),
        (raised("RuntimeError: Ninja is required to load C++ extensions"), "jit_build_failed", [1], "ninja"),
        (
            raised("FileNotFoundError: [Errno 2] No such file or directory: '/c/torch_extensions/x/lock'"),
            "jit_lock",
            [1],
            "clean",
        ),
        (
            raised("RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error."),
            "rank_exception",
            [1],
            "/dev/shm",
        ),
        (
            raised("torch.distributed.DistNetworkError: EADDRINUSE, address already in use", 0),
            "rank_exception",
            [0],
            "MASTER_PORT",
        ),
        (
            "gsplat: No CUDA toolkit found.\n" + raised("AttributeError: 'NoneType' object has no attribute 'f'"),
            "jit_build_failed",
            [],
            "toolkit",
        ),
        (
            "[F glutil.cpp:332] eglInitialize() failed\nAborted (core dumped)",
            "rank_exception",
            [0],
            "context_type=cuda",
        ),
        ("WARNING:root:Lock file exists in build directory: '/c/nvdiffrast_plugin/lock'", "jit_lock", [0], "clean"),
        ("Setting up PyTorch plugin\nKilled\n", "rank_killed", [0], "MAX_JOBS"),
        (
            "MEMBER: 1/3\nMEMBER: 2/3\n"
            + raised("DistStoreError: Timed out after 61 seconds waiting for clients. 2/3 clients joined.", 0),
            "rendezvous_incomplete",
            [2],
            "MASTER_ADDR",
        ),
        ("[rank: 2] Child process with PID 7 terminated with code -9. Forcefully", "rank_killed", [2], "out-of-memory"),
        (
            raised("KeyError: 1").replace("[rank1]: ", "") + "GPU available: True\nEpoch 0: 5%",
            "unknown",
            [],
            "gpuguard run",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 24 else "",
)
def test_known_messages(log, cause, ranks, advice):
    assert advice in assert_reads_as(log, cause, ranks).verdict.advice[0]


DEATH = "[rank: 3] Child process with PID 7 terminated with code {}.\n"
HANDLED = (
    "Starting with 4 processes\nEpoch 0: 1%\n" + raised("OSError: truncated").replace("[rank1]: ", "") + "Epoch 9: 1%\n"
)
WAITED = raised("DistStoreError: Timed out after 61 seconds waiting for clients. {} clients joined.", 0)
SECOND_NODE = "".join(f"GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/8\n" for rank in range(4, 8))


@pytest.mark.parametrize(
    ("log", "cause", "ranks"),
    [
        (HANDLED + raised("KeyError: 1", 3) + DEATH.format(1), "rank_exception", [3]),
        (HANDLED + DEATH.format(-9), "rank_killed", [3]),
        (raised("KeyError: 1") + "[rank1]:[W101 TCPStore.cpp:1] Connection was likely closed", "rank_exception", [1]),
        (raised("ChunkedEncodingError: Connection reset by peer"), "rank_exception", [1]),
        (raised("DistBackendError: store->get('0') got error: failed to recv, got 0 bytes"), "unknown", []),
        (nccl_timeouts("ALLREDUCE", None, None, None) + "\n" + DEATH.format(-6), "unknown", []),
        (SECOND_NODE + "failed (exitcode: -11) local_rank: 1 (pid: 5)", "rank_killed", [5]),
        (SECOND_NODE + WAITED.format("7/8"), "rendezvous_incomplete", []),
        ("MEMBER: 1/3\nMEMBER: 2/3\n" + WAITED.format("2/3"), "rendezvous_incomplete", [2]),
        ("run.sh: line 3: 1234 Killed   python train.py", "rank_killed", [0]),
        ("Starting with 2 processes\nSegmentation fault (core dumped)", "rank_killed", []),
        ("slurmstepd: error: *** JOB 1 ON a CANCELLED AT 10:00 DUE TO TIME LIMIT ***", "unknown", []),
    ],
    ids=range(12),
)
def test_handled_errors_victims_and_other_nodes_are_not_blamed(log, cause, ranks):
    assert_reads_as(log, cause, ranks)


def test_any_interleaving_and_any_size_of_piece_reads_the_same(monkeypatch):
    for seed in range(200):
        rng = random.Random(seed)
        culprit = rng.randrange(4)
        errors = [
            "ValueError: é" if rank == culprit else "RuntimeError: Connection closed by peer" for rank in range(4)
        ]
        streams = [raised(error, rank).splitlines(keepends=True) for rank, error in enumerate(errors)]
        order = rng.sample([rank for rank in range(4) for _ in range(4)], 16)
        monkeypatch.setattr(decoding, "_PIECE_BYTES", rng.randrange(8, 400))
        verdict = read("".join(streams[rank].pop(0) for rank in order)).verdict
        assert (verdict.culprit_ranks, verdict.location.line) == ([culprit], 9), seed


def test_the_quick_way_to_cut_a_log_reads_like_the_plain_one():
    log = "Epoch 0: 5%\r" + raised("RuntimeError: Connection closed by peer", 0) + raised("KeyError: 1")
    reports = dict(read_cut_off(log, 3))
    assert reports == {end: read(log[:end]) for end in range(3, len(log) + 1, 3)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_an_encoding_keeps_its_accents(encoding):
    assert read(raised("ValueError: maillage fermé").encode(encoding)).verdict.summary.endswith("fermé")


@pytest.mark.parametrize("damage", [b"\xe2\x96", b"\x8d\xff", b"caf\xe9", bytes(300)])
def test_a_broken_character_spoils_nothing_else(damage):
    log = "Epoch 0:  5%|▍█| 1/20\n".encode() * 50 + damage + b"\n" + raised("ValueError: fermé").encode()
    assert read(log).verdict.summary.endswith("fermé")


def test_no_shuffle_of_a_logs_words_crashes_the_reader():
    words = re.findall(
        r"\S+\s*",
        raised("ValueError: x") + nccl_timeouts("A", "B") + "\nFatal Python error: Aborted\nProcess Process-1:\n",
    )
    for seed in range(500):
        start = (rng := random.Random(seed)).randrange(len(words))
        assert read("x " + "".join(word for word in (words * 3)[start:] if rng.random() > 0.1)).verdict.summary


@pytest.mark.parametrize(
    "filler", [b"x" * 100, b"Epoch 1: loss=0.1\r", b"Connection closed by peer" + b" " * 2999 + b"\n"], ids=range(3)
)
def test_memory_does_not_grow_with_the_log(filler, monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE_BYTES", 1 << 16)
    log = io.BytesIO(filler * ((3 << 20) // len(filler)) + b"\n" + raised("ValueError: x").encode())
    tracemalloc.start()
    verdict = sources._read_log(log, None).verdict
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert verdict.culprit_ranks == [1] and peak < 2 << 20


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (bytes(5000), "binary"),
        (gzip.compress(bytes(range(256))), "binary"),
        (None, "binary"),
    ],
    ids=["empty", "blank", "zeros", "gzip", "program"],
)
def test_what_is_no_log(tmp_path, content, problem):
    (tmp_path / "run.log").write_bytes(content or b"")
    with pytest.raises(InputError, match=problem):
        sources.explain(str(tmp_path / "run.log") if content is not None else sys.executable)


NCCL2_TIMEOUT = """\
All distributed processes registered. Starting with 3 processes
[rank0]:[E1225 17:29:48.612066145 WorkNCCL.cpp:379] [TC][rank=0][name=0] Operation timed out after 30648 ms
[rank2]:[E1225 17:29:48.628931079 ProcessGroupNCCL.cpp:720] [TC][rank=2][name=0] Aborting process on rank 2 due to \
timeout - timeout watchdog detected operation timeout
[rank: 2] Child process with PID 77 terminated with code -6. Forcefully terminating all other processes
"""


def test_a_timeout_in_the_words_of_new_torch_blames_no_waiter():
    assert "no such error from rank 1" in assert_reads_as(NCCL2_TIMEOUT, "unknown", []).verdict.summary
    # It does not say which call timed out, so three timeouts need not be of one.
    assert_reads_as(
        NCCL2_TIMEOUT + "[rank1]:[E1225 x] [TC][rank=1][name=0] Operation timed out after 9 ms", "unknown", []
    )


def test_the_c_stack_of_python_3_14_does_not_hide_the_crashing_line():
    log = (
        "Fatal Python error: Segmentation fault\n\nCurrent thread 0x00007f01 [python] (most recent call first):\n"
        '  File "/home/me/train.py", line 12 in render\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x42 [0x5b27f7d7147e]\n'
    )
    assert assert_reads_as(log, "rank_killed", [0]).verdict.location.line == 12
