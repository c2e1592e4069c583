"""Settings: from an argument, else ``GPUGUARD_<NAME>``, else the default."""

from __future__ import annotations

import difflib
import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Optional, Union

from lit_gpuguard.errors import SettingError
from lit_gpuguard.system import notifications, secrets
from lit_gpuguard.system.log import LEVELS

Duration = Union[float, timedelta, str]
Folder = Union[str, "os.PathLike[str]"]
Urls = Union[str, list[str]]

OFF = math.inf
ACTIONS = ("end", "warn")
TIMEOUTS = ("hang_timeout", "barrier_timeout", "startup_timeout")
CLAIM_VARIABLE = "_GPUGUARD_CLAIM"
"""Holds the claimed GPUs, in each process of the job that has claimed them."""
NCCL_CHOICES = ("nvlink-only", "no-p2p", "no-ib", "no-cumem", "no-shm", "safe", "debug", "auto")
NAMES = (*TIMEOUTS, "action", "report_dir", "nccl", "rescue", "notify", "on_incident", "checks", "on_nan")

_SECONDS_PER_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
_YEAR_S = 365 * 24 * 3600
_DURATION = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")


@dataclass(frozen=True)
class Settings:
    """What the user chose. A timeout is in seconds: ``None`` for the default policy, ``OFF`` for no limit."""

    hang_timeout: Optional[float] = None
    barrier_timeout: Optional[float] = None
    startup_timeout: Optional[float] = None
    action: str = "end"
    report_dir: Optional[str] = None
    nccl: Optional[str] = None
    rescue: bool = False
    notify: tuple[str, ...] = field(default=(), repr=False)
    """These URLs hold secrets."""
    on_incident: Optional[str] = None
    checks: bool = True
    on_nan: str = "warn"

    @classmethod
    def resolve(cls, **arguments: object) -> Settings:
        """Check the arguments, and fill in from the environment those that are missing or ``None``."""
        _reject_misspelt_variables()
        parse_choice(*lookup("log_level", None), LEVELS)
        timeouts = {name: parse_duration(*lookup(name, arguments.get(name))) for name in TIMEOUTS}
        return cls(
            **timeouts,
            action=parse_choice(*lookup("action", arguments.get("action")), ACTIONS) or "end",
            report_dir=_parse_folder(*lookup("report_dir", arguments.get("report_dir"))),
            nccl=parse_choice(*lookup("nccl", arguments.get("nccl")), NCCL_CHOICES),
            rescue=parse_switch(*lookup("rescue", arguments.get("rescue"))),
            notify=_parse_urls(*lookup("notify", arguments.get("notify"))),
            on_incident=_parse_command(*lookup("on_incident", arguments.get("on_incident"))),
            checks=parse_switch(*lookup("checks", arguments.get("checks")), default=True),
            on_nan=parse_choice(*lookup("on_nan", arguments.get("on_nan")), ("warn", "stop")) or "warn",
        )

    def reporting_under(self, root: str) -> Settings:
        """These settings, with ``gpuguard/`` in that folder as the default of ``report_dir``."""
        return replace(self, report_dir=self.report_dir or os.path.abspath(os.path.join(root, "gpuguard")))


def is_disabled() -> bool:
    """Whether every entry point should behave as stock."""
    if sys.platform != "linux":
        warnings.warn("gpuguard works on Linux only; this run is not guarded.", stacklevel=1)
        return True
    return parse_switch("GPUGUARD_DISABLE", os.environ.get("GPUGUARD_DISABLE") or None)


def lookup(name: str, argument: object) -> tuple[str, object]:
    """Return a setting's raw value, with the name under which the user gave it."""
    if argument is not None:
        return name, argument
    variable = f"GPUGUARD_{name.upper()}"
    return variable, os.environ.get(variable, "").strip() or None


def parse_duration(name: str, value: object, allow_zero: bool = False) -> float | None:
    if value is None:
        return None
    # YAML reads a bare `off` as False.
    if value is False or str(value).strip().lower() == "off":
        return OFF
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip().lower())):
        seconds = float(match[1]) * _SECONDS_PER_UNIT.get(match[2], math.nan)
    if not (seconds > 0 or (allow_zero and seconds == 0)):
        raise SettingError(
            f"{name}={value!r} is not a positive duration. Write it like 90, '90s', '5min', '2h' or 'off'."
        )
    return seconds


def parse_group_timeout(value: object) -> timedelta | None:
    """Read the process group's timeout. torch takes only a ``timedelta``, and has none for "no limit"."""
    seconds = parse_duration("timeout", value)
    return None if seconds is None else timedelta(seconds=min(seconds, _YEAR_S))


def parse_choice(name: str, value: object, choices: Iterable[str]) -> str | None:
    if value is None:
        return None
    choice = str(value).strip().lower()
    if choice not in choices:
        raise SettingError(f"{name}={value!r} is not valid. {suggest(choice, choices)}")
    return choice


def parse_switch(name: str, value: object, default: bool = False) -> bool:
    choice = parse_choice(name, value, ("1", "true", "yes", "on", "0", "false", "no", "off"))
    return default if choice is None else choice in ("1", "true", "yes", "on")


def reject_unknown_keys(owner: str, keys: Iterable[str], valid: Iterable[str]) -> None:
    for key in keys:
        if key not in valid:
            raise SettingError(f"{owner} has no setting {key!r}. {suggest(str(key), valid)}")


def suggest(word: str, valid: Iterable[str]) -> str:
    options = sorted(valid)
    (nearest,) = difflib.get_close_matches(word, options, n=1, cutoff=0)
    listing = f" Valid: {', '.join(options)}." if len(options) <= 12 else ""
    return f"Did you mean {nearest!r}?{listing}"


def _parse_folder(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "://" in os.fspath(value):
        raise SettingError(f"{name}={value!r} is not the path of a local folder.")
    return os.path.abspath(os.path.expanduser(value))


def _parse_urls(name: str, value: object) -> tuple[str, ...]:
    if value is None or value is False:
        return ()
    given = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not all(isinstance(urls, str) for urls in given):
        raise SettingError(f"{name} takes an Apprise URL, such as 'ntfy://my-topic', or a list of them.")
    urls = tuple(url for urls in given for url in str(urls).split())
    if urls:
        secrets.remember(urls)
        notifications.check(name, urls)
    return urls


def _parse_command(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise SettingError(f"{name} takes a shell command as one text, and got a {type(value).__name__}.")
    return value or None


def _reject_misspelt_variables() -> None:
    """Raise for a variable that is nearly a setting.

    Only near misses are errors: other programs may use the prefix for variables of their own.
    """
    valid = [name.upper() for name in (*NAMES, "disable", "log_level", "restart_count", "checkpoint", "name")]
    for variable in os.environ:
        prefix, _, name = variable.partition("_")
        if prefix == "GPUGUARD" and name not in valid and (near := difflib.get_close_matches(name, valid, 1, 0.7)):
            raise SettingError(f"{variable} is not a setting. Did you mean GPUGUARD_{near[0]}?")
