"""A rank's questions to torch and to its training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from lit_gpuguard.diagnosis.evidence import Collective, History, Stack, TrainingRecord
from lit_gpuguard.link.messages import JobSpec, Stacks, StoreAddress
from lit_gpuguard.rank import call_wrappers, collectives, cuda, flight_recorder, frames, groups
from lit_gpuguard.rank import ddp as wrappers
from lit_gpuguard.rank.side_calls import SideCalls
from lit_gpuguard.rank.training import NO_TRAINING, Training
from lit_gpuguard.system import log, secrets
from lit_gpuguard.system.terminal import say_once

_FIRST_CALLS = 64
_LEAVE_TORCH_WITHIN_S = 40.0
# Reports get pasted into public trackers.
_SHOWN_VARIABLES = re.compile(
    r"(?!.*(TOKEN|SECRET|KEY|PASSW|AUTH|CRED))"
    r"((TORCH_)?NCCL_\w+|GLOO_\w+|TORCH_(FR|DISTRIBUTED)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)"
    r"|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_PORT|SLURM_(JOB_ID|NTASKS|PROCID)|OMP_NUM_THREADS"
    r"|TORCHELASTIC_RESTART_COUNT|GPUGUARD_(\w+_TIMEOUT|ACTION|NCCL|RESCUE|CHECKS|ON_NAN))"
)
NO_HISTORY_PROBLEM = (
    "torch gives no history of NCCL's calls here, so deadlocks cannot be proved. "
    "Deaths, exceptions and timeouts still get a verdict"
)
NO_HISTORY_FIX = "Unset TORCH_FR_BUFFER_SIZE if it is 0, or else update lit_gpuguard."


class Inspector:
    """It leaves torch alone while that destroys its groups, and for good once Python shuts down."""

    def __init__(self) -> None:
        self.training: Training = NO_TRAINING
        self.training_thread = threading.get_ident()
        self.is_ending = False
        self._recorder = collectives.Recorder()
        self._side_calls = SideCalls()
        self._in_torch = threading.RLock()
        self._has_stopped = False
        self._frozen: History | None = None
        self._counters: dict[str, int] = {}
        self._status: object = None
        self._changes = 0
        self._has_checked_history = False

    @property
    def is_usable(self) -> bool:
        return not self._has_stopped and self._frozen is None

    def stop(self) -> None:
        """Wait for the reporter thread to leave torch. A daemon thread that is inside at shutdown aborts Python."""
        self._has_stopped = True
        if self._in_torch.acquire(timeout=_LEAVE_TORCH_WITHIN_S):
            self._in_torch.release()

    @contextlib.contextmanager
    def frozen(self, history: History) -> Iterator[None]:
        """Leave the groups alone for a while, and answer with this history instead."""
        with self._in_torch:
            self._frozen = history
        try:
            yield
        finally:
            if call_wrappers.log and not groups.names():
                call_wrappers.log.start_anew()
            self._frozen = None

    def read_progress(self, rank: int, has_stepped: bool) -> int:
        """A number that changes whenever the training issues a call. Only for the guard's own thread."""
        with self._in_torch:
            if not self.is_usable:
                return self._changes
            counters, status = groups.read_counters(), self._status
            if call_wrappers.log:
                status = call_wrappers.log.ring.written
            elif counters and counters == self._counters and not has_stepped:
                # NCCL's counter leaves sends and receives out. The status has them, but torch reads it without a
                # lock, so it is left alone while the rank is busy making calls.
                status = flight_recorder.read_status()
            if (counters, status) != (self._counters, self._status):
                moved = {name for name, count in counters.items() if count != self._counters.get(name)}
                self._changes += has_stepped or not self._side_calls.explain(moved, self.training_thread)
            self._counters, self._status = counters, status
            self._look_at_first_calls(rank)
            return self._changes

    def take_stacks(self) -> Stacks:
        """Only for the guard's own thread."""
        stacks = frames.take_stacks(self.training_thread)
        if self.is_ending:
            with self._in_torch:
                return stacks._replace(stream_busy=None if self._has_stopped else cuda.is_stream_busy())
        return stacks

    def training_stack(self) -> Stack:
        return frames.take_stacks(self.training_thread).threads[0].frames

    def history(self, rank: int | None, full: bool, stack: Stack = (), may_query_gpu: bool = False) -> History:
        """The rank's calls and loops.

        Empty for a process that is no rank. ``stack`` stands in for the training thread's present one.
        """
        if rank is None:
            return History()
        stack = stack or self.training_stack()
        history = self._read_calls(rank, sys._current_frames().get(self.training_thread), stack, full, may_query_gpu)
        history.loops = self.training.loops(stack)
        if full or not may_query_gpu:  # a final history may be all that is left of the rank
            history.record = self.training.record(stack)
            if apart := tuple(name for wrapper in wrappers.list_all() for name in wrapper.changed_apart):
                history.record = (history.record or TrainingRecord())._replace(changed_apart=apart)
        if full:
            variables = secrets.copy_environment().items()
            history.environment = {name: value for name, value in variables if _SHOWN_VARIABLES.fullmatch(name)}
        return history

    def _read_calls(self, rank: int, top: FrameType | None, stack: Stack, full: bool, may_query_gpu: bool) -> History:
        is_stream_busy = cuda.is_stream_busy if may_query_gpu else lambda: None
        with self._in_torch:
            if self._has_stopped:
                return History()
            frozen = self._frozen
            if frozen is not None:
                return _as_of_now(frozen, is_stream_busy() if frozen.waits_on_nccl else None)
            history = self._recorder.history(rank, top, stack, full, is_stream_busy)
        if self._recorder.lacks_history and rank == 0:
            say_once(f"{NO_HISTORY_PROBLEM}. {NO_HISTORY_FIX}")
        return history

    def describe_groups(self) -> dict[str, Any]:
        """The fields of ``State`` with which the sentinel reads the NCCL history by itself."""
        with self._in_torch:
            if not self.is_usable:
                return {}
            described = groups.describe()
            if not any(group.backend == "nccl" and len(group.members) > 1 for group in described.values()):
                return {"groups": {}}
            if call_wrappers.log:
                return {"groups": described, "call_ring_fd": call_wrappers.log.ring.fd}
            server_fd = flight_recorder.start_server()
            return {"groups": described, "recorder_server_fd": server_fd, "refused_calls": collectives.refused_calls}

    def describe_store(self, spec: JobSpec | None) -> dict[str, Any]:
        """The field of ``State`` with the store's address. A script may make its group again, somewhere else."""
        with self._in_torch:
            if spec is None or spec.world_size == 1 or not self.is_usable or groups.default_group() is None:
                return {}
            address = groups.find_store_address()
        return {"spec": spec._replace(store=address and StoreAddress(*address))}

    def describe_working_device(self) -> dict[str, Any]:
        """The fields of ``State`` that name the rank's GPU."""
        with self._in_torch, log.ignoring(RuntimeError):
            if not self._has_stopped and (device := cuda.working_device()) is not None:
                return {"device": f"cuda:{device}", "gpu_uuid": cuda.identify(device)}
        return {}

    def find_cuda_error(self) -> RuntimeError | None:
        with self._in_torch:
            return None if self._has_stopped else cuda.find_fault()

    def _look_at_first_calls(self, rank: int) -> None:
        """Find out early whether there is a history. The guard's own log also learns so that NCCL has worked."""
        if self._has_checked_history or max(self._counters.values(), default=0) < 2:
            return
        history = self._read_calls(rank, None, (), full=False, may_query_gpu=True)
        calls = call_wrappers.log
        if calls is not None and calls.uses_default_stream and history.waits_on_nccl and not calls.ring.finished:
            self._has_checked_history = calls.ring.written > _FIRST_CALLS
        else:
            self._has_checked_history = True


def _as_of_now(frozen: History, is_stream_busy: bool | None) -> History:
    """Bring a history up to date without the recorder, by the stream alone."""

    def update(call: Collective) -> Collective:
        if call.finished or frozen.groups[call.group].backend != "nccl":
            return call
        if is_stream_busy is False:
            return call._replace(finished=True, uncertain=False)
        return call._replace(uncertain=call.seq > 0 or call.transfer_seq > 0)

    return dataclasses.replace(frozen, collectives=list(map(update, frozen.collectives)), stream_busy=is_stream_busy)
