"""Every error that the package raises."""


class GPUGuardError(Exception):
    """Base class of the package's errors."""


class SettingError(GPUGuardError, ValueError):
    """An argument, environment variable or config entry has a bad value or an unknown name."""


class SubclassError(GPUGuardError, TypeError):
    """A top-level class was subclassed instead of one namespace's real class."""


class InputError(GPUGuardError, ValueError):
    """A file or folder is not what the command needs."""


class RunEndedError(GPUGuardError, RuntimeError):
    """The guard ended the ranks that a notebook started. The message is the verdict."""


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
