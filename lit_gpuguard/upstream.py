"""Every name of torch and Lightning that the guard relies on, and that they may change without notice.

An ``Attribute`` is read or patched. A ``Function`` is recognised in stacks. ``tests/integration/test_upstream.py``
checks that each exists in the installed versions, and that no other module spells a private name. Nothing here
imports torch, so the sentinel can use it too.
"""

from __future__ import annotations

import functools
import pkgutil
from typing import Any, NamedTuple

Version = tuple[int, ...]
FIRST: Version = (2, 0)
NEVER: Version = (99, 0)
NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


class Attribute(NamedTuple):
    """A name that the guard reads or patches."""

    owner: str
    """The dotted path of its module or class. ``lightning`` stands for either of Lightning's namespaces."""
    name: str
    since: Version = FIRST
    needs_cuda_build: bool = False

    def of(self, owner: Any) -> Any:
        return getattr(owner, self.name)

    def find(self, owner: Any) -> Any:
        """Like ``of``, but ``None`` where this version lacks it."""
        return getattr(owner, self.name, None)


class Function(NamedTuple):
    """A function that the guard recognises in stacks."""

    package: str
    file: str
    """The end of its file's path. A folder, with a closing slash, stands for every file in it."""
    name: str
    since: Version = FIRST
    before: Version = NEVER

    def runs_in(self, file: str, function: str) -> bool:
        if function != self.name:
            return False
        return f"/{self.file}" in file if self.file.endswith("/") else file.endswith(self.file)


# torch's modules, as ``sys.modules`` names them

C10D = "torch.distributed.distributed_c10d"
C10D_BINDINGS = "torch._C._distributed_c10d"
C10D_LOGGER = "torch.distributed.c10d_logger"
EVAL_FRAME = "torch._dynamo.eval_frame"
INDUCTOR = "_inductor"

# Process groups

WORLD = Attribute(C10D, "_world")
DEFAULT_STORE = Attribute(C10D, "_get_default_store")
CREATE_STORE = Attribute("torch.distributed.rendezvous", "_create_c10d_store")
DESCRIBE_FAILED_CALL = Attribute(C10D_LOGGER, "_get_msg_dict", since=(2, 1))
GET_BACKEND = Attribute("torch.distributed.ProcessGroup", "_get_backend")
SEQUENCE_NUMBER = Attribute("torch.distributed.ProcessGroup", "_get_sequence_number_for_group")
ALLGATHER_BASE = Attribute("torch.distributed.ProcessGroup", "_allgather_base")
REDUCE_SCATTER_BASE = Attribute("torch.distributed.ProcessGroup", "_reduce_scatter_base")
START_COALESCING = Attribute("torch.distributed.ProcessGroup", "_start_coalescing")
END_COALESCING = Attribute("torch.distributed.ProcessGroup", "_end_coalescing")
GROUP_TIMEOUT = Attribute("torch.distributed.ProcessGroupGloo.options", "_timeout")
VERIFY_PARAMETERS = Attribute("torch.distributed", "_verify_params_across_processes")
BROADCAST_COALESCED = Attribute("torch.distributed", "_broadcast_coalesced")

# Flight recorders

DUMP_RECORDER = Attribute(C10D_BINDINGS, "_dump_fr_trace", since=(2, 8))
DUMP_NCCL_RECORDER = Attribute(C10D_BINDINGS, "_dump_nccl_trace", since=(2, 2), needs_cuda_build=True)
DEBUG_SERVER = Attribute(C10D_BINDINGS, "_WorkerServer", since=(2, 4))

# CUDA, modules and extension builds

BINDINGS = Attribute("torch", "_C")
CURRENT_RAW_STREAM = Attribute("torch._C", "_cuda_getCurrentRawStream", needs_cuda_build=True)
HAS_CONTEXT = Attribute("torch._C", "_cuda_hasPrimaryContext", needs_cuda_build=True)
PARAMETERS, SUBMODULES = Attribute("torch.nn.Module", "_parameters"), Attribute("torch.nn.Module", "_modules")
MODULE_REGISTRIES = (PARAMETERS, Attribute("torch.nn.Module", "_buffers"), SUBMODULES)
JIT_COMPILE = Attribute("torch.utils.cpp_extension", "_jit_compile")
RUN_NINJA = Attribute("torch.utils.cpp_extension", "_run_ninja_build")
BUILD_DIRECTORY = Attribute("torch.utils.cpp_extension", "_get_build_directory")

# Lightning's objects

