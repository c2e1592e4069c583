"""What can be saved of a new object that cannot be pickled whole, such as a helper with an open file and a count.

A start hook that made it runs again after a restart. The parts then go onto the object that it makes.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, Callable

from lit_gpuguard.recovery import objects

Steps = tuple[str, ...]
_DEEPEST = 4


def take_apart(value: Any, steps: Steps, can_be_saved: Callable[[Any], bool]) -> Iterator[tuple[Steps, Any]]:
    if can_be_saved(value):
        yield steps, value
    elif len(steps) < _DEEPEST:
        for name, part in _read_parts(value).items():
            yield from take_apart(part, (*steps, name), can_be_saved)


def put(owner: Any, steps: Steps, value: Any) -> None:
    """If no hook has made the object, only the first step can show whether it mattered."""
    first, *further = steps
    if not further:
        objects.write_field(owner, first, value)
        return
    target = objects.read_fields(owner).get(first)
    for name in further[:-1]:
        target = _read_parts(target).get(name)
    if isinstance(target, dict):
        target[further[-1]] = value
    elif _is_scripts_own(target):
        objects.write_field(target, further[-1], value)


def _read_parts(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if isinstance(key, str)}
    if not _is_scripts_own(value):
        return {}
    return {name: part for name, part in objects.read_fields(value).items() if name != "__class__"}


def _is_scripts_own(value: Any) -> bool:
    """A library's object is left whole, since nothing is known of how its parts belong together."""
    is_own = isinstance(value, types.SimpleNamespace) or objects.has_fields(type(value))
    return is_own and objects.has_fields(value) and not objects.is_script_scope(value)
