"""Lightning's own DDP, callback, logger and signal tests on the CPU, once stock and once with every Trainer guarded.

The first argument is the path of a checkout of Lightning, near the installed version. Only its tests and its pytest
settings are used. Further arguments name the groups to run, or files or tests under ``tests/tests_pytorch``.

Needs ``pytest-timeout``, ``pytest-rerunfailures`` and ``cloudpickle``. Lightning skips more tests without ``rich``,
``pandas``, ``scikit-learn`` and ``tensorboardX``.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

TIMEOUT_S = 120
GROUPS = {
    "ddp": ["strategies/test_ddp*.py"],
    "launchers": ["strategies/launchers"],
    "signals": ["trainer/connectors/test_signal_connector.py"],
    "logging": ["trainer/logging_/test_distributed_logging.py"],
    "loggers": ["loggers"],
    "callbacks": ["callbacks"],
}
IS_INSIDE = sys.argv[1:2] == ["inside"]
"""This file is also the main module of pytest's process, so each rank that a test starts imports it again."""


@functools.cache
def guarded_class(stock: type) -> type:
    """``SafeDDP`` for ``DDPStrategy``, and for a test's subclass of that, one with ``SafeDDP`` beneath it."""
    from lightning.pytorch.strategies import DDPStrategy

    from lit_gpuguard.lightning import SafeDDP

    if stock is DDPStrategy:
        return SafeDDP
    if issubclass(stock, SafeDDP) or stock.__module__.startswith("lightning."):  # DeepSpeed and XLA derive from it too
        return stock
    return type(stock.__name__, (stock, SafeDDP), {"__reduce__": lambda self: (new_strategy, (stock,), vars(self))})


def new_strategy(stock: type) -> Any:
    return object.__new__(guarded_class(stock))


def replace_ddp() -> None:
    """Make each ``DDPStrategy`` a ``SafeDDP`` with the same options, whether it is asked for by name or by class."""
    from lightning.pytorch.strategies import DDPStrategy

    @functools.wraps(DDPStrategy.__init__)  # SafeDDP reads the valid options from the signature
    def new(stock: type, *args: Any, **kwargs: Any) -> Any:
        return new_strategy(stock)

    DDPStrategy.__new__ = staticmethod(new)


def add_watchdogs() -> None:
    """Give each other Trainer a ``HangWatchdog``. It stays out of ``trainer.callbacks``, which many tests compare."""
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer import call

    from lit_gpuguard.frameworks.trainer import patches
    from lit_gpuguard.lightning import HangWatchdog, SafeDDP

    init, call_hooks = Trainer.__init__, call._call_callback_hooks

    @functools.wraps(init)
    def init_trainer(trainer: Any, *args: Any, **kwargs: Any) -> None:
        init(trainer, *args, **kwargs)
        if not isinstance(trainer.strategy, SafeDDP):
            trainer.watchdog = HangWatchdog()

    def start_watchdogs(trainer: Any) -> None:
        if "watchdog" in vars(trainer):
            trainer.watchdog._start_watch(trainer)

    def call_callback_hooks(trainer: Any, hook: str, *args: Any, **kwargs: Any) -> None:
        call_hooks(trainer, hook, *args, **kwargs)
        if not kwargs.pop("monitoring_callbacks", None) and "watchdog" in vars(trainer):
            getattr(trainer.watchdog, hook)(trainer, trainer.lightning_module, *args, **kwargs)

    Trainer.__init__ = init_trainer
    patches._start_watchdogs, call._call_callback_hooks = start_watchdogs, call_callback_hooks


class Recorder:
    """A pytest plugin that appends each outcome and each Trainer call to a file, which outlasts a crash."""

    def __init__(self, path: str) -> None:
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, **record: Any) -> None:
        os.write(self.file, f"{json.dumps(record)}\n".encode())

    def count_calls(self) -> None:
        """A call counts where its first rank reaches the loop. It is watched if a sentinel follows it by then."""
        from lightning.pytorch import Trainer

        run_stage = Trainer._run_stage

        def counted(trainer: Any) -> Any:
            if trainer.global_rank == 0:
                self.write(call=find_watcher(trainer), test=os.environ.get("PYTEST_CURRENT_TEST"))
            return run_stage(trainer)

        Trainer._run_stage = counted

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self.write(test=item.nodeid, outcome="not run", text="")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.write(test=report.nodeid, outcome="not collected", text=report.longreprtext)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            outcome = f"failed in {report.when}" if report.failed and report.when != "call" else report.outcome
            self.write(test=report.nodeid, outcome=outcome, text=report.longreprtext, when=report.when)


