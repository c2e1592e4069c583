"""``JITPrebuild``, written once for both of Lightning's namespaces."""

from __future__ import annotations

from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.api.functions import Target, check_targets, expect_slow, guard_jit, prebuild
from lit_gpuguard.api.watchdog import HangWatchdogLogic
from lit_gpuguard.errors import BuildError
from lit_gpuguard.settings import is_disabled


class JITPrebuildLogic:
    """Builds extensions on rank 0 before training, while the other ranks wait with no timeout and then load them.

    Args:
        targets: ``"nvdiffrast"``, ``"nvdiffrast-gl"``, ``"gsplat"``, ``"nerfacc"``, the name of a module that builds
            when it is imported, or a function that builds.

    Example::

        Trainer(strategy=SafeDDP(), callbacks=[JITPrebuild("nvdiffrast")])
    """

    def __init__(self, *targets: Target) -> None:
        check_targets(targets)
        self._targets = targets
        self._is_built = False
        guard_jit()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._is_built or is_disabled():
            return
        import torch.distributed

        from lit_gpuguard.rank.store_scope import StoreScope

        for callback in trainer.callbacks:
            if isinstance(callback, HangWatchdogLogic):  # whatever the order, a failed build gets its verdict
                callback.setup(trainer, pl_module, stage)
        with expect_slow("building extensions"):
            if trainer.world_size > 1 and torch.distributed.is_initialized():
                store = upstream.DEFAULT_STORE.of(torch.distributed.distributed_c10d)()
                self._build_in_turn(trainer, StoreScope(store, "prebuild"))
            else:
                prebuild(*self._targets)
        self._is_built = True

    def _build_in_turn(self, trainer: Any, scope: Any) -> None:
        """Rank 0, then the first rank of each other node, which may share the cache or not, then everyone else."""
        if trainer.global_rank != 0:
            _wait_for(scope, f"node/{trainer.node_rank if trainer.local_rank else 0}")
        try:
            prebuild(*self._targets)
        except Exception as error:
            scope.set("failed", f"rank {trainer.global_rank}: {error}"[:2000])
            raise
        if trainer.local_rank == 0:
            scope.set(f"node/{trainer.node_rank}", "")
        # Nobody goes on to Lightning's barrier, and to its timeout, while another node builds.
        if scope.increment("loaded") >= trainer.world_size:
            scope.set("all", "")
        _wait_for(scope, "all")


def _wait_for(scope: Any, name: str) -> None:
    key, text = scope.wait_for(name, "failed")
    if key == "failed":
        raise BuildError(f"Another rank's build failed. On {text}")
