import contextlib
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import TORCH, Lab, Zygote, base_environment, wait_for

stock_is_too_old = pytest.mark.skipif(TORCH < (2, 3), reason="the stock libraries cannot do this on the oldest stack")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=3))])
# A shell starts a background command with SIGINT ignored, and every job would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def get_zygote():
    started = functools.cache(lambda: Zygote(base_environment()))
    yield started
    if started.cache_info().currsize:
        started().stop()


@pytest.fixture
def lab(tmp_path, get_zygote):
    lab = Lab(tmp_path.resolve(), get_zygote)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def stock_weights(tmp_path_factory, get_zygote):
    """What stock DDP trains to, given the options of ``programs/train.py``."""
    known = {}

    def train(**options):
        if repr(options) not in known:
            lab = Lab(tmp_path_factory.mktemp("stock").resolve(), get_zygote)
            job = lab.train(guard=None, **options).wait()
            assert job.status == 0 and lab.weights(), job.output
            known[repr(options)] = lab.weights()
        return known[repr(options)]

    return train


@pytest.fixture
def clean_environment(monkeypatch):
    """For tests in this process, of code that reads and writes ``os.environ``."""
    monkeypatch.setattr(os, "environ", base_environment())
    return os.environ


@contextlib.contextmanager
def memory_cgroup(limit_bytes):
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    folder = Path(f"/sys/fs/cgroup/memory{own.get('memory')}", f"gpuguard-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a writable memory cgroup of version 1")
    (folder / "memory.limit_in_bytes").write_text(str(limit_bytes))
    try:
        yield folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@functools.cache
def count_gpus():
    if not shutil.which("nvidia-smi"):
        return 0
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU ")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tests are the decisions, and the cross-section of real jobs that also runs on the oldest stack."""
    for item in items:
        if item.path.parent.name == "unit" or item.get_closest_marker("oldest"):
            item.add_marker(pytest.mark.quick)


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("gpu")) and count_gpus() < (needed := mark.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} NVIDIA GPUs")
    if item.get_closest_marker("virtual_gpus") and "VGPU_MACHINE" not in os.environ:
        pytest.skip("plants a fault in the virtual GPUs")
    if item.get_closest_marker("recorder") and TORCH < (2, 8):
        pytest.skip("needs a flight recorder for gloo, which came with torch 2.8")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
