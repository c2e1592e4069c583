"""A fit's ``Identity``. More of it becomes known as the fit is set up."""

from __future__ import annotations

import os
from typing import Any

import torch

from lit_gpuguard import launchers
from lit_gpuguard.frameworks.trainer.recovery.state import is_stateful, list_loaders
from lit_gpuguard.recovery import fingerprints, summaries
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.recovery.journal import digest
from lit_gpuguard.system.boundary import contained

_CALLER = "_gpuguard_caller"
_LIMITS = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches", "gradient_clip_val")
_WEIGHTS_IN_TIE = 4


@contained
def note_caller(trainer: Any) -> None:
    """Keep what the script's stack tells on the Trainer, which takes it to ranks that are spawned."""
    if launchers.find_starts():
        setattr(trainer, _CALLER, summaries.of_caller())


def before_setup(trainer: Any) -> Identity:
    module = trainer.lightning_module
    facts = {
        "model class": type(module).__qualname__,
        "number of ranks": str(trainer.world_size),
        "root folder": summaries.of_value(os.fspath(trainer.default_root_dir)),
        "first step": str(trainer.global_step),
        **summaries.of_entries("hyperparameter", module.hparams),
        **summaries.of_entries("hyperparameter of the data", getattr(trainer.datamodule, "hparams", {})),
        **summaries.of_entries("option", {name: getattr(trainer, name) for name in _LIMITS}),
    }
    caller = getattr(trainer, _CALLER, None) or summaries.of_caller()
    return caller | Identity(facts, summaries.of_attributes(module), {})


def before_loading(trainer: Any) -> Identity:
    """The model has been built, and no checkpoint has changed it yet."""
    weights = dict(trainer.lightning_module.named_parameters())
    shapes = [(name, tuple(weight.shape)) for name, weight in weights.items() if fingerprints.is_dense(weight)]
    first = [fingerprints.of_tensor(weights[name]) for name, _ in shapes[:_WEIGHTS_IN_TIE] + shapes[-_WEIGHTS_IN_TIE:]]
    return Identity({"shapes of the parameters": digest(repr(shapes))}, {}, {"first weights": digest(repr(first))})


def before_training(trainer: Any, has_loaded_checkpoint: bool) -> Identity:
    """A checkpoint changes the optimizers, and may change the data."""
    facts = {}
    if not has_loaded_checkpoint or not trainer.reload_dataloaders_every_n_epochs:
        facts["training data"] = digest(repr([_describe_data(loader) for loader in list_loaders(trainer)]))
    if not has_loaded_checkpoint:
        facts["optimizer settings"] = summaries.of_value([_describe(optimizer) for optimizer in trainer.optimizers])
    return Identity(facts, {}, {})


def of_job(identities: list[Identity]) -> Identity:
    """Rank 0 speaks for the job, except that each rank has data of its own."""
    data = [identity.facts.get("training data") for identity in identities]
    if None in data:
        return identities[0]
    return identities[0] | Identity({"training data": digest(repr(data))}, {}, {})


def _describe_data(loader: Any) -> Any:
    return type(loader).__qualname__ if is_stateful(loader) else summaries.of_data(loader)


def _describe(optimizer: torch.optim.Optimizer) -> list[Any]:
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return [type(optimizer).__name__, groups]
