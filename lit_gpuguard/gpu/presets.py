"""Named sets of NCCL's variables. A value that the user or an administrator chose is never overridden."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import NamedTuple

from lit_gpuguard.errors import PresetError
from lit_gpuguard.settings import Settings
from lit_gpuguard.system import log, packages
from lit_gpuguard.system.files import read
from lit_gpuguard.system.terminal import say

_APPLIED_VARIABLE = "_GPUGUARD_PRESETS"
_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}
SYSTEM_CONF = "/etc/nccl.conf"


class Preset(NamedTuple):
    variables: dict[str, str]
    cost: str


_NO_P2P = Preset({"NCCL_P2P_DISABLE": "1"}, "traffic between GPUs goes through host memory, and NVLink is unused")
_NO_IB = Preset({"NCCL_IB_DISABLE": "1"}, "traffic between nodes uses sockets instead of InfiniBand or RoCE")
PRESETS = {
    "nvlink-only": Preset({"NCCL_P2P_LEVEL": "NVL"}, "GPUs with no NVLink between them talk through host memory"),
    "no-p2p": _NO_P2P,
    "no-ib": _NO_IB,
    "no-cumem": Preset({"NCCL_CUMEM_HOST_ENABLE": "0"}, "NCCL's buffers on the host lie in /dev/shm"),
    "no-shm": Preset({"NCCL_SHM_DISABLE": "1"}, "GPUs with no peer-to-peer path talk through sockets"),
    "safe": Preset(_NO_P2P.variables | _NO_IB.variables, f"{_NO_P2P.cost}; {_NO_IB.cost}"),
    "debug": Preset({"NCCL_DEBUG": "INFO", "TORCH_NCCL_DESYNC_DEBUG": "1"}, "a log per rank, and slower collectives"),
}
_OVERRULES = {"NCCL_P2P_DISABLE": "NCCL_P2P_LEVEL", "TORCH_NCCL_DESYNC_DEBUG": "NCCL_DESYNC_DEBUG"}
"""Setting the first would override a user's choice of the second."""


def is_pending(name: str) -> bool:
    """Whether neither this process nor its parent has applied the preset. Raises if it is too late for that."""
    if name in os.environ.get(_APPLIED_VARIABLE, "").split(","):
        return False
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        raise PresetError(f"The NCCL preset {name!r} comes too late: the process group exists. Apply it before that.")
    return True


def apply(name: str, chosen: list[str] | None = None, log_folder: str | None = None, quiet: bool = False) -> None:
    """Set a preset's variables. For ``auto``, ``chosen`` holds the presets that the probe found necessary."""
    presets = [PRESETS[part] for part in (chosen if chosen is not None else [name])]
    wanted = {variable: value for preset in presets for variable, value in preset.variables.items()}
    if name == "debug":
        folder = Settings.resolve(report_dir=log_folder).reporting_under(os.curdir).report_dir
        assert folder is not None
        with log.ignoring(OSError):
            os.makedirs(folder, exist_ok=True)
            wanted["NCCL_DEBUG_FILE"] = os.path.join(folder, "nccl-%h-%p.log")
    changes, kept = settable(wanted)
    os.environ.update(changes)
    os.environ[_APPLIED_VARIABLE] = f"{os.environ.get(_APPLIED_VARIABLE, '')},{name}"
    if not quiet:
        title = f"{name} ({', '.join(chosen) or 'no need found'})" if chosen is not None else name
        made = " ".join(f"{variable}={value}" for variable, value in changes.items())
        cost = f" Cost: {'; '.join(preset.cost for preset in presets)}." if changes else ""
        say(f"NCCL preset {title} sets {made or 'nothing'}.{cost}" + "".join(f" Kept {line}." for line in kept))


def avoid_known_failures() -> None:
    """Call it before the process group is made.

    From 2.24, NCCL's host buffers need NUMA calls that Docker blocks, and before 2.26.5 it has no fallback.
    https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/troubleshooting.html, on cuMem host allocations
    """
    if (2, 24) <= _nccl_version() < (2, 26, 5) and _is_numa_blocked():
        os.environ.update(changes_of("no-cumem"))


def changes_of(name: str | None) -> dict[str, str]:
    return settable(PRESETS[name].variables)[0] if name else {}


def settable(wanted: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables that nobody has chosen, under this torch's names, and the choices that keep the others out."""
    chosen, changes, kept = user_choices(), {}, []
    for variable, value in wanted.items():
        if taken := next((name for name in (variable, _OVERRULES.get(variable)) if name in chosen), None):
            kept.append(f"{taken}={chosen[taken][0]} from {chosen[taken][1]}")
        else:
            has_old_name = variable.startswith("TORCH_") and _torch_version() < (2, 2)
            changes[variable.removeprefix("TORCH_") if has_old_name else variable] = value
    return changes, kept


def user_choices() -> dict[str, tuple[str, str]]:
    """Each NCCL variable's value and where it is from. What a file sets never shows in the environment."""
    found = {}
    for path in (SYSTEM_CONF, os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        # NCCL takes all before the `=` for the name, so `NCCL_P2P_DISABLE = 1` sets nothing: src/misc/param.cc
        for name, value in re.findall(r"^(\w+)=(.*)$", read(path), re.MULTILINE):
            found[name] = (value.strip(), path)
    own = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "TORCH_NCCL_"))}
    return found | {name: (value, "the environment") for name, value in own.items()}


def _nccl_version() -> tuple[int, ...]:
    installed = next(filter(None, map(packages.version, packages.NCCL)), "")
    return tuple(map(int, re.findall(r"\d+", installed)[:3]))


def _is_numa_blocked() -> bool:
    number = _GET_MEMPOLICY.get(os.uname().machine)
    return number is not None and ctypes.CDLL(None).syscall(number, None, None, 0, None, 0) != 0


def _torch_version() -> tuple[int, ...]:
    """``gpuguard run`` imports no torch."""
    version = getattr(sys.modules.get("torch"), "__version__", None) or packages.version("torch") or "2.2"
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
