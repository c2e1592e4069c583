"""Builds with a real compiler, under races and kills."""

import json
import os
import shutil
import signal

import builds
import pytest
from builds import EXTENSION, compiles
from conftest import TORCH
from harness import GPUGUARD, ONLY_THIS_LAB, free_port, torchrun, wait_for

file_is_lock = pytest.mark.skipif(TORCH >= (2, 14), reason="from torch 2.14 the lock file cannot go stale")


@pytest.fixture
def lab(lab):
    return builds.prepare(lab)


def start_stalled(lab, *arguments, at="compiling", **options):
    lab.script("", f"stall-{at}")
    job = lab.start(EXTENSION, *arguments, **options)
    wait_for((lab.folder / at).exists, lambda: job.output)
    return job


def assert_loaded(job):
    assert job.wait().status == 0 and "answer 42" in job.output, job.output


@pytest.mark.parametrize(
    "habit", ["plain", "inline", pytest.param("gsplat", marks=pytest.mark.oldest), "gsplat-scene", "nerfacc"]
)
def test_eight_racing_processes_compile_once(lab, habit):
    if habit == "inline" and TORCH < (2, 8):
        pytest.skip("load_inline always includes torch's headers, which take minutes")
    hold = lab.script("", "hold")
    jobs = [lab.start(EXTENSION, habit, "guarded") for _ in range(8)]
    for job in jobs:
        job.wait_for_output("ready")
    hold.unlink()
    for job in jobs:
        assert_loaded(job)
    assert len(compiles(lab)) == 1


@file_is_lock
@pytest.mark.oldest
def test_a_lock_left_by_an_unguarded_run_is_cleared_with_one_line(lab):
    start_stalled(lab, "plain")
    lab.close()
    assert (lab.folder / "extensions/tiny/lock").exists()
    assert_loaded(job := lab.start(EXTENSION, "plain", "guarded"))
    assert job.output.count("cleared the stale lock") == 1


@pytest.mark.parametrize("habit", ["plain", "gsplat"])
@pytest.mark.parametrize("builder", ["guarded", "unguarded"])
def test_a_live_builder_is_waited_for_by_name(lab, habit, builder):
    first = start_stalled(lab, habit, builder)
    second = lab.start(EXTENSION, habit, "guarded").wait_for_output(f"waiting for process {first.pid}")
    if builder == "guarded":
        first.wait_for_output("0 of 2 files done")
    (lab.folder / "compiling").unlink()
    assert_loaded(first)
    assert_loaded(second)
    assert len(compiles(lab)) == 1 and "stale" not in second.output


@pytest.mark.parametrize("at", ["compiling", pytest.param("linking", marks=pytest.mark.oldest)])
def test_a_waiter_takes_over_while_the_dead_builders_compiler_runs(lab, at):
    first = start_stalled(lab, "gsplat", "guarded", at=at)
    second = lab.start(EXTENSION, "gsplat", "guarded").wait_for_output("waiting for process")
    os.kill(first.pid, signal.SIGKILL)
    assert_loaded(second)
    lab.assert_nothing_left()
    assert_loaded(lab.start(EXTENSION, "gsplat", "guarded"))


def test_a_waiter_takes_over_from_a_killed_unguarded_builder(lab):
    first = start_stalled(lab, "plain")
    second = lab.start(EXTENSION, "plain", "guarded").wait_for_output("waiting for process")
    os.kill(first.pid, signal.SIGKILL)
    second.wait_for_output("a compiler left running")
    (lab.folder / "compiling").unlink()
    assert_loaded(second)


@file_is_lock
def test_a_lock_that_may_be_another_hosts_ends_the_run_with_its_path(lab):
    lock = lab.script("", "extensions/tiny/lock")
    constants = {"jit.baton.UNJUDGED_WAIT_S": 8}
    shared = lab.script("import lit_gpuguard.jit.baton as baton\nbaton.is_shared = lambda folder: True", "shared.py")
    job = lab.train(prebuild=["builds_on_import"], constants=constants, env={"TEST_STARTUP_FILE": str(shared)})
    assert str(lock) in lab.assert_verdict(job, "jit_lock", [0])["verdict"]["summary"]
    assert lock.exists()


@file_is_lock
def test_an_interrupted_waiter_is_not_taken_for_the_owner_of_another_hosts_lock(lab):
    lock = lab.script("", "extensions/tiny/lock")
    shared = lab.script("import lit_gpuguard.jit.baton as baton\nbaton.is_shared = lambda folder: True", "shared.py")
    for _ in range(2):
        job = lab.start(EXTENSION, "plain", "guarded", env={"TEST_STARTUP_FILE": str(shared)})
        os.kill(job.wait_for_output("waiting for the lock").pid, signal.SIGKILL)
        assert job.wait().status and lock.exists()


