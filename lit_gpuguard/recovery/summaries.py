"""Digests of settings, data and the calling script, from which a fit's ``Identity`` is made."""

from __future__ import annotations

import dataclasses
import dis
import itertools
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from lit_gpuguard.diagnosis.stacks import is_user_file
from lit_gpuguard.recovery import fingerprints, objects
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.recovery.journal import digest
from lit_gpuguard.recovery.masks import mask

_DEEPEST = 6
_MOST_ITEMS = 256
_MOST_INDICES = 5_000_000
"""A longer array holds tokens or pixels, and would take minutes to sort."""
_LARGEST_CHOSEN_SEED = 100_000
"""A larger seed was probably drawn, or taken from the clock."""


def of_value(value: Any) -> str:
    return digest(repr(_summarise(value, 0)))


def of_entries(label: str, entries: Mapping[Any, Any]) -> dict[str, str]:
    """One digest for each, except for empty ones and those that a script sets in order to resume."""
    return {
        f"{label} {name}": of_value(value)
        for name, value in entries.items()
        if value is not None and not _is_about_resuming(name, value)
    }


def of_data(source: Any, depth: int = 0) -> Any:
    """Which samples a loader, a sampler or a data set has. Their order is left out where that can be done."""
    if isinstance(source, torch.utils.data.DataLoader):
        sampler = getattr(source.batch_sampler, "sampler", source.sampler)
        indices = [getattr(each, "indices", None) for each in (sampler, getattr(sampler, "dataset", None))]
        return [source.batch_size, of_data(source.dataset), *(_unordered(each) for each in indices if each is not None)]
    if isinstance(source, torch.utils.data.Subset):
        return [_unordered(source.indices), of_data(source.dataset, depth + 1)]
    if isinstance(source, torch.utils.data.ConcatDataset):
        return [of_data(part, depth + 1) for part in source.datasets]
    if isinstance(source, (list, tuple, torch.Tensor)) or objects.is_array(source):
        return _unordered(source)
    held = getattr(source, "__dict__", {})
    samples = {name: _unordered(value) for name, value in held.items() if _may_hold_samples(value)}
    inner = {name: value for name, value in held.items() if isinstance(value, torch.utils.data.Dataset)}
    if depth < _DEEPEST:
        samples |= {name: of_data(value, depth + 1) for name, value in inner.items()}
    return [type(source).__qualname__, samples]


def of_caller() -> Identity:
    """What the script's command line and its stack tell about the fit that it is starting."""
    facts = {f"argument {number}": digest(mask(word)) for number, word in enumerate(sys.argv)}
    facts["working folder"] = digest(mask(os.getcwd()))
    if torch.initial_seed() < _LARGEST_CHOSEN_SEED:
        facts["seed"] = str(torch.initial_seed())
    hints: dict[str, str] = {}
    lines = []
    for frame in _list_user_frames():
        code, variables = frame.f_code, frame.f_locals
        facts |= of_entries("loop variable", {name: variables.get(name) for name in _list_loop_variables(frame)})
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        hints |= of_entries(f"argument of {code.co_name}", _plain({name: variables.get(name) for name in parameters}))
        lines.append((code.co_filename, frame.f_lineno))
    hints["calling line"] = digest(repr(lines))
    return Identity(facts, hints, {"command line": digest(repr(sys.argv))})


def of_attributes(owner: Any) -> dict[str, str]:
    return of_entries("attribute", {name: value for name, value in _plain(vars(owner)).items() if name[0] != "_"})


def _plain(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if type(value) in (int, float, str)}


def _is_about_resuming(name: Any, value: Any) -> bool:
    is_checkpoint = isinstance(value, (str, os.PathLike)) and str(value).endswith(".ckpt")
    return is_checkpoint or re.search("resum|restart|attempt", str(name), re.IGNORECASE) is not None


def _summarise(value: Any, depth: int) -> Any:
    if isinstance(value, (str, os.PathLike, int, float)):
        return mask(str(value))
    if objects.is_scalar(value):
        return mask(repr(value))
    if fingerprints.is_dense(value):
        return fingerprints.of_tensor(value)
    if objects.is_array(value):
        return fingerprints.of_array(value)
    if isinstance(value, (type, types.FunctionType)):
        return value.__qualname__
    if depth < _DEEPEST:
        if _is_config(value):
            return _summarise(_entries_of(value), depth + 1)
        if isinstance(value, dict):
            kept = (item for item in value.items() if not _is_about_resuming(*item))
            return [_summarise(item, depth + 1) for item in itertools.islice(kept, _MOST_ITEMS)]
        if isinstance(value, (list, tuple)):
            return [len(value), *(_summarise(item, depth + 1) for item in value[:: 1 + len(value) // _MOST_ITEMS])]
    return type(value).__qualname__


def _is_config(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or type(value).__name__ in ("Namespace", "SimpleNamespace", "DictConfig")


def _entries_of(config: Any) -> Any:
    if type(config).__name__ == "DictConfig":
        return sys.modules["omegaconf"].OmegaConf.to_container(config)
    return dict(getattr(config, "__dict__", {}))


def _may_hold_samples(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or fingerprints.is_dense(value) or objects.is_array(value)


def _unordered(samples: Any) -> str:
    """Indices and file names count in any order, and all of them count."""
    if getattr(samples, "ndim", 0) == 1 and "int" in str(samples.dtype) and len(samples) <= _MOST_INDICES:
        samples = samples.tolist()
    if isinstance(samples, Sequence) and set(map(type, samples)) == {int}:
        return digest(repr(sorted(samples)))
    if isinstance(samples, Sequence) and set(map(type, samples)) == {str}:
        return of_value(sorted(samples))
    return of_value(samples)


def _list_user_frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _list_loop_variables(frame: types.FrameType) -> Iterator[str]:
    """The targets of the ``for`` loops that the frame is inside."""
    instructions = list(dis.get_instructions(frame.f_code))
    for index, instruction in enumerate(instructions):
        if instruction.opname != "FOR_ITER" or not instruction.offset < frame.f_lasti < instruction.argval:
            continue
        for following in instructions[index + 1 :]:
            if not following.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
                break
            if following.opname.startswith("STORE_"):
                names = following.argval if isinstance(following.argval, tuple) else (following.argval,)
                yield from names[:1] if "LOAD" in following.opname else names
