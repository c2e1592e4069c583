"""Where the memory went, once it has run out, and the fix that follows from that."""

from __future__ import annotations

import re
from dataclasses import replace

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Failure, Growth, MemoryUse, Rank
from lit_gpuguard.diagnosis.verdict import Verdict
from lit_gpuguard.diagnosis.words import count, name_ranks, ranks_do, size

GPU_IS_FULL = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError|Cuda failure.*out of memory|Failed to CUDA c?alloc"
    r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
HOST_IS_FULL = re.compile(r"\bMemoryError|can't allocate memory|Errno 12\] Cannot allocate|std::bad_alloc")
WRONG_GPU_ADVICE = (
    'Pass map_location="cpu" to torch.load, which otherwise puts each tensor on the GPU that saved it. '
    'Write `self.device` in place of "cuda:0".'
)
_OTHER_PROGRAM_ADVICE = "End that process, or have a free GPU picked with `gpuguard run --gpus N` or claim_gpus()."
_FRAGMENTS_ADVICE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or before torch 2.1 max_split_size_mb:128."
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
# These match a hook's or a function's whole name, since `eval_sh` and `predict_noise` are parts of a training step.
_EVALUATION = re.compile(
    r"\b_?(on_|run_|do_)?(val|valid(ate|ation)?|eval(uate|uation)?|test)(_(step|batch|epoch|end|start|loop|model)\w*)?\b"
)
_EXPORT = re.compile(r"\b(on_predict_\w+|predict_step|export\w*)\b")
_LARGE_SHARE = 0.2


def explain_shortage(verdict: Verdict, rank: Rank, failure: Failure) -> Verdict:
    """Make the verdict on an exception that tells of a lack of memory say more."""
    use = rank.memory
    if not GPU_IS_FULL.search(str(failure)):
        return explain_host_shortage(verdict, rank)
    found = re.search(r"Tried to allocate ([\d.]+) (bytes|[KMG]iB)", failure.message)
    asked = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    summary = f"{ranks_do(verdict.culprit_ranks, 'ran')} out of GPU memory" + (
        f", asking for {size(asked)}." if asked else "."
    )
    if use is None:  # as in a log
        return _explain_from_message(replace(verdict, summary=summary) if verdict.culprit_ranks else verdict, failure)
    detail, advice = _find_reason(rank, failure, use, asked)
    held = f"Its tensors hold {size(use.gpu)} of the {size(use.gpu_capacity)} that it can have."
    return replace(verdict, summary=summary, details=[detail, *[held] * bool(use.gpu_capacity)], advice=[advice])


def _explain_from_message(verdict: Verdict, failure: Failure) -> Verdict:
    """From torch 2.1 it lists the GPU's processes. In a container it takes its own for a stranger, and says so."""

    def read(pattern: str) -> list[tuple[float, str]]:
        found = re.finditer(pattern.replace("SIZE", r"(?P<number>[\d.]+) (?P<unit>bytes|[KMG]iB)"), failure.message)
        return [(float(match["number"]) * _UNITS[match["unit"]], match[0]) for match in found]

    total = sum(taken for taken, _ in read(r"total capac\w+ of SIZE"))
    others, unused = read(r"Process \d+ has SIZE"), read(r"SIZE is reserved by PyTorch but unallocated")
    if read("this process has SIZE") and others and max(others)[0] >= _LARGE_SHARE * total:
        detail, advice = f"Another program uses its GPU: {max(others)[1]}.", _OTHER_PROGRAM_ADVICE
    elif total and unused and unused[0][0] >= _LARGE_SHARE * total:
        detail, advice = f"{unused[0][1]}, in pieces that are each too small.", _FRAGMENTS_ADVICE
    elif failure.frames:
        return replace(verdict, advice=[_explain_size(failure, MemoryUse(0))[1]])
    else:
        return verdict
    return replace(verdict, details=[*verdict.details, detail], advice=[advice])


def explain_host_shortage(verdict: Verdict, rank: Rank) -> Verdict:
    growth = rank.memory.growth if rank.memory else None
    if growth is None or growth.on_gpu:
        return verdict
    detail, advice = explain_growth(growth)
    return replace(verdict, details=[*verdict.details, f"{_describe_pace(growth)} {detail}"], advice=[advice])


