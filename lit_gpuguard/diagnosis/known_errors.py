"""The table of known errors and their fixes. Live verdicts, ``prebuild``, ``explain`` and restarts all read it.

To add one, add a row, and a log that shows it to ``tests/fixtures/field``.
"""

from __future__ import annotations

from typing import NamedTuple

from lit_gpuguard.diagnosis.memory import GPU_IS_FULL, HOST_IS_FULL
from lit_gpuguard.diagnosis.verdict import Cause


class Signature(NamedTuple):
    pattern: str
    advice: str
    cause: Cause = Cause.RANK_EXCEPTION
    explains: str = ""
    """A pattern for the vaguer errors that follow from this message, where a log shows the two apart."""
    is_symptom: bool = False
    """It often follows from another failure, so any other error is the better lead."""
    is_transient: bool = False
    """It comes from the machine, so ``--restarts`` starts the job again."""
    is_lack_of_memory: bool = False
    where: str = ""
    """A pattern that the traceback's files or lines, or the message, must match too."""
    shows: str = ""
    """A pattern for a part further down in the message that the verdict must quote."""
    source: str = ""
    """A public report of it, or its documentation."""


LOCK_ADVICE = (
    "A build lock is stale, or two jobs raced for it. `gpuguard clean` lists stale locks, and with --yes removes them; "
    "guard_jit() or `gpuguard run` prevents both."
)
HOST_MEMORY_ADVICE = (
    "Use less host memory (fewer loader workers, a smaller cache), or raise the job's memory limit. "
    "`dmesg` or `sacct` shows whether the kernel's out-of-memory killer struck."
)
ANY_BUILD_ADVICE = "Fix the compiler's first error. `gpuguard prebuild` builds a JIT extension without a training."
BUILD_MEMORY_ADVICE = "The host probably ran out of memory while an extension was built. Set MAX_JOBS=2, or make -j2."
SHARED_MEMORY_ADVICE = (
    "/dev/shm is too small or not writable. Enlarge it (docker run --shm-size=8g), or use fewer loader workers."
)
_NCCL_ADVICE = (
    "NCCL failed, and its own message tells why. Run with NCCL_DEBUG=WARN and read the first warning of any rank. "
    "`gpuguard doctor` tests the path between the GPUs."
)
_GPU_ERROR = r"CUDA|NCCL|cuBLAS|cuDNN"
_BUILD_ERROR = r"building extension|compiling objects|building wheel|ninja|\.so: cannot open"

BROKEN_GPU = Signature(
    # The other Xids, such as 13, 31 and 43, usually come from the program's own kernels.
    r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable"
    r"|Xid \([^)]*\): (48|62|64|74|79|94|95|119|120|140)\b"
    r"|fallen off the bus|GPU is lost|GPU requires reset|Unable to determine the device handle for GPU"
    r"|over nvlink or a hardware error",
    "A GPU has failed: this is a fault of the hardware or its driver, not of your code. Check `nvidia-smi -q` and "
    "the Xid lines of `dmesg`, have the GPU reset or replaced, and resume on another one.",
    explains=_GPU_ERROR,
    is_transient=True,
    source="https://github.com/vllm-project/vllm/issues/5222",
)
OOM_KILL = Signature(
    r"oom[_-]kill|OOMKilled|Out of memory: Kill|Exceeded (job|step) memory limit|TERM_MEMLIMIT"
    r"|killed due to (the node running low on memory|memory pressure)",
    HOST_MEMORY_ADVICE,
    Cause.RANK_KILLED,
    explains="DataLoader worker",
    source="https://github.com/ray-project/ray/issues/14394",
)
_MACHINE = (
    BROKEN_GPU,
    Signature(
        r"Driver/library version mismatch|driver version is insufficient|NVIDIA driver on your system is too old"
        r"|Error 80[234]: |system not yet initialized|Found no NVIDIA driver",
        "The NVIDIA driver is missing, not ready or does not fit this torch. Check `nvidia-smi`, reboot after a "
        "driver update, and on NVSwitch machines start nvidia-fabricmanager.",
        explains=_GPU_ERROR,
        source="https://github.com/gpustack/gpustack/issues/1254",
    ),
    Signature(
        r"ibv_reg_(dmabuf_)?mr\w* failed with error (Invalid argument|Bad address|Operation not supported)",
        "InfiniBand refused to register memory, often the GPU's. Check that nvidia-peermem is loaded and fits the "
        "driver. NCCL_NET_GDR_LEVEL=LOC shows whether the job runs without GPUDirect.",
        explains="NCCL",
        source="https://github.com/NVIDIA/nccl/issues/1842",
    ),
    Signature(
        r"ibv_(reg_mr|create_cq|create_qp)\w* failed|RLIMIT_MEMLOCK",
        "InfiniBand could not lock memory. Lift the memlock limit on every node: `ulimit -l unlimited`, "
        "or docker run --ulimit memlock=-1.",
        explains="NCCL",
        source="https://github.com/NVIDIA/nccl-tests/issues/206",
    ),
    Signature(
        r"NET/IB\w* ?:.*(Got completion|async (fatal )?event.*(error|fatal))|ibv_modify_qp failed|IBV_WC_RETRY_EXC_ERR",
        "The InfiniBand or RoCE fabric lost traffic, unless a rank on another node died first. Check the links "
        "(`ibstat`), NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 shows whether the job runs without it.",
        Cause.TRANSPORT_STALLED,
        explains="NCCL",
        is_transient=True,
        source="https://github.com/NVIDIA/nccl/issues/426",
    ),
    Signature(
        r"socket\w*Connect\w*:.*(failed|returned|timed out)|Connect to \S+<\d+> failed|Call to connect returned",
        "NCCL cannot reach a peer at the address that it chose, which is often Docker's bridge or a VPN. Set "
        "NCCL_SOCKET_IFNAME to the interface that joins the nodes (see `ip address`), and check the firewall.",
        Cause.TRANSPORT_STALLED,
        explains="NCCL",
        is_transient=True,
        source="https://github.com/NVIDIA/nccl-tests/issues/162",
    ),
    Signature(
        r"connectFullMesh failed|gloo.*(Unable to find (interface|address) for|connect \[[^]]*\]:\d+: )",
        "gloo cannot reach a peer at the address of its host name. Set GLOO_SOCKET_IFNAME to the interface that "
        "joins the nodes (see `ip address`), and check the firewall.",
        Cause.TRANSPORT_STALLED,
        is_transient=True,
        source="https://github.com/vllm-project/vllm/issues/5094",
    ),
    Signature(
        r"no socket interface found",
        "NCCL_SOCKET_IFNAME matches no interface. Unset it, or name one from `ip address`.",
        explains="NCCL",
        source="https://github.com/EasonXiao-888/MambaTree/issues/14",
    ),
    Signature(
        r"NVLink SHARP|NVLS.{0,80}(fail|error)|nvls\.cc:\d+ NCCL WARN",
        "NCCL cannot set up NVLS, its multicast over NVSwitch. Set NCCL_NVLS_ENABLE=0 to run without it. To repair "
        "it, reset the GPUs and restart the Fabric Manager, or reboot.",
        explains=r"NCCL",
        source="https://github.com/NVIDIA/nccl/issues/1488",
    ),
    Signature(
        r"p2p\.cc?:\d+ NCCL WARN|failed to open CUDA IPC handle|failed to peer with device|cudaIpcOpenMemHandle",
        "NCCL's peer-to-peer path between the GPUs failed. Run `gpuguard doctor`, or set NCCL_P2P_DISABLE=1. In "
        "Docker, give the ranks one container, or --ipc=host and --pid=host.",
        explains=r"NCCL",
        source="https://github.com/NVIDIA/nccl/issues/360",
    ),
    Signature(
        r"peer access is not supported between|peer mapping resources exhausted",
        "The GPUs cannot reach one another directly. Run `gpuguard doctor`, or try NCCL_P2P_DISABLE=1.",
        explains="NCCL",
        source="https://github.com/vllm-project/vllm/issues/406",
    ),
    Signature(
        r"Error while (creating|attaching to) shared memory segment|failed to extend /dev/shm|posix_fallocate failed"
        r"|killed by signal: Bus error|bus error encountered in worker|No space left on device.*/dev/shm"
        r"|unable to (write to file </torch_|allocate shared memory)",
        SHARED_MEMORY_ADVICE,
        explains="NCCL|DataLoader worker",
        source="https://github.com/NVIDIA/nccl/issues/342",
    ),
    Signature(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+",
        "A disk is full, or its quota is used up. Free disk space where the job writes (`df -h`, `df -i`): "
        "checkpoints, logs, caches and TMPDIR.",
        source="https://github.com/zai-org/ChatGLM-6B/issues/1166",
    ),
    Signature(
        r"Too many open files|received 0 items of ancdata",
        "The limit on open files is too low. Raise it with `ulimit -n 65536`, use fewer loader workers, or call "
        "torch.multiprocessing.set_sharing_strategy('file_system').",
        explains="NCCL|DataLoader worker|Pin memory thread",
        source="https://github.com/rusty1s/himp-gnn/issues/7",
    ),
    Signature(
        r"can't start new thread|pthread_create failed|fork: (retry: )?Resource temporarily unavailable",
        "The limit on processes and threads is reached. Raise `ulimit -u` or the container's limit on pids, "
        "or use fewer loader workers and a lower OMP_NUM_THREADS.",
        source="https://github.com/pytorch/pytorch/issues/72107",
    ),
)

