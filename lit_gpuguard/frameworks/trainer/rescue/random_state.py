"""The state of every random generator that a training draws from."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class RandomState(NamedTuple):
    """Taking one costs microseconds. Only ``encode`` is slow."""

    python: Any
    numpy: Any
    generators: list[torch.Tensor]

    @classmethod
    def take(cls, generators: Sequence[torch.Generator]) -> RandomState:
        numpy = sys.modules.get("numpy.random")
        return cls(random.getstate(), numpy and numpy.get_state(), [generator.get_state() for generator in generators])

    def put(self, generators: Sequence[torch.Generator]) -> None:
        random.setstate(self.python)
        if self.numpy and "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(self.numpy)
        for generator, state in zip(generators, self.generators):
            generator.set_state(state)

    def encode(self) -> str:
        """As text, which pickles fast and which ``torch.load(weights_only=True)`` accepts."""
        generators = [bytes(state.tolist()).hex() for state in self.generators]
        return json.dumps([self.python, self.numpy, generators], default=lambda array: array.tolist())

    @classmethod
    def decode(cls, text: str) -> RandomState:
        (version, words, gauss), numpy, generators = json.loads(text)
        states = [torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8) for state in generators]
        return cls((version, tuple(words), gauss), tuple(numpy) if isinstance(numpy, list) else numpy, states)
