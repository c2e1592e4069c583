"""Timing a few steps: how long the rank waits for its peers, and where the rest of the time goes.

Under NCCL the host does not wait where its GPU does, so there each moment is also marked with a CUDA event.
"""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from lit_gpuguard import upstream
from lit_gpuguard.checks.measurements import StepTiming
from lit_gpuguard.rank.training import find_is_compiling
from lit_gpuguard.system.boundary import contained

WARM_UP_STEPS = 2
_FIRST_STEPS = 24
"""Each of these is timed, so that a short run has enough."""
_TIME_BETWEEN_S = 0.4
_MOST_SPANS = 1024
_LONG_WAIT_S, _LONG_WAIT_SHARE = 0.002, 0.05
_CATCH_UP_WITHIN_S = 0.5


class _Moment(NamedTuple):
    host_s: float
    event: Any
    """``None`` on the CPU."""


_Span = tuple[_Moment, _Moment]


@dataclass
class _Step:
    number: int
    began_s: float
    length_s: float = 0.0
    loader_s: float = 0.0
    waits: list[_Span] = field(default_factory=list)
    passes: list[_Span] = field(default_factory=list)
    """From the batch's arrival to the last gradient."""
    last: _Moment | None = None
    is_spoilt: bool = False


class StepTimer:
    """Between ``begin`` and ``end`` it times one step. At other times its methods only pass their calls on."""

    def __init__(self, device: Any) -> None:
        self.done: deque[StepTiming] = deque(maxlen=256)
        self.step: _Step | None = None
        self._device = device
        self._unread: deque[_Step] = deque(maxlen=64)
        self._steps_timed = 0
        self._fetch_began_s = 0.0
        self._pass_began: _Moment | None = None
        self._has_waited_long = False
        self._random = random.Random()  # not the program's own generator

    def begin(self, number: int) -> None:
        self.step = _Step(number, time.perf_counter())
        self.collect()
        if self._has_waited_long:
            self._let_gpu_catch_up(self.step)
        self._pass_began = self._now()

    def end(self) -> int:
        """Return how many steps to leave untimed. It is random, so that no rhythm of the job's can line up with it."""
        step, self.step = self.step, None
        assert step is not None
        step.length_s = time.perf_counter() - step.began_s
        if not step.is_spoilt:
            self._unread.append(step)
        self.collect()
        self._steps_timed += 1
        if self._steps_timed < _FIRST_STEPS:
            return 0
        return int(self._random.uniform(0.5, 1.5) * _TIME_BETWEEN_S / step.length_s)

    def collect(self) -> None:
        while self._unread and _has_passed(self._unread[0].last):
            step = self._unread.popleft()
            waited_s = sum(map(_on_device_s, step.waits))
            launch_s = sum(end.host_s - start.host_s for start, end in step.passes)
            length_s, gpu_s = step.length_s, None
            if self._device.type == "cuda":
                gpu_s = sum(map(_on_device_s, step.passes))
                length_s = max(length_s, gpu_s + waited_s)
                self._has_waited_long = waited_s > max(_LONG_WAIT_S, _LONG_WAIT_SHARE * length_s)
            self.done.append(StepTiming(step.number, step.began_s, length_s, waited_s, step.loader_s, launch_s, gpu_s))

    def before_fetch(self) -> None:
        self._fetch_began_s = time.perf_counter()

    def after_fetch(self) -> None:
        if self.step is not None:
            self.step.loader_s += time.perf_counter() - self._fetch_began_s
            self._pass_began = self._now()

    def time_wait(self, collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.step is None:
            return collective(*args, **kwargs)
        began = self._now()
        result = collective(*args, **kwargs)
        self._note_wait(began)
        return result

    def time_backward(self, backward: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DDP waits in a callback at the end of the pass. One that is queued before it marks the last gradient."""
        if self.step is None:
            return backward(loss, *args, **kwargs)
        computed: list[_Moment | None] = []
        hook = self._mark_last_gradient(loss, computed)
        try:
            result = backward(loss, *args, **kwargs)
        finally:
            if hook is not None:
                hook.remove()
        if computed and computed[0] and self._pass_began:
            self.step.passes.append((self._pass_began, computed[0]))
            self._note_wait(computed[0])
            self._pass_began = self.step.last
        return result

    def _let_gpu_catch_up(self, step: _Step) -> None:
        """Give up the host's lead. A rank that is merely ahead of its peers sees its GPU wait for them in every step.

        It polls for a limited time, since a blocking wait could hang a program that relies on that lead.
        """
        queued, deadline = self._now(), time.perf_counter() + _CATCH_UP_WITHIN_S
        while not _has_passed(queued):
            if time.perf_counter() > deadline:
                step.is_spoilt, self._has_waited_long = True, False
                break
            time.sleep(0.0001)
        step.began_s = time.perf_counter()

    @contained
    def _mark_last_gradient(self, loss: Any, computed: list[_Moment | None]) -> Any:
        engine, is_compiling = upstream.AUTOGRAD_ENGINE.of(sys.modules["torch.autograd"].Variable), find_is_compiling()

        def at_first_gradient(gradient: Any) -> None:
            if not is_compiling():
                engine.queue_callback(lambda: computed.append(self._now()))

        return loss.register_hook(at_first_gradient) if getattr(loss, "requires_grad", False) else None

    @contained
    def _note_wait(self, began: _Moment | None) -> None:
        ended = self._now()
        if self.step is not None and began and ended and len(self.step.waits) < _MOST_SPANS:
            self.step.waits.append((began, ended))

    @contained
    def _now(self) -> _Moment | None:
        assert self.step is not None
        event = None
        if self._device.type == "cuda":
            cuda = sys.modules["torch.cuda"]
            if cuda.is_current_stream_capturing():  # the event would become a part of the user's graph
                self.step.is_spoilt = True
                return None
            event = cuda.Event(enable_timing=True)
            event.record(cuda.current_stream(self._device))
        self.step.last = _Moment(time.perf_counter(), event)
        return self.step.last


class _StandIn:
    """Takes the place of one object's method for one batch. Pickled or copied, it is that method again."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper, self._method = owner, name, wrapper, getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)


def stand_in(undoing: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have ``owner.name(...)`` call ``wrapper(method, ...)``. Unlike a patch, it costs the untimed steps nothing."""
    if not hasattr(owner, name):
        return
    attributes = vars(owner)
    if name in attributes:
        undoing.callback(attributes.__setitem__, name, attributes[name])
    else:
        undoing.callback(attributes.pop, name, None)
    attributes[name] = _StandIn(owner, name, wrapper)


def _has_passed(moment: _Moment | None) -> bool:
    return moment is None or moment.event is None or moment.event.query()


def _on_device_s(span: _Span) -> float:
    start, end = span
    if start.event is None:
        return end.host_s - start.host_s
    # Marks on several streams need not finish in order.
    return start.event.elapsed_time(end.event) / 1000 if start.event.query() and end.event.query() else 0.0
