"""Closing a failed run's loggers, and showing the verdict in TensorBoard and W&B."""

from __future__ import annotations

import sys
import textwrap
from typing import Any, Callable

from lit_gpuguard.errors import ENDED_STATUS
from lit_gpuguard.rank.outputs import find_instances
from lit_gpuguard.system import log
from lit_gpuguard.system.deadline import call_within
from lit_gpuguard.system.patching import wrap

VERDICT_KEY = "gpuguard/verdict"
_WANDB_ANSWERS_WITHIN_S = 2.0
_TENSORBOARD_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")

_finalized: set[int] = set()


class RunLoggers:
    """The loggers of a call that has failed. Lightning finalizes them only if the rank gets as far as that."""

    def __init__(self, loggers: list[Any]) -> None:
        self._loggers = loggers
        _finalized.difference_update(map(id, loggers))
        for logger in loggers:
            wrap(type(logger), "finalize", _note_finalize)

    def close(self, verdict: str) -> None:
        for logger in self._loggers:
            if id(logger) not in _finalized:
                with log.ignoring(Exception):
                    logger.finalize("failed")
        # `finalize` has closed these, and they open a new file when they are written to.
        own = [value for logger in self._loggers for value in vars(logger).values()]
        for writer in _list_tensorboard_writers():
            if writer.all_writers or any(writer is value for value in own):
                with log.ignoring(Exception):
                    if verdict:
                        writer.add_text(VERDICT_KEY, textwrap.indent(verdict, "    "))  # Markdown's form for plain text
                    writer.close()


def show_in_wandb(verdict: str) -> None:
    """Call it at once, since the script's own clean-up may finish the run."""
    if verdict and (run := _find_wandb_run()) is not None:
        with log.ignoring(Exception):
            call_within(_WANDB_ANSWERS_WITHIN_S, lambda: run.summary.update({VERDICT_KEY: verdict}))


def finish_wandb() -> None:
    """Its service holds the latest rows until then. ``WandbLogger.finalize`` leaves this to the process's exit."""
    if (run := _find_wandb_run()) is not None:
        with log.ignoring(Exception):
            run.finish(exit_code=ENDED_STATUS)


def _find_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _list_tensorboard_writers() -> list[Any]:
    kinds = [sys.modules[name].SummaryWriter for name in _TENSORBOARD_MODULES if name in sys.modules]
    return find_instances(*kinds) if kinds else []


def _note_finalize(finalize: Callable[..., Any], logger: Any, /, *args: Any, **kwargs: Any) -> Any:
    _finalized.add(id(logger))
    return finalize(logger, *args, **kwargs)