# The first that matches wins, so the machine's faults come before the errors that they lead to.
SIGNATURES = (
    *_MACHINE,
    Signature(
        r"\bBuildLockError|No such file or directory: .*torch_extensions.*/lock",
        LOCK_ADVICE,
        Cause.JIT_LOCK,
        source="https://github.com/nerfstudio-project/gsplat/issues/297",
    ),
    Signature(
        r"Lock file exists in build directory",
        LOCK_ADVICE,
        Cause.JIT_LOCK,
        is_symptom=True,
        source="https://github.com/NVlabs/nvdiffrast/issues/67",
    ),
    Signature(
        r"\b(glm/\w+\.hpp|cutlass/[\w/]+\.h|fmt/\w+\.h|json/json\.hpp|pcg32\.h|Eigen/\w+).{0,3}: No such file"
        r"|dependencies/[\w/.]+: No such file|you have not cloned .{0,40}submodules|forgot .{0,30}--recursive"
        r"|submodules/[\w-]+.{0,60}(not installable|does not appear to be a Python project)"
        r"|Directory .{0,80}submodules/.{0,60}is not installable",
        "The clone lacks its submodules. Run `git submodule update --init --recursive` in it, and build again. A "
        "downloaded archive never has them: use `git clone --recursive`.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/graphdeco-inria/gaussian-splatting/issues/385",
    ),
    Signature(
        r"(cuda(_runtime(_api)?|_fp16)?\.h|cu(sparse|blas\w*|solver\w*|rand\w*)\.h|host_(config|defines)\.h|nv/target"
        r"|(thrust|cub)/[\w/.]+).{0,3}: No such file",
        "The compiler does not find CUDA's headers. Install the full toolkit that matches torch.version.cuda, and "
        "set CUDA_HOME to its root, which is not the folder of a link to nvcc. If pip has installed the headers, "
        "add its nvidia/*/include to CPATH. `gpuguard doctor` finds them.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/graphdeco-inria/gaussian-splatting/issues/129",
    ),
    Signature(
        r"Python\.h.{0,3}: No such file",
        "Python's headers are missing. Install python3-dev, for the version that you run.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/tianzhi0549/FCOS/issues/71",
    ),
    Signature(
        r"crypt\.h.{0,3}: No such file",
        "conda's compiler lacks crypt.h. Run `conda install -c conda-forge libxcrypt`, and add "
        "$CONDA_PREFIX/include to CPATH.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/stanford-futuredata/ColBERT/issues/309",
    ),
    Signature(
        r"cannot find -l(cuda|cudart|nvrtc)\b",
        "The linker does not find CUDA's libraries. Add $CUDA_HOME/lib64 and $CUDA_HOME/lib64/stubs to "
        "LIBRARY_PATH; in conda they are lib and lib/stubs. LD_LIBRARY_PATH does not help here.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/372",
    ),
    Signature(
        r"\bFLT_MAX.{1,3} (is undefined|was not declared)",
        "Newer CUDA no longer includes it. Add `#include <cfloat>` to that file, mostly simple_knn.cu, and build "
        "again.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/graphdeco-inria/gaussian-splatting/issues/1296",
    ),
    Signature(
        r"error.{0,60}\bu?int(ptr|\d+)_t.{1,3}( is undefined| has not been declared| does not name|$| in namespace)",
        "gcc 13 no longer includes it. Add `#include <cstdint>` to that file, mostly rasterizer_impl.h, and build "
        "again.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/ashawkey/diff-gaussian-rasterization/pull/22",
    ),
    Signature(
        r"C\+\+(17|20) or later compatible compiler|You need C\+\+(17|20)|error.{0,40}torch::enumtype::k",
        "The extension asks for an older C++ than this torch needs. Change -std=c++14 to c++17 in its setup.py, or "
        "to the standard that the error names, or use its newest release.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/277",
    ),
    Signature(
        r"parameter packs not expanded with",
        "nvcc before 11.6.2 cannot read gcc 11's headers. Build with gcc-10 (CC=gcc-10 CXX=g++-10), or install a "
        "newer CUDA toolkit and set CUDA_HOME.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVIDIA/nccl/issues/650",
    ),
    Signature(
        r"detected CUDA version .{0,20} mismatches the version",
        "nvcc and torch are of different CUDA releases. Install the toolkit that matches torch.version.cuda and set "
        "CUDA_HOME to it, or install the torch that was built for this toolkit.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/PKUHaoWang/EmbodiedOcc2/issues/6",
    ),
    Signature(
        r"Unknown CUDA arch|Unknown compute capability|_get_cuda_arch_flags|arch_list\[-1\]",
        "The build cannot tell which GPU it is for, or this torch does not know that GPU. Set TORCH_CUDA_ARCH_LIST, "
        "as to 8.6+PTX, and for tiny-cuda-nn TCNN_CUDA_ARCHITECTURES, as to 86.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/rusty1s/pytorch_sparse/issues/234",
    ),
    Signature(
        r"(cc1plus|cc1|cicc|nvcc): error while loading shared libraries",
        "The compiler itself lacks a library. Load its module in full, or add that library's folder to "
        "LD_LIBRARY_PATH.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/337",
    ),
    Signature(
        r"Command '\['where', 'cl'\]'|Could not locate a supported Microsoft Visual C"
        r"|Microsoft Visual C\+\+ 14.{0,20}required"
        r"|unsupported Microsoft Visual Studio|Cannot find compiler 'cl\.exe'",
        "The build needs a cl.exe that this CUDA supports. Install Visual Studio's build tools, and run "
        "vcvars64.bat first.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/nvdiffrast/issues/46",
    ),
    Signature(
        r"nvcc.{0,3}: (command )?not found|No such file or directory: '\S*nvcc'",
        "nvcc is not where CUDA_HOME says. Install the CUDA toolkit that matches torch.version.cuda, and set "
        "CUDA_HOME to that one folder, with no colon.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVIDIA/apex/issues/368",
    ),
    Signature(
        r"No module named 'torch'",
        "pip builds in an environment of its own, which has no torch. Install torch first, and then the extension "
        "with `pip install --no-build-isolation`.",
        where=r"pip-build-env|get_requires_for_build|pyproject_hooks|setup\.py|<string>",
        source="https://github.com/ModelCloud/GPTQModel/issues/1528",
    ),
    Signature(
        r"cooperative_groups.{0,30}labeled_partition",
        "gsplat needs compute capability 7.0 or later. Take older ones out of TORCH_CUDA_ARCH_LIST.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/nerfstudio-project/gsplat/issues/226",
    ),
    Signature(
        r"error: (filesystem|optional|variant|string_view): No such file|too old version of GCC",
        "The compiler is too old for C++17. Install gcc 9 or later, and point CC, CXX and c++ at it.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/352",
    ),
    Signature(
        r"Compile PreCompile Header fail",
        "This gsplat writes a header into torch's own folder, and lacks the permission. Upgrade gsplat, or install "
        "torch in an environment of your own.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/nerfstudio-project/gsplat/issues/599",
    ),
    Signature(
        r"Ninja is required to load C\+\+ extensions",
        "Install ninja (pip install ninja), and check PATH inside the process: IDEs and services have their own.",
        Cause.JIT_BUILD_FAILED,
        source="https://github.com/NVlabs/nvdiffrast/issues/35",
    ),
    Signature(
        r"No CUDA toolkit found|CUDA_HOME environment variable is not set",
        "Install the CUDA toolkit that matches torch.version.cuda and set CUDA_HOME, or use a prebuilt wheel.",
        Cause.JIT_BUILD_FAILED,
        explains="NoneType",  # gsplat and nerfacc only warn, and leave their extension as None
        source="https://github.com/apple/ml-sharp/issues/52",
    ),
    Signature(
        r"Unsupported gpu architecture|Value '(sm_\w+|c\+\+\d+)' is not defined for option",
        "nvcc is too old for this GPU or this torch. Install a newer CUDA toolkit, the one that matches "
        "torch.version.cuda, and point CUDA_HOME at it.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/239",
    ),
    Signature(
        r"unsupported GNU version",
        "This CUDA toolkit needs an older gcc. Point CC and CXX at one, or install a newer toolkit.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/pytorch/pytorch/issues/136556",
    ),
    Signature(
        r"eglInitialize\(\) failed|eglGetDisplay\(\) failed|EGL/egl\.h|OpenGL 4\.4 or later is required"
        r"|RasterizeGLStateWrapper\(|(GL/\w+|KHR/khrplatform)\.h.{0,3}: No such|cannot find -l(EGL|GL)\b"
        r"|eglCreateContext.{0,20}failed|glewInit\(\) failed",
        "OpenGL or its EGL headers are not available. Install libegl1-mesa-dev and a driver with OpenGL, "
        "or use nvdiffrast's CUDA context, RasterizeCudaContext; "
        "in threestudio set both system.renderer.context_type=cuda and system.exporter.context_type=cuda.",
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/nvdiffrast/issues/58",
    ),
    Signature(
        r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9|code=137\]"
        r"|virtual memory exhausted|cc1plus: out of memory|\.o\] Error 137"
        r"|\bKilled$[\s\S]*ninja: build stopped",
        BUILD_MEMORY_ADVICE,
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/NVlabs/instant-ngp/issues/121",
    ),
    Signature(
        r"Could not find compatible tinycudann extension|tinycudann was built for lower compute capability"
        r"|DLL load failed while importing _\d+_C",
        "tiny-cuda-nn was built for another GPU or torch. Build it again on this machine, with "
        "TCNN_CUDA_ARCHITECTURES set to this GPU's compute capability, as 86 for 8.6. Delete its build/ folder, and "
        "install it again from source with `pip install --no-build-isolation --no-cache-dir --force-reinstall "
        "--no-deps`.",
        is_symptom=True,
        source="https://github.com/NVlabs/tiny-cuda-nn/issues/230",
    ),
    Signature(
        r"undefined symbol: (_Z|THP|cuda|__cuda)|DLL load failed while importing (_C|csrc|\w+_(cuda|plugin))\b"
        r"|lib(c10|torch)\w*\.so: cannot open shared object",
        "The extension was built for another torch. Rebuild it for this torch, or install the wheel that was built "
        "for this torch and CUDA. Delete its build/ folder, and install it again from source with `pip install "
        "--no-build-isolation --no-cache-dir --force-reinstall --no-deps`. For a JIT extension, delete its folder "
        "in ~/.cache/torch_extensions.",
        explains=_BUILD_ERROR,
        source="https://github.com/nerfstudio-project/nerfstudio/issues/3455",
    ),
    Signature(
        r"lib(cudart|nvrtc|cublas\w*|cusparse)\.so[.\d]*: cannot open shared object",
        "The extension was built for another CUDA than this environment has. Rebuild it here, or install that "
        "CUDA's runtime and add its lib folder to LD_LIBRARY_PATH.",
        source="https://github.com/camenduru/gaussian-splatting-colab/issues/7",
    ),
    Signature(
        r"version .(GLIBCXX|CXXABI)_[\d.]+' not found",
        "The extension was built with a newer gcc than the libstdc++ that Python loads, which is mostly conda's. "
        "Run `conda install -c conda-forge libstdcxx-ng`, or rebuild it with conda's compiler.",
        source="https://github.com/FFTAI/Wiki-GRx-Gym/issues/6",
    ),
    Signature(
        r"allocate (more than 1EB|\d{3,}\.\d+ GiB|[\d.]+ [TPE]iB)|bad.alloc.{0,20}cudaErrorMemoryAllocation"
        r"|numel: integer multiplication overflow|Storage size calculation overflowed|negative dimension",
        "This is not a memory shortage. The rasterizer or simple-knn was probably built for another GPU, so its "
        "kernels do not run and a size is garbage. Rebuild both with this GPU's architecture in "
        "TORCH_CUDA_ARCH_LIST. Delete its build/ folder, and install it again from source with `pip install "
        "--no-build-isolation --no-cache-dir --force-reinstall --no-deps`. If it trained for a while first, look "
        "for NaN or huge scales.",
        where=r"diff_\w*rasteri|rasterize_gaussians|distCUDA2|simple_knn",
        source="https://github.com/donydchen/mvsplat/issues/104",
    ),
    Signature(
        r"an illegal memory access",
        "The rasterizer failed on the GPU. Rebuild it and simple-knn for this GPU (TORCH_CUDA_ARCH_LIST), with "
        "`-Xcompiler -fno-gnu-unique` among nvcc's flags. With several GPUs, call torch.cuda.set_device(local_rank) "
        "before creating anything: it works on the current GPU, whichever its tensors are on.",
        where=r"diff_\w*rasteri|rasterize_gaussians",
        is_transient=True,
        source="https://github.com/graphdeco-inria/diff-gaussian-rasterization/pull/10",
    ),
    Signature(
        r"No module named '(nvdiffrast|renderutils)_plugin",
        "The plugin's build failed unseen, or nvdiffrast 0.3.3 or older cannot import it under torch 2.14. Update "
        "nvdiffrast. `gpuguard prebuild nvdiffrast` shows the compiler's error.",
        is_symptom=True,
        source="https://github.com/NVlabs/nvdiffrast/issues/46",
    ),
    Signature(
        r"module '(nerfacc|gsplat)[\w.]*csrc' has no attribute|cannot import name '(csrc|_C)' from"
        r"|No module named '(diff_\w+|simple_knn|tinycudann|fused_ssim)[\w.]*'",
        "The compiled part of this extension is not installed. Fetch the sources with `git submodule update --init "
        "--recursive`, and reinstall it from source with `pip install --no-build-isolation`. Do not run Python "
        "inside its source folder, which hides the installed one.",
        is_symptom=True,
        source="https://github.com/VISION-SJTU/Lightning-NeRF/issues/4",
    ),
    Signature(
        r"assert len\(sources\) > 0|\AAssertionError\Z",
        "This release of the library came without its CUDA sources. Reinstall it from git, or take another release.",
        where=r"cpp_extension\.py _write_ninja_file",
        source="https://github.com/nerfstudio-project/nerfstudio/issues/1405",
    ),
    Signature(
        r"'NoneType' object has no attribute",
        "The library found no nvcc, and turned its kernels off. Install the CUDA toolkit that matches "
        "torch.version.cuda, put nvcc on PATH and set CUDA_HOME, or use a prebuilt wheel.",
        where=r"(nerfacc|gsplat)[/\\]cuda[/\\]",
        is_symptom=True,
        source="https://github.com/nerfstudio-project/nerfacc/issues/89",
    ),
    Signature(
        r"cudaGraphicsGL\w+\(|cudaGraphicsMapResources\(|libEGL\S*: cannot open",
        "CUDA cannot share buffers with OpenGL here. Use nvdiffrast's RasterizeCudaContext; in threestudio set both "
        "system.renderer.context_type=cuda and system.exporter.context_type=cuda.",
        source="https://github.com/NVlabs/nvdiffrast/issues/131",
    ),
    Signature(
        r"(resolution|width and height) must be (divisible by 8|\[<=2048)",
        "nvdiffrast's CUDA rasterizer before 0.3.3 takes only multiples of 8, up to 2048. Update nvdiffrast, or "
        "change the resolution.",
        source="https://github.com/NVlabs/nvdiffrast/issues/193",
    ),
    Signature(
        r"\bBuildError|Error building extension|Error compiling objects|nvcc fatal"
        r"|\.(cu|cuh|cpp|cc|c|h|hpp)[:(][\d:)]+ (fatal )?error: "
        r"|Command '\['ninja', .* returned non-zero",
        ANY_BUILD_ADVICE,
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
        source="https://github.com/nerfstudio-project/gsplat/issues/461",
    ),
    Signature(
        r"torch_extensions\S*\.so: cannot open shared object file",
        "The build left no library, because it failed in another rank or in an earlier run. "
        "`gpuguard prebuild` builds it alone and shows the compiler's error.",
        Cause.JIT_BUILD_FAILED,
        is_symptom=True,
        source="https://github.com/nerfstudio-project/gsplat/issues/649",
    ),
    Signature(
        r"No backend type associated with device type cpu|Tensors must be CUDA and dense",
        "NCCL reduces only tensors on the GPU. Move the value or the metric to self.device, or drop sync_dist=True "
        "for it.",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/5641",
    ),
    Signature(
        r"doesn't have NCCL built in",
        'This torch has no NCCL, as on Windows. Use gloo: process_group_backend="gloo" in the strategy.',
        source="https://github.com/fishaudio/fish-diffusion/issues/2",
    ),
    Signature(
        r"modified by an inplace operation: \[torch\.\S+ \[\d+\]\] is at",
        "If the model has BatchNorm and runs twice before one backward pass, DDP has overwritten its buffers in "
        "between. Pass broadcast_buffers=False, or use SyncBatchNorm. Otherwise "
        "torch.autograd.set_detect_anomaly(True) names the operation.",
        source="https://github.com/pytorch/pytorch/issues/22095",
    ),
    Signature(
        r"Can't (pickle|get) local object|Can't pickle <function|cannot pickle '",
        'A spawned process gets its objects by pickle. Use strategy="ddp", or SafeDDP() with its default start '
        "method, in place of ddp_spawn. Or replace the lambda or local function with one at the top of a module.",
        where=r"spawn|reduction\.py|ForkingPickler",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/1457",
    ),
    Signature(
        r"could not find the monitored key|conditioned on metric .{0,80} which is not available",
        "Log the monitored value under that name on every rank, with sync_dist=True, and without rank_zero_only.",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/15852",
    ),
    Signature(
        r"Expected all tensors to be on the same device.{0,120}cuda:\d+.{0,60}cuda:\d+",
        'A tensor was made on GPU 0 before this rank had its own GPU, as by device="cuda" in __init__. Register it '
        "as a buffer, or make it on self.device. DeviceGuard() lists such tensors.",
        source="https://github.com/flatironinstitute/deepblast/issues/108",
    ),
    Signature(
        r"Expected to have finished reduction in the prior",
        "Pass find_unused_parameters=True to DistributedDataParallel, or freeze the unused parameters.",
        where=r"\A(?![\s\S]*lightning)[\s\S]*nn/parallel/distributed",
        shows=r"Parameters which did not receive grad.{0,300}",
        source="https://github.com/open-mmlab/mmdetection3d/issues/488",
    ),
    Signature(
        r"parameters that were not used in producing the loss|Expected to have finished reduction in the prior",
        "Use strategy='safe_ddp_find_unused_parameters_true' (threestudio: gpuguard.find_unused_parameters=true), "
        "or freeze the unused parameters.",
        shows=r"Parameters which did not receive grad.{0,300}",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/17212",
    ),
    Signature(
        r"Expected to mark a variable ready only once",
        "DDP got two gradients for one parameter in one step. With activation checkpointing, pass "
        "use_reentrant=False to checkpoint(). Otherwise look for a parameter that is used outside forward().",
        source="https://github.com/huggingface/transformers/issues/23801",
    ),
    Signature(
        r"by returning None in distributed training is not supported",
        "Skip a batch on all ranks together: `if self.trainer.strategy.reduce_boolean_decision(skip, all=False): "
        "return sum(p.sum() for p in self.parameters()) * 0`.",
        source="https://github.com/Lightning-AI/pytorch-lightning/pull/19918",
    ),
    Signature(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "Two ranks took one GPU. Start at most one rank per GPU, check CUDA_VISIBLE_DEVICES, "
        "and call torch.cuda.set_device(local_rank) first.",
        explains="NCCL",
        source="https://github.com/Peterande/D-FINE/issues/289",
    ),
    Signature(
        r"invalid device ordinal",
        "A rank asked for a GPU that it cannot see. Start at most one rank per GPU, and check CUDA_VISIBLE_DEVICES.",
        source="https://github.com/tatsu-lab/stanford_alpaca/issues/67",
    ),
    Signature(
        r"Expected reduction dim.{0,40}(non-zero size|numel\(\) == 0)|zero-size array to reduction|tensor of 0 elements"
        r"|must have shape \[(>0|.*>0)|out of bounds for dimension \d+ with size 0|Surface level must be within volume",
        "The input is empty: the geometry has no surface, so its mesh has no vertices. Look at the last renders. "
        "Check the geometry's initialisation and learning rate, and set the level to one that the field reaches; in "
        "threestudio, system.geometry.isosurface_threshold=auto or a lower number.",
        where=r"isosurface|mesh|nvdiffrast|marching|mcubes|dmtet",
        source="https://github.com/threestudio-project/threestudio/issues/40",
    ),
    Signature(
        r"invalid gradient at index \d+ - got \[0\b",
        "No Gaussian is left, so the rasterizer got empty tensors. Check the first point cloud and the cameras' "
        "scale, and prune less: a lower opacity threshold, or no limit on size.",
        source="https://github.com/graphdeco-inria/gaussian-splatting/issues/472",
    ),
    Signature(
        r"invalid configuration argument|Cuda error: 9\[|cutlass_matmul\.h.{0,40}Error Internal|Got cutlass error",
        "A kernel was probably given an empty tensor: no ray has a sample, or the mesh or the point cloud is empty. "
        "Skip the call when there are none. If it happens in every step, check the scene's bounds and cameras, and "
        "update the occupancy grid before sampling.",
        source="https://github.com/nerfstudio-project/nerfacc/issues/207",
    ),
    Signature(
        r"Expected reduction dim.{0,40}(non-zero size|numel\(\) == 0)|cannot reshape tensor of 0 elements",
        "The input is empty: no sample, point or vertex is left. Find the mask or the threshold that removed them "
        "all, and skip the step where that is allowed.",
        source="https://github.com/G-1nOnly/AniSDF/issues/5",
    ),
    Signature(
        r"no kernel image is available|Cuda error: (98|209)\[|invalid device function"
        r"|PTX was compiled with an unsupported toolchain|is not compatible with the current PyTorch install",
        "torch or an extension was not built for this GPU. Install a build that supports it, "
        "or build again with its architecture in TORCH_CUDA_ARCH_LIST; for tiny-cuda-nn, TCNN_CUDA_ARCHITECTURES.",
        is_symptom=True,
        source="https://github.com/thomasbrandon/mish-cuda/issues/10",
    ),
    Signature(
        r"CUDA-capable devices? ?(\(s\) )?(are|is/are) busy or unavailable",
        "Another process has this GPU to itself. Pick free GPUs with claim_gpus() or `gpuguard run --gpus N`.",
        source="https://github.com/pytorch/pytorch/issues/3871",
    ),
    Signature(
        r"Cuda error: 700\[|subtriangle count overflow",
        "nvdiffrast failed on the GPU. Check that the mesh is not too large and that its indices are in range. With "
        "several GPUs, make the context on this rank's own; DeviceGuard() checks that.",
        is_transient=True,
        source="https://github.com/NVlabs/nvdiffrast/issues/197",
    ),
    Signature(
        r"an illegal memory access|must reside on the same device as input tensors",
        "If rank 0 is fine, an extension probably works on GPU 0 with another GPU's tensors. Call "
        "torch.cuda.set_device(local_rank) before creating anything, and add DeviceGuard() to find the tensor. "
        "CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_transient=True,
        source="https://github.com/NVIDIA/apex/issues/319",
    ),
    Signature(
        r"CUDA error: (device-side assert|misaligned address|an illegal instruction)|thread: \[.*Assertion .* failed",
        "A kernel failed, often over an index that is out of range. CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        explains=_GPU_ERROR,
        source="https://github.com/pytorch/pytorch/issues/48530",
    ),
    Signature(
        r"CUDA error: (unspecified launch failure|unknown error|the launch timed out)",
        "A kernel or the GPU itself failed. If `dmesg` has an Xid line, suspect the hardware. "
        "Otherwise CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_transient=True,
        source="https://github.com/pytorch/pytorch/issues/74235",
    ),
    Signature(
        r"allocate (more than 1EB|\d{5,}\.\d+ GiB|\d{2,}\.\d+ TiB|[\d.]+ [PE]iB|\d{14,} bytes)",
        "This is not a memory shortage: no real tensor is so large. Find where the size comes from. "
        "If a collective delivered it, the ranks are out of step.",
        source="https://github.com/pytorch/pytorch/issues/145965",
    ),
    Signature(
        GPU_IS_FULL.pattern,
        "Use less GPU memory: lower the batch size or resolution. "
        "Check with `gpuguard doctor` that no other process uses the GPU.",
        explains="NCCL",
        is_lack_of_memory=True,
        source="https://github.com/threestudio-project/threestudio/issues/170",
    ),
    Signature(
        r"DataLoader worker \(pid.*is killed by signal: Killed",
        f"A loader worker got SIGKILL, which usually means that the host ran out of memory. {HOST_MEMORY_ADVICE}",
        is_transient=True,
        source="https://github.com/pytorch/pytorch/issues/8976",
    ),
    OOM_KILL,
    Signature(
        r"A worker died or was killed while executing a task|actor is dead because its worker process has died",
        "Ray lost a worker process, and does not know how. Read that worker's own log for a crash. If it has none, "
        f"the host probably ran out of memory. {HOST_MEMORY_ADVICE}",
        Cause.RANK_KILLED,
        explains="actor died",
        is_symptom=True,
        source="https://github.com/verl-project/verl/issues/472",
    ),
    Signature(
        HOST_IS_FULL.pattern,
        HOST_MEMORY_ADVICE,
        is_lack_of_memory=True,
        source="https://github.com/pytorch/pytorch/issues/4387",
    ),
    Signature(
        r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)|Pin memory thread exited unexpectedly",
        "A loader worker died. Run with num_workers=0 to see why; 'Killed' usually means too little host memory.",
        is_symptom=True,
        is_transient=True,
        source="https://github.com/nerfstudio-project/nerfstudio/issues/1412",
    ),
    Signature(
        r"DataLoader timed out after",
        "A loader worker gave no batch in time. Run with num_workers=0 to see where the dataset blocks.",
        Cause.DATALOADER_STALLED,
        is_transient=True,
        source="https://github.com/pytorch/pytorch/issues/68643",
    ),
    Signature(
        r"address already in use|EADDRINUSE",
        "Another process holds the master port. Give this job its own MASTER_PORT, "
        "and look for leftover ranks with `gpuguard clean`.",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/401",
    ),
    Signature(
        r"execve\(\): .*: (No such file or directory|Permission denied)",
        "SLURM could not start the command. Check that it exists on the compute nodes, and that the job's script "
        "activates the environment that has it.",
        source="https://github.com/CSCfi/pytorch-ddp-examples/issues/1",
    ),
    Signature(
        r"unrecognized arguments:.* --local[-_]rank",
        "The launcher passes an option that the script does not take. Since torch 2.0, torch.distributed.launch "
        "spells it --local-rank, not --local_rank. torchrun passes neither, and sets LOCAL_RANK instead.",
        source="https://github.com/huggingface/pytorch-image-models/issues/1728",
    ),
    Signature(
        r"env:// rendezvous: environment variable \w+ expected",
        "The script expects a launcher to set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. "
        "Start it with `torchrun --nproc-per-node N`.",
        source="https://github.com/HRNet/HRNet-Semantic-Segmentation/issues/35",
    ),
    Signature(
        r"can't create new processes if CUDA is already initialized|Cannot re-initialize CUDA in forked",
        "Restart the kernel, and make no torch.cuda call before trainer.fit.",
        source="https://github.com/Lightning-AI/pytorch-lightning/pull/14709",
    ),
    Signature(
        r"\bResumeError",
        "The checkpoints are as they were. Make the script build the same fit at each start, with a seed for each "
        "random split. Or resume it by hand, from the checkpoint that the first verdict names.",
    ),
    Signature(
        r"Text embedding file .* not found",
        "threestudio's prompt encoder failed before it wrote the embeddings. Fix that process's error first. "
        "If it shows none, delete .threestudio_cache and set system.prompt_processor.spawn=false.",
        source="https://github.com/zzzyuqing/DreamMat/issues/29",
    ),
    Signature(
        r"(?s)(PytorchStreamReader failed|EOFError|UnpicklingError|Invalid argument).*(cache_path|threestudio_cache)",
        "A killed run left a truncated embedding. Delete .threestudio_cache/text_embeddings and run again.",
    ),
    Signature(
        r"Settings\S* (missing \d+ required|got an unexpected keyword)"
        r"|rasterize_gaussians\w*\(\): incompatible function",
        "Another version of the rasterizer is installed than this project calls; the forks share one name. "
        "Uninstall it, and install the one in this project's own submodule.",
        where=r"rasteriz",
        source="https://github.com/aipixel/GPS-Gaussian/issues/71",
    ),
    Signature(
        r"(too many|not enough) values to unpack",
        "Another fork of the rasterizer is installed than this project calls, with other results. Uninstall it, and "
        "install the one in this project's own submodule.",
        where=r"= rasterizer\(",
        source="https://github.com/aipixel/GPS-Gaussian/issues/71",
    ),
    Signature(
        r"cannot import name '\w+' from 'nerfacc|module 'nerfacc' has no attribute",
        "nerfacc 0.5 renamed most of its interface. Install the release that the project pins: nerfacc 0.3.5 for "
        "OccupancyGrid and ray_marching, 0.5 for OccGridEstimator.",
        source="https://github.com/autonomousvision/sdfstudio/issues/80",
    ),
    Signature(
        r"cannot import name '\w+' from 'igl'",
        "libigl 2.6 renamed it. Install libigl==2.5.1.",
        source="https://github.com/threestudio-project/threestudio/issues/523",
    ),
    Signature(
        r"cannot import name 'SceneManager' from 'pycolmap'",
        "This code needs the fork of pycolmap that its requirements.txt pins. Uninstall the official package first.",
        source="https://github.com/nerfstudio-project/gsplat/pull/887",
    ),
    Signature(
        r"cannot import name '\w+' from 'huggingface_hub",
        "This diffusers or transformers is older than huggingface_hub. Install huggingface_hub==0.25.2, or upgrade "
        "diffusers and transformers.",
        source="https://github.com/levihsu/OOTDiffusion/issues/230",
    ),
    Signature(
        r"No module named '(pytorch_lightning|lightning)\.[\w.]+'|cannot import name '\w+' from '(pytorch_)?lightning",
        "The code was written for another release of Lightning. Install the one that it pins, or an older Lightning "
        "1.x, or update the import: rank_zero_only, for one, is now in utilities.rank_zero.",
        source="https://github.com/deforum/deforum-stable-diffusion/issues/290",
    ),
    Signature(
        r"compiled using NumPy 1\.x|numpy\.dtype size changed|Numpy is not available|_ARRAY_API not found"
        r"|module 'numpy' has no attribute",
        "A package was made for an older NumPy. Install `numpy<2`, or `numpy<1.24` for np.float and np.int, or "
        "upgrade that package.",
        is_symptom=True,
        source="https://github.com/TorchDSP/torchsig/issues/238",
    ),
    Signature(
        r"cannot import name '\w+' from '.{0,200}-packages",
        "The installed package is of another version than this code expects. Install the version that the project's "
        "requirements pin.",
        is_symptom=True,
        source="https://github.com/autonomousvision/sdfstudio/issues/80",
    ),
    Signature(
        r"Weights only load failed",
        "From torch 2.6, torch.load takes only tensors by default. If you trust the file, pass weights_only=False, "
        "or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.",
        source="https://github.com/nerfstudio-project/nerfstudio/pull/3702",
    ),
    Signature(
        r"PytorchStreamReader failed (reading|locating)|Error while deserializing header|invalid load key",
        "The file is cut short, or is no checkpoint. If it was downloaded, delete it and download it again. If a "
        "run wrote it, use the checkpoint before it.",
        is_symptom=True,
        source="https://github.com/openai/shap-e/issues/3",
    ),
    Signature(
        r"Error\(s\) in loading state_dict",
        "The checkpoint does not fit the model. Build the model with the settings that it was trained with. Pass "
        "strict=False only if those keys may keep their first values. If the sizes differ because points were "
        "added, resize the parameters in on_load_checkpoint.",
        shows=r"(Missing key|Unexpected key|size mismatch).{0,300}",
        source="https://github.com/thu-ml/CRM/issues/7",
    ),
    Signature(
        r"__init__\(\) missing \d+ required",
        "The checkpoint lacks the module's arguments. Pass them to load_from_checkpoint, and call "
        "self.save_hyperparameters() in __init__ for later runs.",
        where=r"load_from_checkpoint|_load_state",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/4600",
    ),
    Signature(
        r"(Connect\w*|Timeout|Max retries|MaxRetry).{0,200}huggingface\.co|couldn't connect to '\S*huggingface",
        "The model hub cannot be reached. Set a proxy or HF_ENDPOINT, or download the model on another machine and "
        "give its local path, with HF_HUB_OFFLINE=1.",
        is_symptom=True,
        is_transient=True,
        source="https://github.com/bytedance/MVDream-threestudio/issues/13",
    ),
    Signature(
        r"GatedRepoError|RepositoryNotFoundError|is not a local folder and is not a valid model",
        "The model is gated, or has left the hub. Accept its terms and run `huggingface-cli login`, or name a copy "
        "that exists; in threestudio, with system.guidance.pretrained_model_name_or_path and the prompt "
        "processor's.",
        is_symptom=True,
        source="https://github.com/XPixelGroup/HYPIR/issues/49",
    ),
    Signature(
        r"FileURLRetrievalError|Cannot retrieve the public link|ERROR 404: |HTTP Error 404",
        "The download has moved, or is over its quota. Upgrade the project for its new link, or download the file "
        "by hand.",
        is_symptom=True,
        source="https://github.com/nerfstudio-project/nerfstudio/issues/3134",
    ),
    Signature(
        r"qt\.qpa\.\w+: could not|Error running command: colmap (feature_extractor|\w+_matcher)",
        "COLMAP's GPU features need a display or a CUDA build. Pass --no-gpu, or set QT_QPA_PLATFORM=offscreen.",
        is_symptom=True,
        source="https://github.com/nerfstudio-project/nerfstudio/issues/709",
    ),
    Signature(
        r"memory_efficient_attention\S* got an unexpected|No operator found for .memory_efficient|xFormers can't load",
        "This xformers does not fit this torch or diffusers. Upgrade to an xformers that was built for your "
        "torch and CUDA, or uninstall it: torch 2 has that attention built in.",
        is_symptom=True,
        source="https://github.com/threestudio-project/threestudio/issues/380",
    ),
    Signature(
        r"ValueError: Expected a parent|must be a `LightningModule`.{0,60}got",
        "The program mixes lightning.pytorch and pytorch_lightning. Import everything from one of the two.",
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/17485",
    ),
    Signature(
        r"unexpected keyword argument '(gpus|resume_from_checkpoint|auto_select_gpus|checkpoint_callback)'",
        'The code was written for Lightning 1. Write accelerator="gpu" and devices=N for gpus, and pass ckpt_path '
        "to fit.",
        source="https://github.com/lcn-kul/madress-2023/issues/1",
    ),
    Signature(
        r"No such file or directory: 'load/",
        "The project reads this file from its own folder. Run it from the root of the checkout, and download the "
        "file if the checkout lacks it.",
        source="https://github.com/GGGHSL/GraphDreamer/issues/5",
    ),
    Signature(
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param",
        "Every rank must build the same model. If one rank is said to have 0 parameters, "
        "an earlier collective failed or the ranks are out of step.",
        is_symptom=True,
        source="https://github.com/NJU-PCALab/STAR/issues/44",
    ),
    Signature(
        r"Detected mismatch between collectives on ranks|op\.preamble\.length <= op\.nbytes"
        r"|Message truncated ?: received \d+ bytes instead of",
        "Every rank must call the same collectives, in the same order and with the same sizes. "
        "Run with SafeDDP() to get each rank's line.",
        Cause.COLLECTIVE_MISMATCH,
        source="https://github.com/Lightning-AI/pytorch-lightning/issues/19106",
    ),
    Signature(
        r"ncclInvalid(Usage|Argument)",
        _NCCL_ADVICE,
        is_symptom=True,
        source="https://github.com/Peterande/D-FINE/issues/289",
    ),
    Signature(
        r"NCCL error|nccl(System|Internal|Remote|UnhandledCuda)Error",
        _NCCL_ADVICE,
        is_symptom=True,
        is_transient=True,
        source="https://github.com/NVIDIA/nccl/issues/1518",
    ),
    Signature(
        # torch, cuDNN, cuBLAS, Triton and nvdiffrast each have words of their own for it.
        r"CUDA (driver )?error: (?!invalid)|cuDNN error: CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)"
        r"|Triton Error \[CUDA\]",
        "A call of CUDA failed. If `dmesg` has an Xid line, suspect the GPU or its driver. "
        "Otherwise CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_symptom=True,
        is_transient=True,
        source="https://github.com/MIC-DKFZ/nnUNet/issues/1739",
    ),
    Signature(
        r"Input/output error|Stale file handle|Errno 107\] Transport endpoint is not connected|Host is down",
        "A disk or a mount has dropped out. Check it with `df` and `dmesg`, and resume once it is back.",
        is_symptom=True,
        is_transient=True,
        source="https://github.com/huggingface/transformers/issues/9732",
    ),
    Signature(
        r"Dist(Network|Store)Error|Connection\w*Error|(Read|Connect)Timeout|\bTimeoutError|socket\.timeout|timed out>"
        r"|gaierror|Temporary failure in name resolution|Name or service not known|Network is unreachable"
        r"|No route to host|RemoteDisconnected|IncompleteRead|ChunkedEncodingError|HTTP Error 50[0234]",
        "A connection failed or timed out. Check the network and the service at its other end, and resume.",
        is_symptom=True,
        is_transient=True,
        source="https://github.com/vllm-project/vllm/issues/19670",
    ),
)

