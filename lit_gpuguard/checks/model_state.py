"""What a model shows of a rank's last step. The reporter thread reads it, so a step pays nothing."""

from __future__ import annotations

import sys
from typing import Any

from lit_gpuguard import upstream

_MOST_NAMES = 64


def as_ddp(model: Any) -> Any:
    """The model if DDP wraps it, and otherwise ``None``."""
    return model if isinstance(model, sys.modules["torch.nn.parallel"].DistributedDataParallel) else None


def name_parameters(ddp: Any) -> dict[str, Any]:
    """Those that DDP does not ignore, by the user's names. Lightning 2.0 wraps the user's module in another."""
    named = ddp.module.named_parameters()
    return {name.removeprefix("_forward_module."): p for name, p in named if name not in ddp.parameters_to_ignore}


def find_unused_parameters(model: Any) -> tuple[str, ...]:
    """Those without a gradient, if others have one. The gradients stay until the next backward pass is near."""
    ddp = as_ddp(model)
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph:
        return ()
    synced = set(map(id, upstream.DDP_PARAMETERS.of(ddp)))
    trained = {name: p for name, p in name_parameters(ddp).items() if p.requires_grad and id(p) in synced}
    unused = [name for name, parameter in trained.items() if parameter.grad is None]
    return tuple(unused[:_MOST_NAMES]) if len(unused) < len(trained) else ()


def find_unused_metrics(module: Any) -> tuple[str, ...]:
    unused = [name for name, part in module.named_modules() if vars(part).get(upstream.METRIC_UPDATES.name) == 0]
    return tuple(unused[:_MOST_NAMES])


def find_listed_states(module: Any) -> tuple[str, ...]:
    found = [
        f"{name}.{state}"
        for name, part in module.named_modules()
        for state, reduction in vars(part).get(upstream.METRIC_REDUCTIONS.name, {}).items()
        if reduction is None and isinstance(getattr(part, state), list) and getattr(part, state)
    ]
    return tuple(found[:_MOST_NAMES])
