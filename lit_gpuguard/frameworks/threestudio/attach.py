"""The two places where the guard attaches to ``launch.py``: its config class, and the Trainer that it makes.

threestudio builds its system between the two, and that is where nvdiffrast compiles.
"""

import dataclasses
import functools
import os
from typing import Any, Callable, Optional

import pytorch_lightning as pl

from lit_gpuguard.api import watchdog
from lit_gpuguard.api.functions import apply_nccl_preset, guard_jit, prebuild
from lit_gpuguard.api.strategy import REGISTERED
from lit_gpuguard.frameworks.threestudio import secrets
from lit_gpuguard.frameworks.threestudio.block import Block, read_block
from lit_gpuguard.pytorch_lightning import EvenSteps, HangWatchdog, SafeDDP
from lit_gpuguard.recovery import launch_time
from lit_gpuguard.settings import TIMEOUTS, Settings, is_disabled
from lit_gpuguard.system import run_names
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap
from lit_gpuguard.system.terminal import say


class _Launch:
    """``geometry_convert_from`` parses an earlier stage's config too, so the first config wins."""

    block: Optional[Block] = None
    gpus = 1
    has_trainer = False


@functools.cache
def install() -> None:
    import threestudio.utils.config as config

    launch_time.pin(config)
    config.ExperimentConfig = _accepting_our_block(config.ExperimentConfig)
    wrap(pl.Trainer, "__init__", _init_trainer)


def _accepting_our_block(stock: Any) -> type:
    """A config with no entries gets no such field, so that its saved copy still loads without the plugin."""

    @dataclasses.dataclass
    class ExperimentConfig(stock):
        def __new__(cls, *args: Any, **entries: Any) -> Any:
            return object.__new__(ExperimentConfigWithBlock if "gpuguard" in entries else cls)

        def __post_init__(self) -> None:
            super().__post_init__()
            if _Launch.block is None:
                _start(self)

    @dataclasses.dataclass
    class ExperimentConfigWithBlock(ExperimentConfig):
        gpuguard: Any = None

    return ExperimentConfig


def _start(config: Any) -> None:
    block = _Launch.block = read_block(getattr(config, "gpuguard", None), config.system)
    _Launch.gpus = config.n_gpus
    if "notify" in block.settings:
        secrets.keep_out_of_saved_files(config, Settings.resolve(**block.settings).notify)
    block.enabled &= not is_disabled()
    if not block.enabled:
        return
    block.settings["report_dir"] = Settings.resolve(**block.settings).reporting_under(config.trial_dir).report_dir
    run_names.suggest(os.path.basename(config.trial_dir))
    guard_jit()
    _watch_until_the_trainer(block)
    prebuild(*block.prebuild)


@contained
def _watch_until_the_trainer(block: Block) -> None:
    """Watch this process as a job of its own until the rendezvous, with none of the user's timeouts."""
    from lit_gpuguard import leftovers
    from lit_gpuguard.rank import jobs, subprocesses
    from lit_gpuguard.rank.session import session

    if os.environ.get("LOCAL_RANK", "0") == "0" and (found := leftovers.find()):
        say("\n  ".join(["these are left over from earlier runs:", *map(str, found[:8]), leftovers.ADVICE]))
    no_timeouts: dict[str, Any] = dict.fromkeys(TIMEOUTS)
    untimed = dataclasses.replace(Settings.resolve(**block.settings), **no_timeouts)
    spec = jobs.make_spec(untimed, 1, None)
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    session.begin_call(jobs.new_job(), spec, rank, joined=True)
    subprocesses.follow_children()


def _stop_watching_alone() -> None:
    from lit_gpuguard.rank.session import Stage, session

    if session.stage is not Stage.REGISTERED:  # a rank that Lightning has started is in the real job already
        session.unregister()


def _init_trainer(init: Callable[..., None], trainer: Any, /, *args: Any, **options: Any) -> None:
    block = _Launch.block
    if block is not None and not _Launch.has_trainer:
        _Launch.has_trainer = True
        options = _guarded(options, block) if block.enabled else _unguarded(options, block)
        if block.enabled:
            _stop_watching_alone()
    init(trainer, *args, **options)


def _guarded(options: dict[str, Any], block: Block) -> dict[str, Any]:
    if block.even_steps:
        options = options | {"callbacks": [*(options.get("callbacks") or ()), EvenSteps()]}
    strategy = options.get("strategy") or "auto"
    is_ours = strategy == "auto" or strategy in REGISTERED
    if is_ours and _Launch.gpus * int(options.get("num_nodes", 1)) > 1:
        return options | {"strategy": SafeDDP(**block.settings, **(REGISTERED.get(strategy, {}) | block.ddp_options))}
    if not is_ours and block.ddp_options:
        say(f"trainer.strategy is {strategy}, so these entries of gpuguard are unused: {', '.join(block.ddp_options)}.")
    if not is_ours and (preset := Settings.resolve(**block.settings).nccl):
        apply_nccl_preset(preset)
    watch = HangWatchdog(**{name: value for name, value in block.settings.items() if name in watchdog.SETTINGS})
    return options | {
        "strategy": "auto" if is_ours else strategy,
        "callbacks": [watch, *(options.get("callbacks") or ())],
    }


def _unguarded(options: dict[str, Any], block: Block) -> dict[str, Any]:
    """Stock DDP, still with the options that the training needs."""
    strategy = options.get("strategy") or "auto"
    if strategy != "auto" and strategy not in REGISTERED:
        return options
    ddp_options = REGISTERED.get(strategy, {}) | block.ddp_options
    is_needed = ddp_options and _Launch.gpus * int(options.get("num_nodes", 1)) > 1
    return options | {"strategy": pl.strategies.DDPStrategy(**ddp_options) if is_needed else "auto"}
