"""Where a Trainer's state lies."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from typing import Any

import torch

from lit_gpuguard import upstream
from lit_gpuguard.checks.model_state import as_ddp
from lit_gpuguard.frameworks.trainer.recovery.reloads import Reloads
from lit_gpuguard.rank.ddp import find as find_wrapper
from lit_gpuguard.recovery import fingerprints
from lit_gpuguard.recovery.object_graph import ObjectGraph
from lit_gpuguard.recovery.objects import Attributes
from lit_gpuguard.system.patching import replaced

_FOREIGN = {"Trainer", "Strategy", "Logger", "Profiler", "ProgressBar", "Timer", "LightningOptimizer", "_Loop"}
"""Lightning's classes whose insides belong to the process. What state they have is named below."""
LIMIT_ROOTS = ("fit_loop", "limits")
"""They tell Lightning whether there is anything left to train."""
_TRAINER_OPTIONS = (
    *("should_stop", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
    *("val_check_batch", "val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
    *("limit_train_batches", "limit_val_batches", "callbacks"),
)


def has_sharding_strategy(trainer: Any) -> bool:
    """Such a fit is not copied. It goes on from its own checkpoints, which hold every rank's part."""
    return _is_a(trainer.strategy, "DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")


def find_sharding(trainer: Any) -> str | None:
    """Why the state cannot be copied, if it is sharded."""
    strategy = trainer.strategy
    if has_sharding_strategy(trainer) or _is_a(strategy, "XLAStrategy", "XLAFSDPStrategy"):
        return f"{type(strategy).__name__} shards the training state"
    if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers):
        return "the optimizer shards its state"
    if any(type(weight).__name__ in ("DTensor", "FlatParameter") for weight in trainer.lightning_module.parameters()):
        return "the model is sharded"
    return None


def list_loaders(trainer: Any) -> list[Any]:
    combined = upstream.TRAINING_LOADER.of(trainer.fit_loop)
    return [] if combined is None else list(combined.flattened)


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def read_counters(trainer: Any) -> list[dict[str, Any]]:
    return [counter.state_dict() for counter in upstream.list_loop_counters(trainer)]


def write_counters(trainer: Any, counters: list[dict[str, Any]]) -> None:
    for counter, saved in zip(upstream.list_loop_counters(trainer), counters):
        counter.load_state_dict(saved)


class TrainerState:
    """The graph of a Trainer's objects, and the few things that lie outside it. Make it as training starts."""

    def __init__(self, trainer: Any, reloads: Reloads) -> None:
        self._trainer = trainer
        self._first_wrapper = weakref.ref(trainer.strategy.model)
        reduction = find_wrapper(trainer.strategy.model)
        self._unhooked = reduction if reduction and not reduction.hooks else None
        """Set if DDP has no communication hook yet, so that the script may give it one."""
        roots = _list_roots(trainer) | {"reloaded": reloads.as_root()}
        self.graph = ObjectGraph(roots, self.list_weights(), _is_foreign)

    def list_weights(self) -> list[torch.Tensor]:
        """Parameters and saved buffers, and any other tensor that an optimizer trains."""
        trainer = self._trainer
        weights = {id(weight): weight for weight in self.list_trained()}
        for part in trainer.lightning_module.modules():
            unsaved = upstream.UNSAVED_BUFFERS.of(part)
            buffers = [buffer for name, buffer in part.named_buffers(recurse=False) if name not in unsaved]
            weights |= {id(weight): weight for weight in (*part.parameters(recurse=False), *buffers)}
        return list(weights.values())

    def list_trained(self) -> list[torch.Tensor]:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        return [weight for group in groups for weight in group["params"]]

    def list_gradients(self) -> list[Any]:
        return [weight.grad for weight in self.list_trained() if fingerprints.is_dense(weight.grad)]

    def list_moments(self) -> list[torch.Tensor]:
        states = [state for optimizer in self._trainer.optimizers for state in optimizer.state.values()]
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        return [value for value in values if isinstance(value, torch.Tensor)]

    def find_reduced(self) -> set[int]:
        """The ids of the parameters that DDP keeps equal, and of their optimizers' moments."""
        ddp = as_ddp(self._trainer.strategy.model)
        reduced = set(map(id, upstream.DDP_PARAMETERS.of(ddp))) if ddp is not None else set()
        for optimizer in self._trainer.optimizers:
            for weight, state in optimizer.state.items():
                if id(weight) in reduced and isinstance(state, dict):
                    reduced.update(map(id, state.values()))
        return reduced

    def read_extras(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "counters": read_counters(trainer),
            "timers": [timer.state_dict() for timer in trainer.callbacks if _is_a(timer, "Timer")],
            "is_wrapped_anew": trainer.strategy.model is not self._first_wrapper(),
            "syncs_buffers": getattr(as_ddp(trainer.strategy.model), "require_forward_param_sync", None),
            "has_later_hook": bool(self._unhooked and self._unhooked.hooks),
        }

    def write_extras(self, extras: dict[str, Any]) -> None:
        trainer = self._trainer
        write_counters(trainer, extras["counters"])
        for timer, saved in zip([timer for timer in trainer.callbacks if _is_a(timer, "Timer")], extras["timers"]):
            timer.load_state_dict(saved)

    def write_wrapper(self, extras: dict[str, Any]) -> None:
        """Give DDP the parameters and the hook that the script had given it. Call it after the last overlay."""
        strategy = self._trainer.strategy
        if (extras["is_wrapped_anew"] or extras["has_later_hook"]) and as_ddp(strategy.model) is not None:
            strategy.model = self._trainer.lightning_module
            with _without_first_broadcast():
                strategy.configure_ddp()
        if extras["has_later_hook"] and self._unhooked is not None:  # a DDP takes only one, hence the new one above
            for method, args, kwargs in self._unhooked.hooks:
                getattr(strategy.model, method)(*args, **kwargs)
        if extras["syncs_buffers"] is not None:
            strategy.model.require_forward_param_sync = extras["syncs_buffers"]


def _list_roots(trainer: Any) -> dict[str, Any]:
    fit_loop, strategy = trainer.fit_loop, trainer.strategy
    epoch_loop = fit_loop.epoch_loop
    roots = {
        "model": trainer.lightning_module,
        "optimization": Attributes(
            strategy, "optimizers", "lr_scheduler_configs", *upstream.names(upstream.COMM_STATE)
        ),
        "reduction": Attributes(find_wrapper(strategy.model), "hooks"),
        "precision": trainer.precision_plugin,
    }
    seen: Counter[str] = Counter()
    for callback in trainer.callbacks:
        name = type(callback).__name__
        roots[f"{name}[{seen[name]}]"] = callback
        seen[name] += 1
    roots |= {f"loader[{number}]": loader for number, loader in enumerate(list_loaders(trainer))}
    roots |= {"datamodule": trainer.datamodule, "trainer": trainer, "strategy": strategy}
    roots |= {f"logger[{number}]": logger for number, logger in enumerate(trainer.loggers)}
    roots |= {f"optimizer[{number}]": each for number, each in enumerate(upstream.WRAPPED_OPTIMIZERS.of(strategy))}
    roots |= {
        "options": Attributes(trainer, *_TRAINER_OPTIONS),
        "fit_loop": Attributes(fit_loop, "max_epochs", "min_epochs", "max_batches", upstream.SKIPS_BACKWARD.name),
        "limits": Attributes(epoch_loop, "max_steps", "min_steps"),
        "epoch_loop": Attributes(epoch_loop, *upstream.names(*upstream.EPOCH_LOOP_STATE), always_saved=True),
        "validation": Attributes(epoch_loop.val_loop, *upstream.names(*upstream.VALIDATION_STATE), always_saved=True),
        "metrics": Attributes(
            upstream.LOGGER_CONNECTOR.of(trainer), *upstream.names(*upstream.METRICS_STATE), always_saved=True
        ),
    }
    return {name: root for name, root in roots.items() if root is not None}


def _is_foreign(value: Any) -> bool:
    """A loader with ``state_dict`` keeps its own state, and torch's own has none that ``Position`` does not see to."""
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return True
    if isinstance(value, torch.utils.data.DataLoader):
        return is_stateful(value)
    return any(kind.__name__ in _FOREIGN and "lightning" in kind.__module__ for kind in type(value).__mro__)


def _is_a(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _without_first_broadcast() -> contextlib.AbstractContextManager[None]:
    """A new DDP overwrites each rank's buffers with those of rank 0."""
    return replaced(sys.modules[upstream.FIRST_BROADCAST.owner], upstream.FIRST_BROADCAST.name, lambda *_, **__: None)
