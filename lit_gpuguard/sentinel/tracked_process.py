"""One process of the job, as the sentinel knows it."""

from __future__ import annotations

import os
import select
import signal
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Callable, Optional

from lit_gpuguard.diagnosis import failures
from lit_gpuguard.diagnosis.departures import INTERRUPTS
from lit_gpuguard.diagnosis.evidence import Child, Exit, Failure, FailureKind, History, LockWait, MemoryUse, Thread
from lit_gpuguard.link import messages
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.heartbeat import Heartbeat
from lit_gpuguard.link.messages import State
from lit_gpuguard.sentinel import exits, stack_readers
from lit_gpuguard.system import open_files, procfs
from lit_gpuguard.system.awake_clock import AwakeClock
from lit_gpuguard.system.procfs import Identity

_PASSED_ON_WITHIN_S = 5.0
_FINAL_HISTORY_WITHIN_S = 1.0
_KEPT_CHECKPOINTS = 16
_HEARTBEAT, _STACK_FILE, _SIGNAL_PIPE, _FIRST_SLOT = range(4)
"""The descriptors that a process has passed. The first three come with its first message."""


class Role(Enum):
    VISITOR = "has connected and told no state, as `gpuguard status` does"
    RANK = "a rank"
    UNREGISTERED_RANK = "a rank that was found in /proc"
    LAUNCHER = "waits for the ranks that it has spawned or forked"
    SUBPROCESS = "a rank's loader worker or other child"


@dataclass
class LastSample:
    progress: Optional[int] = None
    """The heartbeat's count when it was taken."""
    threads: list[Thread] = field(default_factory=list)
    history: Optional[History] = None
    polled_lock: Optional[str] = None
    lock: Optional[LockWait] = None
    children: list[Child] = field(default_factory=list)
    is_stopped: bool = False
    is_traced: bool = False
    has_answered: bool = False
    stream_busy: Optional[bool] = None
    is_writing: bool = False


