"""``SafeDDP``, written once for both of Lightning's namespaces."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Optional

from lit_gpuguard import upstream
from lit_gpuguard.api.functions import guard_jit
from lit_gpuguard.frameworks import wrong_class
from lit_gpuguard.frameworks.trainer.progress import Progress
from lit_gpuguard.settings import (
    NAMES,
    Duration,
    Folder,
    Settings,
    Urls,
    is_disabled,
    parse_group_timeout,
    reject_unknown_keys,
)
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.terminal import in_notebook

REGISTERED: dict[str, dict[str, Any]] = {
    "safe_ddp": {},
    "safe_ddp_find_unused_parameters_true": {"find_unused_parameters": True},
}
_DDPStrategy: Any = object
"""The real base class is named in each namespace's module."""


class GuardedDDP(_DDPStrategy):
    """What the strategies for a Trainer and for Fabric share: the settings, and the rendezvous."""

    def __init__(
        self,
        *,
        hang_timeout: Optional[Duration] = None,
        barrier_timeout: Optional[Duration] = None,
        startup_timeout: Optional[Duration] = None,
        action: Optional[str] = None,
        report_dir: Optional[Folder] = None,
        nccl: Optional[str] = None,
        rescue: Optional[bool] = None,
        notify: Optional[Urls] = None,
        on_incident: Optional[str] = None,
        checks: Optional[bool] = None,
        on_nan: Optional[str] = None,
        **ddp_options: Any,
    ) -> None:
        self._guard_settings = Settings.resolve(
            hang_timeout=hang_timeout,
            barrier_timeout=barrier_timeout,
            startup_timeout=startup_timeout,
            action=action,
            report_dir=report_dir,
            nccl=nccl,
            rescue=rescue,
            notify=notify,
            on_incident=on_incident,
            checks=checks,
            on_nan=on_nan,
        )
        reject_unknown_keys("SafeDDP", ddp_options, valid_options(type(self)))
        self._is_guarded = not is_disabled()
        self._progress = Progress()
        if in_notebook():
            ddp_options.setdefault("start_method", "fork")
        super().__init__(**ddp_options)
        setattr(self, upstream.STRATEGY_TIMEOUT.name, parse_group_timeout(upstream.STRATEGY_TIMEOUT.find(self)))
        if self._is_guarded:
            guard_jit()
            wrong_class.check_fabrics()

    def setup_environment(self) -> None:
        if not self._is_guarded:
            return super().setup_environment()
        from lit_gpuguard.frameworks.rendezvous import join

        join(self, super().setup_environment)

    def _wrap(self, make: Callable[[Any], Any], model: Any) -> Any:
        if not self._is_guarded:
            return make(model)
        from lit_gpuguard.rank import ddp as wrappers
        from lit_gpuguard.replicas import follower

        contained(wrappers.follow)()
        ddp = make(model)
        contained(follower.follow)(ddp)
        return ddp


class SafeDDPLogic(GuardedDDP):
    """A ``DDPStrategy`` whose runs end with a verdict instead of hanging.

    Each setting comes from its argument, else from ``GPUGUARD_<NAME>``, else from the default policy. A duration is
    seconds, a ``timedelta``, text such as ``"5min"``, or ``"off"``.

    Args:
        hang_timeout: end the run when no rank has made progress for this long.
        barrier_timeout: end the run when a rank has waited this long for the others.
        startup_timeout: end the run when the first rank has waited this long for the others to join.
        action: ``"end"``, or ``"warn"`` to write the verdict and end nothing.
        report_dir: where reports go. The default is ``gpuguard/`` in the Trainer's root folder.
        nccl: an NCCL preset, or ``"auto"`` to choose one by probing the job's GPUs.
        rescue: keep a copy of the training state in memory, and write it as a checkpoint however the job ends.
        notify: one or more Apprise URLs, which get a message about each incident.
        on_incident: a shell command, which gets ``report.json`` on its standard input.
        checks: ``False`` turns off the warnings of faults that hang nothing, such as a NaN or growing memory.
        on_nan: ``"warn"``, or ``"stop"`` to raise before a NaN reaches the weights, and name its line.
        ddp_options: any option of ``DDPStrategy`` or ``DistributedDataParallel``. ``timeout`` is any duration.

    Raises:
        SettingError: a value is bad, or an option is unknown.

    Example::

        Trainer(devices=4, strategy=SafeDDP(barrier_timeout="10min", find_unused_parameters=True))
    """

    is_for_trainer = True

    # The hooks are the strategy's own. One more callback would cost each step more than all of the guard does.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Looked up once: on cold caches, super() costs more than the rest of the guard's step.
        cls._inherited_batch_start = getattr(super(), "on_train_batch_start", None)
        inherited = getattr(super(), "post_backward", None)
        is_stock = getattr(inherited, "__qualname__", "") == "Strategy.post_backward"  # which does nothing
        cls._inherited_post_backward = None if is_stock else inherited

    def _configure_launcher(self) -> None:
        upstream.CONFIGURE_LAUNCHER.of(super())()
        if self._is_guarded:
            from lit_gpuguard.frameworks.launch import launch
            from lit_gpuguard.frameworks.trainer import patches

            patches.patch_entries()
            # The launcher keeps its class, which Lightning tests for.
            self.launcher.launch = functools.partial(launch, self)

    def _setup_model(self, model: Any) -> Any:
        return self._wrap(upstream.SETUP_MODEL.of(super()), model)

    def on_train_start(self) -> None:
        self._progress.train_start()
        super().on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._progress.train_batch(batch_idx)
        self._inherited_batch_start(batch, batch_idx)

    def post_backward(self, closure_loss: Any) -> None:
        self._progress.keep_loss(closure_loss)
        if self._inherited_post_backward is not None:
            self._inherited_post_backward(closure_loss)

    def on_validation_start(self) -> None:
        self._progress.evaluation_start("validation")
        super().on_validation_start()

    def on_test_start(self) -> None:
        self._progress.evaluation_start("test")
        super().on_test_start()

    def on_predict_start(self) -> None:
        self._progress.evaluation_start("predict")
        super().on_predict_start()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._progress.evaluation_batch()
        return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self._progress.evaluation_batch()
        return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        self._progress.evaluation_batch()
        return super().predict_step(*args, **kwargs)


def valid_options(strategy: type) -> set[str]:
    """``DDPStrategy`` passes unknown options on to DDP, which would reject them only after the rendezvous."""
    from torch.nn.parallel import DistributedDataParallel

    stock = next(base for base in strategy.__mro__ if base.__name__ == "DDPStrategy")
    names = {name for owner in (stock, DistributedDataParallel) for name in inspect.signature(owner).parameters}
    return names.union(NAMES) - {"kwargs", "module", "device_ids"}


def register(strategy: type, registry: Any) -> None:
    for name, options in REGISTERED.items():
        registry.register(name, strategy, description="DDP that ends a hang with a verdict", override=True, **options)
