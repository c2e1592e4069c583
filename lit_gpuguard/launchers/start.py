"""One start of a job."""

from typing import NamedTuple


class Start(NamedTuple):
    job: str
    """A name that stays through restarts, and that no fresh launch shares."""
    number: int
    """It is larger after each restart."""
