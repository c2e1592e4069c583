"""Every error that the package raises."""

from typing import Any, Optional

ENDED_STATUS = 124
"""The exit status of a process that the guard ended, as with ``timeout``."""


class GPUGuardError(Exception):
    """Base class of the package's errors."""


class SettingError(GPUGuardError, ValueError):
    """An argument, environment variable or config entry has a bad value or an unknown name."""


class SubclassError(GPUGuardError, TypeError):
    """A top-level class was subclassed instead of one namespace's real class."""


class InputError(GPUGuardError, ValueError):
    """A file or folder is not what the command needs."""


class RunEndedError(GPUGuardError, RuntimeError):
    """The guard ended the ranks that this process had spawned or forked. The message is the printed verdict.

    Attributes:
        verdict: the entry of that name in ``report.json``, with ``cause``, ``culprit_ranks``, ``location`` and more.
    """

    def __init__(self, message: str = "", verdict: Optional[dict[str, Any]] = None) -> None:
        super().__init__(message)
        self.verdict = verdict or {}


class ExitingRunEndedError(RunEndedError, SystemExit):
    """What a script gets. Uncaught, it ends the process with the guard's status, which would end a notebook too."""

    def __init__(self, message: str = "", verdict: Optional[dict[str, Any]] = None) -> None:
        super().__init__(message, verdict)
        self.code = ENDED_STATUS


ExitingRunEndedError.__name__ = RunEndedError.__name__  # sweeps log the name


class ResumeError(GPUGuardError, RuntimeError):
    """A restarted fit has no state that it can trust, and to begin again could destroy its checkpoints."""


class EvenStepsError(GPUGuardError, RuntimeError):
    """The ranks have unequal shares of the validation or test data, and could not finish them without a hang."""


class NonFiniteError(GPUGuardError, ArithmeticError):
    """With ``on_nan="stop"``, a step's gradients were not finite. The optimizer has not taken that step."""

    def __init__(self, message: str = "", origins: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.origins = origins


class LaunchError(GPUGuardError, ValueError):
    """The job cannot start as it is set up, and would hang if it tried."""


class BuildError(GPUGuardError, RuntimeError):
    """An extension could not be built."""


class BuildLockError(GPUGuardError, RuntimeError):
    """A build lock is held by an owner that cannot be judged, and nothing is being built."""


class DeviceError(GPUGuardError, RuntimeError):
    """Something of a rank's is on another rank's device."""


class ClaimError(GPUGuardError, RuntimeError):
    """GPUs could not be claimed."""


class PresetError(GPUGuardError, RuntimeError):
    """An NCCL preset comes too late, or none works."""
