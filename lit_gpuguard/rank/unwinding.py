"""A rank's side of a job's end. ``supervisor.unwinding`` says when each step is taken.

The rank leaves its call by an exception, and cleans up as Python does. Then it waits until all ranks of its node have
done so, because launchers kill the other ranks as soon as one has gone.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import io
import os
import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import FailureKind
from lit_gpuguard.errors import ENDED_STATUS
from lit_gpuguard.link import messages
from lit_gpuguard.link.signals import INTERRUPT_SIGNAL
from lit_gpuguard.rank import frames, groups, loggers, outputs
from lit_gpuguard.rank.disconnect import disconnect
from lit_gpuguard.system import log, open_files, procfs, terminal
from lit_gpuguard.system.deadline import call_within
from lit_gpuguard.system.patching import wrap

if TYPE_CHECKING:
    from lit_gpuguard.rank.reporter import Reporter

_SCREEN_WITHIN_S = 1.0
_WORKER_WITHIN_S = 0.5


class JobEnded(SystemExit):
    """Raised in the training thread. A loop that skips bad batches with ``except Exception`` lets it pass."""

    def __init__(self) -> None:
        super().__init__("gpuguard has ended the job")  # Lightning 2.0 fails on an argument that is no text
        self.code = ENDED_STATUS


class Unwinder:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.order: messages.Unwind | None = None
        """Set once the job is ending."""
        self.uses_nccl = False
        self._loggers: loggers.RunLoggers | None = None
        self._is_forked = frames.is_in_forked_process()
        self._inherited = set(open_files.list_writable(os.getpid()).values()) if self._is_forked else set()
        self._seen_error: BaseException | None = None
        self._may_raise = self._is_abandoned = self._has_closed_loggers = self._has_refused = False
        self._released = threading.Event()

    def arm(self) -> None:
        """Install the handler that raises. Call it again after Lightning has reset the handlers."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT_SIGNAL, self._raise)

    def keep_loggers(self, has_failed: bool) -> None:
        """Call it as a call begins or ends. The verdict on an exception comes after its call is over."""
        self._loggers = loggers.RunLoggers(self._reporter.inspector.training.list_loggers()) if has_failed else None

    # The sentinel's orders, which come on the reporter's thread

    def begin(self, order: messages.Unwind) -> None:
        self.order = order
        self._reporter.inspector.is_ending = True
        self.uses_nccl = any(group.backend == "nccl" for group in groups.describe().values())
        if self._loggers is None:
            self.keep_loggers(has_failed=True)
        sys.excepthook = _without_lost_peers(sys.excepthook)
        wrap(os, "_exit", functools.partial(_exit_as_failed, os.getpid()), is_hot=True)
        if order.is_hang and (parallel := sys.modules.get("torch.nn.parallel")):
            wrap(parallel.DistributedDataParallel, "forward", self._forward_unless_training, is_hot=True)
        loggers.show_in_wandb(order.verdict)

    def interrupt(self) -> None:
        """A wait in gloo ends with gloo's own error, as under stock. Any other needs the signal."""
        inspector, main = self._reporter.inspector, threading.main_thread()
        is_in_gloo = not self.uses_nccl and self._is_in_gloo_call()
        self._seen_error = frames.find_handled_error(inspector.training_thread)
        self._may_raise = True
        if stacks.waits_for_loader(inspector.training_stack()) and self.order and self.order.is_hang:
            _give_up_on_workers()
        disconnect()
        has_handler = signal.getsignal(INTERRUPT_SIGNAL) == self._raise
        if has_handler and inspector.training_thread == main.ident and not is_in_gloo:
            signal.pthread_kill(inspector.training_thread, INTERRUPT_SIGNAL)

    def abandon(self) -> None:
        """The training thread will not come back. Do on another thread what can be done without it."""
        self._is_abandoned = True
        try:
            threading.Thread(target=self._clean_up, name="clean-up", daemon=True).start()
        except RuntimeError as error:  # Python 3.12 starts no thread once it exits
            log.ignored(error)
            self._close_and_report()

    def quit(self) -> None:
        if self._reporter.state.has_unwound and self._may_finalize():
            self.release()
        else:
            _flush_screen()
            os._exit(self._find_status())

    def release(self) -> None:
        self._released.set()

    # The process's own way out

    def refuse_to_go_on(self) -> None:
        """The script has caught the exception, and trains again. One that does so twice would never stop."""
        if self._has_refused:
            self._is_abandoned = True
            self._clean_up()
        self._has_refused = True
        raise JobEnded

    def _forward_unless_training(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A loop that skips bad batches would skip all the rest, and save its model as if it had finished."""
        is_cleaning_up = sys.exc_info()[1] is not None or self._reporter.state.leaving
        if sys.modules["torch"].is_grad_enabled() and not is_cleaning_up:
            self.refuse_to_go_on()
        return forward(*args, **kwargs)

    def close_loggers(self) -> None:
        """Call it before the exit handlers. W&B's own takes any exit without a traceback for a success."""
        if self.order is None or self._has_closed_loggers:
            return
        self._has_closed_loggers = True
        if self._loggers is not None:
            self._loggers.close(self.order.verdict)
        if self._is_forked or self._is_abandoned or not hasattr(sys, "last_value"):
            loggers.finish_wandb()

    def finish(self) -> None:
        """Call it once the exit handlers have run. It returns only if the interpreter is to shut down."""
        if self.order is None or self._reporter.state.has_unwound:
            return
        if sys.is_finalizing():  # no other thread runs any more, so nothing could end the wait below
            return _set_status_at_exit(self._find_status())
        self._close_and_report()
        if self._reporter.state.resting:
            self._reporter.serve_until(self._released)
        while not self._released.is_set():
            with log.ignoring(BaseException):  # a signal handler may raise, as a loader's does when its workers go
                self._released.wait()
        if not self._may_finalize():
            os._exit(self._find_status())
        _set_status_at_exit(self._find_status())

    def _clean_up(self) -> None:
        self._reporter.inspector.training_thread = threading.get_ident()
        self.close_loggers()
        outputs.flush_files(self._inherited, closes_archives=False)
        while busy := _list_busy_threads():  # they could not run while the main thread held the GIL
            busy[0].join(0.05)
        if not self._is_forked and not self._reporter.state.leaving:  # a fork has its parent's handlers
            sys.unraisablehook = lambda failed: log.debug("an exit handler has failed: %r", failed.exc_value)
            atexit._run_exitfuncs()  # Lightning's own fails on any thread but the main one
        self.finish()

    def _close_and_report(self) -> None:
        self.close_loggers()
        self._reporter.inspector.stop()
        outputs.flush_files(self._inherited, closes_archives=True)
        _flush_screen()
        terminal.mute_errors()  # torch logs each lost connection, which would bury the verdict
        ctypes.CDLL(None).signal(signal.SIGTERM, signal.SIG_IGN.value)  # the launcher sends it once a rank has gone
        self._reporter.update(has_unwound=True)

    def _may_finalize(self) -> bool:
        """Whether to let Python free its objects, which closes files and runs ``__del__``.

        That takes up to a second, and NCCL's destructors can wait for peers. So it is left out where stock would
        not have got so far, unless a file is open.
        """
        if self.order is None or self._is_forked or self._is_abandoned or not self._reporter.state.leaving:
            return False
        has_files = bool(open_files.list_writable(os.getpid()).keys() - {1, 2})
        return has_files or not (self.order.is_hang or self.uses_nccl) or self.order.keeps_status

    def _find_status(self) -> int:
        failure = self._reporter.state.failure
        if self.order is None or not self.order.keeps_status or failure is None:
            return ENDED_STATUS
        if failure.is_exit:
            return (failure.exit_status or 0) % 256 or ENDED_STATUS
        return 1 if failure.uncaught else ENDED_STATUS

    def _is_in_gloo_call(self) -> bool:
        inspector = self._reporter.inspector
        history = inspector.history(self._reporter.state.rank, full=False)
        has_open_call = any(not call.finished and call.op != "backward" for call in history.collectives)
        stack = inspector.training_stack()
        return stacks.in_backward(stack) or (has_open_call and stacks.at_gloo_wait(stack))

    def _raise(self, signum: int, frame: FrameType | None) -> None:
        """The sentinel's look is a moment old, so check again that nothing is cut short. It will ask once more."""
        state, may_raise, self._may_raise = self._reporter.state, self._may_raise, False
        has_new_error = sys.exc_info()[1] not in (None, self._seen_error)
        is_writing = bool(open_files.list_outputs(os.getpid()).difference(state.lasting_files))
        if may_raise and not (has_new_error or is_writing or state.leaving or self._is_abandoned):
            raise JobEnded


def _exit_as_failed(rank_pid: int, exit_now: Callable[[int], None], status: int) -> None:
    exit_now(status or (ENDED_STATUS if os.getpid() == rank_pid else 0))


def _give_up_on_workers() -> None:
    """torch waits 5 s for each stuck worker of a loader before it ends it. One that writes a file keeps that time."""
    inherited = open_files.list_outputs(os.getpid())
    if not any(open_files.list_outputs(child) - inherited for child in procfs.children(os.getpid())):
        setattr(sys.modules[upstream.WAIT_FOR_WORKER.owner], upstream.WAIT_FOR_WORKER.name, _WORKER_WITHIN_S)


def _list_busy_threads() -> list[threading.Thread]:
    tops = sys._current_frames()
    threads = [
        thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()
    ]
    return [thread for thread in threads if not stacks.is_parked(frames.stack_of(tops.get(thread.ident or 0)))]


def _without_lost_peers(hook: Callable[..., Any]) -> Callable[..., None]:
    """Keep a victim's traceback from burying the verdict. The hook still runs, since it may be the user's own."""

    def print_unless_secondary(kind: Any, error: BaseException, traceback: Any) -> None:
        is_secondary = frames.describe_failure(error, 0).kind is FailureKind.SECONDARY
        with contextlib.redirect_stderr(io.StringIO() if is_secondary else sys.stderr):
            hook(kind, error, traceback)

    return print_unless_secondary


def _flush_screen() -> None:
    try:
        call_within(_SCREEN_WITHIN_S, terminal.flush)
    except TimeoutError as error:  # nobody reads the pipe
        log.ignored(error)
    except RuntimeError as error:  # Python 3.12 starts no thread once it exits
        log.ignored(error)
        terminal.flush()


def _set_status_at_exit(status: int) -> None:
    """A script may catch the exception and finish. C's exit handlers run after all of Python, the last one first."""
    libc = ctypes.CDLL(None)
    register = libc["__cxa_atexit"]
    register(libc._exit, ctypes.c_void_p(status), None)
    register(libc.fflush, None, None)
