"""Starting real jobs, and checking what they leave."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
from packaging.version import Version


def version_of(dotted_path):
    """The installed release of the package that the path is in."""
    return Version(importlib.metadata.version(dotted_path.partition(".")[0])).release


ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
TRAIN = PROGRAMS / "train.py"
RIG = ROOT.parent / "shared" / "threestudio-rig" / "run"
TORCH, LIGHTNING = version_of("torch"), version_of("lightning")
PATIENCE_S = float(os.environ.get("TEST_PATIENCE_S", 240))
GPUGUARD = [sys.executable, "-m", "lit_gpuguard"]
ENDED = 124
ONLY_THIS_LAB = {"TEST_STARTUP_FILE": str(PROGRAMS / "only_this_lab.py")}
IMPATIENT = {
    "diagnosis.policy.NOTICE_AFTER_S": 1.5,
    "diagnosis.policy.IDLE_CULPRIT_S": 2.5,
    "diagnosis.policy.ALL_IDLE_S": 2.5,
}
"""The default policy, with its minutes shrunk to seconds."""
_FOREIGN = re.compile(
    r"_?GPUGUARD_|SLURM_|(TORCH_)?NCCL_|MASTER_|CUDA_VISIBLE|MAX_JOBS|(LOCAL_)?RANK$|PYTEST_|PYTORCH_NVML"
    r"|PYTHONDONTWRITEBYTECODE"  # or each of a thousand processes would compile the package anew
)


def wait_for(condition, what="a condition", timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


_ports = iter(range(20000 + os.getpid() % 60 * 200, 32000))
_claims = []


def free_port():
    """Below the range from which the kernel hands out ports, so that no other job's socket takes it meanwhile.

    A job binds it only seconds later. Until then, a named socket keeps the other test processes off it.
    """
    for port in _ports:
        with socket.socket() as probe, socket.socket(socket.AF_UNIX) as claim, contextlib.suppress(OSError):
            claim.bind(f"\0port-of-a-test-{port}")
            probe.bind(("", port))
            _claims.append(claim.dup())
            if len(_claims) > 64:
                _claims.pop(0).close()
            return port


def torchrun(ranks, *options, port=None):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


def line_of(marker, file=PROGRAMS / "faults.py"):
    """The line that ends with the comment ``# <marker>``."""
    lines = Path(file).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# <{marker}>")]
    return number


def place_of(marker):
    """The name of the file of faults that has the marker, and its line."""
    file = next(file for file in PROGRAMS.glob("*faults.py") if f"# <{marker}>" in file.read_text())
    return file.name, line_of(marker, file)


class Zygote:
    def __init__(self, environment):
        command = [sys.executable, "-u", str(ROOT / "tests" / "zygote.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment)

    def start(self, **request):
        self._process.stdin.write(json.dumps(request) + "\n")
        self._process.stdin.flush()

    def stop(self):
        self._process.stdin.close()
        self._process.wait()


def base_environment():
    environment = {name: value for name, value in os.environ.items() if not _FOREIGN.match(name)}
    return environment | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(PROGRAMS / "site"), str(ROOT)]),
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


class Job:
    """A command in a session of its own. Its output goes to a file."""

    def __init__(self, record, folder, command, process=None):
        self.has_stock_launcher = "torch.distributed.run" in command
        self._record, self.folder, self._process = record, folder, process
        self.pid = process.pid if process else int(wait_for(lambda: self._read(".pid"), "the job's start"))

    @property
    def output(self):
        return self._read(".log")

    @property
    def status(self):
        if self._process:
            return self._process.poll()
        return int(status) if (status := self._read(".status")) else None

    def wait(self):
        wait_for(lambda: self.status is not None, lambda: f"the job's end. Its output:\n{self.output}")
        return self

    def wait_for_output(self, text, times=1):
        wait_for(lambda: self.status is not None or self.output.count(text) >= times, lambda: self.output)
        assert self.output.count(text) >= times, self.output
        return self

    def _read(self, suffix):
        with contextlib.suppress(FileNotFoundError):
            return Path(f"{self._record}{suffix}").read_text(errors="replace")
        return ""


