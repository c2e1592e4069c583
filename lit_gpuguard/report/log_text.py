"""A log's bytes as clean text, in pieces of bounded size."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO, Callable

from lit_gpuguard.errors import InputError

_PIECE_BYTES = 1 << 20
LONGEST_LINE = 1 << 16
"""Longer lines are read as several."""
_ESCAPES = re.compile(r"(?:\x1b|\^\[|#033)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][A-B0-2]")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_PLAIN = {"\r": "\n", "\xa0": " ", "\ufeff": "", "\x00": "", "\u201c": '"', "\u201d": '"', "\u2019": "'", "\u2018": "'"}


def read_pieces(stream: BinaryIO, on_read: Callable[[int], object]) -> Iterator[str]:
    """Each piece is whole lines, with no colour codes. Every redraw of a progress bar is a line."""
    data = stream.read(_PIECE_BYTES)
    decoder = codecs.getincrementaldecoder(_encoding(data))(errors="replace")
    rest = ""
    while data:
        on_read(len(data))
        text = rest + decoder.decode(data)
        cut = max(text.rfind("\n"), text.rfind("\r"), len(text) - LONGEST_LINE - 1) + 1
        yield _clean(text[:cut])
        rest, data = text[cut:], stream.read(_PIECE_BYTES)
    yield _clean(rest)


def _encoding(start: bytes) -> str:
    sample = start[:8192]
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif abs((odd := sample[1::2].count(0)) - (even := sample[::2].count(0))) > len(sample) / 4:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    else:
        encoding = "utf-8"
    text = sample.decode(encoding, errors="replace").replace("\ufeff", "")
    if not text.strip() and len(start) == len(sample):
        raise InputError("it is empty")
    if len(_NOT_TEXT.findall(text)) > 0.2 * len(text):
        raise InputError("it is a binary file, not a log. Unpack it first if it is compressed")
    return encoding


def _clean(text: str) -> str:
    for odd, plain in _PLAIN.items():
        if odd in text:
            text = text.replace(odd, plain)
    return _ESCAPES.sub("", text) if any(start in text for start in ("\x1b", "^[", "#033")) else text
