"""Changing other libraries: once, only where they look as expected, and only after they are imported."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from lit_gpuguard.system import boundary
from lit_gpuguard.system.terminal import say_once

_applied: set[tuple[int, str, object]] = set()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], is_hot: bool = False) -> None:
    """Make ``owner.name(...)`` call ``wrapper(original, ...)``. The owner is a class or a module.

    An error of the wrapper's own stops at the boundary. That costs microseconds, so a wrapper that runs in every step
    ``is_hot``, and calls ``boundary.absorb`` itself.
    """
    if (id(owner), name, wrapper) in _applied:
        return
    original = getattr(owner, name, None)
    if not callable(original):
        say_once(f"this version has no {owner.__name__}.{name}, so a part of the guard is off. Update lit_gpuguard.")
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_hot:
            return wrapper(original, *args, **kwargs)
        return boundary.around(wrapper, original, *args, **kwargs)

    setattr(owner, name, wrapped)
    if isinstance(owner, ModuleType):
        _rebind(name, original, wrapped)
    _applied.add((id(owner), name, wrapper))


def _rebind(name: str, old: object, new: object) -> None:
    """Reach the modules that imported a function by name before it was wrapped."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is old:
            setattr(module, name, new)


def around_import(name: str, wrapper: Callable[[Callable[[], None], ModuleType], None]) -> None:
    """When module ``name`` is imported, call ``wrapper(execute, module)`` in place of executing it."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    wrappers = _FINDER.wrappers.setdefault(name, [])
    if wrapper not in wrappers:
        wrappers.append(wrapper)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action(module)`` now if the module is imported, and otherwise when it is."""

    def execute_then_act(execute: Callable[[], None], module: ModuleType) -> None:
        execute()
        action(module)

    if name in sys.modules:
        boundary.contained(action)(sys.modules[name])
    else:
        around_import(name, execute_then_act)


class _Finder:
    def __init__(self) -> None:
        self.wrappers: dict[str, list[Callable[..., None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.wrappers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.wrappers[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, wrappers: list[Callable[..., None]]) -> None:
        self._loader = loader
        self._wrappers = wrappers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        execute = functools.partial(self._loader.exec_module, module)
        for wrapper in self._wrappers:
            execute = functools.partial(boundary.around, functools.partial(_wrap_import, wrapper, module), execute)
        execute()


def _wrap_import(wrapper: Callable[..., None], module: ModuleType, execute: Callable[[], None]) -> None:
    wrapper(execute, module)


_FINDER = _Finder()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a module another attribute for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
