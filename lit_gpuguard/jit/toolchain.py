"""What a build needs from the machine."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from lit_gpuguard.diagnosis.signatures import recognise
from lit_gpuguard.system import cgroup, log

_BYTES_PER_JOB = 2.5 * 2**30
"""Allowed for nvcc on a file that includes torch's headers."""
_HEADERS = ("cuda_runtime_api.h", "cusparse.h", "cublas_v2.h")
_TRY_WITHIN_S = 120


class Lack(NamedTuple):
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.what}. {self.fix}."


def lacks_for_cpp() -> list[Lack]:
    found = []
    if not shutil.which("ninja"):
        scripts = sysconfig.get_path("scripts")
        fix = f"Add {scripts} to PATH" if shutil.which("ninja", path=scripts) else "Run `pip install ninja`"
        found.append(Lack("ninja is not on PATH", fix))
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        found.append(Lack(f"The C++ compiler {compiler!r} is not on PATH", "Install g++, or set CXX"))
    return found


def find_nvcc(cuda_home: str | None = None) -> str | None:
    """Find nvcc where torch would look for it."""
    if home := cuda_home or os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def lack_of_nvcc(torch_cuda: str | None) -> Lack:
    toolkit = f"the CUDA {torch_cuda} toolkit" if torch_cuda else "a CUDA build of torch and its CUDA toolkit"
    return Lack("nvcc was not found", f"Install {toolkit}, and set CUDA_HOME")


def cuda_mismatch(nvcc: str, torch_cuda: str | None) -> Lack | None:
    if torch_cuda is None:
        return Lack("This torch was built without CUDA", "Install a CUDA build of torch")
    version = nvcc_version(nvcc)
    if version is None or version.split(".")[0] == torch_cuda.split(".")[0]:
        return None
    fix = f"Set CUDA_HOME to a CUDA {torch_cuda} toolkit"
    return Lack(f"nvcc is CUDA {version}, and torch was built for CUDA {torch_cuda}", fix)


def try_building(nvcc: str, architectures: list[int]) -> Lack | None:
    """Compile what every extension includes, with the folders that torch would give the compilers."""
    home = Path(nvcc).parents[1]  # as torch guesses it, without following links
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    flags += ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    compiler, include = shlex.split(os.environ.get("CXX") or "c++"), f"-I{home / 'include'}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "host.cpp").write_text("".join(f"#include <{header}>\n" for header in _HEADERS))
        Path(folder, "kernel.cu").write_text("#include <functional>\n__global__ void fill(int* at) { *at = 1; }\n")
        for command in (
            [*compiler, include, "-E", "host.cpp"],
            [nvcc, include, "-std=c++17", *flags, "-c", "kernel.cu"],
        ):
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_TRY_WITHIN_S)
            except (OSError, subprocess.TimeoutExpired) as error:
                return Lack(f"{command[0]} does not run: {error}", "Reinstall it")
            if done.returncode:
                return _explain_failure(done.stderr, nvcc)
    return None


def _explain_failure(output: str, nvcc: str) -> Lack:
    errors = [line.strip() for line in output.splitlines() if re.search("error|fatal", line)] or [output.strip()]
    known, missing = recognise(output), re.search(r"([\w/]+\.h): No such file", output)
    fix = known.advice.rstrip(".") if known else "Fix this error of the compiler's"
    if missing:
        real_home = Path(nvcc).resolve().parents[1]
        of_pip = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/include/{missing[1]}")]
        if (real_home / "include" / missing[1]).exists():
            fix = f"Set CUDA_HOME={real_home}. torch has taken the folder of a link to nvcc for the toolkit"
        elif of_pip:
            fix = f"Add {str(of_pip[0]).removesuffix('/' + missing[1])} to CPATH"
    return Lack(f"A small kernel cannot be built: {errors[0][:200]}", fix)


def nvcc_version(nvcc: str) -> str | None:
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.ignored(error)
        return None
    match = re.search(r"release (\d+\.\d+)", output)
    return match[1] if match else None


def jobs_that_fit() -> int:
    """ninja's own number of parallel jobs, or as many as memory allows."""
    available = psutil.virtual_memory().available
    if (limit := cgroup.memory_limit(os.getpid())) is not None:
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(1, min(len(os.sched_getaffinity(0)) + 2, int(available / _BYTES_PER_JOB)))
