"""The doctor finds an extension that cannot run here, and a toolchain that cannot build."""

import importlib.util
import struct
import subprocess
from pathlib import Path

import pytest
from harness import GPUGUARD

from lit_gpuguard.jit import binaries, toolchain
from lit_gpuguard.jit.binaries import Code

TORCH_LIBRARIES = Path(importlib.util.find_spec("torch").origin).parent / "lib"


def fat_binary(*entries):
    body = b"".join(struct.pack("<HHIQ12xI32x", kind, 0x101, 64, 8, number) + bytes(8) for kind, number in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def install(lab, package, source):
    (lab.folder / package).mkdir()
    link = [f"-L{TORCH_LIBRARIES}", "-Wl,--no-as-needed", "-lc10", "-o", lab.folder / package / "_C.so"]
    subprocess.run(["g++", "-shared", "-fPIC", lab.script(source, "source.cpp"), *link], check=True)


def test_an_extension_of_another_torch_is_a_problem(lab):
    install(lab, "simple_knn", "namespace c10 { void gone(); } void call() { c10::gone(); }")
    install(lab, "gsplat", "void call() {}")
    job = lab.run(*GPUGUARD, "doctor")
    assert job.status == 1 and "simple_knn was built for another torch" in job.output, job.output
    assert "nothing wrong was found with gsplat" in job.output


@pytest.mark.gpu(count=1)
@pytest.mark.virtual_gpus
def test_an_extension_for_another_gpu_is_a_problem(lab):
    install(lab, "simple_knn", f"unsigned char code[] = {{{', '.join(map(str, fat_binary((2, 75))))}}};")
    job = lab.run(*GPUGUARD, "doctor")
    assert "built for compute capability 7.5" in job.output and "TORCH_CUDA_ARCH_LIST='8.6'" in job.output, job.output


@pytest.mark.gpu(count=0)
def test_the_code_in_torchs_own_cuda_library_is_read():
    import torch

    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")
    built_for = {int(flag[3:].rstrip("af")) for flag in torch._C._cuda_getArchFlags().split() if flag.startswith("sm_")}
    assert built_for <= {code.architecture for code in binaries.list_code(TORCH_LIBRARIES / "libtorch_cuda.so")}


def test_which_code_runs_on_which_gpu(tmp_path):
    (tmp_path / "library").write_bytes(b"before" + fat_binary((2, 80), (1, 86)) + fat_binary((2, 75))[:40])
    assert binaries.list_code(tmp_path / "library") == {Code(80, False), Code(86, True)}
    assert [gpu for gpu in (75, 80, 86, 89, 90) if Code(80, False).runs_on(gpu)] == [80, 86, 89]
    assert [gpu for gpu in (75, 80, 86, 89, 90) if Code(86, True).runs_on(gpu)] == [86, 89, 90]


def test_a_toolkit_whose_headers_torch_would_miss_gets_the_fix(tmp_path, monkeypatch):
    for file in (
        "kit/bin/nvcc",
        "kit/include/cuda_runtime_api.h",
        "kit/include/cublas_v2.h",
        "nvidia/cu13/include/cusparse.h",
    ):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("#!/bin/sh\n" * file.endswith("nvcc"))
    (nvcc := tmp_path / "kit/bin/nvcc").chmod(0o755)
    (tmp_path / "local/bin").mkdir(parents=True)
    (link := tmp_path / "local/bin/nvcc").symlink_to(nvcc)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CXX", f"c++ -nostdinc -I{tmp_path}")
    assert f"Set CUDA_HOME={tmp_path}/kit" in toolchain.try_building(str(link), []).fix
    assert toolchain.try_building(str(nvcc), []).fix == f"Add {tmp_path}/nvidia/cu13/include to CPATH"
    monkeypatch.setenv("CPATH", f"{tmp_path}/nvidia/cu13/include")
    assert toolchain.try_building(str(nvcc), []) is None


def test_prebuild_gives_the_fix_for_a_missing_header(lab):
    source = "import torch.utils.cpp_extension as e; e.load('gl', ['gl.cpp'], extra_cflags=['-nostdinc'])"
    lab.script("#include <EGL/egl.h>\n", "gl.cpp"), lab.script(source, "needs_gl.py")
    assert "Fix: OpenGL or its EGL headers" in lab.run(*GPUGUARD, "prebuild", "needs_gl").output
