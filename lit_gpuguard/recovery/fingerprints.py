"""Short digests of tensors, which tell whether one has changed, and whether two ranks hold the same."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch

SAMPLED_WORDS = 1024
_LARGEST_READ_ARRAY = 64 << 20


def is_dense(value: Any) -> bool:
    """Whether it is a plain tensor with memory of its own: not sparse, quantised, lazy or on the meta device."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # it only wraps other tensors
        return False
    is_special = value.is_quantized or value.is_meta or value.is_nested
    return value.layout is torch.strided and not is_special


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def to_bytes(tensor: torch.Tensor) -> bytearray:
    """The content of a flat tensor on any device. It needs no NumPy."""
    content = bytearray(tensor.numel() * tensor.element_size())
    if content:
        torch.frombuffer(content, dtype=tensor.dtype).copy_(tensor)
    return content


def of_storages(storages: Sequence[torch.UntypedStorage], summed: Container[int] = ()) -> list[str]:
    """Digest an even sample of each storage. Those whose index is in ``summed`` are also added up whole.

    Each device is read once, however many storages it has.
    """
    samples: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for index, storage in enumerate(storages):
        samples[storage.device][index] = _sample(storage, index in summed)
    digests = [""] * len(storages)
    for of_device in samples.values():
        content, start = memoryview(to_bytes(torch.cat(list(of_device.values())))), 0
        for index, sample in of_device.items():
            end = start + 4 * sample.numel()
            digests[index] = f"{digest(content[start:end])}-{storages[index].nbytes()}"
            start = end
    return digests


def of_tensor(tensor: torch.Tensor) -> str:
    """A digest of the values alone, whatever else their storage holds."""
    values = tensor.detach().reshape(-1)
    sample = values[:: _stride(values.numel())].clone(memory_format=torch.contiguous_format)
    return f"{digest(to_bytes(as_bytes(sample.untyped_storage())))}-{tuple(tensor.shape)}"


def of_array(array: Any) -> str:
    """NumPy counts no writes, so all of an array is read unless it is very large."""
    sample = sample_array(array)
    if array.nbytes > _LARGEST_READ_ARRAY or not array.flags.c_contiguous:
        return f"{sample}-{array.shape}"
    return f"{sample}-{array.shape}-{zlib.crc32(array.reshape(-1).view('u1'))}"


def sample_array(array: Any) -> str:
    return digest(array.flat[:: _stride(array.size)].tobytes())


def digest(content: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def has_nan(tensors: Sequence[torch.Tensor]) -> bool:
    found: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        if is_dense(tensor) and tensor.is_floating_point() and tensor.numel():
            values = tensor.detach()
            if values.is_cpu and values.dtype is torch.float16:  # torch 2.0 has no maximum of these
                values = values.float()
            found[tensor.device].append(values.max().isnan())
    return any(torch.stack(flags).any().item() for flags in found.values())


def _sample(storage: torch.UntypedStorage, is_summed: bool) -> torch.Tensor:
    content = as_bytes(storage)
    whole_words = content.numel() // 4 * 4
    words = content[:whole_words].view(torch.int32)
    parts = [words[:: _stride(words.numel())]]
    if whole_words < content.numel():
        parts.append(content[whole_words:].int())
    if is_summed and words.numel() > SAMPLED_WORDS:
        # By rows and by columns, since one sum would not show that a value has moved.
        in_rows = words.numel() // SAMPLED_WORDS * SAMPLED_WORDS
        rows = words[:in_rows].view(-1, SAMPLED_WORDS)
        parts += [rows.sum(0, dtype=torch.int32), rows.sum(1, dtype=torch.int32), words[in_rows:]]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _stride(length: int) -> int:
    """An odd stride, so that the sample does not keep to one column of a matrix."""
    return -(-length // SAMPLED_WORDS) | 1
