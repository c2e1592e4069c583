"""The real classes for ``lightning.pytorch``: for subclassing, type checkers, LightningCLI and Hydra."""

import lightning.pytorch as pl

from lit_gpuguard.api import device_guard, even_steps, jit_prebuild, strategy, watchdog
from lit_gpuguard.api.namespaces import check_version

check_version(pl)
__all__ = ["DeviceGuard", "EvenSteps", "HangWatchdog", "JITPrebuild", "SafeDDP"]


class SafeDDP(strategy.SafeDDPLogic, pl.strategies.DDPStrategy):
    __doc__ = strategy.SafeDDPLogic.__doc__


class HangWatchdog(watchdog.HangWatchdogLogic, pl.Callback):
    __doc__ = watchdog.HangWatchdogLogic.__doc__


class JITPrebuild(jit_prebuild.JITPrebuildLogic, pl.Callback):
    __doc__ = jit_prebuild.JITPrebuildLogic.__doc__


class DeviceGuard(device_guard.DeviceGuardLogic, pl.Callback):
    __doc__ = device_guard.DeviceGuardLogic.__doc__


class EvenSteps(even_steps.EvenStepsLogic, pl.Callback):
    __doc__ = even_steps.EvenStepsLogic.__doc__


strategy.register(SafeDDP, pl.strategies.StrategyRegistry)
