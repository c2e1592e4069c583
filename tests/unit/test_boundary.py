"""No error of the guard's own reaches the program, and none is lost without a line in the debug log."""

import ast
import functools
import signal
import types

import pytest
from harness import ROOT

from lit_gpuguard import BuildError
from lit_gpuguard.frameworks.trainer.progress import Progress
from lit_gpuguard.rank.inspector import Inspector
from lit_gpuguard.rank.session import Session
from lit_gpuguard.system import boundary, log
from lit_gpuguard.system.patching import wrap

pytestmark = pytest.mark.oldest


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(boundary, "_has_warned", False)


def patched(wrapper, outcome):
    """A library's function with the wrapper around it, and the list of its calls."""
    calls = []

    def function(*args, **kwargs):
        calls.append((args, kwargs))
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    library = type("Library", (), {"function": function})
    wrap(library, "function", lambda *args, **kwargs: wrapper(*args, **kwargs))
    return library.function, calls


def fails_before(original, *args, **kwargs):
    return 1 / 0


def fails_after(original, *args, **kwargs):
    try:
        return original(*args, **kwargs)
    finally:
        raise ZeroDivisionError


def has_an_old_signature(original, only):
    return original(only)


@pytest.mark.parametrize("wrapper", [fails_before, fails_after, has_an_old_signature])
def test_a_broken_patch_warns_once_and_leaves_the_call_as_it_was(wrapper, capsys):
    function, calls = patched(wrapper, "result")
    assert [function(1, new=2), function(1, new=2)] == ["result"] * 2 and calls == [((1,), {"new": 2})] * 2
    function, calls = patched(wrapper, own := KeyError("the program's"))
    with pytest.raises(KeyError) as raised:
        function(1, new=2)
    assert raised.value is own and len(calls) == 1
    assert capsys.readouterr().err.count("Training goes on, unguarded") == 1


@pytest.mark.parametrize("error", [BuildError("on purpose"), KeyboardInterrupt(), SystemExit(1)])
def test_what_is_meant_for_the_program_passes(error, capsys):
    @boundary.contained
    def hook():
        raise error

    with pytest.raises(type(error)):
        hook()
    assert not capsys.readouterr().err


def on_signal(number, frame):
    raise TimeoutError


class Handlers:
    def __call__(self, *arguments):
        raise TimeoutError


@pytest.mark.parametrize("handler", [on_signal, functools.partial(on_signal), Handlers()], ids=range(3))
def test_what_the_programs_signal_handler_raises_inside_the_guard_passes(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            boundary.contained(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_error_while_the_guard_reads_its_own_stack_is_the_guards(monkeypatch, capsys):
    inspector = Inspector()
    monkeypatch.setattr(inspector._recorder, "history", lambda *_: {}["recorder"])
    assert boundary.contained(inspector.history)(0, full=False) is None
    assert "KeyError('recorder')" in capsys.readouterr().err


def test_steps_are_counted_where_lightning_has_moved_its_counters(capsys):
    steps, progress = [], Progress()
    trainer = types.SimpleNamespace(global_step=7, current_epoch=0, is_global_zero=False, datamodule=None)
    trainer.train_dataloader = None
    heartbeat = types.SimpleNamespace(record_step=lambda step, stage: steps.append(step))
    progress.attach(trainer, heartbeat, Session())
    progress.train_start()
    progress.train_batch(0)
    assert steps == [7] and not capsys.readouterr().err


@pytest.mark.parametrize(("level", "lines"), [("debug", 1), ("", 0)])
def test_an_ignored_error_gets_one_debug_line(capsys, monkeypatch, level, lines):
    monkeypatch.setenv("GPUGUARD_LOG_LEVEL", level)
    log.configure()
    for _ in range(2):
        with log.ignoring(KeyError):
            raise KeyError("polled")
    printed = capsys.readouterr().err
    monkeypatch.undo()
    with capsys.disabled():
        log.configure()
    assert printed.count("gpuguard DEBUG") == printed.count("KeyError: 'polled'") == lines


def test_no_handler_in_the_package_drops_its_error():
    dropped = []
    for file in (ROOT / "lit_gpuguard").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) != "KeyboardInterrupt":
                inside = [part for statement in node.body for part in ast.walk(statement)]
                is_used = any(isinstance(part, ast.Raise) or getattr(part, "id", "") == node.name for part in inside)
                dropped += [] if is_used else [f"{file.name}:{node.lineno}"]
            elif isinstance(node, ast.Attribute) and node.attr == "suppress":
                dropped.append(f"{file.name}:{node.lineno}")
    assert not dropped
