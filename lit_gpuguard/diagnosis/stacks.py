"""What a stack says: whose code a frame is, and what the thread is doing."""

from __future__ import annotations

import itertools
import re
from functools import lru_cache

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.evidence import Collective, Frame, Process, Rank, Stack

# Matched by inner folders, so that a user's own folder named "torch" or "lit_gpuguard" is still the user's.
_LIGHTNING = r"/(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric|lightning_utilities)/"
_FRAMEWORK = re.compile(
    _LIGHTNING
    + r"|/torch/((distributed|nn|autograd|utils|optim|cuda|multiprocessing|amp)/|_\w+[/.]|serialization\.py)"
    + r"|/torchmetrics/(metric\.py|utilities/)|/torchinductor_[^/]*/"
    + r"|/lit_gpuguard/(api|frameworks|checks|non_finite|recovery|replicas|launchers|rank|link|system|jit|gpu|cli)/"
    + r"|/lit_gpuguard/(__main__|upstream|fabric|threestudio)\.py"
    + r"|/lit_gpuguard/(plugin|rescue|threestudio)/"  # in the reports of 0.1 and 0.2
    + r"|/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|^<(frozen |eval_with_key)"
)
_CALLBACK = re.compile(r"(?:lightning/pytorch|pytorch_lightning)/callbacks/(\w+)\.py$")
_OBJECT_NAMES = {"trainer/trainer": "trainer", "core/module": "self", "fabric": "fabric"}
_MODULE_CALLS = ("log", "log_dict", "all_gather", "manual_backward")
"""A LightningModule's other methods are hooks, which Lightning calls."""
_PUBLIC_OBJECT = re.compile(rf"lightning(?:/pytorch|[/_]fabric)?/({'|'.join(_OBJECT_NAMES)})\.py$")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/bin/[^/.]+$|^<(string|decorator|lambda|attrs)")
_BLOCKING_CALL = re.compile(r"\.(wait|synchronize|item|cpu|tolist|numpy)\(")
_WAIT_FOR_WORK = re.compile(r"\.wait\(\s*\)")
_CLOSING_HOOKS = {"on_save_checkpoint", "on_train_epoch_end", "on_train_end", "on_fit_end", "teardown"}
_GUARDS_WRAPPER = re.compile(
    r"/lit_gpuguard/(rank/(call_wrappers|step_hooks|refusal|ddp)|system/(patching|boundary))\.py$"
)
_ASYNC_OPTION = re.compile(r"async_op\s*=\s*(?!\s|False)")
_LOGGER = re.compile(r"/(tensorboardX?|wandb|mlflow|comet_ml|neptune\w*|clearml|aim|sentry_sdk)/|/tqdm/_monitor\.py")
_PROGRAM_CALL = re.compile(r"\bsystem\(|\bstdin\.write\(")
_TERMINAL_READ = re.compile(r"\b(input|getpass)\(|\bstdin\.read")


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return not (_FRAMEWORK.search(path) or _INSTALLED.search(path))


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code. A program that is itself installed has only installed frames.

    The line that called the Trainer is on every stack of a run, and so does not count.
    """
    inner = stack[: _depth_of_trainer_call(stack)]
    return next((frame for frame in inner if is_user_file(frame.file)), None) or next(
        (frame for frame in inner if not _FRAMEWORK.search(frame.file)), None
    )


def trainer_call(stack: Stack) -> tuple[str, Frame | None] | None:
    """The Trainer's method that the stack is in, such as ``test``, and the user's line that called it."""
    outer = stack[_depth_of_trainer_call(stack) + 1 :]
    return (outer[0].function, user_frame(outer)) if outer else None


def public_caller(stack: Stack) -> str | None:
    """What made a call, by the name under which the user knows it."""
    inner = library_frames(stack)
    if in_progress_bar(inner):
        return "the progress bar"
    for frame in reversed(inner):
        if match := _CALLBACK.search(frame.file):
            return match[1].title().replace("_", "")
        match = _PUBLIC_OBJECT.search(frame.file)
        if match and (frame.function in _MODULE_CALLS if match[1] == "core/module" else frame.function[0].isalpha()):
            return f"{_OBJECT_NAMES[match[1]]}.{frame.function}"
    if runs(inner, upstream.METRIC_SYNC):
        return "a metric's compute()"
    if runs(inner, upstream.LOG_COMPUTE):
        return "the reduction of a logged value"
    return "the start of a batch" if runs(inner, upstream.BATCH_BROADCAST) else None


def library_frames(stack: Stack) -> Stack:
    """The frames below the user's innermost line. What called the user's code says nothing about a call."""
    return tuple(itertools.takewhile(lambda f: not is_user_file(f.file), stack[: _depth_of_trainer_call(stack)]))


def call_site(stack: Stack, depth: int = 6) -> Stack:
    """The innermost frames, by which calls are told apart. The guard's own differ with the work that it has due."""
    foreign = (frame for frame in stack if "/lit_gpuguard/" not in frame.file or is_user_file(frame.file))
    return tuple(itertools.islice(foreign, depth))


