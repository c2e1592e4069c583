"""Known error messages and their fixes, shared by live verdicts and by the reading of logs."""

from __future__ import annotations

import re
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


LOCK_ADVICE = (
    "A build lock is stale, or two jobs raced for it. `gpuguard clean` lists stale locks, and with --yes removes them; "
    "guard_jit() or `gpuguard run` prevents both."
)
HOST_MEMORY_ADVICE = (
    "Use less host memory (fewer loader workers, a smaller cache), or raise the job's memory limit. "
    "`dmesg` or `sacct` shows whether the kernel's out-of-memory killer struck."
)
SHARED_MEMORY_ADVICE = (
    "/dev/shm is too small or not writable. Enlarge it (docker run --shm-size=8g), or use fewer loader workers."
)
_NCCL_ADVICE = (
    "NCCL failed, and its own message tells why. Run with NCCL_DEBUG=WARN and read the first warning of any rank. "
    "`gpuguard doctor` tests the path between the GPUs."
)
_GPU_ERROR = r"CUDA|NCCL|cuBLAS|cuDNN"
_BUILD_ERROR = r"building extension|ninja|\.so: cannot open"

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
)
OOM_KILL = Signature(
    r"oom[_-]kill|OOMKilled|Out of memory: Kill|Exceeded (job|step) memory limit|TERM_MEMLIMIT"
    r"|killed due to (the node running low on memory|memory pressure)",
    HOST_MEMORY_ADVICE,
    Cause.RANK_KILLED,
    explains="DataLoader worker",
)
_MACHINE = (
    BROKEN_GPU,
    Signature(
        r"Driver/library version mismatch|driver version is insufficient|NVIDIA driver on your system is too old"
        r"|Error 80[234]: |system not yet initialized|Found no NVIDIA driver",
        "The NVIDIA driver is missing, not ready or does not fit this torch. Check `nvidia-smi`, reboot after a "
        "driver update, and on NVSwitch machines start nvidia-fabricmanager.",
        explains=_GPU_ERROR,
    ),
    Signature(
        r"ibv_reg_(dmabuf_)?mr\w* failed with error (Invalid argument|Bad address|Operation not supported)",
        "InfiniBand refused to register memory, often the GPU's. Check that nvidia-peermem is loaded and fits the "
        "driver. NCCL_NET_GDR_LEVEL=LOC shows whether the job runs without GPUDirect.",
        explains="NCCL",
    ),
    Signature(
        r"ibv_(reg_mr|create_cq|create_qp)\w* failed|RLIMIT_MEMLOCK",
        "InfiniBand could not lock memory. Lift the memlock limit on every node: `ulimit -l unlimited`, "
        "or docker run --ulimit memlock=-1.",
        explains="NCCL",
    ),
    Signature(
        r"NET/IB\w* ?:.*(Got completion|async (fatal )?event.*(error|fatal))|ibv_modify_qp failed|IBV_WC_RETRY_EXC_ERR",
        "The InfiniBand or RoCE fabric lost traffic, unless a rank on another node died first. Check the links "
        "(`ibstat`), NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 shows whether the job runs without it.",
        Cause.TRANSPORT_STALLED,
        explains="NCCL",
        is_transient=True,
    ),
    Signature(
        r"socket\w*Connect\w*:.*(failed|returned|timed out)|Connect to \S+<\d+> failed|Call to connect returned",
        "NCCL cannot reach a peer at the address that it chose, which is often Docker's bridge or a VPN. Set "
        "NCCL_SOCKET_IFNAME to the interface that joins the nodes (see `ip address`), and check the firewall.",
        Cause.TRANSPORT_STALLED,
        explains="NCCL",
        is_transient=True,
    ),
    Signature(
        r"connectFullMesh failed|gloo.*(Unable to find (interface|address) for|connect \[[^]]*\]:\d+: )",
        "gloo cannot reach a peer at the address of its host name. Set GLOO_SOCKET_IFNAME to the interface that "
        "joins the nodes (see `ip address`), and check the firewall.",
        Cause.TRANSPORT_STALLED,
        is_transient=True,
    ),
    Signature(
        r"no socket interface found",
        "NCCL_SOCKET_IFNAME matches no interface. Unset it, or name one from `ip address`.",
        explains="NCCL",
    ),
    Signature(
        r"peer access is not supported between|peer mapping resources exhausted",
        "The GPUs cannot reach one another directly. Run `gpuguard doctor`, or try NCCL_P2P_DISABLE=1.",
        explains="NCCL",
    ),
    Signature(
        r"Error while (creating|attaching to) shared memory segment|failed to extend /dev/shm|posix_fallocate failed"
        r"|killed by signal: Bus error|bus error encountered in worker|No space left on device.*/dev/shm"
        r"|unable to (write to file </torch_|allocate shared memory)",
        SHARED_MEMORY_ADVICE,
        explains="NCCL|DataLoader worker",
    ),
    Signature(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+",
        "A disk is full, or its quota is used up. Free disk space where the job writes (`df -h`, `df -i`): "
        "checkpoints, logs, caches and TMPDIR.",
    ),
    Signature(
        r"Too many open files|received 0 items of ancdata",
        "The limit on open files is too low. Raise it with `ulimit -n 65536`, or use fewer loader workers.",
        explains="NCCL|DataLoader worker|Pin memory thread",
    ),
    Signature(
        r"can't start new thread|pthread_create failed|fork: (retry: )?Resource temporarily unavailable",
        "The limit on processes and threads is reached. Raise `ulimit -u` or the container's limit on pids, "
        "or use fewer loader workers and a lower OMP_NUM_THREADS.",
    ),
)

