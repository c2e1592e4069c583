"""The doctor's checks of extensions: whether the installed ones fit, and whether a new one can be built."""

from __future__ import annotations

from collections.abc import Iterator

from lit_gpuguard.cli.doctor.finding import Finding, Level
from lit_gpuguard.errors import LaunchError
from lit_gpuguard.gpu import nvml, visibility
from lit_gpuguard.jit import binaries, toolchain
from lit_gpuguard.system import log
from lit_gpuguard.system.packages import torch_cuda

_REINSTALL = "Delete its build/ folder, and run `pip install --no-build-isolation --no-cache-dir` on its sources"


def examine() -> Iterator[Finding]:
    gpus = _list_architectures()
    yield from _check_installed(gpus)
    yield from _check_toolchain(gpus)


def _list_architectures() -> list[int]:
    with log.ignoring(nvml.Unavailable, LaunchError):  # the check of the GPUs has told of it
        gpus = nvml.list_gpus()
        visible = [gpus[index] for index in visibility.visible_indices([gpu.uuid or "" for gpu in gpus])]
        return sorted({gpu.architecture for gpu in visible if gpu.architecture})
    return []


def _check_installed(gpus: list[int]) -> Iterator[Finding]:
    extensions = binaries.find_extensions()
    errors = binaries.find_load_errors([file for files in extensions.values() for file in files]) if extensions else {}
    fitting = []
    for name, files in extensions.items():
        code = set().union(*map(binaries.list_code, files))  # tiny-cuda-nn has a library for each architecture
        unserved = [gpu for gpu in gpus if code and not any(each.runs_on(gpu) for each in code)]
        if failed := [errors[file] for file in files if file in errors]:
            text = f"{name} was built for another torch or CUDA: {failed[0][:80]}"
            yield Finding(Level.PROBLEM, "extensions", text, f"{_REINSTALL}, or install the wheel for this torch.")
        elif unserved:
            built = ", ".join(f"{number / 10}" for number in sorted({each.architecture for each in code}))
            text = f"{name} was built for compute capability {built}, and a GPU here has {unserved[0] / 10}"
            wanted = f"TORCH_CUDA_ARCH_LIST='{' '.join(str(gpu / 10) for gpu in gpus)}'"
            if "tinycuda" in name:
                wanted = f"TCNN_CUDA_ARCHITECTURES={','.join(map(str, gpus))}"
            yield Finding(Level.PROBLEM, "extensions", text, f"{_REINSTALL} with {wanted}.")
        else:
            fitting.append(name)
    if fitting:
        yield Finding(Level.OK, "extensions", f"nothing wrong was found with {', '.join(sorted(fitting))}")


def _check_toolchain(gpus: list[int]) -> Iterator[Finding]:
    lacks, nvcc = toolchain.lacks_for_cpp(), toolchain.find_nvcc()
    if nvcc is None:
        lacks.append(toolchain.lack_of_nvcc(torch_cuda()))
    elif torch_cuda() and (mismatch := toolchain.cuda_mismatch(nvcc, torch_cuda())):
        lacks.append(mismatch)
    elif not lacks and (failure := toolchain.try_building(nvcc, gpus)):
        lacks.append(failure)
    for lack in lacks:
        yield Finding(
            Level.NOTE, "toolchain", f"{lack.what}, which matters only for building extensions", f"{lack.fix}."
        )
    if nvcc and not lacks:
        yield Finding(Level.OK, "toolchain", f"nvcc {toolchain.nvcc_version(nvcc)} has built a small kernel")
