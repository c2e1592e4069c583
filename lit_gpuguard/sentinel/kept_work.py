"""Keeping a training's work: writing its copies to disk in the background, and telling what is left after a failure."""

from __future__ import annotations

import os
import shlex
from concurrent.futures import Future, ThreadPoolExecutor

from lit_gpuguard.diagnosis import policy
from lit_gpuguard.launchers import slurm, wrapper
from lit_gpuguard.link import messages
from lit_gpuguard.link.messages import Checkpoint
from lit_gpuguard.recovery import Place, journal, writer
from lit_gpuguard.recovery.retry import Standing
from lit_gpuguard.recovery.writer import FitWriter, Written
from lit_gpuguard.report.model import KeptWork
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import TrackedProcess
from lit_gpuguard.system import log
from lit_gpuguard.system.deadline import call_within

_QUICK_WRITE_S = 0.3
"""A small copy is on disk within this time, and the verdict can then say for sure that it is."""
_DISK_WITHIN_S = 1.0


class WorkKeeper:
    """One thread does all that touches the disk, in order. The sentinel's loop only waits for it when the job ends."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._disk = ThreadPoolExecutor(1, "gpuguard-disk")
        self._writers: dict[str, FitWriter] = {}
        self._current: FitWriter | None = None
        self._finished: list[Place] = []
        self._last_write: Future[Written | None] | None = None
        """The one that an incident has called for, until its outcome has been told."""
        self._rescued: Written | None = None
        self._had_incident = False
        self._queued = ""

    @property
    def is_writing(self) -> bool:
        return self._last_write is not None and not self._last_write.done()

    def follow(self) -> None:
        """Take in the ranks' messages about their copies. The first rank's go last, since only it asks for writes."""
        for _, rank in sorted(self._table.registered.items(), reverse=True):
            while rank.copy_messages:
                message, fds = rank.copy_messages.popleft()
                if isinstance(message, messages.RescueSlots):
                    self._keep_slots(message, rank, fds)
                elif self._current is not None:
                    self._disk.submit(self._current.write)
                    if message.is_final:
                        self._current.is_kept = True
                        self._finished.append(self._current.place)

    def rescue(self) -> KeptWork | None:
        """Begin to write the newest copy, and say where the job can go on from. ``None`` if it does not train."""
        self.follow()
        self._had_incident = True
        ranks = [rank for _, rank in sorted(self._table.registered.items()) if rank.state.checkpoint]
        if not ranks:
            return None
        self._rescued, problem = None, ""
        if self._current is not None and self._current.place.fit == ranks[0].state.fit:
            self._rescued, problem = self._start_last_write(self._current)
        newest, is_rescue = _find_last_checkpoint(ranks, list(self._table.ranks.values())), False
        if self._rescued is not None and (not newest.path or self._rescued.step >= newest.step):
            newest, is_rescue = Checkpoint(*self._rescued), True
        steps_lost = max(0, (self._find_step() or 0) - newest.step)
        self._queued = newest.path if newest.is_queued else ""
        resume = self._resume_line(newest)
        return KeptWork(newest.path, newest.step, steps_lost, is_rescue, resume, problem, newest.is_queued)

    def find_unwritten(self) -> str:
        """The queued checkpoint that the verdict has named, if the ranks have gone without writing it."""
        return self._queued if self._queued and not _exists(self._queued) else ""

    def describe_standing(self, work: KeptWork | None) -> Standing:
        states = [rank.state for rank in self._table.registered.values()]
        checkpoint = work.path if work else ""
        return Standing(
            fit=next((state.fit for state in states if state.fit), None),
            step=self._find_step(),
            checkpoint=self._rescued.path if self._rescued else checkpoint,
            cut_short=next((state.saving for state in states if state.saving), ""),
            obstacle=next((state.obstacle for state in states if state.obstacle), ""),
        )

    def finish_writing(self) -> str | None:
        """Wait for the write that ``rescue`` has begun. Returns what went wrong, if anything did."""
        write, self._last_write = self._last_write, None
        if write is None:
            return None
        if not self._table.wait_until(write.done, policy.CLEAN_UP_S):
            return "the disk has not finished in time"
        return _describe_error(write)

    def close(self) -> None:
        """The job is over. If it ended in peace, remove the copies that no restart can need."""
        self.follow()
        was_peaceful = not self._had_incident and all(rank.state.leaving for rank in self._table.registered.values())
        if was_peaceful:
            for fit_writer in self._writers.values():
                self._disk.submit(fit_writer.close)
            if not slurm.is_in_job() and not wrapper.find_attempts():
                for place in self._finished:
                    self._disk.submit(journal.discard, place.fit, place.folder, place.link)
        elif self._current is not None and not self._had_incident:
            self._disk.submit(self._current.write, is_last=True)
        with log.ignoring(TimeoutError):
            call_within(policy.CLEAN_UP_S, self._disk.shutdown)

    def _keep_slots(self, message: messages.RescueSlots, rank: TrackedProcess, fds: list[int]) -> None:
        fit = message.place.fit
        if fit not in self._writers:
            self._writers[fit] = FitWriter(message.place)
            self._disk.submit(self._writers[fit].open)
        self._writers[fit].slots_by_rank[rank.state.rank or 0] = fds
        if message.is_first_on_node:
            self._table.refresh_descendants()  # the loggers have started their services by now
            if self._current is not None and self._current is not self._writers[fit]:
                self._disk.submit(self._writers.pop(self._current.place.fit).close)
            self._current = self._writers[fit]

    def _start_last_write(self, fit_writer: FitWriter) -> tuple[Written | None, str]:
        """Return the file as it is or will be, and why the write has failed, if it has."""
        fit_writer.is_kept = True
        promised = fit_writer.find_newest()
        write = self._last_write = self._disk.submit(fit_writer.write, is_last=True)
        if not self._table.wait_until(write.done, _QUICK_WRITE_S):
            return promised, ""
        self._last_write, problem = None, _describe_error(write)
        if problem is None and write.result() is not None:
            return write.result(), ""
        with log.ignoring(TimeoutError):
            return call_within(_DISK_WITHIN_S, lambda: writer.find_on_disk(fit_writer.place)), problem or ""
        return None, problem or ""

    def _find_step(self) -> int | None:
        """The step that all of this node's ranks had reached."""
        steps = (rank.heartbeat.step for rank in self._table.registered.values() if rank.heartbeat)
        return min((step for step in steps if step is not None), default=None)

    def _resume_line(self, checkpoint: Checkpoint) -> str:
        assert self._table.spec is not None
        if not checkpoint.path:
            return ""
        if self._table.spec.under_threestudio:
            return shlex.quote(f"resume={checkpoint.path}")
        return checkpoint.how.format(checkpoint.path)


