"""Each kind of failure that a log can show, with its cause, its ranks and the words that lead to the fix."""

import itertools
import random

import pytest
from log_samples import (
    FINISHED,
    FIT,
    LIBRARIES,
    LOST_PEER,
    OWN_LINE,
    bar,
    cancelled,
    dump_signal,
    in_c10d,
    joining,
    lightning_ends,
    nccl_error,
    nccl_warning,
    prefixed,
    started,
    timeout,
    torchrun_ends,
    traceback,
    watchdog,
)
from log_variants import assert_reads_as, read

from lit_gpuguard.postmortem.logs import lines
from lit_gpuguard.report import schema, text

FINALIZER = traceback("OSError: [Errno 39] Directory not empty", frames=[("/lib/util.py", 3, "_run_finalizers")])
FEEDER = [("/env/lib/python3.11/multiprocessing/queues.py", 240, "_feed")]
HANDLED = traceback("OSError: image is truncated", frames=[("/work/data.py", 8, "__getitem__")])
NOT_ITS_CHILD = (
    '  File "/lib/process.py", line 160, in is_alive\n    go()\nAssertionError: can only test a child process\n'
)
NINJA = traceback("subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.")
THEN = "\nThe above exception was the direct cause of the following exception:\n\n"
CUT_OFF = traceback("")
HUGE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 70123.45 GiB."
DEEPSPEED = (
    "[2026-01-01 09:00:00,1] [ERROR] [launch.py:1:sigkill_handler] [{}'--local_rank=3'] exits with return code = {}"
)
IN_TORCHRUN = [("/env/bin/torchrun", 8, "<module>"), (f"{LIBRARIES}/torch/distributed/run.py", 9, "main")]
IN_DEEPSPEED = [(f"{LIBRARIES}/deepspeed/launcher/launch.py", 9, "<module>")]
TORCHRUN_GOT = "W0101 torch/distributed/elastic/api.py:1] Received {} death signal, shutting down workers\n"

