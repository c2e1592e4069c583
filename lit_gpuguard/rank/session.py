"""A process's part in a guarded job, from registering with the sentinel to its exit.

Every process has one ``session``. Its public methods may be called at any stage, do nothing where the process is
unguarded, and never raise an error of the guard's own.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from enum import Enum
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.checks import memory
from lit_gpuguard.diagnosis.evidence import FailureKind, Pause
from lit_gpuguard.diagnosis.memory import GPU_IS_FULL, HOST_IS_FULL
from lit_gpuguard.link import channel, journal
from lit_gpuguard.link.messages import JobSpec, State
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.rank import cuda, frames, groups, jobs, programs, step_hooks
from lit_gpuguard.rank.outputs import LastingFilesTask
from lit_gpuguard.rank.reporter import RECONNECTING, Link, Reporter
from lit_gpuguard.rank.training import NO_TRAINING, OWN_LOOP, OwnLoop, Training, follow_optimizers
from lit_gpuguard.system import boundary, descriptors, log, open_files, procfs, run_names, terminal
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.patching import wrap


class Stage(Enum):
    """A call is one such as ``fit``. Without a framework, it is the life of a process group."""

    UNGUARDED = "no sentinel watches this process"
    REGISTERED = "it has begun no call, as a launcher, a subprocess, or a rank that is starting"
    IN_CALL = "it is a rank inside a call"
    BETWEEN_CALLS = "it is a rank in the script's own code"
    EXITING = "it has told the sentinel that it exits"


class Session:
    """Follows the process through its stages, and tells the sentinel of each change through a ``Reporter``."""

    def __init__(self) -> None:
        self.reporter: Reporter | None = None
        self._pauses: list[Pause] = []
        """The open ``expect_slow`` blocks, which may begin before the process registers."""
        self._pausing = threading.RLock()
        self._tag_fd: int | None = None
        self._during_call = contextlib.ExitStack()
        self._parents_calls: list[contextlib.ExitStack] = []
        """A forked child keeps what its parent's call has set. Dropping the stack would take the tag away."""
        self._has_hooks = False

    @property
    def stage(self) -> Stage:
        if self.reporter is None or self.reporter.link is not Link.CONNECTED:
            return Stage.UNGUARDED
        state = self.reporter.state
        if state.leaving:
            return Stage.EXITING
        if not state.trainer_call:
            return Stage.REGISTERED
        return Stage.IN_CALL if state.in_trainer_call else Stage.BETWEEN_CALLS

    @property
    def training(self) -> Training:
        return self.reporter.inspector.training if self.reporter else NO_TRAINING

    @property
    def is_ending(self) -> bool:
        """Whether the guard is ending the job."""
        return self.reporter is not None and self.reporter.unwinder.order is not None

    @property
    def job_id(self) -> JobId | None:
        return self.reporter.job_id if self.reporter and self.stage is not Stage.UNGUARDED else None

    @property
    def spec(self) -> JobSpec | None:
        return self.reporter.state.spec if self.reporter else None

    @contained
    def register(self, job_id: JobId, state: State) -> Reporter | None:
        """Join a job. A rank or launcher starts its sentinel if need be, and a subprocess only joins one that runs."""
        self.unregister()
        self.install_hooks()
        state.pauses, state.notebook = list(self._pauses), terminal.in_notebook() and not _is_forked_child()
        state.run_name = run_names.choose() if state.spec else ""
        try:
            procfs.check_is_own()
            connection = jobs.reach_sentinel(job_id) if state.spec else channel.connect(job_id.key)
            self.reporter = Reporter(job_id, connection, state) if connection else None
        except (OSError, RuntimeError) as error:
            terminal.say_once(f"could not start ({error}). {terminal.UNGUARDED}")
        return self.reporter

    @contained
    def unregister(self) -> None:
        reporter, self.reporter = self.reporter, None
        if reporter is not None:
            reporter.close()
        self._during_call.close()
        if self._tag_fd is not None:
            descriptors.close_own(self._tag_fd)
            self._tag_fd = None

    def refuse_if_ending(self) -> None:
        if self.reporter is not None and self.is_ending:
            self.reporter.unwinder.refuse_to_go_on()

    @contained
    def begin_call(
        self, job_id: JobId, spec: JobSpec, rank: int, joined: bool, training: Training = NO_TRAINING
    ) -> Reporter | None:
        """Become a rank, unless this process is one, and enter a call. ``job_id`` is used only for a new job."""
        self.refuse_if_ending()
        reporter, own_spec = self.reporter, self.spec
        if reporter is not None:
            reporter.wake()
        if reporter is None or reporter.state.rank is None:
            reporter = self._become_rank(job_id, spec, rank)
        elif self.stage is Stage.UNGUARDED:
            reporter = self._register_again(reporter, job_id, spec, rank)
        elif self.stage is Stage.REGISTERED:
            if spec.world_size == 1:
                return None  # the script trains alone before the job that this process was started for
        elif own_spec and spec.world_size in (1, own_spec.world_size):
            # A later call, even on one device, is part of the job that this process is a rank of.
            joined = joined or spec.world_size == 1
            store = own_spec.store if joined else spec.store
            spec, rank = own_spec._replace(settings=spec.settings, store=store), reporter.state.rank or 0
        else:
            reporter = self._become_rank(job_id, spec, rank)
        if reporter is not None:
            self._enter_call(reporter, training, rank=rank, spec=spec, joined=joined)
        return reporter

    @contained
    def end_call(self, error: BaseException | None = None) -> None:
        if self.reporter is None:
            return
        try:
            if error is None:
                self._finish_measuring()
                self.reporter.send_last_measurements()
                self.reporter.send_final_history(full=False)
                self.reporter.update(in_trainer_call=False)
            else:
                self.note_failure(error, in_trainer_call=False)
                if not self.is_ending:
                    self.reporter.unwinder.keep_loggers(has_failed=True)
        finally:
            self.reporter.inspector.training = NO_TRAINING
            self._during_call.close()
        is_alone = self.spec and self.spec.world_size == 1 and self.reporter.job_id.main.pid == os.getpid()
        if is_alone and not self.is_ending:
            self.reporter.rest()  # with no peers, nothing can wait for it until its next call

    @contained
    def note_failure(self, error: BaseException, uncaught: bool = False, **changes: object) -> None:
        try:
            self._tell_failure(error, uncaught, **changes)
        except Exception:  # the launcher's SIGTERM comes just now, and Lightning's handler of it raises
            self._tell_failure(error, uncaught, **changes)
            raise

    def _tell_failure(self, error: BaseException, uncaught: bool, **changes: object) -> None:
        reporter = self.reporter
        if reporter is None:
            if uncaught:  # it may be a rank that has not come as far as its rendezvous
                journal.note_failure(frames.describe_failure(error, 0, uncaught))
            return
        state = reporter.state
        failure = frames.describe_failure(error, state.current_call, uncaught)
        if failure.exit_status == 0 and state.trainer_call and not self.training.is_framework:
            return  # that is how a script finishes
        # The exception that left the last call may only be ending the process now, perhaps wrapped in another.
        earlier = state.failure if not state.in_trainer_call and self.training is NO_TRAINING else None
        if earlier and earlier.trainer_call == state.trainer_call and frames.follows_from(error, earlier.type):
            reporter.update(failure=earlier._replace(uncaught=uncaught), **changes)
            return
        self.note_device()
        hook, step = self.training.position()
        failure = failure._replace(hook=hook, step=step)
        is_gpu_full = bool(GPU_IS_FULL.search(str(failure)))
        if is_gpu_full or HOST_IS_FULL.search(str(failure)):
            measurer = self.training.measurer
            with log.ignoring(RuntimeError, MemoryError):
                watch = measurer.memory if measurer else None
                changes["memory"] = memory.describe_shortage(watch, is_gpu_full, self.training.batch_size)
        # The state goes first: reading the history takes a while, and a launcher may not wait.
        reporter.update(failure=failure, **changes)
        reporter.send_final_history(failure.kind is FailureKind.SECONDARY, failure.frames)

    @contained
    def set_pause(self, pause: Pause, is_open: bool) -> None:
        with self._pausing:
            self._pauses = [other for other in self._pauses if other is not pause] + [pause] * is_open
            if self.reporter is not None:
                self.reporter.update(pauses=self._pauses)

    @contained
    def note_joined(self, step: int | None = None) -> None:
        """Say that the rank is past the rendezvous. Call it on the training thread."""
        if self.reporter is None:
            return
        self.reporter.update(joined=True)
        if isinstance(self.training, OwnLoop) and not self.reporter.state.obstacle:
            self.reporter.update(obstacle=OWN_LOOP)
        self.reporter.note_groups()
        self.note_device()
        if step is not None:
            self.reporter.heartbeat.record_step(step)

    @contained
    def note_lasting_files(self) -> None:
        """Call it between two steps."""
        lasting = sorted(open_files.list_outputs(os.getpid()))
        if self.reporter is not None and lasting != self.reporter.state.lasting_files:
            self.reporter.update(lasting_files=lasting)

    @contained
    def note_run(self, logged_as: str, total_steps: int | None) -> None:
        if self.reporter is not None:
            self.reporter.update(run_name=run_names.choose(logged_as), total_steps=total_steps)

    @contained
    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        if self.reporter is not None:
            self.reporter.send(message, fds)

    @contained
    def note_device(self) -> None:
        """Tell the sentinel the current GPU. Each thread has its own, so only the training thread's counts."""
        if self.reporter is None or self.reporter.inspector.training_thread != threading.get_ident():
            return
        with log.ignoring(RuntimeError):  # CUDA has failed, or this process was forked from one that used it
            index = cuda.current_device()
            if index is not None:
                self.reporter.update(device=f"cuda:{index}", gpu_uuid=cuda.identify(index))

    @contained
    def on_exit(self) -> None:
        """Say that the process exits. If that may be an incident, keep the evidence alive until it is judged."""
        reporter = self.reporter
        if reporter is None or reporter.state.leaving:
            return
        state, spec = reporter.state, self.spec
        has_failed = state.failure is not None and (state.failure.uncaught or state.failure.is_exit)
        has_finished_script = self.stage is Stage.IN_CALL and not self.training.is_framework and not has_failed
        in_trainer_call = state.in_trainer_call and not has_finished_script
        if not has_failed:
            self._finish_measuring()
            reporter.send_last_measurements()
            reporter.send_final_history(full=False)
        reporter.update(leaving=True, in_trainer_call=in_trainer_call)
        sets_job_status = reporter.job_id.main.pid == os.getpid() and spec is not None and spec.world_size > 1
        if state.rank is not None and (has_failed or in_trainer_call or sets_job_status) and not self.is_ending:
            reporter.request_exit()
        reporter.native.hold_aborts(False)
        if not self.is_ending:
            reporter.inspector.stop()

    @contained
    def after_exit_handlers(self) -> None:
        if self.reporter is not None:
            self.reporter.unwinder.finish()

    @contained
    def install_hooks(self) -> None:
        if self._has_hooks:
            return
        self._has_hooks = True
        release = RECONNECTING.release
        os.register_at_fork(before=RECONNECTING.acquire, after_in_parent=release, after_in_child=release)
        os.register_at_fork(after_in_child=self._forget_in_child)
        atexit.register(self.on_exit)
        atexit.register(id, _WhenDropped(self.after_exit_handlers))  # Python drops the arguments after the last handler
        with log.ignoring(RuntimeError):  # the main thread has ended already
            getattr(threading, "_register_atexit", atexit.register)(self._exit_if_uncaught)

    def give_up(self, problem: str) -> bool:
        """Stop guarding after a failure of the guard's own. Return whether the user is told by someone else."""
        return self.reporter is not None and self.reporter.give_up(problem)

    def _become_rank(self, job_id: JobId, spec: JobSpec, rank: int) -> Reporter | None:
        if self.job_id == job_id:
            return self.reporter
        return self.register(job_id, State(rank=rank, spec=spec))

    def _register_again(self, lost: Reporter, job_id: JobId, spec: JobSpec, rank: int) -> Reporter | None:
        """Start a new sentinel for a rank whose last one has gone. The job's other ranks do the same."""
        if lost.state.spec is None or lost.state.spec.world_size != spec.world_size:
            return self.register(job_id, State(rank=rank, spec=spec))
        calls_so_far = lost.state.trainer_call
        return self.register(lost.job_id, State(rank=rank, spec=spec, trainer_call=calls_so_far, joined=True))

    def _enter_call(self, reporter: Reporter, training: Training, **changes: object) -> None:
        self._during_call.close()
        if training.follows_optimizers:
            self._during_call.callback(follow_optimizers(training))
        if not reporter.state.notebook:
            self._tag_fd = self._tag_fd or reporter.job_id.tag_forks()
            self._during_call.enter_context(reporter.job_id.tagging_programs())
        if upstream.C10D in sys.modules:
            wrap(sys.modules[upstream.C10D], "destroy_process_group", self._destroy_process_group)
            wrap(sys.modules[upstream.C10D], "new_group", self._new_group)
        reporter.inspector.training, reporter.inspector.training_thread = training, threading.get_ident()
        if isinstance(training, OwnLoop):
            training.heartbeat = reporter.heartbeat
            training.after_step.tasks.append(LastingFilesTask(self.note_lasting_files))
            training.after_step.start(0)
        training.follow(self._during_call)
        if isinstance(training, OwnLoop) or training.nan_stop is not None:
            step_hooks.follow(self._find_training)
        programs.follow(self._is_on_way_out)
        reporter.unwinder.keep_loggers(has_failed=False)
        self.note_lasting_files()
        reporter.native.forget_signals()  # the script has handled them, since it goes on
        reporter.native.hold_aborts(True)
        reporter.update(trainer_call=reporter.state.trainer_call + 1, in_trainer_call=True, **changes)

    def _finish_measuring(self) -> None:
        if (measurer := self.training.measurer) is not None and not self.is_ending:
            measurer.finish()

    def _find_training(self) -> Training:
        return self.training

    def _is_on_way_out(self) -> bool:
        if self.reporter is None:
            return False
        state = self.reporter.state
        has_failed = state.failure is not None and state.failure.trainer_call == state.trainer_call
        return has_failed or state.leaving or self.is_ending or hasattr(sys, "last_value")

    def _new_group(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Tell the sentinel of a group at once. The rank may hold the GIL before the reporter has noticed it."""
        group = make(*args, **kwargs)
        if self.reporter is not None and self.stage is not Stage.UNGUARDED:
            self.reporter.note_groups()
        return group

    def _destroy_process_group(self, destroy: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        group, reporter = args[0] if args else kwargs.get("group"), self.reporter
        ends_all = group is None or group is groups.default_group()
        if reporter is None or reporter.state.rank is None or self.stage is Stage.UNGUARDED or not ends_all:
            return destroy(*args, **kwargs)
        if group is None and self.stage is Stage.IN_CALL and not self.training.is_framework:
            self.end_call(sys.exc_info()[1])  # scripts often destroy it in a `finally`, and then it may hang
        if self.is_ending and reporter.unwinder.uses_nccl:  # it would wait for peers that are stuck
            return None
        with reporter.tearing_down(reporter.state.rank):
            return destroy(*args, **kwargs)

    @contained
    def _exit_if_uncaught(self) -> None:
        """Report an uncaught exception.

        It runs after the traceback is printed, and before Python waits for other threads, which may never end.
        """
        error = getattr(sys, "last_value", None)
        is_uncaught = isinstance(error, BaseException) and frames.has_ended_program(error)
        if error and is_uncaught and not terminal.in_notebook() and self.stage is not Stage.EXITING:
            self.note_failure(error, uncaught=True)
            self.on_exit()
        if self.reporter is not None and self.is_ending:
            self.on_exit()
            self.reporter.unwinder.close_loggers()

    @contained
    def _forget_in_child(self) -> None:
        reporter, self.reporter = self.reporter, None
        self._tag_fd = None  # its file stays open, since the child belongs to the job too
        self._parents_calls.append(self._during_call)
        self._during_call = contextlib.ExitStack()
        if reporter is not None and isinstance(reporter.inspector.training, OwnLoop):
            reporter.inspector.training.heartbeat = None  # the child's steps are not the rank's
        self._pauses, self._pausing = [], threading.RLock()
        if reporter is not None:
            reporter.close_files()


class _WhenDropped:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def _is_forked_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


session = Session()
boundary.stop_guarding = session.give_up
