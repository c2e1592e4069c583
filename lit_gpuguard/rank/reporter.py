"""A process's connection to its sentinel, and the thread that answers on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, Callable

from lit_gpuguard.diagnosis.evidence import Stack
from lit_gpuguard.link import messages
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.heartbeat import Heartbeat
from lit_gpuguard.link.messages import State
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import frames, jobs, native
from lit_gpuguard.rank.inspector import Inspector
from lit_gpuguard.rank.unwinding import Unwinder
from lit_gpuguard.system import descriptors, log, procfs, terminal
from lit_gpuguard.system.descriptors import anonymous_file, move_aside
from lit_gpuguard.system.native_threads import UnlistedThread

_LOOK_EVERY_S = 0.25
_UNRESPONSIVE_SENTINEL_S = 40.0
_MEASUREMENTS_EVERY_S = 1.0
_CHECKED_WITHIN_S = 5.0
_MOST_ATTEMPTS = 5
RECONNECTING = threading.RLock()
"""Keeps a fork from inheriting the listening socket, which the reporter thread holds while it starts a sentinel."""
_kept_for_good: list[Reporter] = []


class Link(Enum):
    CONNECTED = "the sentinel watches this process"
    CLOSED = "this process has hung up, or was forked from the one that is connected"
    DETACHED = "one end has stopped watching on purpose, and the user has been told why"
    LOST = "the sentinel has gone without a word"


class Reporter:
    """Tells the sentinel this process's state, and answers its questions from a thread of its own."""

    def __init__(self, job_id: JobId, channel: Channel, state: State) -> None:
        self.job_id = job_id
        self.link = Link.CONNECTED
        self.heartbeat = Heartbeat.create(anonymous_file("gpuguard-heartbeat"))
        self.native = native.NativeHooks()
        if not state.launcher:
            self.native.arm()
        self.state = dataclasses.replace(state, wants_crash_stacks=self.native.has_replaced_faulthandler)
        self.inspector = Inspector()
        self.unwinder = Unwinder(self)
        if state.rank is not None:
            self.unwinder.arm()
        self.ended: messages.Ended | None = None
        """In a launcher, the verdict on its ranks."""
        self.job_is_over = False
        self.sentinel_pid: int | None = None
        self._node_id: str | None = None
        self._channel = channel
        self._attempts = 0
        self._last_activity: tuple[object, ...] = (None, None, None)
        self._unprinted: list[str] = []
        self._updating = threading.RLock()
        self._exit_granted = threading.Event()
        self._exit_granted.set()  # it is clear only while a request is open
        self._unanswered_s = 0.0
        self._is_checked = threading.Event()
        self._measured_at = self._glance_at = time.monotonic()
        self._wake_reader, self._wake_writer = map(move_aside, os.pipe())
        self._introduce()
        self._thread = self._start_thread()

    def update(self, **changes: Any) -> None:
        with self._updating:
            self.state = dataclasses.replace(self.state, **changes)
            self._channel.send(self.state)

    def rest(self) -> None:
        """End the thread, and keep the connection."""
        if self.link is Link.CONNECTED and not self.state.resting and descriptors.is_own(self._wake_reader):
            self.update(resting=True)
            os.write(self._wake_writer, b"\0")
            self._thread.join(_UNRESPONSIVE_SENTINEL_S)
            os.read(self._wake_reader, 1)

    def wake(self) -> None:
        """Take in what came meanwhile first, so that the caller knows whether the sentinel is still there."""
        if self.link is Link.CONNECTED and not descriptors.is_own(self._wake_reader):
            self._lose_descriptors()
        if not self.state.resting or self.link is not Link.CONNECTED:
            return
        self.update(resting=False)
        while self.link is Link.CONNECTED and self._channel.has_data():
            self._serve_once()
        if self.link is Link.CONNECTED:
            self._thread = self._start_thread()
        else:
            self._end_connection()

    def send_final_history(self, full: bool, stack: Stack = ()) -> None:
        """Send the history unasked. ``stack`` is where an exception was raised."""
        if self.link is Link.CONNECTED and self.state.rank is not None:
            history = self.inspector.history(self.state.rank, full, stack, threading.get_ident() == self._thread.ident)
            self._channel.send(dataclasses.replace(history, is_final=True))

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        with self._updating:
            self._channel.send(message, fds)

    def send_last_measurements(self) -> None:
        """Wait until they are compared, so that a short run gets its warning before it exits."""
        self._is_checked.clear()
        if self._send_measurements(is_last=True):
            self._is_checked.wait(_CHECKED_WITHIN_S)

    def request_exit(self) -> None:
        """Wait until the sentinel has judged the job. If it finds an incident, it may end this process."""
        self._unanswered_s = 0.0
        self._exit_granted.clear()
        if self.link is Link.CONNECTED:
            self.send(messages.ExitRequest())
            if self.state.resting:
                self.serve_until(self._exit_granted)
            self._exit_granted.wait()  # the thread sets it too, once the connection is over
        self._exit_granted.set()

    def serve_until(self, event: threading.Event) -> None:
        """Answer on the calling thread, in a process that rests. Python may start no thread once it shuts down."""
        self._serve(event.is_set)

    def print_verdict(self) -> None:
        """In a launcher, print the verdict that was handed to it. Later calls print nothing."""
        unprinted, self._unprinted = self._unprinted, []
        terminal.write("".join(unprinted))

    def note_groups(self) -> None:
        """Tell the sentinel where it finds the other nodes, and this rank's NCCL history if the rank cannot answer."""
        changes = self.inspector.describe_groups() | self.inspector.describe_store(self.state.spec)
        if any(getattr(self.state, name) != value for name, value in changes.items()):
            self.update(**changes)

    @contextlib.contextmanager
    def tearing_down(self, rank: int) -> Iterator[None]:
        """Encloses the destruction of all process groups, which takes the history with it and may wait for peers."""
        history = self.inspector.history(rank, full=False)
        if any(not call.finished for call in history.collectives):
            history = self.inspector.history(rank, full=True)
        self._channel.send(dataclasses.replace(history, is_final=True))
        with self.inspector.frozen(history):
            self.update(tearing_down=True)
            try:
                yield
            finally:
                self.update(tearing_down=False)

    def give_up(self, problem: str) -> bool:
        """Stop after a failure of the guard's own. Return whether the sentinel has heard, and so will warn."""
        was_connected, self.link = self.link is Link.CONNECTED, Link.DETACHED
        has_heard = was_connected and self._channel.send(messages.Detach(problem))
        self._channel.hang_up()
        return has_heard or not was_connected

    def close(self) -> None:
        with self._updating:
            self.link = Link.CLOSED
        self._channel.send(messages.Detach())
        self._channel.hang_up()
        self._thread.join(1)
        self.close_files()

    def close_files(self) -> None:
        """Close the descriptors and send nothing, as a forked child must. The heartbeat's memory stays mapped."""
        self.link = Link.CLOSED
        if not descriptors.is_own(self._wake_reader):
            _kept_for_good.append(self)
        descriptors.close_own(self._channel.socket.detach())
        self.native.close()
        for fd in (self.heartbeat.fd, self._wake_reader, self._wake_writer):
            descriptors.close_own(fd)

    def _introduce(self) -> None:
        self._attempts += 1
        self._channel.send(self.state, [self.heartbeat.fd, self.native.stack_file, self.native.signal_pipe])

    def _start_thread(self) -> UnlistedThread:
        return UnlistedThread(lambda: self._serve(lambda: self.state.resting))

    def _serve(self, is_done: Callable[[], bool]) -> None:
        try:
            while self.link is Link.CONNECTED:
                if is_done():
                    return
                self._serve_once()
        except Exception as error:
            log.debug("the reporter thread has failed", exc_info=error)
            if self.link is Link.CONNECTED:
                self.give_up(repr(error))
        self._end_connection()

    def _end_connection(self) -> None:
        self._channel.hang_up()
        self._exit_granted.set()
        self._is_checked.set()
        self.unwinder.release()
        if self.link is not Link.CLOSED and not self.state.leaving:
            self._go_on_unguarded()

    def _serve_once(self) -> None:
        received = self._channel.receive() if self._wait_for_message() else []
        if received is None and not descriptors.is_own(self._wake_reader):
            self._lose_descriptors()
        if received is None and self.link is Link.CONNECTED and not self._reach_next_sentinel():
            self.link = Link.LOST
        for message in received or ():
            self._obey(message)
        self._record_activity()
        if time.monotonic() - self._measured_at >= _MEASUREMENTS_EVERY_S and self.sentinel_pid is not None:
            self._send_measurements()
        if not self._exit_granted.is_set() or self.state.has_unwound:
            self._stop_waiting_for_stopped_sentinel()

    def _wait_for_message(self) -> bool:
        """Meanwhile, glance at the training thread for the checks."""
        deadline = time.monotonic() + _LOOK_EVERY_S
        while (measurer := self.inspector.training.measurer) and measurer.glances and self._glance_at < deadline:
            if self._channel.has_data(max(0.0, self._glance_at - time.monotonic()), self._wake_reader):
                return True
            gap_s = measurer.glances.take(self.inspector.training_thread, self.heartbeat.step)
            self._glance_at = time.monotonic() + gap_s
        return self._channel.has_data(max(0.0, deadline - time.monotonic()), self._wake_reader)

    def _lose_descriptors(self) -> None:
        """The script has closed all of its descriptors, and the guard's with them. The next call opens new ones."""
        self.link = Link.DETACHED
        self.native.plug_signal_pipe()
        _kept_for_good.append(self)  # freeing its memory maps would close numbers that are the script's by now

    def _send_measurements(self, is_last: bool = False) -> bool:
        self._measured_at = time.monotonic()
        with self._updating:
            measurer = self.inspector.training.measurer
            news = measurer.take() if measurer and self.link is Link.CONNECTED else None
            if news is None or not (is_last or news.has_news):
                return False
            return self._channel.send(dataclasses.replace(news, is_last=is_last))

    def _reach_next_sentinel(self) -> bool:
        """Try again after a sentinel has hung up with no welcome. It served the launch before, on the same port."""
        if self.sentinel_pid is not None or self.state.spec is None or self._attempts >= _MOST_ATTEMPTS:
            return False
        with RECONNECTING, self._updating:
            if self.link is not Link.CONNECTED:
                return True
            self._channel.socket.close()
            self._channel = jobs.reach_sentinel(self.job_id)
            self._introduce()
            if not self._exit_granted.is_set():
                self._channel.send(messages.ExitRequest())
        return True

    def _stop_waiting_for_stopped_sentinel(self) -> None:
        """A sentinel that runs may hold an exit for as long as it sees fit. One that is stopped must not."""
        stat = procfs.stat(self.sentinel_pid) if self.sentinel_pid else None
        is_running = stat is not None and stat.state not in "Tt"
        self._unanswered_s = 0.0 if is_running else self._unanswered_s + _LOOK_EVERY_S
        if self._unanswered_s >= _UNRESPONSIVE_SENTINEL_S:
            self._exit_granted.set()
            self.unwinder.release()

    def _go_on_unguarded(self) -> None:
        self.native.restore_crash_handlers()
        spec = self.state.spec
        if spec is None or self.state.rank is None:
            return
        if self.link is Link.LOST and self.state.rank == (spec.local_ranks or (0,))[0]:
            terminal.say(f"the sentinel process has gone. {terminal.UNGUARDED}")
        if self._node_id is not None:
            jobs.tell_other_nodes_of_lost_guard(spec, self._node_id)

    def _obey(self, message: object) -> None:
        if isinstance(message, messages.Ask):
            self._answer(message.full)
        elif isinstance(message, messages.Aborting):
            self._report_and_abort()
        elif isinstance(message, messages.Welcome):
            self.sentinel_pid, self._node_id = message
            native.let_trace(message.sentinel_pid)
        elif isinstance(message, messages.ExitGranted):
            self.job_is_over = message.job_is_over
            self._exit_granted.set()
        elif isinstance(message, messages.Checked):
            self._is_checked.set()
        elif isinstance(message, messages.Ended):
            self.ended, self._unprinted = message, [message.text]
        elif isinstance(message, messages.Unwind):
            self.unwinder.begin(message)
        elif isinstance(message, messages.Interrupt):
            self.unwinder.interrupt()
        elif isinstance(message, messages.Abandon):
            self.unwinder.abandon()
        elif isinstance(message, messages.Quit):
            self.print_verdict()
            self.unwinder.quit()
        elif isinstance(message, messages.Detach):
            if message.reason:
                terminal.say_once(message.reason)
            self.link = Link.DETACHED

    def _answer(self, full: bool) -> None:
        self._record_activity()
        stacks = self.inspector.take_stacks()
        self._channel.send(stacks)
        self._channel.send(self.inspector.history(self.state.rank, full, stacks.threads[0].frames, may_query_gpu=True))

    def _report_and_abort(self) -> None:
        """Send the evidence, and finish the abort. A CUDA error that NCCL's watchdog found can still be asked for."""
        stack = self.inspector.training_stack()
        error = self.inspector.find_cuda_error()
        if error is not None and self.state.failure is None:
            failure = frames.describe_failure(error, self.state.current_call, uncaught=True)
            self.update(failure=failure._replace(frames=stack))
        self.send_final_history(full=True, stack=stack)
        os.abort()

    def _record_activity(self) -> None:
        """Count a new hook, step or collective as progress, and keep the sentinel's view of the groups up to date."""
        inspector = self.inspector
        if self.state.rank is None or self.link is not Link.CONNECTED or not inspector.is_usable:
            return
        hook, step = inspector.training.position()
        has_stepped = (hook, step) != self._last_activity[:2]
        activity = (hook, step, inspector.read_progress(self.state.rank, has_stepped))
        self.note_groups()
        self._note_working_device()
        self._note_ctrl_c_handler()
        if activity != self._last_activity:
            has_left_hook = self._last_activity[0] is not None and hook is None
            self._last_activity = activity
            self.heartbeat.record_activity("" if has_left_hook else hook, step)

    def _note_ctrl_c_handler(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        is_own = callable(handler) and handler is not signal.default_int_handler
        if is_own != self.state.handles_ctrl_c:
            self.update(handles_ctrl_c=is_own)

    def _note_working_device(self) -> None:
        """Tell the sentinel which GPU has this rank's context.

        Without a framework, a script may use its GPU and never make it the current one.
        """
        if self.state.in_trainer_call and not self.inspector.training.is_framework:
            changes = self.inspector.describe_working_device()
            if changes and changes["device"] != self.state.device:
                self.update(**changes)