LAST_WORDS = (
    Signature(
        r"NCCL INFO NVLS (Bind|Creat|Import)",
        "NCCL stands where it sets up NVLS, its multicast over NVSwitch. Set NCCL_NVLS_ENABLE=0, and check the "
        "Fabric Manager.",
        source="https://github.com/NVIDIA/nccl-tests/issues/216",
    ),
    Signature(
        r"NCCL INFO .*(Init COMPLETE|Launch mode|via P2P|Connected all)",
        "NCCL has connected, and its first transfer may never have finished. That is mostly a broken peer-to-peer "
        "path: run `gpuguard doctor`, or try NCCL_P2P_DISABLE=1, and turn off the IOMMU or ACS.",
        source="https://github.com/NVIDIA/nccl/issues/257",
    ),
    Signature(
        r"Setting up CUDA|Building extension module|Building wheel for \S+ .*\.\.\.\W*\Z",
        "If the machine froze, the compilers took its memory: set MAX_JOBS=2. "
        "A first build takes minutes, and `top` then shows a compiler. If none runs, a killed build has left its "
        "lock: run `gpuguard clean`.",
        source="https://github.com/nerfstudio-project/gsplat/issues/500",
    ),
    Signature(
        r"Processing text embeddings|Using prompt \[|Using view-dependent prompts",
        "threestudio's prompt encoder downloads its model under a lock, which a process of a killed run may still "
        "hold. `gpuguard doctor` lists such processes.",
        source="https://github.com/threestudio-project/threestudio/blob/01917163bf65c5753e2326423b23181763f2b3df/"
        "threestudio/models/prompt_processors/base.py",
    ),
)
"""What the last lines of a log suggest, where it shows no error."""