CAUSE_BEFORE_EFFECT = {
    "a final Killed": (
        started(2) + traceback("KeyError: 3", 1) + lightning_ends(1, 1),
        "rank_exception",
        [1],
        "KeyError",
    ),
    "Killed after a timeout": (started(2) + timeout(1) + lightning_ends(1, -6), "unknown", [], "what rank 0 did"),
    "timeouts after an error": (
        started(3) + traceback("KeyError: 3", 2) + timeout(0) + timeout(1),
        "rank_exception",
        [2],
        "KeyError",
    ),
    "a victim's traceback first": (traceback(LOST_PEER, 0) + torchrun_ends(1, -9), "rank_killed", [1], "host memory"),
    "a finalizer, then the end": (started(2) + FINALIZER + FINISHED, "unknown", [], "no error ended"),
    "a finalizer, then a kill": (started(2) + FINALIZER + lightning_ends(1, -9), "rank_killed", [1], "host memory"),
    "scrambled finalizers": (started(2) + NOT_ITS_CHILD * 2, "unknown", [], "did not end it"),
    "handled, then a time limit": (
        started(2) + HANDLED + bar(3) + cancelled("DUE TO TIME LIMIT "),
        "unknown",
        [],
        "more time",
    ),
    "errors after the time limit": (
        started(2) + cancelled("DUE TO TIME LIMIT ") + traceback("EOFError", 1),
        "unknown",
        [],
        "more time",
    ),
    "a requeued job's next run": (
        started(2) + cancelled("DUE TO PREEMPTION ") + started(2) + traceback("KeyError: 3", 1),
        "rank_exception",
        [1],
        "Before that: The scheduler preempted",
    ),
    "a cut-off traceback after a build": (NINJA + THEN + CUT_OFF, "jit_build_failed", [0], "prebuild"),
    "a cut-off traceback after a feeder's": (
        traceback("OSError: Too many open files", frames=FEEDER) + CUT_OFF,
        "rank_exception",
        [0],
        "ulimit -n",
    ),
    "a cut-off traceback after an unknown error of a feeder's": (
        started(2) + traceback("TypeError: cannot pickle a lock", frames=FEEDER) + CUT_OFF,
        "rank_exception",
        [],
        "cannot pickle",
    ),
    "a cut-off traceback before a kill": (traceback("", 0) + torchrun_ends(1, -9), "rank_killed", [1], "host memory"),
    "torchrun's own traceback, cut off": (
        torchrun_ends(1, 1) + traceback("", frames=IN_TORCHRUN),
        "rank_exited",
        [1],
        "no traceback of that rank",
    ),
    "DeepSpeed's own traceback": (
        traceback("subprocess.CalledProcessError: Command 'fit' died with <Signals.SIGKILL: 9>.", frames=IN_DEEPSPEED),
        "rank_killed",
        [],
        "host memory",
    ),
    "a store whose host has gone": (
        traceback("RuntimeError: Broken pipe", 1, in_c10d("barrier")) + traceback("KeyError: 3", 0),
        "rank_exception",
        [0],
        "KeyError",
    ),
    "the builder, not who missed its library": (
        traceback("ImportError: /c/torch_extensions/k/k.so: cannot open shared object file", 0)
        + "nvcc fatal : Unsupported gpu architecture 'compute_120'\n"
        + traceback("RuntimeError: Error building extension 'k'", 1),
        "jit_build_failed",
        [1],
        "newer CUDA toolkit",
    ),
    "a lock that nobody gets": (started(2) + "Using /c as PyTorch extensions root...\n" * 2, "jit_lock", [], "clean"),
    "a lock that one gets": (
        started(2) + "Using /c as PyTorch extensions root...\nLoading extension module k...\n",
        "unknown",
        [],
        "training",
    ),
}
TIMEOUTS = {
    "no world size": (timeout(0) + timeout(1) + timeout(2, "BROADCAST"), "collective_mismatch", [2], "same order"),
    "no numbers": (
        timeout(0, seq=0) + timeout(1, "ALLGATHER", 0) + timeout(2, seq=0),
        "collective_mismatch",
        [1],
        "same order",
    ),
    "no numbers, one call": (timeout(0, seq=0) + timeout(1, seq=0), "unknown", [], "symptom"),
    "other sizes": (timeout(0) + timeout(1, elements=5) + timeout(2), "collective_mismatch", [1], "[5]"),
    "a mismatch and a silent rank": (
        started(4) + timeout(0) + timeout(1, "BROADCAST") + timeout(3),
        "collective_mismatch",
        [1],
        "same order",
    ),
    "the first call": (timeout(0, seq=1) + timeout(1, seq=1), "transport_stalled", [], "NCCL_P2P_DISABLE"),
    "an excerpt of a late call": (timeout(0) + timeout(1), "unknown", [], "symptom"),
    "a silent rank": (started(3) + timeout(0) + timeout(2), "unknown", [], "what rank 1 did"),
    "a rank that is behind": (
        timeout(0) + timeout(2) + dump_signal(1, " rank 0", 299, 299),
        "rank_stalled",
        [1],
        "what rank 1 did",
    ),
    "a timeout known by hearsay": (dump_signal(1, " rank 2", 300, 299), "unknown", [], "Ranks 1-2 lost"),
    "a timeout in another group": (
        dump_signal(1, "this local rank", 9, 9) + dump_signal(0, " rank 1", 9, 9),
        "unknown",
        [],
        "what rank 0 did",
    ),
    "only the watchdog's last words": (
        timeout(0) + watchdog(2, "To avoid data inconsistency, we are taking it down."),
        "unknown",
        [],
        "from rank 1:",
    ),
    "an unknown error before a timeout": ("ERROR: no licence\n" + timeout(1), "unknown", [], "| ERROR: no licence"),
    "an unknown warning before a lost peer": (
        nccl_warning("The proxy is odd") + nccl_warning("Connection closed by remote peer n2"),
        "unknown",
        [],
        "The proxy is odd",
    ),
    "ranks of a subgroup": (timeout(1).replace("[rank1]", "[rank5]"), "unknown", [], "Rank 5 lost"),
    "the stack of the call": (
        timeout(0)
        + timeout(1)
        + timeout(2, "BROADCAST")
        + watchdog(2, "Stack trace of the failed collective: ")
        + f"#0 broadcast from {LIBRARIES}/torch/distributed/distributed_c10d.py:9\n#1 share from /work/fit.py:12\n",
        "collective_mismatch",
        [2],
        "/work/fit.py:12 in share",
    ),
}
MACHINE = {
    "ECC": (
        traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", 3),
        "rank_exception",
        [3],
        "hardware",
    ),
    "ECC after a vaguer error": (
        traceback("RuntimeError: cuDNN error", 0)
        + watchdog(1, "thread terminated with exception: CUDA error: uncorrectable NVLink error"),
        "rank_exception",
        [1],
        "hardware",
    ),
    "Xid": (
        "NVRM: Xid (PCI:0000:01:00): 48, pid=9\n" + traceback("RuntimeError: CUDA error: an illegal memory access", 1),
        "rank_exception",
        [1],
        "A GPU has failed",
    ),
    "an Xid of the program's": (
        "NVRM: Xid (PCI:0000:01:00): 31, pid=9\n" + traceback("RuntimeError: CUDA error: an illegal memory access", 1),
        "rank_exception",
        [1],
        "DeviceGuard",
    ),
    "a lost GPU": (
        started(2) + "Unable to determine the device handle for GPU1: GPU is lost.\n" + timeout(0),
        "rank_exception",
        [],
        "hardware",
    ),
    "InfiniBand": (
        nccl_error("NET/IB : Got completion from peer 10.0.0.2<1> with status=12") + torchrun_ends(1, 1),
        "transport_stalled",
        [],
        "ibstat",
    ),
    "memlock": (
        nccl_error("Call to ibv_reg_mr failed with error Cannot allocate memory"),
        "rank_exception",
        [1],
        "ulimit -l",
    ),
    "GPUDirect": (
        nccl_error("Call to ibv_reg_mr_iova2 failed with error Bad address"),
        "rank_exception",
        [1],
        "peermem",
    ),
    "the wrong interface": (
        nccl_error("socketStartConnect: Connect to 172.17.0.1<1> failed"),
        "transport_stalled",
        [],
        "NCCL_SOCKET_IFNAME",
    ),
    "an unknown last error": (nccl_error("The topology is odd"), "rank_exception", [1], "| The topology is odd"),
    "NCCL's warnings after its error": (
        nccl_error("")
        + nccl_warning("Cuda failure 'out of memory'")
        + nccl_warning("Connection closed by remote peer n2"),
        "rank_exception",
        [1],
        "GPU memory",
    ),
    "a full disk": (
        started(2) + traceback("OSError: [Errno 28] No space left on device", frames=FEEDER) + timeout(1),
        "rank_exception",
        [],
        "Free disk space",
    ),
    "file limits": (traceback("RuntimeError: received 0 items of ancdata", 1), "rank_exception", [1], "ulimit -n"),
    "two gradients": (
        traceback("RuntimeError: Expected to mark a variable ready only once.", 1),
        "rank_exception",
        [1],
        "use_reentrant=False",
    ),
    "a garbage size": (
        traceback(HUGE, 1, in_c10d("all_gather_object")),
        "collective_mismatch",
        [],
        "not a memory shortage",
    ),
    "an absurd size of the user's": (traceback(HUGE, 1), "rank_exception", [1], "not a memory shortage"),
}
ENDINGS = {
    "DeepSpeed": (DEEPSPEED.format("", -9), "rank_killed", [], "host memory"),
    "DeepSpeed's long command": (DEEPSPEED.format("'--flag', " * 300, -7), "rank_killed", [], "/dev/shm"),
    "SIGHUP": (TORCHRUN_GOT.format(1), "rank_killed", [], "tmux"),
    "SIGTERM": (TORCHRUN_GOT.format("Signals.SIGTERM"), "unknown", [], "Find the sender"),
    "Lightning's SIGTERM": (started(2) + "[rank: 0] Received SIGTERM: 15\n", "unknown", [], "Find the sender"),
    "scancel": (started(2) + cancelled(), "unknown", [], "sacct"),
    "a failed node": (started(2) + cancelled("DUE TO NODE FAILURE "), "node_unreachable", [], "--exclude"),
    "SLURM's memory limit": (
        "slurmstepd: error: Detected 1 oom_kill event\nsrun: error: n1: task 2: Out Of Memory\n",
        "rank_killed",
        [2],
        "out-of-memory killer",
    ),
    "Ray's memory limit": (
        "(raylet) 2 Workers killed due to memory pressure (OOM)\n",
        "rank_killed",
        [],
        "host memory",
    ),
    "Ray's lost worker": (
        "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n",
        "rank_killed",
        [],
        "that worker's own log",
    ),
    "no store at the start": (
        "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection has failed.\n",
        "rendezvous_incomplete",
        [],
        "--rdzv-endpoint",
    ),
    "no store in training": (
        started(2) + "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection has failed.\n",
        "unknown",
        [],
        "symptom",
    ),
    "mpirun's first exit": ("  Process name: [[700,1],3]\n  Exit code:    2\n", "rank_exited", [3], "status 2"),
    "mpirun with a hidden pid": (
        "mpirun noticed that process rank 2 with PID *** on node *** exited on signal 11.\n",
        "rank_killed",
        [2],
        "SIGSEGV",
    ),
    "many tasks, then one": (
        "srun: error: n1: tasks 0-3: Exited with exit code 1\nsrun: error: n2: task 4: Exited with exit code 1\n",
        "rank_exited",
        [],
        "status 1",
    ),
    "a command that SLURM cannot find": (
        "slurmstepd: error: execve(): fit: No such file or directory\n",
        "rank_exception",
        [0],
        "compute nodes",
    ),
    "no launcher": (
        traceback("ValueError: Error using env:// rendezvous: environment variable RANK expected"),
        "rank_exception",
        [],
        "torchrun --nproc-per-node",
    ),
    "two first nodes, then a cut-off traceback": (
        joining([0, 1, 0, 1], 4) + CUT_OFF,
        "rendezvous_incomplete",
        [2, 3],
        "--ntasks-per-node",
    ),
    "a crash on Windows": (torchrun_ends(1, 0xC0000005), "rank_killed", [1], "PYTHONFAULTHANDLER"),
    "the launcher's option": (
        "fit.py: error: unrecognized arguments: --local-rank=1\n" + torchrun_ends(1, 2),
        "rank_exception",
        [1],
        "sets LOCAL_RANK",
    ),
    "a lost heartbeat": (
        "WARNING: The node failed to send a keep-alive heartbeat to it due to a RendezvousConnectionError.\n",
        "unknown",
        [],
        "symptom",
    ),
    "a stuck watchdog with no rank": ("The watchdog got stuck for 480 seconds\n", "unknown", [], "symptom"),
    "an unknown line of torch's": ("[E1225 09:00:00 Store.cpp:1] It is odd\n", "unknown", [], "| [E1225"),
    "two first nodes": (joining([0, 1, 0, 1], 4), "rendezvous_incomplete", [2, 3], "--ntasks-per-node"),
    "two handlers of a logger": (
        joining([0, 1], 4) + prefixed("INFO: ", joining([0, 1], 4)),
        "rendezvous_incomplete",
        [],
        "no MEMBER line",
    ),
    "a wait at the store": (
        "Waiting in store based barrier for rank: 0 (world_size=2, worker_count=1, timeout=0:30:00)\n",
        "rendezvous_incomplete",
        [],
        "MASTER_ADDR",
    ),
    "an unknown error": (started(2) + "ERROR: the licence server refused\n", "unknown", [], "| ERROR: the licence"),
    "an unknown error at the end": (
        started(2) + FINISHED + "free(): invalid pointer\n",
        "unknown",
        [],
        "| free(): invalid",
    ),
}
KINDS = CAUSE_BEFORE_EFFECT | TIMEOUTS | MACHINE | ENDINGS


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_log(kind):
    log, cause, ranks, words = KINDS[kind]
    assert words in " ".join(text.render(assert_reads_as(log, cause, ranks)).split())


