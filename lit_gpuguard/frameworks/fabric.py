"""Guarding Fabric. The call begins at the launch, and like a plain script's lasts as long as the process group."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks import own_checkpoints
from lit_gpuguard.frameworks.jobs import greet, patch_child_observer
from lit_gpuguard.frameworks.launch import Launch
from lit_gpuguard.frameworks.own_loop import CheckedOwnLoop
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import collectives, groups, jobs, subprocesses
from lit_gpuguard.rank.outputs import find_instances
from lit_gpuguard.rank.session import session
from lit_gpuguard.system import boundary
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.terminal import say_once


class FabricLoop(CheckedOwnLoop):
    makes_group = True

    def __init__(self, strategy: Any, spec: JobSpec) -> None:
        super().__init__(spec, strategy.global_rank)
        self.strategy = strategy

    def list_loggers(self) -> list[Any]:
        """A strategy does not know its ``Fabric``."""
        kinds = [sys.modules[name].Fabric for name in ("lightning.fabric", "lightning_fabric") if name in sys.modules]
        own = [fabric for fabric in find_instances(*kinds) if fabric.strategy is self.strategy]
        return [logger for fabric in own for logger in fabric.loggers]


class _FabricLaunch(Launch):
    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy, os.curdir)

    def set_ranks(self) -> None:
        upstream.FABRIC_SET_RANKS.of(self.strategy)()

    def run(self, stock: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if upstream.START_METHOD.of(self.strategy) == "popen":
            self.set_ranks()  # before Lightning 2.1, each process takes itself for rank 0 until the rendezvous
        return super().run(stock, function, *args, **kwargs)

    @contextlib.contextmanager
    def as_rank(self, job_id: JobId, spec: JobSpec) -> Iterator[None]:
        _begin(self.strategy, job_id, spec)
        yield


def launch(strategy: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the launcher's own method."""
    stock = functools.partial(type(strategy.launcher).launch, strategy.launcher)
    return boundary.around(lambda *a, **k: _FabricLaunch(strategy).run(*a, **k), stock, function, *args, **kwargs)


@contained
def begin_unless_launched(strategy: Any) -> None:
    """Under ``fabric run`` there is no ``launch``."""
    if not _has_begun(strategy):
        collectives.turn_recorder_on()
        launch = _FabricLaunch(strategy)
        launch.set_ranks()
        spec = launch.make_spec()
        _begin(strategy, jobs.shared_job(spec), spec)
        greet(strategy.global_rank, spec)


def _has_begun(strategy: Any) -> bool:
    loop = session.training
    return isinstance(loop, FabricLoop) and loop.strategy is strategy


@contained
def _begin(strategy: Any, job_id: JobId, spec: JobSpec) -> None:
    if strategy.global_rank == 0 and spec.settings.rescue:
        say_once("rescue is off: only a Trainer knows what the training state is. Save it with fabric.save.")
    own_checkpoints.follow()
    session.begin_call(job_id, spec, strategy.global_rank, bool(groups.names()), FabricLoop(strategy, spec))
    subprocesses.follow_children()
    patch_child_observer(type(strategy.launcher).__module__.partition(".strategies")[0])