def test_a_file_system_that_cannot_lock(lab):
    source = (
        "import errno, fcntl, os\nreal = fcntl.lockf\ndef lockf(fd, how):\n"
        " if 'extensions' in os.readlink(f'/proc/self/fd/{fd}'): raise OSError(errno.ENOLCK, 'No locks available')\n"
        " real(fd, how)\nfcntl.lockf = lockf"
    )
    environment = {"TEST_STARTUP_FILE": str(lab.script(source, "nolock.py"))}
    jobs = [lab.start(EXTENSION, "gsplat", "guarded", env=environment) for _ in range(3)]
    for job in jobs:
        assert_loaded(job)
        assert job.output.count("cannot lock") == 1
    assert len(compiles(lab)) == 1


@pytest.mark.parametrize("verbose", [False, True])
def test_a_failed_build_gives_the_first_error_and_can_be_retried(lab, verbose):
    lab.script('#include "missing.h"\n' + builds.SOURCE, "tiny.cpp")
    script = lab.script(f"""
import extension, lit_gpuguard
lit_gpuguard.guard_jit()
try:
    extension.build(verbose={verbose})
except lit_gpuguard.BuildError as error:
    print("first line:", str(error).splitlines()[0])
open("missing.h", "w").close()
print("answer", extension.build().answer)
""")
    assert_loaded(job := lab.start(script))
    assert "missing.h: No such file" in job.output.partition("first line:")[2].splitlines()[0]


@pytest.mark.parametrize(
    ("environment", "source", "named"),
    [
        ({"PATH": "/nowhere"}, "tiny.cpp", "ninja is not on PATH"),
        ({"CXX": "no-such-compiler"}, "tiny.cpp", "'no-such-compiler' is not on PATH"),
        ({}, "tiny.cu", "nvcc was not found"),
    ],
)
def test_what_is_missing_is_named_before_building(lab, environment, source, named):
    code = "import lit_gpuguard, torch.utils.cpp_extension as c\nlit_gpuguard.guard_jit()\nc.CUDA_HOME = '/nowhere'\n"
    job = lab.run(lab.script(f"{code}c.load('tiny', [{source!r}])"), env=environment)
    assert "BuildError: Cannot build tiny" in job.output and named in job.output


def test_a_cuda_version_that_differs_from_torchs(lab):
    from lit_gpuguard.jit.toolchain import cuda_mismatch

    nvcc = lab.script("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'", "nvcc")
    nvcc.chmod(0o755)
    assert "nvcc is CUDA 11.8, and torch was built for CUDA 12.1" in str(cuda_mismatch(str(nvcc), "12.1"))
    assert cuda_mismatch(str(nvcc), "11.7") is None


@pytest.mark.parametrize(("max_jobs", "expected"), [(None, "1"), ("7", "7")])
def test_parallel_jobs_fit_the_memory_unless_max_jobs_is_set(lab, max_jobs, expected):
    lab.script('#!/bin/sh\necho "jobs $MAX_JOBS" >> "$TEST_LAB/compiler.log"\nexec g++ "$@"', "bin/g++-counting")
    constants = {"jit.toolchain._BYTES_PER_JOB": 2**60}
    assert_loaded(lab.start(EXTENSION, "plain", "guarded", env={"MAX_JOBS": max_jobs}, constants=constants))
    assert compiles(lab)[-1] == f"jobs {expected}"


@pytest.mark.oldest
def test_jitprebuild_builds_on_rank_0_and_trips_no_timeout(lab, stock_weights):
    lab.script("import builds_on_import, os, time\ntime.sleep(12 * (os.environ['LOCAL_RANK'] == '0'))", "slow_build.py")
    job = lab.train(prebuild=["slow_build"], settings={"hang_timeout": 3, "barrier_timeout": 3}, ddp={"timeout": 8})
    lab.assert_healthy(job)
    assert compiles(lab) == ["compile 0"] and lab.weights() == stock_weights()


@pytest.mark.parametrize("guard", ["SafeDDP", "HangWatchdog"])
def test_a_failed_prebuild_ends_all_ranks_and_is_not_repeated(lab, guard):
    lab.script("int broken = ;", "tiny.cpp")
    report = lab.assert_verdict(lab.train(guard=guard, prebuild=["builds_on_import"]), "jit_build_failed", [0])
    assert "tiny.cpp:1:14: error: expected primary-expression" in report["verdict"]["summary"]
    assert len(compiles(lab)) == 1


def test_nodes_with_their_own_caches_build_once_each(lab):
    port, options = free_port(), {"start": "popen", "ranks": 2, "prebuild": ["builds_on_import"]}
    nodes = [
        lab.train(
            torchrun(2, "--nnodes=2", f"--node-rank={node}", port=port),
            env={"TORCH_EXTENSIONS_DIR": str(lab.folder / f"cache{node}")},
            trainer={"num_nodes": 2},
            **options,
        )
        for node in range(2)
    ]
    nodes[1].wait()
    lab.assert_healthy(nodes[0])
    assert compiles(lab) == ["compile 00", "compile 20"] and len(set(lab.weights())) == 1


