"""The public functions. Those that only guard do nothing where the guard is disabled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Callable, Union

from lit_gpuguard.errors import SettingError
from lit_gpuguard.settings import NCCL_CHOICES, OFF, Duration, is_disabled, parse_choice, parse_duration

Target = Union[str, Callable[[], object]]
Tensors = Iterable[Any]


def expect_slow(label: str, timeout: Duration | None = None) -> contextlib._GeneratorContextManager[None]:
    """Say that a block or a function may take long. No timeout runs on any rank while one rank is inside it.

    It works in ranks, their loader workers and their child processes. Outside a guarded job it does nothing.

    Args:
        label: what the work is, as ``gpuguard status`` shows it.
        timeout: end the run if the block takes longer than this. By default there is no limit.

    Example::

        with expect_slow("mesh export", timeout="2h"):
            export_mesh()
    """
    if not isinstance(label, str):
        raise SettingError(f'expect_slow needs a label, as in @expect_slow("mesh export"), and got {label!r}.')
    seconds = parse_duration("timeout", timeout)
    return _paused(label, None if seconds == OFF else seconds)


def same_on_all_ranks(*, sum: Tensors = (), max: Tensors = ()) -> contextlib._GeneratorContextManager[None]:
    """Have all ranks take the same decisions in a block, such as which Gaussians to split. Every rank must enter it.

    Inside, all ranks draw rank 0's random numbers, from torch, NumPy and Python. With one process it does nothing.
    It is a part of the training's arithmetic, and so works with the guard disabled too.

    Args:
        sum: tensors that are added up over the ranks, in place. Reset them before they gather more.
        max: tensors that get the largest value of any rank, in place.

    Raises:
        SettingError: a tensor's shape differs between the ranks, or it is a buffer that DDP overwrites.

    Example::

        with same_on_all_ranks(sum=[self.gradient_sums, self.counts], max=[self.radii]):
            self.densify_and_prune()
    """
    import torch

    from lit_gpuguard.replicas.together import sharing

    sums, maxima = ([given] if torch.is_tensor(given) else list(given) for given in (sum, max))
    for value in (*sums, *maxima):
        if not torch.is_tensor(value):
            raise SettingError(f"same_on_all_ranks changes tensors in place, and got a {type(value).__name__}.")
    return sharing(sums, maxima)


def guard_jit() -> None:
    """Make every ``torch.utils.cpp_extension`` build in this process survive kills and races."""
    if not is_disabled():
        from lit_gpuguard.jit import guard

        guard.install()


def prebuild(*targets: Target) -> None:
    """Build extensions now, one process at a time.

    Args:
        targets: ``"nvdiffrast"``, ``"nvdiffrast-gl"``, ``"gsplat"``, ``"nerfacc"``, the name of a module that builds
            when it is imported, or a function that builds.

    Raises:
        BuildError: a target is not installed, a tool is missing, or the compiler fails.
    """
    check_targets(targets)
    if not is_disabled():
        from lit_gpuguard.jit.targets import build

        for target in targets:
            build(target)


def apply_nccl_preset(name: str) -> None:
    """Set NCCL's variables for this process and those that it starts. The user's own values are kept.

    Args:
        name: ``nvlink-only``, ``no-p2p``, ``no-ib``, ``no-cumem``, ``no-shm``, ``safe``, ``debug``, or ``auto`` to
            probe the visible GPUs.

    Raises:
        PresetError: the process group exists already, or no setting passes the probe.
    """
    choice = parse_choice("nccl", str(name), NCCL_CHOICES)
    if choice and not is_disabled():
        from lit_gpuguard.gpu import auto, presets

        if presets.is_pending(choice):
            presets.apply(choice, auto.choose_for_visible_gpus() if choice == "auto" else None)


def claim_gpus(count: int, wait: Duration = 0) -> list[str]:
    """Take free GPUs for this job until it ends, and set ``CUDA_VISIBLE_DEVICES``. Call it before ``Trainer()``.

    Args:
        count: how many. It is all of them or none.
        wait: how long to wait for them. ``"off"`` waits without limit.

    Returns:
        The GPUs' UUIDs.

    Raises:
        ClaimError: too few are free, or CUDA has started. The message says who holds what.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise SettingError(f"claim_gpus needs a whole number of at least 1, as in claim_gpus(2), and got {count!r}.")
    wait_s = parse_duration("wait", wait, allow_zero=True) or 0.0
    if is_disabled():
        return []
    from lit_gpuguard.gpu.claims import claim

    return claim(count, wait_s)


def check_targets(targets: tuple[object, ...]) -> None:
    for target in targets:
        if not (callable(target) or (isinstance(target, str) and target.strip())):
            raise SettingError(
                f"A build target is a library's name, a module's name or a function, not {target!r}. "
                'Give each as an argument of its own, as in ("gsplat", "nerfacc").'
            )


@contextlib.contextmanager
def _paused(label: str, timeout_s: float | None) -> Iterator[None]:
    if is_disabled():
        yield
        return
    from lit_gpuguard.rank.slow import paused

    with paused(label, timeout_s):
        yield
