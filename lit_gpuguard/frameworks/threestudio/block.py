"""The ``gpuguard:`` block of a threestudio config."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_gpuguard.api.functions import check_targets
from lit_gpuguard.api.strategy import valid_options
from lit_gpuguard.errors import SettingError
from lit_gpuguard.pytorch_lightning import SafeDDP
from lit_gpuguard.settings import NAMES, Settings, parse_group_timeout, parse_switch, reject_unknown_keys
from lit_gpuguard.system import log

_OWN_KEYS = ("enabled", "prebuild", "even_steps")


@dataclass
class Block:
    enabled: bool
    settings: dict[str, Any]
    """The guard's own, as they were written."""
    ddp_options: dict[str, Any]
    prebuild: list[str]
    even_steps: bool


def read_block(entries: object, system: Mapping[str, Any]) -> Block:
    if not isinstance(entries, Mapping) and entries is not None:
        raise SettingError(
            f"gpuguard is a block of entries, and got {entries!r}. Write it like gpuguard.enabled=false."
        )
    given = {key: value for key, value in (entries or {}).items() if value is not None}
    reject_unknown_keys("gpuguard", entries or {}, valid_options(SafeDDP).union(_OWN_KEYS))
    settings = {name: given[name] for name in NAMES if name in given}
    Settings.resolve(**settings)
    options = {key: value for key, value in given.items() if key not in (*NAMES, *_OWN_KEYS)}
    if "find_unused_parameters" in options:
        options["find_unused_parameters"] = parse_switch("find_unused_parameters", options["find_unused_parameters"])
    if "timeout" in options:
        options["timeout"] = parse_group_timeout(options["timeout"])
    enabled = parse_switch("enabled", given.get("enabled", True))
    even_steps = parse_switch("even_steps", given.get("even_steps"))
    return Block(enabled, settings, options, _targets(given.get("prebuild", True), system), even_steps)


def _targets(entry: Any, system: Mapping[str, Any]) -> list[str]:
    if entry is True or entry == "auto":
        needed = dict.fromkeys(_needed_by(system))
        return [target for target in needed if _is_installed(target.partition("-")[0])]
    if entry is False or entry == "off":
        return []
    if isinstance(entry, str):
        entry = entry.split(",")
    targets = list(entry) if isinstance(entry, Sequence) else [entry]
    check_targets(tuple(targets))
    return [target.strip() for target in targets]


def _needed_by(section: Mapping[str, Any]) -> Iterator[str]:
    """Renderers nest: a patch renderer has a ``base_renderer_type``."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _needed_by(value)
        elif str(key).endswith("renderer_type") and "nvdiff" in str(value):
            yield "nvdiffrast"
            if (section.get(key.removesuffix("_type")) or {}).get("context_type", "gl") == "gl":
                yield "nvdiffrast-gl"
        elif str(key).endswith("renderer_type") and value in ("nerf-volume-renderer", "neus-volume-renderer"):
            yield "nerfacc"
        elif str(key).endswith("renderer_type") and "gsplat" in str(value):
            yield "gsplat"


def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError as error:  # imported, and from no file
        log.ignored(error)
        return False
    return spec is not None and spec.origin is not None
