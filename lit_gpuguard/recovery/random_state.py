"""The state of the random generators that a training draws from."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lit_gpuguard.recovery.fingerprints import to_bytes


def read(generator: Any) -> Any:
    """The state of one of torch's, Python's or NumPy's generators, in a form that JSON can hold."""
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state()).hex()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if not hasattr(generator, "get_state"):
        return generator.bit_generator.state
    return generator.get_state()


def write(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        # Setting a CUDA generator, even to the state that it has, makes cuDNN's RNNs draw a new seed for their dropout:
        # https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/cudnn/RNN.cpp (get_dropout_state)
        if state != read(generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        _write_python(generator, state)
    elif not hasattr(generator, "get_state"):
        generator.bit_generator.state = state
    else:
        generator.set_state(tuple(state) if isinstance(state, list) else state)


def list_default_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]
    return [torch.default_generator]


class RandomState(NamedTuple):
    """Python's and NumPy's global state, and that of the generators that are given."""

    python: Any
    numpy: Any
    generators: list[Any]

    @classmethod
    def take(cls, generators: Sequence[Any]) -> RandomState:
        numpy = sys.modules.get("numpy.random")
        numpy_state = numpy.get_state() if numpy else None
        return cls(random.getstate(), numpy_state, [read(generator) for generator in generators])

    def put(self, generators: Sequence[Any]) -> None:
        _write_python(random, self.python)
        if self.numpy and "numpy" in sys.modules:
            write(sys.modules["numpy"].random, self.numpy)
        for generator, state in zip(generators, self.generators):
            write(generator, state)

    def encode(self) -> str:
        return json.dumps(self, default=lambda array: array.tolist())

    @classmethod
    def decode(cls, text: str) -> RandomState:
        return cls(*json.loads(text))


def _write_python(generator: Any, state: Any) -> None:
    version, words, gauss = state
    generator.setstate((version, tuple(words), gauss))