_DDP = "lightning.pytorch.strategies.DDPStrategy"
_LAUNCHERS = "lightning.fabric.strategies.launchers.subprocess_script"
ACCELERATOR = Attribute(_DDP, "_accelerator")
CONFIGURE_LAUNCHER = Attribute(_DDP, "_configure_launcher")
GROUP_BACKEND = Attribute(_DDP, "_get_process_group_backend")
SETUP_MODEL = Attribute(_DDP, "_setup_model")
START_METHOD = Attribute(_DDP, "_start_method")
STRATEGY_TIMEOUT = Attribute(_DDP, "_timeout")
CURRENT_HOOK = Attribute("lightning.pytorch.LightningModule", "_current_fx_name")
MODULES_TRAINER = Attribute("lightning.pytorch.LightningModule", "_trainer")
SIGNAL_CONNECTOR = Attribute("lightning.pytorch.Trainer", "_signal_connector")
TUNER_EXIT = Attribute("lightning.pytorch.utilities.exceptions", "_TunerExitException")
CHILD_OBSERVER = Attribute(_LAUNCHERS, "_ChildProcessObserver", since=(2, 1))
CHECK_CHILDREN = Attribute(f"{_LAUNCHERS}._ChildProcessObserver", "_run", since=(2, 1))
OBSERVED_CHILDREN = Attribute(f"{_LAUNCHERS}._ChildProcessObserver", "_child_processes", since=(2, 1))

FABRIC_SET_RANKS = Attribute("lightning.fabric.strategies.DDPStrategy", "_set_world_ranks")
MODEL_AVERAGER = Attribute(_DDP, "_model_averager")
LOGGED_VALUE = Attribute("lightning.pytorch.trainer.connectors.logger_connector.result", "_ResultMetric")
METRIC_REDUCTIONS = Attribute("torchmetrics.Metric", "_reductions")
TRANSFORMERS_SAVE, TRANSFORMERS_LOAD = "_save_checkpoint", "_load_optimizer_and_scheduler"
"""Of its Trainer. No test checks these names, since transformers is no requirement."""
METRIC_UPDATES = Attribute("torchmetrics.Metric", "_update_count")

# Lightning's loops

_TRAINER, _FIT_LOOP = "lightning.pytorch.Trainer", "lightning.pytorch.loops._FitLoop"
_EPOCH_LOOP, _EVALUATION = "lightning.pytorch.loops._TrainingEpochLoop", "lightning.pytorch.loops._EvaluationLoop"
_FETCHER = "lightning.pytorch.loops.fetchers._PrefetchDataFetcher"
FIT = Attribute(_TRAINER, "fit")
RUN = Attribute(_TRAINER, "_run")
SETUP_HOOKS = Attribute("lightning.pytorch.trainer.call", "_call_setup_hook")
RUN_STAGE = Attribute(_TRAINER, "_run_stage")
RUN_FIT_LOOP = Attribute(_FIT_LOOP, "run")
START_TRAINING = Attribute(_FIT_LOOP, "on_run_start")
START_EPOCH = Attribute(_FIT_LOOP, "on_advance_start")
RUN_BATCH = Attribute(_EPOCH_LOOP, "advance")
END_EPOCH = Attribute(_FIT_LOOP, "on_advance_end")
END_TRAINING = Attribute(_FIT_LOOP, "on_run_end")
RUN_EVALUATION = Attribute(_EVALUATION, "run")
STRATEGY_BACKWARD = Attribute("lightning.pytorch.strategies.Strategy", "backward")
SET_UP_TRAINING_DATA = Attribute(_FIT_LOOP, "setup_data")
SET_UP_EVALUATION_DATA = Attribute(_EVALUATION, "setup_data")
SET_SAMPLER_EPOCH = Attribute("lightning.pytorch.loops.fit_loop", "_set_sampler_epoch")
ITERATE = Attribute(_FETCHER, "__iter__")
FETCH = Attribute(_FETCHER, "__next__")
ACTIVE_LOOP = Attribute("lightning.pytorch.Trainer", "_active_loop")
PARSE_BATCHES = Attribute("lightning.pytorch.trainer.connectors.data_connector", "_parse_num_batches")
RESTART_FLAGS = (
    Attribute("lightning.pytorch.loops._Loop", "_restarting"),
    Attribute("lightning.pytorch.loops._Loop", "_loaded_from_state_dict", since=(2, 5)),
    Attribute("lightning.pytorch.loops._Loop", "_resuming_from_checkpoint", since=(2, 5, 3)),
)
TRAINING_LOADER = Attribute("lightning.pytorch.loops._FitLoop", "_combined_loader")
LOOPS_FETCHER = Attribute("lightning.pytorch.loops._FitLoop", "_data_fetcher")
EVALUATION_STEP = Attribute("lightning.pytorch.loops._EvaluationLoop", "_evaluation_step")
DATA_SOURCE = Attribute("lightning.pytorch.loops._FitLoop", "_data_source")
COMBINING_MODE = Attribute("lightning.pytorch.utilities.CombinedLoader", "_mode")
COMBINED_ITERATOR = Attribute("lightning.pytorch.utilities.CombinedLoader", "_iterator")

