"""``nccl="auto"``: the least restrictive setting that passes the probe, remembered for these GPUs and this stack."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from lit_gpuguard.errors import PresetError
from lit_gpuguard.gpu import nvml, presets, probe, visibility
from lit_gpuguard.system import log, packages
from lit_gpuguard.system.files import read, user_cache, write_whole
from lit_gpuguard.system.terminal import say

CANDIDATES = (None, "no-ib", "nvlink-only", "no-p2p", "safe", "no-cumem", "no-shm")
"""``None`` changes nothing."""
_CACHE_FORMAT = 1


def visible_gpus() -> list[int]:
    listed = visibility.entries()
    return list(range(len(_machine()[0] if listed is None else listed)))


def choose_for_visible_gpus() -> list[str]:
    chosen = choose(visible_gpus())
    return [chosen] if chosen else []


def choose(indices: list[int], backend: str = "nccl") -> str | None:
    """``indices`` are CUDA's numbers in this process."""
    if len(indices) < 2:
        return None
    presets.avoid_known_failures()
    listed = visibility.entries()
    devices = [listed[index] if listed else str(index) for index in indices]
    with log.ignoring(ValueError, KeyError, TypeError):
        stored = json.loads(read(_cache_file(devices, backend)))
        if stored["format"] == _CACHE_FORMAT and stored["preset"] in CANDIDATES:
            return stored["preset"]
    say(f"probing {backend} on {len(devices)} devices. The answer is kept for later runs.")
    for preset, result in try_candidates(devices, backend):
        if result.problem is None:
            return preset
        if result.lacks_room:
            # The job itself may be what holds them, as in exclusive mode once a rank has a context.
            say(
                f"the GPUs are full or taken, so they cannot be probed: {result.problem}. NCCL's settings stay as "
                "they are. To choose them, run `gpuguard doctor` while the GPUs are free."
            )
            return None
        say(f"with {preset or 'the default settings'}, {result.problem}.")
    raise PresetError("No NCCL setting works on these GPUs. `gpuguard doctor` finds the pairs that fail.")


def try_candidates(devices: list[str], backend: str) -> Iterator[tuple[str | None, probe.Result]]:
    """Probe until one works, and remember it. A preset that would change nothing new is skipped."""
    presets.avoid_known_failures()
    tried = []
    for preset in CANDIDATES:
        if (changes := presets.changes_of(preset)) in tried:
            continue
        tried.append(changes)
        result = probe.probe(devices, backend, preset)
        if result.problem is None:
            _remember(_cache_file(devices, backend), preset)
        yield preset, result
        if result.problem is None or result.lacks_room:
            return


def _remember(cache: Path, preset: str | None) -> None:
    with log.ignoring(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_whole(cache, json.dumps({"format": _CACHE_FORMAT, "preset": preset}))


def _cache_file(devices: list[str], backend: str) -> Path:
    """The file that remembers the probe's answer for this setup.

    NCCL's version is that of its own package, or else follows from torch's.
    """
    chosen = presets.user_choices().items()
    choices = sorted((name, value) for name, (value, _) in chosen if name.startswith("NCCL_") and "DEBUG" not in name)
    versions = [packages.version(name) for name in ("torch", *packages.NCCL)]
    others = [os.environ.get(name) for name in ("CUDA_DEVICE_ORDER", "LD_PRELOAD")]
    facts = [backend, devices, _machine(), versions, choices, others]
    return user_cache() / "gpuguard" / f"nccl-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def _machine() -> tuple[list[str], str | None]:
    try:
        return nvml.list_uuids(), nvml.driver_version()
    except nvml.Unavailable as error:
        log.ignored(error)
        return [], os.uname().nodename