def in_progress_bar(stack: Stack) -> bool:
    return any("/callbacks/progress/" in frame.file for frame in stack)


def runs(stack: Stack, *functions: upstream.Function) -> bool:
    """Whether any of these functions of torch or Lightning is on the stack."""
    return any(function.runs_in(frame.file, frame.function) for frame in stack for function in functions)


def is_users_call(stack: Stack) -> bool:
    """Whether the user's code made this call, as opposed to Lightning's loop or DDP's backward pass."""
    if in_backward(stack):
        return False
    for frame in stack:
        if is_user_file(frame.file):
            return True
        if upstream.TRAINER_CALL.runs_in(frame.file, frame.function):
            return False
    return False


def in_backward(stack: Stack) -> bool:
    return runs(stack[:1], upstream.BACKWARD, upstream.ENGINE_BACKWARD, upstream.TENSOR_BACKWARD)


def is_of_gradients(call: Collective) -> bool:
    return in_backward(call.frames) or (call.by_ddp and call.op == "all_reduce")


def is_lightning_loop(path: str) -> bool:
    return bool(re.search(_LIGHTNING + "loops/", path))


def in_torch_call(stack: Stack) -> bool:
    """Whether the thread stands in a part of torch that waits for other ranks or for the GPU."""
    parts = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/cuda/")
    innermost = next((frame.file for frame in stack if not _GUARDS_WRAPPER.search(frame.file)), "")
    return any(part in innermost for part in parts) or in_backward(stack)


def in_device_sync(stack: Stack) -> bool:
    return runs(stack[:1], upstream.DEVICE_SYNC)


def at_blocking_call(stack: Stack) -> bool:
    """Whether the thread stands where waiting for a collective is usual. NCCL's waits show at many more lines."""
    if not stack:
        return False
    in_standard_library = re.search(r"/python3\.\d+t?/(?!(site|dist)-packages/)", stack[0].file)
    return in_torch_call(stack) or bool(_BLOCKING_CALL.search(stack[0].code) and not in_standard_library)


def at_gloo_wait(stack: Stack) -> bool:
    """Whether the thread waits for a gloo call. A ``wait`` with arguments is for a store's key, or has a time limit."""
    return in_torch_call(stack) or (at_blocking_call(stack) and bool(_WAIT_FOR_WORK.search(stack[0].code)))


def may_call_later(stack: Stack) -> bool:
    """Whether a side thread runs the user's code outside a collective, or is a ``threading.Timer`` that is yet to."""
    is_timer = any(frame.file.endswith("/threading.py") and "self.interval" in frame.code for frame in stack)
    return is_timer or (runs_users_code(stack) and not in_torch_call(stack))


def runs_users_code(stack: Stack) -> bool:
    return any(is_user_file(frame.file) for frame in stack)


def joins_thread(stack: Stack) -> bool:
    """Whether the thread has left the work to another, and only waits for that to finish."""
    return any(
        "/concurrent/futures/" in frame.file
        or (frame.file.endswith("/threading.py") and frame.function in ("join", "_shutdown"))
        for frame in stack[:3]
    )


def joins_all_threads(stack: Stack) -> bool:
    """Whether Python's exit waits here for the threads that are no daemons."""
    return any(frame.file.endswith("/threading.py") and frame.function == "_shutdown" for frame in stack)


def is_parked(stack: Stack) -> bool:
    """Whether a side thread waits, with no time limit, for another thread to give it work."""
    if not stack:
        return True
    top = stack[0]
    is_idle_worker = top.file.endswith("/concurrent/futures/thread.py") and top.function == "_worker"
    waits_for_event = top.file.endswith("/threading.py") and top.code == "waiter.acquire()"
    return is_idle_worker or (waits_for_event and not joins_thread(stack))


def waits_for_peers(stack: Stack) -> bool:
    """Like ``at_gloo_wait``, without the part of ``torch.distributed`` that writes files."""
    return at_gloo_wait(stack) and "/distributed/checkpoint/" not in stack[0].file


def handles_exception(process: Process) -> bool:
    """Whether the main thread is in an ``except`` or ``finally`` block on its way out, or in a signal's handler."""
    is_handling = any(thread.main and thread.is_handling for thread in process.threads)
    return is_handling or any(frame.function == "on_exception" for frame in process.stack)


def cleans_up(process: Process) -> bool:
    """Whether the main thread handles an exception or a signal, or runs a hook with which training closes."""
    return handles_exception(process) or any(frame.function in _CLOSING_HOOKS for frame in process.stack)


def is_asynchronous_call(site: Stack) -> bool:
    """Whether a call was visibly issued so that the rank's other work goes on beside it."""
    functions = _c10d_functions(site)
    is_transfer = bool(functions) and functions[-1] in ("isend", "irecv", "batch_isend_irecv")
    return is_transfer or any(_ASYNC_OPTION.search(frame.code) for frame in site)


def unpickles_received_object(stack: Stack) -> bool:
    return runs(stack, upstream.UNPICKLE_OBJECT)


def inside_trainer(stack: Stack) -> bool:
    return runs(stack, upstream.TRAINER_CALL)