class Lab:
    """One test's folder, and the jobs that it starts there."""

    def __init__(self, folder, get_zygote=None):
        self.folder = folder
        self._get_zygote = get_zygote
        self._jobs = []
        self._planted = set()
        self.environment = base_environment() | {
            "TEST_LAB": str(folder),
            "TMPDIR": str(folder),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        }
        if "VGPU_MACHINE" in os.environ:  # each lab gets virtual GPUs of its own
            self.environment["VGPU_MACHINE"] = str(folder)

    def start(self, *command, env=None, constants=None, stdin=os.devnull, cold=False):
        """A command that begins with a script is forked from the zygote, unless it must be ``cold``."""
        command = [str(word) for word in command]
        record = self.folder / f".job{len(self._jobs)}"
        environment = self.environment | {"MASTER_PORT": str(free_port())} | (env or {})
        environment = {name: value for name, value in environment.items() if value is not None}
        environment |= {"TEST_CONSTANTS": json.dumps(constants or {})}
        process = None
        if command[0].endswith(".py") and not cold and self._get_zygote:
            request = {"folder": str(self.folder), "record": str(record), "stdin": str(stdin)}
            self._get_zygote().start(argv=command, environment=environment, **request)
        else:
            with open(f"{record}.log", "ab") as log, open(stdin, "rb") as source:
                process = subprocess.Popen(
                    [sys.executable] * command[0].endswith(".py") + command,
                    cwd=self.folder,
                    env=environment,
                    stdin=source,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        self._jobs.append(Job(record, self.folder, command, process))
        return self._jobs[-1]

    def run(self, *command, **options):
        return self.start(*command, **options).wait()

    def train(self, launcher=(), env=None, constants=None, stdin=os.devnull, cold=False, **options):
        """Start ``programs/train.py``, which lists the options."""
        self._planted |= {fault[0] for fault in options.get("faults", ())}
        job = self.start(*launcher, TRAIN, json.dumps(options), env=env, constants=constants, stdin=stdin, cold=cold)
        forks = options.get("start") != "popen" and options.get("ranks") != 1
        job.has_stock_launcher |= forks and options.get("guard") == "HangWatchdog"
        return job

    def script(self, source, name="script.py"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(source)
        return self.folder / name

    def reports(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.rglob("report.json"))]

    def weights(self):
        """What each rank that finished wrote."""
        return [file.read_text() for file in sorted(self.folder.glob("weights*.txt"))]

    def processes(self):
        """Everything that this test's jobs started: it works in the test's folder, or has its variable."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                is_ours = process.cwd() == str(self.folder) or process.environ().get("TEST_LAB") == str(self.folder)
                if is_ours and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def sentinels(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                found += [process] * ("lit_gpuguard.sentinel" in " ".join(process.cmdline()))
        return found

    def assert_nothing_left(self):
        wait_for(lambda: not self.processes(), lambda: f"the end of {self.processes()}\n{self._outputs()}", 30)

    def assert_verdict(self, job, cause, ranks, marker=None, statuses=()):
        """The job has failed, left nothing, and has one report, which is returned."""
        assert job.wait().status in (statuses or promised_statuses(job, cause)), f"status {job.status}\n{job.output}"
        self.assert_nothing_left()
        assert len(self.reports()) == 1, job.output
        (report,) = self.reports()
        verdict = report["verdict"]
        assert (verdict["cause"], verdict["culprit_ranks"]) == (cause, ranks), job.output
        assert verdict["advice"] and f"Cause: {cause}." in job.output, job.output
        if marker:
            location = verdict["location"] or {"file": "", "line": 0}
            assert (Path(location["file"]).name, location["line"]) == place_of(marker), job.output
        return report

    def assert_healthy(self, job, is_guarded=True):
        """The job has finished in peace, although the guard was on and everything planted has happened."""
        assert job.wait().status == 0, job.output
        self.assert_nothing_left()
        assert (self.folder / ".had-sentinel").exists() == is_guarded, job.output
        assert all(f"planted {name} " in self._outputs() for name in self._planted), self._outputs()
        assert not self.reports() and "Cause:" not in job.output and "unguarded" not in job.output, job.output
        assert "gpuguard: warning" not in job.output, job.output

    def assert_warning(self, job, kind):
        """The job has finished with one warning, which is returned as a single line."""
        assert job.wait().status == 0 and not self.reports(), job.output
        assert job.output.count("gpuguard: warning") == job.output.count(f": {kind}. ") == 1, job.output
        (saved,) = self.folder.rglob("warning.txt")
        assert saved.read_text().splitlines()[0] in job.output
        return " ".join(saved.read_text().split())

    def clear(self):
        """Remove what the jobs so far have written, but not their output."""
        self.assert_nothing_left()
        for path in list(self.folder.iterdir()):
            if not path.name.startswith(".job"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error, FileNotFoundError):
                    process.kill()
            time.sleep(0.02)
        for job in self._jobs:
            job.wait()

    def _outputs(self):
        return "\n".join(job.output for job in self._jobs)


def promised_statuses(job, cause):
    """124, unless a launcher with no guard in it or an exception in the main process sets the status."""
    if job.has_stock_launcher:
        return (1,)
    return (1, ENDED) if cause in ("rank_exception", "jit_build_failed", "jit_lock") else (ENDED,)


def assert_verdict_is_last(job):
    assert "Dumps: " in job.output.strip().splitlines()[-1], job.output
