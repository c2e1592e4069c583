"""A process's line to its sentinel."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import threading
from typing import Any, Callable, Protocol

from lit_gpuguard.diagnosis.evidence import Loop, Stack
from lit_gpuguard.link import messages
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.heartbeat import Heartbeat
from lit_gpuguard.link.marks import Mark
from lit_gpuguard.link.messages import History, State
from lit_gpuguard.rank import collectives, frames, native
from lit_gpuguard.system import terminal
from lit_gpuguard.system.descriptors import anonymous_file

_PULSE_EVERY_S = 0.25
_LONGEST_HOLD_S = 40.0
_LONGEST_ENDING_S = 330.0
# Reports get pasted into public trackers.
_SHOWN_VARIABLES = re.compile(
    r"(?!.*(TOKEN|SECRET|KEY|PASSW|AUTH|CRED))"
    r"((TORCH_)?NCCL_\w+|GLOO_\w+|TORCH_(FR|DISTRIBUTED)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)"
    r"|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_PORT|SLURM_(JOB_ID|NTASKS|PROCID)|OMP_NUM_THREADS"
    r"|TORCHELASTIC_RESTART_COUNT|GPUGUARD_(\w+_TIMEOUT|ACTION|NCCL))"
)


class Training(Protocol):
    """What only the training framework knows."""

    def position(self) -> tuple[str | None, int | None]:
        """The current hook and step."""

    def loops(self, stack: Stack) -> list[Loop]: ...


class Agent:
    """Tells the sentinel this process's state, and answers its questions from a thread of its own."""

    def __init__(self, mark: Mark, channel: Channel, state: State, sentinel: subprocess.Popen[bytes] | None) -> None:
        self.mark = mark
        self.state = state
        self.heartbeat = Heartbeat.create(anonymous_file("gpuguard-heartbeat"))
        self.native = native.NativeHooks()
        if not state.launcher:
            self.native.arm()
        self.training: Training | None = None
        self.training_thread = threading.get_ident()
        self.verdict: str | None = None
        """In a launcher: the text to print."""
        self.on_sentinel_lost: Callable[[], None] = lambda: None
        self.connected = True
        self.job_is_over = False
        self._channel = channel
        self._sentinel = sentinel
        self._recorder = collectives.Recorder()
        self._last_pulse: tuple[object, ...] = (None, None, {})
        self._updating = threading.RLock()
        self._in_torch = threading.RLock()
        self._torch_is_usable = True
        self._released = threading.Event()
        self._muted = False
        channel.send(state, [self.heartbeat.fd, self.native.stack_file, self.native.signal_pipe])
        self._reporter = threading.Thread(target=self._serve, name="gpuguard", daemon=True)
        self._reporter.start()

    def update(self, **changes: Any) -> None:
        with self._updating:
            self.state = dataclasses.replace(self.state, **changes)
            self._channel.send(self.state)

    def send_last_words(self, full: bool, stack: Stack = ()) -> None:
        """Send the history unasked. ``stack`` is where an exception was raised."""
        if self.connected and self.state.rank is not None:
            history = self._history(stack or frames.take_stacks(self.training_thread).threads[0].frames, full)
            self._channel.send(dataclasses.replace(history, last_words=True))

    def hold(self) -> None:
        """Wait until the sentinel has looked at the job. If it finds an incident, it may end this process."""
        self._released.clear()
        if self.connected and self._channel.send(messages.Hold()):
            self._released.wait(_LONGEST_HOLD_S)
            if self._muted:
                self._released.wait(_LONGEST_ENDING_S)

    def let_go_of_torch(self) -> None:
        """A daemon thread that is inside torch when Python shuts down aborts the process."""
        self.native.restore_terminate()
        self._torch_is_usable = False
        if self._in_torch.acquire(timeout=_LONGEST_HOLD_S):
            self._in_torch.release()

    def close(self) -> None:
        self.connected = False
        self._channel.send(messages.Dismiss())
        self._channel.hang_up()
        self._reporter.join(1)
        self.forget()

    def forget(self) -> None:
        """Drop the descriptors without a word, as a forked child must. A closed heartbeat could still be beaten."""
        self.connected = False
        self._channel.socket.close()
        self.native.close()
        os.close(self.heartbeat.fd)

    def _serve(self) -> None:
        try:
            while True:
                for message in self._channel.receive() if self._channel.has_data(_PULSE_EVERY_S) else ():
                    self._obey(message)
                self._pulse()
        except EOFError:
            pass
        except Exception as error:
            self._channel.send(messages.Dismiss(repr(error)))  # the sentinel warns, and leaves
            self.connected = False
        lost, self.connected = self.connected and not self.state.leaving, False
        self._channel.hang_up()
        self._released.set()
        if lost and self.state.plan and self.state.rank == (self.state.plan.local_ranks or (0,))[0]:
            terminal.say("the sentinel process has gone. Training goes on, unguarded.")
            with contextlib.suppress(RuntimeError):
                self.on_sentinel_lost()
        if self._sentinel:
            self._sentinel.wait()

    def _obey(self, message: object) -> None:
        if isinstance(message, messages.Ask):
            self._pulse()
            taken = frames.take_stacks(self.training_thread)
            self._channel.send(taken)
            self._channel.send(self._history(taken.threads[0].frames, message.full))
        elif isinstance(message, messages.Welcome):
            native.let_trace(message.sentinel_pid)
        elif isinstance(message, messages.Go):
            self.job_is_over = message.job_is_over
            self._released.set()
        elif isinstance(message, messages.Ended):
            self.verdict = message.text
        elif isinstance(message, messages.Mute):
            self._muted = True
            terminal.flush()
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
        elif isinstance(message, messages.Quit):
            terminal.write(self.verdict or "")
            terminal.flush()
            os._exit(messages.ENDED_STATUS)
        elif isinstance(message, messages.Dismiss):
            if message.reason:
                terminal.say(message.reason)
            self.connected = False
            raise EOFError

    def _pulse(self) -> None:
        with self._in_torch:
            if self.state.rank is None or not self._torch_is_usable:
                return
            training = self.training
            hook, step = training.position() if training else (None, None)
            now = (hook, step, collectives.read_progress())
        if now != self._last_pulse:
            left_hook = self._last_pulse[0] is not None and hook is None
            self._last_pulse = now
            self.heartbeat.pulse("" if left_hook else hook, step)

    def _history(self, stack: Stack, full: bool) -> History:
        with self._in_torch:
            if self.state.rank is None or not self._torch_is_usable:
                return History()
            history = self._recorder.history(sys._current_frames().get(self.training_thread), stack, full)
        training = self.training
        history.loops = training.loops(stack) if training else []
        if full:
            history.environment = {k: v for k, v in dict(os.environ).items() if _SHOWN_VARIABLES.fullmatch(k)}
        return history
