"""The debug log. ``GPUGUARD_LOG_LEVEL=debug`` prints it to standard error. For messages, see ``terminal``."""

from __future__ import annotations

import logging
import os
from types import TracebackType

from lit_gpuguard.system import secrets

LEVELS = ("debug", "info", "warning", "error")
_FORMAT = "%(asctime)s gpuguard %(levelname)s [%(process)d] %(module)s: %(message)s"

_logger = logging.getLogger("lit_gpuguard")
debug = _logger.debug
_already_logged: set[tuple[str, int, type]] = set()


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return secrets.redact(super().format(record))


def configure() -> None:
    """Follow the variable, and not the program's own logging setup. Call it again after replacing ``sys.stderr``."""
    level = os.environ.get("GPUGUARD_LOG_LEVEL", "").strip().lower()
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter(_FORMAT))
    _logger.handlers = [handler]
    _logger.propagate = False
    _logger.setLevel(level.upper() if level in LEVELS else logging.WARNING)


def ignored(error: BaseException) -> None:
    """Log an error that the guard has caught and goes on from. Polling repeats errors, so each place logs once."""
    traceback = error.__traceback__
    if traceback is None or not _logger.isEnabledFor(logging.DEBUG):
        return
    code = traceback.tb_frame.f_code
    place = (code.co_filename, traceback.tb_lineno, type(error))
    if place not in _already_logged:
        _already_logged.add(place)
        debug("ignored in %s (%s:%d): %s: %s", code.co_name, *place[:2], type(error).__name__, error)


class ignoring:
    """Like ``contextlib.suppress``, with a line in the debug log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not isinstance(error, self._kinds):
            return False
        ignored(error)
        return True


configure()