def test_prebuild_knows_both_versions_of_nvdiffrast(lab):
    lab.script("from . import ops", "old/nvdiffrast/torch/__init__.py")
    lab.script("def _get_plugin(gl=False): print('built', gl)", "old/nvdiffrast/torch/ops.py")
    lab.script("", "new/nvdiffrast/torch/__init__.py")
    outputs = {}
    for version in ("old", "new"):
        environment = {"PYTHONPATH": f"{lab.folder / version}:{lab.environment['PYTHONPATH']}"}
        outputs[version] = lab.run(*GPUGUARD, "prebuild", "nvdiffrast", "nvdiffrast-gl", env=environment).output
    ready = "Ready: nvdiffrast, nvdiffrast-gl\n"
    assert outputs == {"old": f"built False\nbuilt True\n{ready}", "new": ready}


@pytest.mark.parametrize("target", ["nvdiffrast", "no.such.module"])
def test_a_library_that_is_not_installed(lab, target):
    lab.script("raise ModuleNotFoundError(name='nvdiffrast')", "nvdiffrast.py")
    job = lab.run(*GPUGUARD, "prebuild", target)
    assert job.status == 1 and "is not installed" in job.output and "Traceback" not in job.output


def test_clean_lists_then_removes_and_spares_live_and_whole_builds(lab):
    assert_loaded(lab.start(EXTENSION, "nerfacc", "guarded"))
    start_stalled(lab, "plain", "guarded")
    lab.close()
    live = start_stalled(lab, "gsplat", at="linking")
    lab.script("build app: link main.o\n", "extensions/not-torchs/build.ninja")
    lab.script("", "extensions/not-torchs/lock")
    nobody_left = ONLY_THIS_LAB
    listed = json.loads(lab.run(*GPUGUARD, "clean", "--json", env=nobody_left).output)["builds"]
    folder = lab.folder / "extensions" / "tiny"
    expected = [("stale lock", str(folder / "lock"))] * (TORCH < (2, 14)) + [("half-finished build", str(folder))]
    assert [(item["kind"], item["path"]) for item in listed] == expected and folder.exists()
    assert lab.run(*GPUGUARD, "clean", "--yes", env=nobody_left).status == 0
    assert sorted(path.name for path in folder.parent.glob("[!.]*")) == ["gsplat_cuda", "nerfacc_cuda", "not-torchs"]
    (lab.folder / "linking").unlink()
    assert_loaded(live)


def clean(lab, *options, prefix=()):
    return lab.run(*prefix, *GPUGUARD, "clean", *options, env=ONLY_THIS_LAB)


def test_clean_leaves_the_sources_that_lie_in_a_builds_folder(lab):
    own = {lab.script("int answer() { return typo; }\n", f"extensions/myop/{name}") for name in ("op.cpp", "notes.o")}
    build = "from torch.utils.cpp_extension import load\nload('myop', ['extensions/myop/op.cpp'])"
    assert lab.run(lab.script(build, "build.py")).status == 1
    assert "removed half-finished build" in clean(lab, "--yes").output
    assert set((lab.folder / "extensions/myop").iterdir()) == own and "Nothing to clean" in clean(lab).output


@pytest.mark.skipif(TORCH >= (2, 14), reason="a lock file blocks nothing there")
def test_clean_finds_a_lock_at_any_depth(lab):
    lock = lab.script("", "extensions/py311_cu121/bias_act_plugin/3cb576a0-nvidia-a100/lock")
    assert clean(lab, "--yes").status == 0 and not lock.exists()


@pytest.mark.root
@pytest.mark.skipif(
    TORCH >= (2, 14) or not shutil.which("setpriv"), reason="needs a lock file that blocks, and setpriv"
)
def test_root_in_a_container_leaves_another_users_lock_alone(lab):
    lock = lab.script("", "extensions/theirs/lock")
    os.chown(lock, 1000, 1000)
    as_in_docker = ["setpriv", "--bounding-set", "-lease,-sys_ptrace"]
    assert "cannot be judged" in clean(lab, "--yes", prefix=as_in_docker).output and lock.exists()


def test_a_library_that_looks_for_nvcc_on_the_path_finds_that_of_cuda_home(lab):
    nvcc = lab.script("#!/bin/sh\n", "toolkit/bin/nvcc")
    nvcc.chmod(0o755)
    lab.script("import shutil\n_C = shutil.which('nvcc')\n", "nerfacc/cuda/_backend.py")
    assert lab.run(*GPUGUARD, "prebuild", "nerfacc", env={"CUDA_HOME": str(nvcc.parents[1])}).status == 0


def test_builds_are_guarded_before_threestudio_loads_its_first_extension(lab):
    lab.script("import sys\nprint('lit_gpuguard.jit.guard' in sys.modules)", "launch.py")
    (lab.folder / "threestudio").mkdir()
    for options, is_guarded in (([], True), (["--uninstall"], False)):
        assert lab.run(*GPUGUARD, "install-threestudio", ".", *options).status == 0
        assert lab.run("launch.py", cold=True).output == f"{is_guarded}\n"