RICH = """\
Loading the data
╭──────── Traceback (most recent call last) ────────╮
│ /work/fit.py:70 in <module>                       │
│ ❱ 70 main()                                       │
│                                                   │
│ /work/fi │
│ t.py:31 in training_step                          │
│   30 │   stop()                                   │
│ ❱ 31 │   go()                                     │
╰───────────────────────────────────────────────────╯
KeyError: 3
"""
IPYTHON = """\
KeyError                    Traceback (most recent call last)
Cell In[2], line 1
----> 1 main()

File /work/fit.py:31, in Model.training_step(self, batch)
     30 stop()
---> 31 go()

KeyError: 3
"""
PLAIN = traceback("KeyError: 3")


@pytest.mark.parametrize(
    ("log", "ranks"),
    [
        (RICH, [0]),
        (IPYTHON, [0]),
        (prefixed("[1,3]<stderr>:", PLAIN), [3]),
        (prefixed("[default2]:", PLAIN), [2]),
        (prefixed(" 5: ", PLAIN), [5]),
        (started(2) + prefixed("(Worker pid=77) 09:00:01 ", PLAIN.partition("\n")[2]), []),
        (started(2) + prefixed("2026: ", PLAIN), []),
        (started(2) + prefixed("0101: ", PLAIN), []),
        (started(2) + prefixed("09:00: ", PLAIN), []),
        (PLAIN + "srun: error: n1: tasks 0-3: Exited with exit code 1\n", []),
        (PLAIN.replace('fit.py", line 31', 'fi\nt.py", line 31'), [0]),
        (PLAIN.replace("/", "\\"), [0]),
        (PLAIN.replace('"', '\\"'), [0]),
        ("Process SpawnProcess-3:\n" + PLAIN, [2]),
        (started(2) + "Process SpawnProcess-41:\n" + PLAIN, []),
    ],
    ids=[
        *("rich", "IPython", "mpirun", "tee", "srun", "no heading", "year", "day", "time", "no rank", "wrapped"),
        *("Windows", "escaped quotes", "a process's name", "a name that is no rank"),
    ],
)
def test_a_form_of_traceback(log, ranks):
    verdict = assert_reads_as(log, "rank_exception", ranks).verdict
    assert verdict.location == (*OWN_LINE, "go()") and verdict.summary.endswith("KeyError: 3")


