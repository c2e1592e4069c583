"""Writing the rescued checkpoint, and finding what else is left of a training that has failed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from lit_gpuguard.link.messages import Checkpoint
from lit_gpuguard.recovery import RESCUE_FILE, archive, notes, slots
from lit_gpuguard.report.model import KeptWork
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import TrackedProcess
from lit_gpuguard.system import log


def keep(table: ProcessTable, folder: Path) -> KeptWork | None:
    """Return this node's newest checkpoint, or ``None`` if the job does not train. It may take as long as the disk."""
    ranks = [rank for _, rank in sorted(table.registered.items()) if rank.state.checkpoint]
    if not ranks:
        return None
    first = ranks[0]
    newest, is_rescue, problem = _last_checkpoint(first), False, ""
    with notes.writing(first.note_names, first.state.rank or 0) as noted:
        if newest.path:
            noted[newest.path] = newest.step
        try:
            rescued = _write_rescue(first, folder / RESCUE_FILE, newest)
        except OSError as error:
            rescued, problem = None, str(error.strerror or error)
        if rescued is not None:
            newest, is_rescue = rescued, True
            noted[rescued.path] = rescued.step
    steps_lost = max(0, (find_step(table) or 0) - newest.step)
    return KeptWork(newest.path, newest.step, steps_lost, is_rescue, _resume_line(table, newest.path), problem)


def find_step(table: ProcessTable) -> int | None:
    """The step that all of this node's ranks had reached."""
    steps = (rank.heartbeat.step for rank in table.registered.values() if rank.heartbeat)
    return min((step for step in steps if step is not None), default=None)


def has_copy(table: ProcessTable) -> bool:
    return any(rank.rescue_slots or rank.note_names for rank in table.registered.values())


def _last_checkpoint(rank: TrackedProcess) -> Checkpoint:
    assert rank.state.checkpoint is not None
    path, step = rank.state.checkpoint
    if path and "://" not in path and not os.path.exists(path):
        log.debug("the last checkpoint, %s, is not on this node", path)
        return Checkpoint("", 0)
    return Checkpoint(path, step)


def _write_rescue(rank: TrackedProcess, path: Path, on_disk: Checkpoint) -> Checkpoint | None:
    with slots.newest_copy(rank.rescue_slots) as copy:
        if copy is None or (on_disk.path and on_disk.step > copy.step):
            return None
        archive.write(copy.files, path)
        return Checkpoint(str(path), copy.step)


def _resume_line(table: ProcessTable, path: str) -> str:
    assert table.spec is not None
    if not path:
        return ""
    if table.spec.under_threestudio:
        return shlex.quote(f"resume={path}")
    return f"fabric.load({path!r}, state)" if table.spec.under_fabric else f"trainer.fit(..., ckpt_path={path!r})"
