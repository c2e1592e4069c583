"""What the checks need to know of a training loop, and the names under which its user knows its parts."""

from __future__ import annotations

import sys
from typing import Any, Protocol

from lit_gpuguard.rank.outputs import find_instances


class CheckedLoop(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def last_step(self) -> float:
        """Infinite where the loop does not tell."""

    @property
    def steps_in_epoch(self) -> int:
        """Zero where the loop does not tell."""

    @property
    def epoch(self) -> int | None:
        """``None`` where the loop does not tell."""

    def list_optimizers(self) -> list[Any]: ...

    def note_optimizer(self, optimizer: Any) -> None:
        """One is about to step."""

    def list_owners(self) -> dict[str, Any]:
        """The objects that hold the training's state, by the user's names for them."""

    def list_replicas(self) -> list[Any]:
        """The models that all ranks should hold alike."""

    @property
    def passes(self) -> int:
        """A count that rises with each batch of training."""

    @property
    def may_be_training(self) -> bool: ...


def list_trained(optimizers: list[Any]) -> list[Any]:
    """The optimizers' dense parameters. Of a sharded one, this rank's part."""
    torch = sys.modules["torch"]
    found = (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])
    return [p for p in found if p.is_floating_point() and p.layout is torch.strided and not is_lazy(p)]


def is_lazy(value: Any) -> bool:
    return isinstance(value, sys.modules["torch.nn.parameter"].UninitializedTensorMixin)


def to_local(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def name_trained(loop: CheckedLoop) -> dict[int, str]:
    """By each parameter's ``id``. Gaussian splatting keeps its own in no module, and names their groups."""
    names = {}
    for optimizer in loop.list_optimizers():
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                name = str(group.get("name", f"group {number}"))
                names[id(parameter)] = name if len(group["params"]) == 1 else f"{name}[{index}]"
    module_class = sys.modules["torch.nn"].Module
    modules = [owner for owner in loop.list_owners().values() if isinstance(owner, module_class)]
    # The outermost module comes last, and so gives the name.
    for module in sorted(modules or find_instances(module_class), key=lambda module: len(list(module.modules()))):
        names |= {id(p): _without_wrappers(name) for name, p in module.named_parameters() if id(p) in names}
    return names


def _without_wrappers(name: str) -> str:
    wrappers = ("module", "_forward_module", "_original_module", "_orig_mod", "_fsdp_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)