class TrackedProcess:
    """What a process has said and what has become of it. ``ProcessTable`` feeds it; ``Sampler`` fills ``sample``."""

    def __init__(self, identity: Identity, role: Role, clock: AwakeClock, channel: Channel | None = None) -> None:
        self.identity, self.role, self.channel = identity, role, channel
        self.state = State()
        self.heartbeat: Heartbeat | None = None
        self.pidfd: int | None = None
        self.cgroups = ""
        """A rank's. Under SLURM each task has its own, and they are needed after the rank has died."""
        self.inherited_files: set[str] = set()
        """What a rank had open when it registered, such as the job's log. The programs that it starts have them too."""
        self.ancestors: list[int] = []
        self.descendants: set[Identity] = set()
        """Remembered, because an orphan no longer shows whose it was."""
        self.sample = LastSample()
        self.final_history: History | None = None
        self.measurements: list[messages.Measurements] = []
        """Those that the checks have not had yet."""
        self.memory: MemoryUse | None = None
        self.copy_messages: deque[tuple[messages.RescueSlots | messages.WriteCopy, list[int]]] = deque()
        """Each with its descriptors, until the ``WorkKeeper`` takes it."""
        self.checkpoints: deque[messages.Checkpoint] = deque(maxlen=_KEPT_CHECKPOINTS)
        """Those of its present call, oldest first."""
        self.report_dirs: dict[int, str | None] = {}
        """For its present Trainer call, and for the one that it last failed in."""
        self.owes_stacks = self.owes_history = 0
        self.wants_to_exit = self.was_interrupted = False
        self.frozen_at: int | None = None
        """Its progress when a signal stopped it for good. Its reporter may only then get to tell of older progress."""
        self.hung_up_at: float | None = None
        self._clock = clock
        self._fds = channel.fds if channel else []
        self._exit: Exit | None = None
        self._signal: str | None = None
        self._exited_at = self._failed_at = self._signalled_at = 0.0
        self._aborted_at: float | None = None

    @property
    def pid(self) -> int:
        return self.identity.pid

    @property
    def alive(self) -> bool:
        return self._exit is None

    @property
    def progress(self) -> int:
        if self.frozen_at is not None:
            return self.frozen_at
        return self.heartbeat.progress if self.heartbeat else 0

    @property
    def exit(self) -> Exit | None:
        return self._exit._replace(age_s=self._clock.now() - self._exited_at) if self._exit else None

    @property
    def failure(self) -> Failure | None:
        failure = self.state.failure
        return failure._replace(age_s=self._clock.now() - self._failed_at) if failure else None

    @property
    def last_signal(self) -> tuple[str | None, float]:
        """The SIGINT or SIGTERM that it has got since its last Trainer call began, and how long ago."""
        failure = self.state.failure
        if self._exit and self._exit.signal in INTERRUPTS:
            return self._exit.signal, 0.0
        if failure and failure.kind is FailureKind.INTERRUPT and failure.trainer_call in (0, self.state.trainer_call):
            return self._signal or failures.SIGNAL_BY_EXCEPTION[failure.type], 0.0
        return self._signal, self._clock.now() - self._signalled_at

    def send(self, message: object) -> bool:
        return self.channel is not None and self.channel.send(message)

    def ask(self, full: bool) -> None:
        """Ask for stacks and history. A process that holds the GIL for an hour must not find an hour's questions."""
        if not self.owes_stacks and self.send(messages.Ask(full)):
            self.owes_stacks += 1
            self.owes_history += 1

    def hear(self, message: object) -> None:
        if isinstance(message, State):
            self._update(message)
        elif isinstance(message, messages.ExitRequest):
            self.wants_to_exit = True
        elif isinstance(message, messages.Measurements):
            self.measurements.append(message)
            self.memory = message.memory or self.memory
        elif isinstance(message, messages.RescueSlots):
            self.copy_messages.append((message, [self._fds.pop(_FIRST_SLOT) for _ in range(2)]))
        elif isinstance(message, messages.WriteCopy):
            self.copy_messages.append((message, []))
        elif isinstance(message, messages.Stacks):
            self.sample.threads, self.sample.polled_lock, self.sample.stream_busy = message
            self.sample.has_answered = True
            self.owes_stacks -= 1
        elif isinstance(message, History) and message.is_final:
            self._keep_final_history(message)
        elif isinstance(message, History):
            self.sample.history = message
            self.owes_history -= 1

    def become_rank(self) -> None:
        self.role, self.cgroups = Role.RANK, procfs.cgroups(self.pid)
        self.inherited_files = set(open_files.list_files(self.pid).values())
        self.heartbeat = Heartbeat(self._fds[_HEARTBEAT])
        self.pidfd = exits.open_pidfd(self.pid)

    def follow_signals(self) -> None:
        """Read what a rank's handlers below Python have written."""
        self._follow_abort()
        pipe = select.poll()
        pipe.register(self._fds[_SIGNAL_PIPE], select.POLLIN)
        numbers = os.read(self._fds[_SIGNAL_PIPE], 4096) if pipe.poll(0) else b""
        caught = {signal.SIGINT, signal.SIGTERM}.intersection(numbers)
        if self._signal == "SIGINT" and caught and self._clock.now() - self._signalled_at < _PASSED_ON_WITHIN_S:
            caught.add(signal.SIGINT)
        if caught:  # a launcher answers Ctrl-C with SIGTERM to its ranks, and it is still Ctrl-C
            self._signal, self._signalled_at = signal.Signals(min(caught)).name, self._clock.now()

    def notice_exit(self, ran_out_of_memory: Callable[[], bool] = lambda: False) -> bool:
        """Return whether the process has just been found dead."""
        found = exits.read_exit(self.identity, self.pidfd) if self.alive else None
        if found is None:
            return False
        crash = self.crash_signal()
        self.sample.threads = stack_readers.parse_faulthandler(self.stack_text()) if crash else []
        if crash and found == Exit():
            found = Exit(signal=crash)
        if (found.signal == "SIGKILL" or (found == Exit() and not self.state.leaving)) and ran_out_of_memory():
            found = Exit(signal="SIGKILL", out_of_memory=True)
        self._exit, self._exited_at = found, self._clock.now()
        return True

    def has_crashed(self) -> bool:
        """Whether a subprocess that has hung up has failed. A crash in native code becomes its failure."""
        crash = self.crash_signal()
        if crash:
            frames = next((t.frames for t in stack_readers.parse_faulthandler(self.stack_text()) if t.main), ())
            self.hear(State(self.state.name, failure=Failure(crash, "a crash in native code", frames)))
        return self.state.failure is not None and not self.state.failure.is_exit

    def crash_signal(self) -> str | None:
        return stack_readers.crash_signal(self.stack_text())

    def stack_text(self) -> str:
        return os.pread(self._fds[_STACK_FILE], 1 << 20, 0).decode(errors="replace") if self._fds else ""

    def hang_up(self) -> None:
        if self.channel:
            self.channel.socket.close()
        self.channel, self.wants_to_exit, self.owes_stacks, self.owes_history = None, False, 0, 0
        self.hung_up_at = self._clock.now()

    def close_files(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _update(self, state: State) -> None:
        known = self.state.failure
        if state.failure and not (known and state.failure._replace(uncaught=known.uncaught) == known):
            self._failed_at = self._clock.now()
        if state.trainer_call != self.state.trainer_call:  # the script has gone on
            self.final_history = self._signal = None
            self.checkpoints.clear()
        if state.checkpoint and state.checkpoint not in self.checkpoints:
            self.checkpoints.append(state.checkpoint)
        if state.spec is not None:
            kept = (state.trainer_call, state.failure and state.failure.trainer_call)
            known_dirs = self.report_dirs | {state.trainer_call: state.spec.settings.report_dir}
            self.report_dirs = {call: folder for call, folder in known_dirs.items() if call in kept}
        self.state = state

    def _follow_abort(self) -> None:
        """Ask a rank that is aborting for its final history, and let the abort go on soon, whether that comes or not.

        This is no decision to end anything: ``NativeHooks.hold_aborts`` has only put the aborting thread to sleep.
        """
        if self._aborted_at is not None:
            if self._clock.now() - self._aborted_at >= _FINAL_HISTORY_WITHIN_S:
                self.identity.send(signal.SIGABRT)
        elif self.alive and self.crash_signal() == "SIGABRT":
            self._aborted_at = self._clock.now()
            self.send(messages.Aborting())

    def _keep_final_history(self, history: History) -> None:
        """Keep the more telling of two. By the later one the group may be gone, or it may lack the call sites."""
        earlier = self.final_history
        has_sites = any(call.frames and call.seq for call in history.collectives)
        if earlier and (not history.groups or (history.issued == earlier.issued and not has_sites)):
            self.final_history = earlier.with_training_of(history)
        else:
            self.final_history = history.with_training_of(earlier) if earlier else history
