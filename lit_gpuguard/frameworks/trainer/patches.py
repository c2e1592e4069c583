"""Every patch of the Trainer and its loops. Each finds the current ``TrainerCall``, and tells it what happens.

Most run outside the boundary. They lead to collectives, which fail with the job, and to a resume, which must not be
passed over in silence.
"""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.frameworks.trainer.call import TrainerCall, current
from lit_gpuguard.system.patching import after_import, wrap

Original = Callable[..., Any]


@functools.cache
def patch_entries() -> None:
    """Follow each call of a Trainer from its start, in either namespace, now or once that is imported."""
    for namespace in upstream.NAMESPACES:
        after_import(namespace, _patch_entries)


def _patch_entries(package: types.ModuleType) -> None:
    if upstream.describe_old_lightning(package):
        return
    _patch(package.__name__, upstream.FIT, _fit)
    _patch(package.__name__, upstream.RUN, _run)
    _patch(package.__name__, upstream.SETUP_HOOKS, _call_setup_hooks)


def patch_loops(trainer: Any) -> None:
    patch = functools.partial(_patch, upstream.find_namespace(trainer))
    patch_entries()
    patch(upstream.RUN_FIT_LOOP, _run_fit_loop)
    patch(upstream.START_EPOCH, _start_epoch)
    patch(upstream.RUN_BATCH, _run_batch)
    patch(upstream.END_TRAINING, _end_training)
    patch(upstream.EVALUATION_STEP, _evaluation_step)
    patch(upstream.SET_UP_TRAINING_DATA, _set_up_data)
    patch(upstream.SET_UP_EVALUATION_DATA, _set_up_data)
    patch(upstream.ITERATE, _iterate)
    patch(upstream.LOAD_CHECKPOINT, _load_checkpoint)
    # These only take notes, so an error in them stops at the boundary.
    for attribute, wrapper in ((upstream.RUN_STAGE, _run_stage), (upstream.SAVE_CHECKPOINT, _save_checkpoint)):
        wrap(upstream.find_owner(trainer, attribute), attribute.name, wrapper)


def patch_logged_values(trainer: Any) -> None:
    owner = upstream.LOGGED_VALUE.of(upstream.find_owner(trainer, upstream.LOGGED_VALUE))
    wrap(owner, "__init__", _make_logged_value)
    wrap(owner, "__setstate__", _make_logged_value)  # a resume brings back those of the current epoch


def patch_for_recovery(trainer: Any) -> None:
    """These run in every step, so only a fit that is copied or resumed gets them."""
    patch = functools.partial(_patch, upstream.find_namespace(trainer))
    patch(upstream.FETCH, _fetch)
    patch(upstream.STRATEGY_BACKWARD, _backward)
    patch(upstream.CHECKPOINT_EXISTS, _checkpoint_exists)


def patch_for_lockstep(trainer: Any) -> None:
    patch = functools.partial(_patch, upstream.find_namespace(trainer))
    patch_loops(trainer)
    patch(upstream.FETCH, _fetch)
    patch(upstream.PARSE_BATCHES, _parse_batches)
    for hooks in (upstream.START_TRAINING, upstream.END_EPOCH, upstream.RUN_EVALUATION):
        patch(hooks, _then_agree_on_stop)


def patch_for_replay(trainer: Any) -> None:
    strategy = next(kind for kind in type(trainer.strategy).__mro__ if "training_step" in vars(kind))
    wrap(strategy, "training_step", _training_step, is_hot=True)


def _patch(namespace: str, attribute: upstream.Attribute, wrapper: Original) -> None:
    wrap(upstream.resolve_owner(namespace, attribute), attribute.name, wrapper, is_hot=True)


def _find_recovery() -> Any:
    call = current.get()
    return call.recovery if call is not None and call.is_fit else None


# The Trainer's calls