def test_a_victims_exit_inside_a_chain_of_errors_is_no_cause():
    exits = PLAIN.replace("KeyError: 3", "SystemExit: 1")
    log = f"Process ForkProcess-1:\n{exits}\n\n-- Process 2 terminated with the following error:\n{PLAIN}"
    assert_reads_as(started(3) + log, "rank_exception", [2])


def test_a_paste_that_has_lost_its_line_ends():
    log = torchrun_ends(1, -9) + traceback("ChildFailedError:", frames=IN_TORCHRUN)
    verdict = read(log.replace("\n", " ")).verdict
    assert (verdict.cause, verdict.culprit_ranks) == ("rank_killed", [1])


def test_the_message_in_torchruns_error_file():
    assert "KeyError: 3" in read('{\n  "message": "KeyError: 3",\n}\n').verdict.summary


@pytest.mark.parametrize("inner", [FIT[1], (f"{LIBRARIES}/pytorch_lightning/trainer/trainer.py", 9, "fit")])
def test_the_call_of_fit_is_never_the_line(inner):
    assert read(traceback("KeyError: 3", 1, [FIT[0], inner])).verdict.location is None


@pytest.mark.parametrize(
    "last",
    [
        timeout(2, elements=4096),
        watchdog(2, "Exception (either an error or timeout) detected by watchdog at work: 300, and so on."),
        watchdog(2, "thread terminated with exception: [Rank 2] Watchdog caught collective operation timeout"),
    ],
    ids=["its call", "its number", "its exception"],
)
def test_a_timeout_that_is_cut_off_anywhere_blames_nobody(last):
    for end in range(len(last)):
        verdict = read(timeout(0, elements=4096) + timeout(1, elements=4096) + last[:end] + "\n").verdict
        assert (verdict.cause, verdict.culprit_ranks) == ("unknown", []), last[:end]