def find_watcher(trainer: Any) -> str:
    module = sys.modules.get("lit_gpuguard.rank.session")
    if module is None or module.session.stage is not module.Stage.IN_CALL:
        return "unwatched"
    return "HangWatchdog" if "watchdog" in vars(trainer) else "SafeDDP"


class Run:
    """The results of one group, either stock or guarded."""

    def __init__(self, checkout: Path, mode: str) -> None:
        self.checkout, self.mode = checkout, mode
        self.outcomes: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.calls: Counter[str] = Counter()

    def add(self, *arguments: str, standalone: bool = False) -> None:
        """Run one pytest process, in a folder of its own."""
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PL_RUN_STANDALONE_TESTS": str(int(standalone)),
        }
        options = [f"--config-file={self.checkout / 'pyproject.toml'}", "--override-ini=addopts=", "--tb=short"]
        options += [f"--timeout={TIMEOUT_S}", "-p", "no:cacheprovider"]
        with tempfile.TemporaryDirectory(prefix="gpuguard-benchmark-") as folder:
            records, output = Path(folder, "records"), Path(folder, "output")
            command = [sys.executable, str(Path(__file__).resolve()), "inside", self.mode, str(records)]
            with output.open("w") as file:
                status = subprocess.call(
                    [*command, *options, *arguments],
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                )
            if status not in (0, 1, 5):  # all passed, some failed, none selected
                print(f"{self.mode}: pytest ended with status {status}\n{output.read_text()[-3000:]}", file=sys.stderr)
            for line in records.read_text().splitlines() if records.exists() else []:
                self.note(json.loads(line))

    def note(self, record: dict[str, Any]) -> None:
        if "call" in record:
            self.calls[record["call"]] += 1
            return
        test, outcome, text = record["test"], record["outcome"], record["text"]
        if record.get("when") == "teardown":  # Lightning's fixtures look for leaked threads, variables and files
            outcome, text = f"{self.outcomes[test]}, {outcome}", f"{self.texts[test]}\n{text}"
        self.outcomes[test], self.texts[test] = outcome, text


def compare(checkout: Path, group: str) -> int:
    """Print a group's counts, and the tests whose outcomes differ. Return how many those are."""
    tests = checkout / "tests" / "tests_pytorch"
    paths = [str(path) for pattern in GROUPS.get(group, []) for path in sorted(tests.glob(pattern))]
    paths = paths or [str(tests / group)]
    stock, guarded = Run(checkout, "stock"), Run(checkout, "guarded")
    for run in (stock, guarded):
        run.add(*paths)
        # Lightning skips a test whose ranks run the command again, unless it has the process to itself.
        for test in [test for test, text in run.texts.items() if "Requires: [Standalone execution]" in text]:
            run.add(str(checkout / test), standalone=True)
        print(f"{group}, {run.mode}: {dict(Counter(run.outcomes.values()))}; Trainer calls: {dict(run.calls)}")
    if not stock.outcomes:
        sys.exit(f"No test of {group} was collected. Check out the tag of the installed version.")
    differing = 0
    for test in sorted(stock.outcomes | guarded.outcomes):
        before, after = (run.outcomes.get(test, "not collected") for run in (stock, guarded))
        if before != after:
            differing += 1
            print(f"  {test}: stock {before}; guarded {after}")
        if before != after or before not in ("passed", "skipped"):
            text = guarded.texts.get(test) or stock.texts.get(test, "")
            print(f"{test}: stock {before}; guarded {after}\n{text[-3000:]}", file=sys.stderr)
    sys.stdout.flush()
    return differing


def main() -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1], "tests", "tests_pytorch").is_dir():
        sys.exit(__doc__)
    checkout = Path(sys.argv[1]).resolve()
    print(f"{sum(compare(checkout, group) for group in sys.argv[2:] or GROUPS)} outcomes differ")


if IS_INSIDE:
    recorder = Recorder(sys.argv[3])
    recorder.count_calls()
    if sys.argv[2] == "guarded":
        replace_ddp()
        add_watchdogs()

if __name__ == "__main__":
    if IS_INSIDE:
        import pytest

        sys.exit(pytest.main(sys.argv[4:], plugins=[] if "LOCAL_RANK" in os.environ else [recorder]))
    main()
