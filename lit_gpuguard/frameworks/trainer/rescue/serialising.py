"""A checkpoint as the files of ``torch.save``'s archive, with each tensor copied just once."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from lit_gpuguard import upstream

_PICKLE_FILE = "data.pkl"


class Serialised(pickle.Pickler):
    """Pickles all but the tensors' memory, and refers to that as ``torch.load`` expects."""

    def __init__(self, checkpoint: object) -> None:
        self._pickled = io.BytesIO()
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._keys: dict[object, str] = {}
        super().__init__(self._pickled, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.dump(checkpoint)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: storage.nbytes() for name, storage in self._storages.items()}
        return {_PICKLE_FILE: self._pickled.tell(), **sizes}

    def copy_to(self, files: Mapping[str, memoryview]) -> None:
        files[_PICKLE_FILE][:] = self._pickled.getbuffer()
        for name, storage in self._storages.items():
            if storage.nbytes():
                source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                torch.frombuffer(files[name], dtype=torch.uint8).copy_(source)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch.storage.TypedStorage):
            storage, length = upstream.UNTYPED_STORAGE.of(value), upstream.STORAGE_SIZE.of(value)()
            kind = getattr(torch, upstream.STORAGE_TYPE_NAME.of(value)())
        elif isinstance(value, torch.UntypedStorage):
            storage, length, kind = value, value.nbytes(), torch.UntypedStorage
        else:
            return None
        # Tied weights share their memory, and must do so again when they are loaded.
        key = self._keys.setdefault((storage.device, storage.data_ptr(), length, kind), str(len(self._keys)))
        self._storages[f"data/{key}"] = storage
        return "storage", kind, key, "cpu", length