@pytest.mark.parametrize(
    "line",
    [
        "Epoch 1: 4%|# | {0}/90 [00:04<01:26, 1.00it/s, error=0.{0}]\r",
        "Fitting the error: 4%|# | {0}/90 [00:04<01:26, 1.00it/s]\r",
        "step {0}: reprojection error 0.{0}\n",
        "lowering the error [###       ] {0}/2000 {name}.png\r",
        "{0}/2000 [===>......] {name}.png, errors: {0}\r",
    ],
)
def test_progress_with_the_word_error_is_not_read_line_by_line(line, monkeypatch):
    monkeypatch.setattr(lines, "split", pytest.fail)
    names = map("".join, itertools.product("ghijklmn", repeat=4))
    assert not read("".join(line.format(step, name=next(names)) for step in range(2000))).quotes


def test_an_error_after_a_programs_own_bar_is_read():
    assert_reads_as("error [###       ] 3/9" + traceback("KeyError: 3", 1), "rank_exception", [1])
    assert read("error [###       ] 3/9 ERROR: no licence\n").quotes


@pytest.mark.parametrize(
    "line", ["step {0}: top-1 error: {0}\n", "lowering the error [##  ] {0}/2000\r", "timeout={0}\n"]
)
def test_a_line_that_often_told_nothing_is_passed_over(line, monkeypatch):
    read_lines, split = [], lines.split
    monkeypatch.setattr(lines, "split", lambda line: read_lines.append(line) or split(line))
    log = "".join(line.format(step) for step in range(8000)) + traceback("KeyError: 3", 1)
    assert read(log).verdict.culprit_ranks == [1] and len(read_lines) < 100


def test_any_mix_of_logs_gives_a_report_with_only_their_ranks():
    logs = [log.splitlines(keepends=True) for log, *_ in KINDS.values()] + [RICH.splitlines(True)]
    for seed in range(300):
        rng = random.Random(seed)
        mixed = [line for log in rng.sample(logs, 3) for line in log if rng.random() > 0.15]
        report = read("x\n" + "".join(mixed))
        assert set(report.verdict.culprit_ranks) <= set(range(6)) and schema.dumps(report), seed
