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
