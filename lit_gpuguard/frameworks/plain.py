"""What ``gpuguard run`` switches on in each Python process of its command, once that process imports torch."""

from __future__ import annotations

import inspect
import os
import socket
import sys
import threading
from types import ModuleType
from typing import Any, Callable
from urllib.parse import parse_qs, urlparse

from lit_gpuguard import upstream
from lit_gpuguard.api.namespaces import HangWatchdog, SafeDDP
from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.errors import PresetError
from lit_gpuguard.frameworks import own_checkpoints
from lit_gpuguard.frameworks.jobs import greet
from lit_gpuguard.frameworks.own_loop import CheckedOwnLoop
from lit_gpuguard.gpu import auto, presets
from lit_gpuguard.jit import guard
from lit_gpuguard.launchers import torchrun
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.rank import collectives, frames, jobs, subprocesses
from lit_gpuguard.rank.session import session
from lit_gpuguard.recovery import launch_time
from lit_gpuguard.settings import Settings, is_disabled
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import after_import, wrap
from lit_gpuguard.system.terminal import say_once

_last_choice: object = None


def start() -> None:
    if is_disabled():
        return
    guard.install()
    subprocesses.follow_children()
    session.install_hooks()
    own_checkpoints.follow()
    after_import(upstream.C10D, _patch_c10d)
    after_import("torch.cuda", lambda cuda: wrap(cuda, "set_device", _set_device, is_hot=True))
    for module in ("hydra.core.utils", "threestudio.utils.config"):
        after_import(module, launch_time.pin)
    for namespace in upstream.NAMESPACES:
        after_import(f"{namespace}.trainer.trainer", lambda module: wrap(module.Trainer, "__init__", _add_watchdog))


def _patch_c10d(c10d: ModuleType) -> None:
    wrap(c10d, "init_process_group", _init_process_group)


def _set_device(set_device: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Tell the sentinel of the GPU, since scripts often choose it after they have made the group.

    Inductor calls it in each compiled graph, with the device that is current already.
    """
    global _last_choice
    set_device(*args, **kwargs)
    choice = (args, kwargs, threading.get_ident())
    if choice != _last_choice:
        _last_choice = choice
        session.note_device()


def _add_watchdog(init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    init(trainer, *args, **kwargs)
    if problem := upstream.describe_old_lightning(sys.modules[upstream.find_namespace(trainer)]):
        say_once(f"{problem} to follow a Trainer. It watches only the process group, if the job has one.")
    elif not isinstance(trainer.strategy, SafeDDP) and not any(isinstance(c, HangWatchdog) for c in trainer.callbacks):
        trainer.callbacks.insert(0, HangWatchdog())


def _init_process_group(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Begin a guarded call. Without a Trainer, the life of the process group takes the place of a Trainer call."""
    if session.training.makes_group:
        return init(*args, **kwargs)  # SafeDDP is in charge
    collectives.turn_recorder_on()
    torchrun.separate_attempts()
    presets.avoid_known_failures()
    spec = None
    with log.ignoring(TypeError, KeyError, ValueError):
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        spec, rank = _begin(given)
    if spec is None:
        return init(*args, **kwargs)  # which explains what is wrong
    try:
        _store = _apply_auto_preset(given, spec, rank)  # kept until the group exists and shares its server
        result = init(*args, **kwargs)
    except BaseException as error:
        session.end_call(error)  # the program may go on alone
        raise
    session.note_joined()
    return result


def _apply_auto_preset(given: dict[str, Any], spec: JobSpec, rank: int) -> Any:
    """Carry out ``--nccl auto``, and return the store in which the ranks agreed. With none, each decides alone."""
    if spec.settings.nccl != "auto" or not presets.is_pending("auto") or given.get("backend") == "gloo":
        return None
    from lit_gpuguard.frameworks.rendezvous import agree_on_presets, open_store, store_errors_as

    with store_errors_as(PresetError):
        store = given.get("store") or (spec.store and open_store(*spec.store[:2], rank, spec.world_size, None))
        if store:
            chosen = agree_on_presets(store, socket.gethostname(), spec.world_size, auto.visible_gpus())
        else:
            chosen = auto.choose_for_visible_gpus()
    presets.apply("auto", chosen, quiet=rank != 0)
    return store


def _begin(given: dict[str, Any]) -> tuple[JobSpec, int]:
    url = urlparse(given.get("init_method") or "env://")

    def number(name: str) -> int:
        """Read the rank or the world size as torch does: from the argument, else the address, else the environment."""
        if given.get(name, -1) != -1:
            return given[name]
        return int(parse_qs(url.query).get(name, [""])[0] or os.environ[name.upper()])

    rank, world_size = number("rank"), number("world_size")
    own_store, address = given.get("store"), None
    if own_store is not None:
        address = (own_store.host, own_store.port) if hasattr(own_store, "port") else None
    elif url.scheme == "env":
        address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    elif url.hostname and url.port:
        address = (url.hostname, url.port)
    settings = Settings.resolve().reporting_under(os.curdir)
    spec = jobs.make_spec(settings, world_size, _local_ranks(rank), address)
    default_backend = "nccl" if sys.modules["torch.distributed"].is_nccl_available() else "gloo"
    spec = jobs.with_group(spec, str(given.get("backend") or default_backend), given.get("timeout"))
    session.begin_call(jobs.shared_job(spec, url.path), spec, rank, joined=False, training=CheckedOwnLoop(spec, rank))
    subprocesses.watch_this_child()
    if not stacks.inside_trainer(frames.stack_of(sys._getframe())):  # its watchdog knows the Trainer's own folder
        greet(rank, spec)
    return spec, rank


def _local_ranks(rank: int) -> range | None:
    """The ranks of this node, where the launcher tells."""
    if "LOCAL_WORLD_SIZE" not in os.environ or "LOCAL_RANK" not in os.environ:
        return None
    size, local_rank = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if local_rank == 0 and visible and "," not in visible:
        local_rank = rank % size  # torchrun's --virtual-local-rank gives each rank one GPU and LOCAL_RANK=0
    return range(rank - local_rank, rank - local_rank + size)