# Checkpoints

_CONNECTOR = "lightning.pytorch.trainer.connectors.checkpoint_connector._CheckpointConnector"
CHECKPOINT_CONNECTOR = Attribute("lightning.pytorch.Trainer", "_checkpoint_connector")
LOADED_CHECKPOINT = Attribute(_CONNECTOR, "_loaded_checkpoint")
LOAD_CHECKPOINT = Attribute(_CONNECTOR, "_restore_modules_and_callbacks")
RESTORE = Attribute(_CONNECTOR, "restore")
DUMP_CHECKPOINT = Attribute(_CONNECTOR, "dump_checkpoint")
SAVE_CHECKPOINT = Attribute(_TRAINER, "save_checkpoint")
CHECKPOINT_EXISTS = Attribute("lightning.pytorch.callbacks.ModelCheckpoint", "file_exists")
UNTYPED_STORAGE = Attribute("torch.storage.TypedStorage", "_untyped_storage")
STORAGE_TYPE_NAME = Attribute("torch.storage.TypedStorage", "_pickle_storage_type")
STORAGE_SIZE = Attribute("torch.storage.TypedStorage", "_size")

# The state that a checkpoint lacks

_METRICS = "lightning.pytorch.trainer.connectors.logger_connector.logger_connector._LoggerConnector"
LOGGER_CONNECTOR = Attribute(_TRAINER, "_logger_connector")
LOGGER_STEP = Attribute(_EPOCH_LOOP, "_batches_that_stepped")
LOGGED_VALUES = Attribute(_EPOCH_LOOP, "_results")
EPOCH_LOOP_STATE = (LOGGER_STEP, LOGGED_VALUES)
VALIDATION_STATE = (
    Attribute(_EVALUATION, "_has_run"),
    Attribute(_EVALUATION, "_seen_batches_per_dataloader", since=(2, 1)),
)
METRICS_STATE = (
    *(Attribute(_METRICS, name) for name in ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")),
    Attribute(_METRICS, "_current_fx"),
    Attribute(_METRICS, "_first_loop_iter", since=(2, 1)),
)
SKIPS_BACKWARD = Attribute(_FIT_LOOP, "_skip_backward")
COMM_STATE = Attribute(_DDP, "_ddp_comm_state")
WRAPPED_OPTIMIZERS = Attribute(_DDP, "_lightning_optimizers")
FIRST_BROADCAST = Attribute("torch.nn.parallel.distributed", "_sync_module_states")
UNSAVED_BUFFERS = Attribute("torch.nn.Module", "_non_persistent_buffers_set")
VIEWS_BASE = Attribute("torch.Tensor", "_base")
TENSOR_VERSION = Attribute("torch.Tensor", "_version")
GRADIENT_HOOKS = Attribute("torch.Tensor", "_backward_hooks")
TENSOR_HOOKS = (GRADIENT_HOOKS, Attribute("torch.Tensor", "_post_accumulate_grad_hooks", since=(2, 1)))
MAKE_TENSOR = Attribute("torch.Tensor", "_make_subclass")

# Numbers that are not finite

FOREACH_NORM = Attribute("torch", "_foreach_norm")
SCALE = Attribute("torch.cuda.amp.GradScaler", "_scale")
STEPS_VALUE = Attribute(f"{LOGGED_VALUE.owner}.{LOGGED_VALUE.name}", "_forward_cache")

# Loggers

ROOT_FOLDER = Attribute(_TRAINER, "_default_root_dir")
LOGGER_PLACE = tuple(
    Attribute("lightning.pytorch.loggers.CSVLogger", name) for name in ("_root_dir", "_save_dir", "_name", "_version")
)
EXPERIMENT = Attribute("lightning.pytorch.loggers.CSVLogger", "_experiment")
CSV_WRITER = Attribute("lightning.pytorch.loggers.csv_logs", "ExperimentWriter")
WANDB_OPTIONS = Attribute("lightning.pytorch.loggers.WandbLogger", "_wandb_init")

# torch's loaders, DDP and autograd

_LOADER = "torch.utils.data.dataloader"
PERSISTENT_ITERATOR = Attribute(f"{_LOADER}.DataLoader", "_iterator")
SAMPLER_ITERATOR = Attribute(f"{_LOADER}._BaseDataLoaderIter", "_sampler_iter")
BATCHES_REQUESTED = Attribute(f"{_LOADER}._MultiProcessingDataLoaderIter", "_send_idx")
BATCHES_RECEIVED = Attribute(f"{_LOADER}._MultiProcessingDataLoaderIter", "_rcvd_idx")
WAIT_FOR_WORKER = Attribute("torch.utils.data._utils", "MP_STATUS_CHECK_INTERVAL")
LOADER_ITERATOR = Attribute(_LOADER, "_BaseDataLoaderIter")
BATCHES_YIELDED = Attribute(f"{_LOADER}._BaseDataLoaderIter", "_num_yielded")
ITERATORS_DATASET = Attribute(f"{_LOADER}._BaseDataLoaderIter", "_dataset")
ITERATORS_SAMPLER = Attribute(f"{_LOADER}._BaseDataLoaderIter", "_index_sampler")

_WRAPPER = "torch.nn.parallel.DistributedDataParallel"
DDP_PARAMETERS = Attribute(_WRAPPER, "_module_parameters")
SYNC_BUFFERS = Attribute(_WRAPPER, "_sync_buffers")
LIST_FOR_REDUCER = Attribute(_WRAPPER, "_build_params_for_reducer")
MAKE_REDUCER = Attribute(_WRAPPER, "_ddp_init_helper")
SET_STATIC_GRAPH = Attribute(_WRAPPER, "_set_static_graph")
REGISTER_BUILTIN_HOOK = Attribute(_WRAPPER, "_register_builtin_comm_hook")
REMOVE_REDUCERS_HOOKS = Attribute(_WRAPPER, "_remove_autograd_hooks", since=(2, 1))
COMM_HOOKS = Attribute(_WRAPPER, "_comm_hooks", since=(2, 3))
JOIN_CONFIG = Attribute(_WRAPPER, "_join_config")
DDP_SPECIAL_MODES = (
    Attribute(_WRAPPER, "mixed_precision", since=(2, 1)),
    Attribute(_WRAPPER, "_delay_all_reduce_params", since=(2, 1)),
    Attribute(_WRAPPER, "_use_python_reducer", since=(2, 3)),
)

# torch's functions in stacks

BACKWARD = Function("torch", "torch/autograd/__init__.py", "backward")
ENGINE_BACKWARD = Function("torch", "torch/autograd/graph.py", "_engine_run_backward", since=(2, 3))
TENSOR_BACKWARD = Function("torch", "torch/_tensor.py", "backward")
DEVICE_SYNC = Function("torch", "torch/cuda/__init__.py", "synchronize")
INIT_GROUP = Function("torch", "distributed_c10d.py", "init_process_group")
DESTROY_GROUP = Function("torch", "distributed_c10d.py", "destroy_process_group")
UNPICKLE_OBJECT = Function("torch", "distributed_c10d.py", "_tensor_to_object")
DDP_FORWARD = Function("torch", "parallel/distributed.py", "forward")
DDP_JOIN_REDUCTION = Function("torch", "parallel/distributed.py", "_match_unused_params_allreduce")
BATCH_NORM_FORWARD = Function("torch", "modules/batchnorm.py", "forward")
LOADER_NEXT = Function("torch", "data/dataloader.py", "__next__")
LOADER_GET = Function("torch", "data/dataloader.py", "_get_data")
LOADER_TRY_GET = Function("torch", "data/dataloader.py", "_try_get_data")
LOADER_WORKER = Function("torch", "_utils/worker.py", "_worker_loop")
BATON_WAIT = Function("torch", "file_baton.py", "wait", before=(2, 14))
BUILD = Function("torch", "cpp_extension.py", "_jit_compile")
SAVE = Function("torch", "torch/serialization.py", "save")
SAVE_SHARDS = Function("torch", "distributed/checkpoint/state_dict_saver.py", "save_state_dict")
WRITE_SHARDS = Function("torch", "distributed/checkpoint/state_dict_saver.py", "_save_state_dict", since=(2, 2))

# Lightning's and torchmetrics' functions in stacks

TRAINER_CALL = Function("lightning.pytorch", "trainer/call.py", "_call_and_handle_interrupt")
PREPARE_DATA = Function("lightning.pytorch", "data_connector.py", "prepare_data")
MEET_TO_PREPARE_DATA = Function("lightning.fabric", "utilities/distributed.py", "__enter__", since=(2, 3))
LOG_DIR = Function("lightning.pytorch", "trainer/trainer.py", "log_dir")
TRAINER_SAVE = Function("lightning.pytorch", "trainer/trainer.py", "save_checkpoint")
FABRIC_SAVE = Function("lightning.fabric", "fabric/fabric.py", "save")
CALLBACK_SAVE = Function("lightning.pytorch", "callbacks/model_checkpoint.py", "_save_checkpoint")
STRATEGY_SAVE = Function("lightning.pytorch", "strategies/", "save_checkpoint")
ATOMIC_SAVE = Function("lightning.fabric", "cloud_io.py", "_atomic_save")
LOG_UPDATE = Function("lightning.pytorch", "logger_connector/result.py", "update")
LOG_COMPUTE = Function("lightning.pytorch", "logger_connector/result.py", "compute")
TRAINING_LOOP = Function("lightning.pytorch", "training_epoch_loop.py", "run")
EVALUATION_LOOP = Function("lightning.pytorch", "evaluation_loop.py", "run")
PREDICTION_LOOP = Function("lightning.pytorch", "prediction_loop.py", "run")
LOADER_END = Function("lightning.pytorch", "evaluation_loop.py", "_store_dataloader_outputs")
LOOP_END = Function("lightning.pytorch", "_loop.py", "on_run_end")
BATCH_BROADCAST = Function("lightning.pytorch", "training_epoch_loop.py", "_broadcast_sigterm_tensor", since=(2, 5, 2))
METRIC_SYNC = Function("torchmetrics", "torchmetrics/metric.py", "sync")


def describe_old_lightning(package: Any) -> str | None:
    """Why the guard cannot work with this namespace, if it is older than 2.0."""
    version = getattr(package, "__version__", "")
    if not version.startswith(("0.", "1.")):
        return None
    return f"{package.__name__} is {version}, and the guard needs Lightning 2.0 or later"


def find_step_counters(trainer: Any) -> tuple[Any, Any]:
    """The objects whose ``completed`` is ``global_step``, and ``current_epoch``.

    Reading those two properties of the Trainer takes several microseconds on cold caches.
    """
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        steps = loop.automatic_optimization.optim_progress.optimizer.step.total
    else:
        steps = loop.manual_optimization.optim_step_progress.total
    return steps, trainer.fit_loop.epoch_progress.current


def list_loop_counters(trainer: Any) -> list[Any]:
    """Every count of epochs, batches and steps in a fit. Each has ``state_dict`` and ``load_state_dict``."""
    loop = trainer.fit_loop.epoch_loop
    return [
        *(trainer.fit_loop.epoch_progress, loop.batch_progress, loop.scheduler_progress, loop.val_loop.batch_progress),
        *(loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress),
    ]


def clear_restart_flags(trainer: Any) -> None:
    """A loop that has loaded a checkpoint repeats or skips what it takes to have come just before the save."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        for flag in RESTART_FLAGS:
            setattr(loop, flag.name, False)


def set_sampler_epoch(trainer: Any, loader: Any) -> None:
    epoch = trainer.fit_loop.epoch_progress.current.processed
    SET_SAMPLER_EPOCH.of(find_owner(trainer, SET_SAMPLER_EPOCH))(loader, epoch)


def names(*attributes: Attribute) -> list[str]:
    return [attribute.name for attribute in attributes]


def find_namespace(trainer: Any) -> str:
    return next(name for name in NAMESPACES if any(kind.__module__.startswith(name) for kind in type(trainer).__mro__))


def find_owner(trainer: Any, attribute: Attribute) -> Any:
    """The module or class that owns one of Lightning's attributes, in the namespace of this Trainer."""
    return resolve_owner(find_namespace(trainer), attribute)


@functools.cache
def resolve_owner(namespace: str, attribute: Attribute) -> Any:
    return pkgutil.resolve_name(attribute.owner.replace("lightning.pytorch", namespace))


def find_batch_counter(trainer: Any) -> Any:
    """The object with ``is_last_batch``, and with ``ready`` and ``completed`` in ``current`` and in ``total``."""
    return trainer.fit_loop.epoch_loop.batch_progress