def _fit(fit: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from lit_gpuguard.frameworks.trainer.recovery.identification import note_caller

    note_caller(trainer)
    return fit(trainer, *args, **kwargs)


def _run(run: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep a Trainer inside another's hook apart from that other."""
    outer = current.get()
    if outer is None or outer.trainer is trainer:
        if trainer.world_size == 1:  # it has no rendezvous, so its watch can begin before the data is prepared
            _start_watchdogs(trainer)
        return run(trainer, *args, **kwargs)
    TrainerCall.open(trainer)
    try:
        return run(trainer, *args, **kwargs)
    finally:
        current.set(outer)


def _call_setup_hooks(call_hooks: Original, trainer: Any) -> None:
    """A callback's own ``setup`` comes too late: after that of the data module, and after the loggers have begun."""
    _start_watchdogs(trainer)
    if recovery := _find_recovery():
        recovery.before_setup()
    call_hooks(trainer)


def _start_watchdogs(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if hasattr(type(callback), "_start_watch"):
            callback._start_watch(trainer)


def _run_stage(run: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if recovery := _find_recovery():
        recovery.before_stage()
    return run(trainer, *args, **kwargs)


# The training loop


def _run_fit_loop(run: Original, loop: Any) -> None:
    """The Tuner runs this loop too, from a hook before the fit's own stage. That is no training."""
    call = current.get()
    if call is None or call.recovery is None or not call.recovery.is_in_stage:
        return run(loop)
    call.recovery.run(lambda: run(loop))


def _start_epoch(start: Original, loop: Any) -> None:
    call = current.get()
    if call is None:
        return start(loop)
    if call.recovery is None or not call.recovery.enter_resumed_epoch():
        start(loop)
    if call.lockstep is not None:
        call.lockstep.agree_on_stop()


def _run_batch(advance: Original, loop: Any, /, *args: Any, **kwargs: Any) -> None:
    call = current.get()
    if call is None:
        return advance(loop, *args, **kwargs)
    try:
        if call.batches.completed < call.due and call.lockstep is None:
            return advance(loop, *args, **kwargs)
        _run_batch_with_tasks(call, lambda: advance(loop, *args, **kwargs))
    except StopIteration as stop:
        if call.progress is not None:
            call.progress.note_stop(stop)
        raise


def _run_batch_with_tasks(call: TrainerCall, advance: Callable[[], None]) -> None:
    if call.lockstep is not None:
        advance = functools.partial(call.lockstep.run_batch, advance)
    if call.batches.completed < call.due:
        return advance()
    try:
        call.before_batch(call.batches.completed)
        advance()
    finally:
        call.after_batch()
    if call.recovery is not None:
        call.recovery.after_tasks()


def _end_training(end: Original, loop: Any) -> None:
    call = current.get()
    if call is not None and call.has_started:
        if call.recovery is not None:
            call.recovery.before_closing_hooks()
        call.after_training()
    end(loop)


def _evaluation_step(step: Original, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except StopIteration as stop:
        call = current.get()
        if call is not None and call.progress is not None:
            call.progress.note_stop(stop)
        raise


def _backward(backward: Original, strategy: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = current.get()
    if call is not None and call.recovery is not None and call.recovery.step_notes.is_open:
        call.recovery.step_notes.note_loss(loss)
    return backward(strategy, loss, *args, **kwargs)


def _training_step(step: Original, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = current.get()
    if call is not None and call.replay is not None:
        call.replay.note_batch(args, kwargs)
    return step(strategy, *args, **kwargs)


def _then_agree_on_stop(method: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks outside the batches may ask to stop too, and Lightning looks at the flag before it next fetches."""
    result = method(*args, **kwargs)
    call = current.get()
    if call is not None and call.lockstep is not None:
        call.lockstep.agree_on_stop()
    return result


# Data


def _set_up_data(set_up: Original, loop: Any) -> None:
    recovery = _find_recovery()
    if recovery is None or recovery.position is None:
        return set_up(loop)
    with recovery.position.reloads.noting(loop):
        set_up(loop)


def _iterate(iterate: Original, fetcher: Any) -> Any:
    call = current.get()
    if call is not None and call.recovery is not None and _is_for_training(call, fetcher):
        call.recovery.before_iteration()
    return iterate(fetcher)


def _fetch(draw: Original, fetcher: Any) -> Any:
    call = current.get()
    if call is None or (call.recovery is not None and call.recovery.is_replaying):
        return draw(fetcher)
    batch = draw(fetcher) if call.lockstep is None else call.lockstep.fetch(fetcher, draw)
    if call.recovery is not None and call.recovery.step_notes.is_open and _is_for_training(call, fetcher):
        fetched = [batch, *fetcher.batches]
        if hasattr(fetcher, "combined_loader"):  # from Lightning 2.1, each comes with a count that training ignores
            fetched = [item[0] for item in fetched]
        call.recovery.step_notes.note_batch(fetched)
    return batch


def _is_for_training(call: TrainerCall, fetcher: Any) -> bool:
    return fetcher is upstream.LOOPS_FETCHER.of(call.trainer.fit_loop)


def _parse_batches(parse: Original, stage: Any, length: float, limit: float) -> float:
    call = current.get()
    if call is None or call.lockstep is None:
        return parse(stage, length, limit)
    if stage == "train":
        return call.lockstep.shorten(length, lambda shortest: parse(stage, shortest, limit))
    batches = parse(stage, length, limit)
    call.lockstep.check_evaluation_length(batches)
    return batches


# Checkpoints and logged values


def _load_checkpoint(load: Original, connector: Any, /, *args: Any, **kwargs: Any) -> None:
    recovery = _find_recovery()
    if recovery is None or recovery.has_loaded or not args:
        return load(connector, *args, **kwargs)
    recovery.load(types.MethodType(load, connector), *args, **kwargs)


def _save_checkpoint(save: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    recovery = _find_recovery()
    if recovery is None or not recovery.is_in_stage or recovery.trainer is not trainer:
        return save(trainer, *args, **kwargs)
    recovery.saves.save(save, *args, **kwargs)


def _checkpoint_exists(exists: Original, callback: Any, path: Any, trainer: Any) -> bool:
    """A file from the steps that are run again is replaced. Lightning would save beside it, under another name."""
    found = exists(callback, path, trainer)  # a collective
    recovery = _find_recovery()
    return found and not (recovery is not None and recovery.saves.is_superseded(path))


def _make_logged_value(init: Original, logged: Any, /, *args: Any, **kwargs: Any) -> None:
    init(logged, *args, **kwargs)
    call = current.get()
    if call is not None and call.logged is not None:
        call.logged.follow(logged)
