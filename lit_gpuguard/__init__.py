"""Ends hung PyTorch Lightning runs with one verdict: cause, rank, line, fix.

Importing this package imports no torch, starts nothing and patches nothing.
"""

from lit_gpuguard.api.functions import (
    apply_nccl_preset,
    claim_gpus,
    expect_slow,
    guard_jit,
    prebuild,
    same_on_all_ranks,
)
from lit_gpuguard.api.namespaces import DeviceGuard, EvenSteps, HangWatchdog, JITPrebuild, SafeDDP
from lit_gpuguard.errors import (
    BuildError,
    BuildLockError,
    ClaimError,
    DeviceError,
    EvenStepsError,
    GPUGuardError,
    InputError,
    LaunchError,
    NonFiniteError,
    PresetError,
    ResumeError,
    RunEndedError,
    SettingError,
    SubclassError,
)

__version__ = "0.3.0"
__all__ = [
    "BuildError",
    "BuildLockError",
    "ClaimError",
    "DeviceError",
    "DeviceGuard",
    "EvenSteps",
    "EvenStepsError",
    "GPUGuardError",
    "HangWatchdog",
    "InputError",
    "JITPrebuild",
    "LaunchError",
    "NonFiniteError",
    "PresetError",
    "ResumeError",
    "RunEndedError",
    "SafeDDP",
    "SettingError",
    "SubclassError",
    "apply_nccl_preset",
    "claim_gpus",
    "expect_slow",
    "guard_jit",
    "prebuild",
    "same_on_all_ranks",
]