def _find_last_checkpoint(ranks: list[TrackedProcess], everyone: list[TrackedProcess]) -> Checkpoint:
    """Where each rank has saved a file of its own at one step, no single file holds the model."""
    checkpoints = [rank.state.checkpoint for rank in ranks if rank.state.checkpoint]
    first = checkpoints[0]
    if any(other.step == first.step and other.path not in (first.path, "") for other in checkpoints):
        return Checkpoint("", 0)
    for checkpoint in (first, *reversed(ranks[0].checkpoints)):
        if ranks[0].state.saving is not None and not _have_all_finished(checkpoint.path, everyone):
            continue
        if not checkpoint.path or _exists(checkpoint.path):
            return checkpoint._replace(is_queued=False)
        if checkpoint.is_queued and ranks[0].alive:
            return checkpoint
    return Checkpoint("", 0)


def _have_all_finished(path: str, ranks: list[TrackedProcess]) -> bool:
    return all(rank.state.saving != path and any(own.path == path for own in rank.checkpoints) for rank in ranks)


def _exists(path: str) -> bool:
    with log.ignoring(TimeoutError):
        return "://" in path or call_within(_DISK_WITHIN_S, lambda: os.path.exists(path))
    return False


def _describe_error(write: Future[Written | None]) -> str | None:
    error = write.exception()
    return None if error is None else str(getattr(error, "strerror", None) or error)
