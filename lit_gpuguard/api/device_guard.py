"""``DeviceGuard``, written once for both of Lightning's namespaces."""

from __future__ import annotations

import inspect
import os
import socket
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.errors import DeviceError
from lit_gpuguard.settings import is_disabled
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import after_import, wrap

_CHECKED_BATCHES = 3
_DEEPEST_PLAIN_OBJECT = 4
_MOST_ITEMS = 256
_CONTEXTS = ("RasterizeCudaContext", "RasterizeGLContext")
_FIX = (
    "Create it on self.device, in setup() or later, or register it as a buffer so that Lightning moves it. "
    "Used as it is, it can end in 'an illegal memory access'."
)


class DeviceGuardLogic:
    """Checks that nothing of a rank's is on another GPU, at the start and over the first batches of each loop.

    It looks at the current device, parameters, buffers, plain attributes, the batch and nvdiffrast's contexts. Tensors
    on the CPU are fine. With ``SafeDDP`` it also finds two ranks on one GPU before NCCL does.

    Raises:
        DeviceError: names the attribute that is wrong.
    """

    def __init__(self) -> None:
        self._is_guarded = not is_disabled()
        self._unchecked: dict[str, int] = {}
        if self._is_guarded:
            after_import("nvdiffrast.torch", _note_devices_of_contexts)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        loops = ("train", "validation", "test", "predict")
        self._unchecked = dict.fromkeys(loops, _CHECKED_BATCHES if self._is_guarded else 0)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if any(self._unchecked.values()):
            _check(trainer, {"model": pl_module})

    on_fit_start = on_train_start

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._check_batch("train", trainer, pl_module, batch)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._check_batch("validation", trainer, pl_module, batch)

    def on_test_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._check_batch("test", trainer, pl_module, batch)

    def on_predict_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._check_batch("predict", trainer, pl_module, batch)

    def _check_batch(self, loop: str, trainer: Any, pl_module: Any, batch: Any) -> None:
        if self._unchecked[loop]:
            self._unchecked[loop] -= 1
            _check(trainer, {"model": pl_module, "batch": batch})


def identify_gpu(device: Any) -> str:
    """Name the GPU so that two processes get the same text only if they have the same GPU."""
    uuid = getattr(sys.modules["torch"].cuda.get_device_properties(device), "uuid", None)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    entry = visible.split(",")[device.index].strip() if visible else str(device.index)
    # The slices of a MIG card share its UUID. Without a UUID, each SLURM task may see its own GPU as number 0.
    name = entry if entry.startswith("MIG-") else uuid or f"{entry} of task {os.environ.get('SLURM_PROCID', 0)}"
    return f"GPU {name} on {socket.gethostname()}"


def check_one_rank_per_gpu(scope: Any, rank: int, gpu: str) -> None:
    if scope.increment(f"users/{gpu}") == 1:
        scope.set(f"first/{gpu}", str(rank))
        return
    _, first = scope.wait_for(f"first/{gpu}")
    raise DeviceError(
        f"Duplicate GPU detected: ranks {first} and {rank} both use {gpu}. "
        "Start at most one rank per GPU, and check CUDA_VISIBLE_DEVICES."
    )


@contained
def _check(trainer: Any, roots: dict[str, object]) -> None:
    torch, own = sys.modules["torch"], trainer.strategy.root_device
    whose = f"rank {trainer.global_rank} runs on {own}"
    if own.type == "cuda" and torch.cuda.current_device() != own.index:
        raise DeviceError(
            f"The current device is cuda:{torch.cuda.current_device()}, but {whose}. Extensions work on the current "
            "device. Find the torch.cuda.set_device call that changed it."
        )
    wrong = [f"{path} is on {device}" for path, device in _devices(roots) if device.type != "cpu" and device != own]
    if wrong:
        more = f" (and {len(wrong) - 3} more)" if len(wrong) > 3 else ""
        raise DeviceError(f"{'; '.join(wrong[:3])}{more}, but {whose}. {_FIX}")


def _devices(roots: dict[str, object]) -> Iterator[tuple[str, Any]]:
    """Each tensor and context under the roots, with its shortest path."""
    torch = sys.modules["torch"]
    queue = deque((name, root, None, 0) for name, root in roots.items())
    seen = set()
    while queue:
        path, value, holder, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield path, value.device
        elif type(value).__name__ in _CONTEXTS:
            device = getattr(value, "_gpuguard_device", None) or getattr(holder, "__dict__", {}).get("device")
            if isinstance(device, torch.device) and device.index is not None:
                yield f"{path} (an nvdiffrast context)", device
        else:
            depth = 0 if isinstance(value, torch.nn.Module) else depth + 1
            if depth <= _DEEPEST_PLAIN_OBJECT:
                queue.extend((path + step, item, value, depth) for step, item in _parts(value))  # type: ignore[misc]


def _parts(value: Any) -> list[tuple[str, object]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS])]
    if isinstance(value, (type, ModuleType)) or not isinstance(getattr(value, "__dict__", None), Mapping):
        return []
    attributes = dict(vars(value))
    for registry in upstream.MODULE_REGISTRIES:
        if isinstance(attributes.get(registry.name), dict):
            attributes |= attributes.pop(registry.name)
    skipped = (upstream.MODULES_TRAINER.name, "trainer")
    return [(f".{name}", item) for name, item in attributes.items() if name not in skipped]


def _note_devices_of_contexts(nvdiffrast: ModuleType) -> None:
    """Remember the device that each context is made for, since nvdiffrast keeps it in C++."""
    for name in _CONTEXTS:
        if context := getattr(nvdiffrast, name, None):
            wrap(context, "__init__", _init_and_note_device)


def _init_and_note_device(init: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
    torch = sys.modules["torch"]
    init(context, *args, **kwargs)
    given = inspect.signature(init).bind(context, *args, **kwargs).arguments.get("device")
    index = given if given is None or isinstance(given, int) else torch.device(given).index
    if index is not None or torch.cuda.is_initialized():
        context._gpuguard_device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