def uses_network(stack: Stack) -> bool:
    return bool(stack) and stack[0].file.endswith(("/socket.py", "/ssl.py"))


def in_rendezvous(stack: Stack) -> bool:
    return runs(stack, upstream.INIT_GROUP)


def waits_for_loader(stack: Stack) -> bool:
    return runs(stack, upstream.LOADER_GET, upstream.LOADER_TRY_GET)


def is_busy_loader_worker(stack: Stack) -> bool:
    """Whether the stack is a loader worker's, and the worker is not merely waiting for its next index."""
    inner = tuple(
        frame for frame in stack if not frame.file.endswith(("selectors.py", "multiprocessing/connection.py"))
    )
    waits_for_index = runs(inner[1:2], upstream.LOADER_WORKER) and inner[0].function == "get"
    return runs(stack, upstream.LOADER_WORKER) and not waits_for_index


def waits_for_build_lock(stack: Stack) -> bool:
    """Whether the thread waits for torch's lock on a build folder. From torch 2.14 that is a ``filelock``."""
    callers = tuple(frame for frame in stack if "/filelock/" not in frame.file)
    in_filelock = bool(stack) and "/filelock/" in stack[0].file
    return runs(stack, upstream.BATON_WAIT) or (in_filelock and runs(callers[:1], upstream.BUILD))


def talks_to_program(stack: Stack) -> bool:
    """Whether the thread waits for a program that it has started, or feeds one."""
    return any(frame.file.endswith("/subprocess.py") or _PROGRAM_CALL.search(frame.code) for frame in stack[:5])


def joins_process(stack: Stack) -> bool:
    return any(frame.file.endswith("multiprocessing/process.py") and frame.function == "join" for frame in stack)


def joins_children_at_exit(stack: Stack) -> bool:
    return joins_process(stack) and any(frame.function == "_exit_function" for frame in stack)


def is_resource_tracker(stack: Stack) -> bool:
    return any(frame.file.endswith("multiprocessing/resource_tracker.py") for frame in stack)


def is_logger(stack: Stack) -> bool:
    """Whether a thread belongs to an experiment tracker, which stays busy however stuck the training is."""
    return any(_LOGGER.search(frame.file) for frame in stack)


def reads_terminal(stack: Stack) -> bool:
    return bool(stack and _TERMINAL_READ.search(stack[0].code))


def in_debugger(process: Process) -> bool:
    return any(
        (frame.file.endswith("db.py") and frame.function in ("interaction", "_cmdloop"))
        or frame.function in ("do_wait_suspend", "_do_wait_suspend")  # pydevd, behind VS Code and PyCharm
        for thread in process.threads
        for frame in thread.frames
    )


def prepares_data(rank: Rank) -> bool:
    """Whether the rank runs ``prepare_data``, or waits for one that does.

    Lightning's ``_InfiniteBarrier`` first makes a group. A rank that stands there waits for peers that are behind.
    """
    has_begun = runs(rank.stack, upstream.PREPARE_DATA) and not runs(rank.stack, upstream.MEET_TO_PREPARE_DATA)
    return has_begun or rank.hook == "prepare_data"


def writes_checkpoint(process: Process) -> bool:
    return any(saves(thread.frames) for thread in process.threads)


def saves(stack: Stack) -> bool:
    """Whether a thread saves a checkpoint: through any of Lightning's strategies, or through torch itself."""
    writers = (upstream.STRATEGY_SAVE, upstream.ATOMIC_SAVE, upstream.SAVE, upstream.SAVE_SHARDS, upstream.WRITE_SHARDS)
    return runs(stack, *writers)


def operation(stack: Stack) -> str:
    """The collective that a stack stands in."""
    if in_backward(stack):
        return "backward"
    return next(iter(_c10d_functions(stack)), "unknown")


def activity(stack: Stack) -> str | None:
    """A few words for a place inside torch or Lightning."""
    if in_backward(stack):
        return "in backward"
    if in_rendezvous(stack):
        return "at the rendezvous"
    if runs(stack, upstream.DESTROY_GROUP):
        return "destroying its process group"
    if waits_for_loader(stack):
        return "waiting for a loader worker"
    if runs(stack, upstream.BATCH_BROADCAST):
        return "starting its next batch"
    if runs(stack, upstream.TRAINER_SAVE):
        return "saving a checkpoint"
    if caller := public_caller(stack):
        return f"in {caller}"
    calls = _c10d_functions(stack)
    return f"in {calls[-1]}" if calls else None


def _depth_of_trainer_call(stack: Stack) -> int:
    """In a spawned rank, the frames end before they reach the Trainer's own method."""
    depths = (depth for depth, frame in enumerate(stack) if upstream.TRAINER_CALL.runs_in(frame.file, frame.function))
    return next(depths, len(stack))


def _c10d_functions(stack: Stack) -> list[str]:
    """The functions of ``torch.distributed`` on the stack, innermost first.

    torch 2.0 has its logging decorator, named ``wrapper``, in the same file.
    """
    return [f.function for f in stack if f.file.endswith("distributed_c10d.py") and f.function != "wrapper"]
