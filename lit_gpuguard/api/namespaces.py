"""Top-level classes that work with whichever of ``lightning.pytorch`` and ``pytorch_lightning`` the program uses.

The two have separate classes and reject each other's. Calling a class here gives an object of the real class, or,
where it cannot be told which one, of a class that inherits from both.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from lit_gpuguard import upstream
from lit_gpuguard.api.device_guard import DeviceGuardLogic
from lit_gpuguard.api.even_steps import EvenStepsLogic
from lit_gpuguard.api.jit_prebuild import JITPrebuildLogic
from lit_gpuguard.api.strategy import SafeDDPLogic
from lit_gpuguard.api.watchdog import HangWatchdogLogic
from lit_gpuguard.errors import GPUGuardError, SubclassError

_OUR_MODULES = {"lightning.pytorch": "lit_gpuguard.lightning", "pytorch_lightning": "lit_gpuguard.pytorch_lightning"}


class _TopLevel(type):
    def __init__(cls, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> None:
        if any(isinstance(base, _TopLevel) for base in bases):
            stand_in = next(base.__name__ for base in bases if isinstance(base, _TopLevel))
            choices = " or ".join(f"{module}.{stand_in}" for module in _OUR_MODULES.values())
            raise SubclassError(f"lit_gpuguard.{stand_in} cannot be subclassed. Subclass {choices}.")
        super().__init__(name, bases, attributes)
        cls.__doc__ = bases[0].__doc__
        cls.__module__ = "lit_gpuguard"

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0])


class _Chooser:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _class_over(cls.__name__, _namespaces_in_use())(*args, **kwargs)


class SafeDDP(SafeDDPLogic, _Chooser, metaclass=_TopLevel):
    pass


class HangWatchdog(HangWatchdogLogic, _Chooser, metaclass=_TopLevel):
    pass


class JITPrebuild(JITPrebuildLogic, _Chooser, metaclass=_TopLevel):
    pass


class DeviceGuard(DeviceGuardLogic, _Chooser, metaclass=_TopLevel):
    pass


class EvenSteps(EvenStepsLogic, _Chooser, metaclass=_TopLevel):
    pass


class _Undecided:
    """An object of both namespaces."""

    _namespaces: tuple[str, ...]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (type(self).__name__, self._namespaces), vars(self)


class _UndecidedStrategy(_Undecided):
    """A strategy of both namespaces fails in ``configure_ddp``, so it chooses when a Trainer sets its accelerator."""

    @property
    def accelerator(self) -> Any:
        return vars(self).get(upstream.ACCELERATOR.name)

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        namespace = next(name for name in self._namespaces if isinstance(accelerator, _accelerator_class(name)))
        self.__class__ = _class_over("SafeDDP", (namespace,))
        self.accelerator = accelerator


def check_version(package: Any) -> None:
    if problem := upstream.describe_old_lightning(package):
        raise GPUGuardError(
            f"{problem}. Upgrade it. Or leave the guard's classes out and start the script with `gpuguard run --`, "
            "which still finds deadlocks and dead ranks in a job of several ranks."
        )


def _namespaces_in_use() -> tuple[str, ...]:
    imported = tuple(name for name in _OUR_MODULES if name in sys.modules)
    if not imported:
        errors = list(filter(None, map(_try_to_import, _OUR_MODULES)))
        if len(errors) == len(_OUR_MODULES):
            raise GPUGuardError(f"Lightning cannot be imported: {errors[0]}. Install lightning.") from errors[0]
    return imported or tuple(name for name in _OUR_MODULES if name in sys.modules)


def _try_to_import(namespace: str) -> Exception | None:
    """Import a namespace, and return the error if that fails.

    An old ``lightning`` is often broken beside a working ``pytorch_lightning``, as threestudio pins it.
    """
    try:
        importlib.import_module(namespace)
    except Exception as error:
        return error
    return None


@functools.cache
def _class_over(name: str, namespaces: tuple[str, ...]) -> Any:
    real = [getattr(importlib.import_module(_OUR_MODULES[namespace]), name) for namespace in namespaces]
    if len(real) == 1:
        return real[0]
    undecided = _UndecidedStrategy if name == "SafeDDP" else _Undecided
    return type(real[0])(name, (undecided, *real), {"_namespaces": namespaces, "__module__": "lit_gpuguard"})


def _accelerator_class(namespace: str) -> type:
    return importlib.import_module(f"{namespace}.accelerators").Accelerator


def _blank(name: str, namespaces: tuple[str, ...]) -> object:
    return object.__new__(_class_over(name, namespaces))
