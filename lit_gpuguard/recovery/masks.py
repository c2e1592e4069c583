"""Hiding the parts of a text that differ at each launch of one and the same run: times and random names."""

from __future__ import annotations

import re
import time

_YEAR = time.localtime().tm_year
_YEARS = f"(?:{_YEAR - 1}|{_YEAR}|{_YEAR + 1})"
_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
# Only recent dates, since data sets have dates in their names too.
_TIME = re.compile(
    rf"(?<![\d.]){_YEARS}[-_./]?[01]\d[-_./]?[0-3]\d(?:[-_./:T ]?\d\d){{0,3}}(?:[-_.]?\d+)?"
    rf"|(?<![\d.])[0-3]\d[-_.][0-3]\d[-_.]{_YEARS}"
    rf"|(?:{_MONTHS})[0-3]\d(?=_)"
    r"|(?<![\d.])[0-2]\d[-_:][0-5]\d[-_:][0-5]\d(?!\d)"
    r"|(?<![\d.])(?:1[7-9]|2\d)\d{8}(?:\d{3}|\d{6}|\d{9}|\.\d+)?(?!\d)"  # since 1970
)
_RANDOM = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![a-z0-9])(?=[0-9a-f]*[a-f])(?=[0-9a-f]*\d)[0-9a-f]{8,}(?![a-z0-9])"
    r"|\btmp\w{8}\b|\bversion_\d+"
)


def has_time(text: str) -> bool:
    return _TIME.search(text) is not None


def mask(text: str) -> str:
    return _RANDOM.sub("*", _TIME.sub("*", text))