def explain_growth(growth: Growth) -> tuple[str, str]:
    holder = growth.holder
    if holder is None:
        return (
            "No attribute of the model or of a callback grows with it.",
            "Look for a global, a cache or a logger that keeps tensors, and for `total += loss` without `.item()`.",
        )
    if holder.is_parameter:
        return (
            f"The parameter `{holder.path}` grows, and has {count(holder.items, 'row')} by now.",
            "Cap the number of points, end densification earlier, or raise its gradient threshold.",
        )
    graphs = ", with their autograd graphs" if holder.keeps_graph else ""
    keep = "`.item()` or `.detach().cpu()`" if growth.on_gpu or holder.keeps_graph else "a summary, or a file"
    return (
        f"`{holder.path}` grows, and holds {count(holder.items, 'item')} by now{graphs}.",
        f"Keep only what you need in `{holder.path}`, such as {keep}, and empty it now and then.",
    )


def _find_reason(rank: Rank, failure: Failure, use: MemoryUse, asked: int) -> tuple[str, str]:
    total = int(rank.gpu.get("memory_total_mib") or 0) << 20  # type: ignore[call-overload]
    named = re.search(r"GPU (\d+)(?: has a total|;)", failure.message)
    if named and rank.device and rank.device != f"cuda:{named[1]}":
        return f"It was on GPU {named[1]}, while this rank's own is {rank.device}.", WRONG_GPU_ADVICE

    def matters(taken: int) -> bool:
        return taken >= _LARGE_SHARE * total or (asked > 0 and taken >= max(asked, _LARGE_SHARE * total / 4))

    peers = [user for user in rank.gpu_users if user.rank is not None]
    if peers and matters(taken := sum(user.taken for user in peers)):
        ranks = name_ranks(user.rank for user in peers if user.rank is not None)
        return f"{size(taken)} of its GPU is taken by {ranks} of this job.", WRONG_GPU_ADVICE
    others = sorted((user for user in rank.gpu_users if user.rank is None), key=lambda user: -user.taken)
    if others and matters(sum(user.taken for user in others)):
        listed = "; ".join(f"{user.name} holds {size(user.taken)}" for user in others[:3])
        return (
            f"Another program uses its GPU: {listed}.",
            _OTHER_PROGRAM_ADVICE,
        )
    if use.growth is not None and use.growth.on_gpu and use.growth.total >= _LARGE_SHARE * use.gpu:
        detail, advice = explain_growth(use.growth)
        return f"{_describe_pace(use.growth)} {detail}", advice
    unused = use.gpu_reserved - use.gpu
    if asked and unused >= max(asked, _LARGE_SHARE * use.gpu_reserved):
        return (
            f"torch has {size(unused)} reserved and unused, in pieces that are each too small.",
            _FRAGMENTS_ADVICE,
        )
    return _explain_size(failure, use)


def _explain_size(failure: Failure, use: MemoryUse) -> tuple[str, str]:
    functions = [frame.function for frame in failure.frames if stacks.is_user_file(frame.file)]
    place = failure.hook or " ".join(functions)
    is_threestudio = any("/threestudio/" in frame.file for frame in failure.frames)
    if _EXPORT.search(place):
        keys = "system.geometry.isosurface_resolution or system.exporter.texture_size, or set "
        keys += "system.geometry.isosurface_chunk"
        advice = f"Lower {keys}." if is_threestudio else "Export at a lower resolution, or in chunks."
        return "It was in the export or prediction, and not in training.", advice
    if _EVALUATION.search(place):
        if is_threestudio:
            advice = "Lower data.eval_height and data.eval_width, or system.renderer.eval_chunk_size where the "
            advice += "renderer has it. Set system.cleanup_after_validation_step=true."
        else:
            advice = (
                "Evaluate at a lower resolution or in chunks, under torch.no_grad(), and keep its outputs on the CPU."
            )
        return "It was in validation or test, and not in training.", advice
    if is_threestudio:
        advice = "Lower data.height and data.width" + (", or data.batch_size" if use.batch_size != 1 else "")
        advice += ". A volume renderer also has system.renderer.num_samples_per_ray, and the guidance "
        advice += "system.guidance.enable_attention_slicing=true."
    elif use.batch_size == 1:
        advice = "Lower the resolution or the number of samples, or use mixed precision or activation checkpointing."
    else:
        advice = "Lower the batch size or the resolution, or use mixed precision or activation checkpointing."
    return "Nothing else was seen to take the memory, so the step itself needs more than there is.", advice


def _describe_pace(growth: Growth) -> str:
    return f"Since step {growth.since_step} it has taken {size(growth.bytes_per_step)} more in each step."
