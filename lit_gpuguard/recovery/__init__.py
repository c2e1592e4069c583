"""Keeping a training's state, and going on from it. Nothing here knows a framework.

In a rank, ``object_graph`` finds what training has changed, and ``snapshotter`` copies that into ``slots``. The
sentinel's ``writer`` turns the slots into an ``archive`` on disk. After ``retry`` has decided on a restart, the
``journal`` leads each fit to its archive, and ``overlay`` puts the state back.

The sentinel and ``gpuguard run`` import no torch, so neither do the modules that they use.
"""

from typing import NamedTuple, Optional

RESCUE_FILE = "rescue.ckpt"


class Place(NamedTuple):
    """Where a fit's copies go."""

    fit: str
    folder: str
    node: int = 0
    link: Optional[str] = None
    """A second name for the file, where the framework looks for checkpoints."""
    is_kept: bool = False
    """The folder is that of an earlier start, so it stays even if this one ends in peace."""
