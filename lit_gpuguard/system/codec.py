"""Dataclasses and named tuples to JSON values and back, led by their annotations."""

from __future__ import annotations

import dataclasses
import functools
import typing
from enum import Enum
from typing import Any, Callable, TypeVar, Union

T = TypeVar("T")


def encode(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value]


def decode(kind: type[T], data: Any) -> T:
    """Raise ``TypeError`` or ``ValueError`` if the data has another shape. Unknown fields are skipped."""
    return _decoder(typing.cast(Any, kind))(data)


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Union:
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is dict:
        value = _decoder(arguments[1])
        return lambda data: {key: value(item) for key, item in _expect(dict, data).items()}
    if origin is tuple and arguments[-1] is not Ellipsis:
        return lambda data: tuple(decode(arguments[i], _expect(list, data)[i]) for i in range(len(arguments)))
    if origin in (list, tuple):
        element = _decoder(arguments[0])
        return lambda data: origin(map(element, _expect(list, data)))
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda data: kind(**{k: fields[k](item) for k, item in _expect(dict, data).items() if k in fields})
    if issubclass(kind, Enum):
        return kind
    return functools.partial(_expect, (int, float) if kind is float else kind)


def _expect(kind: Any, data: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', 'a number')}, found {str(data)[:40]!r}")
    return data