# The first that matches wins, so the machine's faults come before the errors that they lead to.
SIGNATURES = (
    *_MACHINE,
    Signature(r"\bBuildLockError|No such file or directory: .*torch_extensions.*/lock", LOCK_ADVICE, Cause.JIT_LOCK),
    Signature(r"Lock file exists in build directory", LOCK_ADVICE, Cause.JIT_LOCK, is_symptom=True),
    Signature(
        r"Ninja is required to load C\+\+ extensions",
        "Install ninja (pip install ninja), and check PATH inside the process: IDEs and services have their own.",
        Cause.JIT_BUILD_FAILED,
    ),
    Signature(
        r"No CUDA toolkit found|CUDA_HOME environment variable is not set",
        "Install the CUDA toolkit that matches torch.version.cuda and set CUDA_HOME, or use a prebuilt wheel.",
        Cause.JIT_BUILD_FAILED,
        explains="NoneType",  # gsplat and nerfacc only warn, and leave their extension as None
    ),
    Signature(
        r"Unsupported gpu architecture|Value '(sm_\w+|c\+\+\d+)' is not defined for option",
        "nvcc is too old for this GPU or this torch. Install a newer CUDA toolkit, the one that matches "
        "torch.version.cuda, and point CUDA_HOME at it.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
    ),
    Signature(
        r"unsupported GNU version",
        "This CUDA toolkit needs an older gcc. Point CC and CXX at one, or install a newer toolkit.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
    ),
    Signature(
        r"eglInitialize\(\) failed|eglGetDisplay\(\) failed|EGL/egl\.h|OpenGL 4\.4 or later is required"
        r"|RasterizeGLStateWrapper\(",
        "OpenGL or its EGL headers are not available. Use nvdiffrast's CUDA context, RasterizeCudaContext; "
        "in threestudio set both system.renderer.context_type=cuda and system.exporter.context_type=cuda.",
        explains=_BUILD_ERROR,
    ),
    Signature(
        r"Killed signal terminated program|\bKilled$[\s\S]*ninja: build stopped",
        "The kernel probably killed the compiler for lack of memory. Set MAX_JOBS=4 or lower.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
    ),
    Signature(
        r"\bBuildError|Error building extension|nvcc fatal|\.(cu|cuh|cpp|cc|c|h|hpp)[:(][\d:)]+ (fatal )?error: "
        r"|Command '\['ninja', .* returned non-zero",
        "Fix the compiler's first error, then run `gpuguard prebuild` to build without starting a training.",
        Cause.JIT_BUILD_FAILED,
        explains=_BUILD_ERROR,
    ),
    Signature(
        r"torch_extensions\S*\.so: cannot open shared object file",
        "The build left no library, because it failed in another rank or in an earlier run. "
        "`gpuguard prebuild` builds it alone and shows the compiler's error.",
        Cause.JIT_BUILD_FAILED,
        is_symptom=True,
    ),
    Signature(
        r"parameters that were not used in producing the loss|Expected to have finished reduction in the prior",
        "Use strategy='safe_ddp_find_unused_parameters_true' (threestudio: gpuguard.find_unused_parameters=true), "
        "or freeze the unused parameters.",
    ),
    Signature(
        r"Expected to mark a variable ready only once",
        "DDP got two gradients for one parameter in one step. With activation checkpointing, pass "
        "use_reentrant=False to checkpoint(). Otherwise look for a parameter that is used outside forward().",
    ),
    Signature(
        r"by returning None in distributed training is not supported",
        "Skip a batch on all ranks together: `if self.trainer.strategy.reduce_boolean_decision(skip, all=False): "
        "return sum(p.sum() for p in self.parameters()) * 0`.",
    ),
    Signature(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "Two ranks took one GPU. Start at most one rank per GPU, check CUDA_VISIBLE_DEVICES, "
        "and call torch.cuda.set_device(local_rank) first.",
        explains="NCCL",
    ),
    Signature(
        r"invalid device ordinal",
        "A rank asked for a GPU that it cannot see. Start at most one rank per GPU, and check CUDA_VISIBLE_DEVICES.",
    ),
    Signature(
        r"no kernel image is available",
        "torch or an extension was not built for this GPU. Install a build that supports it, "
        "or build again with its architecture in TORCH_CUDA_ARCH_LIST.",
    ),
    Signature(
        r"CUDA-capable devices? ?(\(s\) )?(are|is/are) busy or unavailable",
        "Another process has this GPU to itself. Pick free GPUs with claim_gpus() or `gpuguard run --gpus N`.",
    ),
    Signature(
        r"an illegal memory access|must reside on the same device as input tensors",
        "If rank 0 is fine, an extension probably works on GPU 0 with another GPU's tensors. Call "
        "torch.cuda.set_device(local_rank) before creating anything, and add DeviceGuard() to find the tensor. "
        "CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_transient=True,
    ),
    Signature(
        r"CUDA error: (device-side assert|misaligned address|an illegal instruction)|thread: \[.*Assertion .* failed",
        "A kernel failed, often over an index that is out of range. CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        explains=_GPU_ERROR,
    ),
    Signature(
        r"CUDA error: (unspecified launch failure|unknown error|the launch timed out)",
        "A kernel or the GPU itself failed. If `dmesg` has an Xid line, suspect the hardware. "
        "Otherwise CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_transient=True,
    ),
    Signature(
        r"allocate (more than 1EB|\d{5,}\.\d+ GiB|\d{2,}\.\d+ TiB|[\d.]+ [PE]iB|\d{14,} bytes)",
        "This is not a memory shortage: no real tensor is so large. Find where the size comes from. "
        "If a collective delivered it, the ranks are out of step.",
    ),
    Signature(
        GPU_IS_FULL.pattern,
        "Use less GPU memory: lower the batch size or resolution. "
        "Check with `gpuguard doctor` that no other process uses the GPU.",
        explains="NCCL",
        is_lack_of_memory=True,
    ),
    Signature(
        r"DataLoader worker \(pid.*is killed by signal: Killed",
        f"A loader worker got SIGKILL, which usually means that the host ran out of memory. {HOST_MEMORY_ADVICE}",
        is_transient=True,
    ),
    OOM_KILL,
    Signature(
        r"A worker died or was killed while executing a task|actor is dead because its worker process has died",
        "Ray lost a worker process, and does not know how. Read that worker's own log for a crash. If it has none, "
        f"the host probably ran out of memory. {HOST_MEMORY_ADVICE}",
        Cause.RANK_KILLED,
        explains="actor died",
        is_symptom=True,
    ),
    Signature(HOST_IS_FULL.pattern, HOST_MEMORY_ADVICE, is_lack_of_memory=True),
    Signature(
        r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)|Pin memory thread exited unexpectedly",
        "A loader worker died. Run with num_workers=0 to see why; 'Killed' usually means too little host memory.",
        is_symptom=True,
        is_transient=True,
    ),
    Signature(
        r"DataLoader timed out after",
        "A loader worker gave no batch in time. Run with num_workers=0 to see where the dataset blocks.",
        Cause.DATALOADER_STALLED,
        is_transient=True,
    ),
    Signature(
        r"address already in use|EADDRINUSE",
        "Another process holds the master port. Give this job its own MASTER_PORT, "
        "and look for leftover ranks with `gpuguard clean`.",
    ),
    Signature(
        r"execve\(\): .*: (No such file or directory|Permission denied)",
        "SLURM could not start the command. Check that it exists on the compute nodes, and that the job's script "
        "activates the environment that has it.",
    ),
    Signature(
        r"unrecognized arguments:.* --local[-_]rank",
        "The launcher passes an option that the script does not take. Since torch 2.0, torch.distributed.launch "
        "spells it --local-rank, not --local_rank. torchrun passes neither, and sets LOCAL_RANK instead.",
    ),
    Signature(
        r"env:// rendezvous: environment variable \w+ expected",
        "The script expects a launcher to set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. "
        "Start it with `torchrun --nproc-per-node N`.",
    ),
    Signature(
        r"can't create new processes if CUDA is already initialized|Cannot re-initialize CUDA in forked",
        "Restart the kernel, and make no torch.cuda call before trainer.fit.",
    ),
    Signature(
        r"\bResumeError",
        "The checkpoints are as they were. Make the script build the same fit at each start, with a seed for each "
        "random split. Or resume it by hand, from the checkpoint that the first verdict names.",
    ),
    Signature(
        r"Text embedding file .* not found",
        "threestudio's prompt encoder failed before it wrote the embeddings. Fix that process's error first.",
    ),
    Signature(
        r"(?s)(PytorchStreamReader failed|EOFError|UnpicklingError|Invalid argument).*(cache_path|threestudio_cache)",
        "A killed run left a truncated embedding. Delete .threestudio_cache/text_embeddings and run again.",
    ),
    Signature(
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param",
        "Every rank must build the same model. If one rank is said to have 0 parameters, "
        "an earlier collective failed or the ranks are out of step.",
        is_symptom=True,
    ),
    Signature(
        r"Detected mismatch between collectives on ranks|op\.preamble\.length <= op\.nbytes"
        r"|Message truncated ?: received \d+ bytes instead of",
        "Every rank must call the same collectives, in the same order and with the same sizes. "
        "Run with SafeDDP() to get each rank's line.",
        Cause.COLLECTIVE_MISMATCH,
    ),
    Signature(r"ncclInvalid(Usage|Argument)", _NCCL_ADVICE, is_symptom=True),
    Signature(
        r"NCCL error|nccl(System|Internal|Remote|UnhandledCuda)Error", _NCCL_ADVICE, is_symptom=True, is_transient=True
    ),
    Signature(
        # torch, cuDNN, cuBLAS, Triton and nvdiffrast each have words of their own for it.
        r"CUDA (driver )?error: (?!invalid)|cuDNN error: CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)"
        r"|Triton Error \[CUDA\]",
        "A call of CUDA failed. If `dmesg` has an Xid line, suspect the GPU or its driver. "
        "Otherwise CUDA_LAUNCH_BLOCKING=1 shows the true line.",
        is_symptom=True,
        is_transient=True,
    ),
    Signature(
        r"Input/output error|Stale file handle|Errno 107\] Transport endpoint is not connected|Host is down",
        "A disk or a mount has dropped out. Check it with `df` and `dmesg`, and resume once it is back.",
        is_symptom=True,
        is_transient=True,
    ),
    Signature(
        r"Dist(Network|Store)Error|Connection\w*Error|(Read|Connect)Timeout|\bTimeoutError|socket\.timeout|timed out>"
        r"|gaierror|Temporary failure in name resolution|Name or service not known|Network is unreachable"
        r"|No route to host|RemoteDisconnected|IncompleteRead|ChunkedEncodingError|HTTP Error 50[0234]",
        "A connection failed or timed out. Check the network and the service at its other end, and resume.",
        is_symptom=True,
        is_transient=True,
    ),
)

CRASHES = {
    "segmentation fault": "SIGSEGV",
    "bus error": "SIGBUS",
    "aborted": "SIGABRT",
    "illegal instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
}
"""The signals of a crash in native code, by the words in which Python and shells report them."""

_COMPILED = [(re.compile(known.pattern, re.IGNORECASE | re.MULTILINE), known) for known in SIGNATURES]


def recognise(text: str) -> Signature | None:
    """The first signature that matches gives the advice. A failed build is one whatever the advice."""
    found = [known for pattern, known in _COMPILED if pattern.search(text)]
    if any(known.cause is Cause.JIT_BUILD_FAILED for known in found):
        return found[0]._replace(cause=Cause.JIT_BUILD_FAILED)
    return found[0] if found else None
