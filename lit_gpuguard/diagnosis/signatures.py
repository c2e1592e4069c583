"""Looking an error up in ``known_errors``."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis.evidence import Stack
from lit_gpuguard.diagnosis.known_errors import LAST_WORDS, SIGNATURES, Signature
from lit_gpuguard.diagnosis.verdict import Cause

CRASHES = {
    "segmentation fault": "SIGSEGV",
    "bus error": "SIGBUS",
    "aborted": "SIGABRT",
    "illegal instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
}
"""The signals of a crash in native code, by the words in which Python and shells report them."""

_FLAGS = re.IGNORECASE | re.MULTILINE
_COMPILED = [(re.compile(known.pattern, _FLAGS), known) for known in SIGNATURES]


def recognise(text: str, frames: Stack = ()) -> Signature | None:
    """The first signature that matches gives the advice. A failed build is one whatever the advice."""
    found = [known for pattern, known in _COMPILED if pattern.search(text)]
    if any(known.where for known in found):
        place = "\n".join([text, *(f"{frame.file} {frame.function} {frame.code}" for frame in frames)])
        found = [known for known in found if re.search(known.where, place, _FLAGS)]
    if any(known.cause is Cause.JIT_BUILD_FAILED for known in found):
        return found[0]._replace(cause=Cause.JIT_BUILD_FAILED)
    return found[0] if found else None


def recognise_last_words(text: str) -> Signature | None:
    """For the last lines of a log that just stops."""
    return next((known for known in LAST_WORDS if re.search(known.pattern, text, _FLAGS)), None)
