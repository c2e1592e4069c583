"""The boundary between the guard and the user's program. No error of the guard's own crosses it.

Such an error becomes one warning, and the program goes on unguarded. A ``GPUGuardError`` is raised on purpose, so it
passes, as does whatever the program's own code raises.
"""

from __future__ import annotations

import functools
import re
import traceback
from typing import Any, Callable, TypeVar, cast

from lit_gpuguard.errors import GPUGuardError
from lit_gpuguard.system import log, terminal

_FROM_CUDA = re.compile(r"CUDA (driver )?error|CUDA out of memory")
F = TypeVar("F", bound=Callable[..., Any])

stop_guarding: Callable[[str], bool] = lambda problem: False  # noqa: E731
"""The session sets this. It returns whether the sentinel will warn, once for all ranks."""
_has_warned = False


def absorb(error: Exception) -> None:
    """Turn an error of the guard's own into the one warning, or raise it again if it is meant for the program."""
    global _has_warned
    if isinstance(error, GPUGuardError) or is_from_signal_handler(error):
        raise error
    log.debug("the guard has failed", exc_info=error)
    if isinstance(error, RuntimeError) and _FROM_CUDA.match(str(error)):
        return  # a kernel's fault shows in whichever call comes next, and the program's own next one raises it again
    if not stop_guarding(repr(error)) and not _has_warned:
        terminal.say(f"the guard failed with {error!r}. {terminal.UNGUARDED}")
    _has_warned = True


def contained(function: F) -> F:
    """Decorate a function that runs only the guard's own code. If that fails, the function returns ``None``."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return absorb(error)

    return cast(F, run)


def around(wrapper: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``wrapper(original, ...)``. If the wrapper fails, the program still gets the original's own outcome."""
    results: list[Any] = []
    errors: list[BaseException] = []

    @functools.wraps(original)
    def call_original(*args: Any, **kwargs: Any) -> Any:
        errors.clear()
        try:
            results.append(original(*args, **kwargs))
        except BaseException as error:
            errors.append(error)
            raise
        return results[-1]

    try:
        try:
            return wrapper(call_original, *args, **kwargs)
        except Exception as error:
            if errors and error is errors[0]:
                raise
            absorb(error)
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # an exception refers to this frame, and the cycle would keep the program's tensors alive
    return results[-1] if results else original(*args, **kwargs)


def is_from_signal_handler(error: Exception) -> bool:
    """Whether one of the program's signal handlers raised it. They run wherever the main thread is, so in here too.

    A handler can be any callable, and may have been replaced since. It is known by its argument: the frame that it
    interrupted. Lightning's handler of SIGTERM broadcasts, and so raises once a peer is dead.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in zip(frames, frames[1:]):
        if frame.f_globals.get("__name__", "").startswith("lit_gpuguard."):  # the guard passes frames around too
            continue
        for value in frame.f_locals.values():
            if any(item is interrupted for item in (value if type(value) is tuple else (value,))):
                return True
    return False
