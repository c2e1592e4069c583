"""The strategy for Fabric: that of ``lightning.fabric``, unless the program has imported only ``lightning_fabric``."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from lit_gpuguard import upstream
from lit_gpuguard.api.strategy import GuardedDDP

if "lightning_fabric" in sys.modules and "lightning.fabric" not in sys.modules:
    from lightning_fabric.strategies import DDPStrategy
else:
    from lightning.fabric.strategies import DDPStrategy  # type: ignore[assignment]

if TYPE_CHECKING or sys.platform == "linux":
    from lit_gpuguard.frameworks import fabric

__all__ = ["SafeDDP"]


class SafeDDP(GuardedDDP, DDPStrategy):
    """A ``DDPStrategy`` for Fabric whose runs end with a verdict instead of hanging.

    It has the settings of ``lit_gpuguard.SafeDDP``. Steps are counted from the optimizers, and reports go to
    ``gpuguard/`` in the working directory. ``rescue`` needs a Trainer.

    Example::

        Fabric(devices=4, strategy=SafeDDP(barrier_timeout="10min"))
    """

    def _configure_launcher(self) -> None:
        upstream.CONFIGURE_LAUNCHER.of(super())()
        if self._is_guarded:
            launcher: Any = self.launcher  # it keeps its class, which Fabric tests for
            launcher.launch = functools.partial(fabric.launch, self)

    def setup_environment(self) -> None:
        if self._is_guarded:
            fabric.begin_unless_launched(self)
        super().setup_environment()

    def setup_module(self, module: Any) -> Any:
        return self._wrap(super().setup_module, module)
