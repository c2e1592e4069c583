"""Whatever an ordinary program keeps without the guard, it keeps with it: files, printed lines, success or failure.

Each program runs twice, and the run with GPUGUARD_DISABLE=1 is the oracle. The guard may add files, but not lose any.
"""

import ast
import gzip
import re
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch

import pytest
from harness import GPUGUARD, PROGRAMS, Lab, free_port

MAIN = PROGRAMS / "differential" / "main.py"


@dataclass
class Program:
    kind: str
    name: str
    leaves: list
    launch: str = "script"


@dataclass
class Outcome:
    statuses: list
    output: str
    files: dict
    had_sentinel: bool

    @property
    def lines(self):
        return Counter(re.findall(r"kept: .*", self.output))


def programs_in(kind):
    """Read from the source, since importing them would load Lightning wherever tests are collected."""
    for node in ast.parse(MAIN.with_name(f"{kind}.py").read_text()).body:
        for call in getattr(node, "decorator_list", ()):
            options = {keyword.arg: keyword.value.value for keyword in call.keywords}
            yield Program(kind, node.name, [pattern.value for pattern in call.args], **options)


def flatten(value, folder, path=()):
    """Each leaf of a checkpoint by its path, so that a failure names the entry that differs."""
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(item, folder, (*path, str(key).replace(str(folder), "")))
    elif hasattr(value, "numpy"):
        yield path, (value.dtype, value.shape, value.numpy().tobytes())
    else:
        yield path, repr(value).replace(str(folder), "")


def load(file, folder):
    """The file's parts by name: its bytes, or its content where the format holds times, paths or random ids."""
    if file.suffix in (".pt", ".ckpt"):
        import torch

        return dict(flatten(torch.load(file, weights_only=False), folder))
    if file.name.startswith("events."):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(file)).Reload()
        return {(tag, event.step): event.value for tag in events.Tags()["scalars"] for event in events.Scalars(tag)}
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return {"bytes": content} if content else {}


def files_in(folder):
    """By name. Hidden ones are the harness's. TensorBoard's names hold a time and a pid, so a folder's count as one."""
    files = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder)
        if file.is_file() and not name.parts[0].startswith("."):
            files.setdefault(re.sub(r"events\.out\..*", "events", str(name)), []).append(file)
    return files


def parts_of(files, folder):
    return {key: value for file in files for key, value in load(file, folder).items()}


def run(lab, program, is_guarded):
    scratch = lab.folder / ".tmp"
    scratch.mkdir()
    env = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch), "PYTHONUNBUFFERED": None}
    env |= {"GPUGUARD_DISABLE": None if is_guarded else "1", "MASTER_PORT": str(free_port())}
    launcher = [*GPUGUARD, "run", "--", sys.executable] if program.launch == "run" and is_guarded else []
    ranks = [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}] if program.launch == "tasks" else [{}]
    jobs = [lab.start(*launcher, MAIN, program.name, env=env | rank) for rank in ranks]
    statuses = [job.wait().status for job in jobs]
    lab.assert_nothing_left()  # which waits for peers and copy programs that are still writing
    output = "\n".join(job.output for job in jobs)
    return Outcome(statuses, output, files_in(lab.folder), (lab.folder / ".had-sentinel").exists())


@pytest.fixture
def labs(tmp_path_factory, get_zygote):
    """Their paths are short, since loader workers make a Unix socket in there."""
    labs = [Lab(tmp_path_factory.mktemp(name).resolve(), get_zygote) for name in ("stock", "guarded")]
    yield labs
    for lab in labs:
        lab.close()


def assert_it_is_an_oracle(program, stock, folder):
    """No program may pass by breaking early, or by leaving nothing."""
    assert not stock.had_sentinel, stock.output
    if program.kind == "healthy":
        assert not any(stock.statuses), stock.output
    elif program.kind == "raising":
        assert all(stock.statuses) and "planted an exception" in stock.output, stock.output
    else:
        assert "planted SIG" in stock.output, stock.output
    assert program.leaves
    for pattern in program.leaves:
        found = [files for name, files in stock.files.items() if fnmatch(name, pattern)]
        assert found and all(parts_of(files, folder) for files in found), f"stock left no {pattern}\n{stock.output}"


@pytest.mark.parametrize(
    "program",
    [program for kind in ("healthy", "raising", "signalled") for program in programs_in(kind)],
    ids=lambda program: f"{program.kind}-{program.name}",
)
def test_the_guard_loses_nothing_that_stock_keeps(labs, program):
    stock_lab, guarded_lab = labs
    stock = run(stock_lab, program, is_guarded=False)
    assert_it_is_an_oracle(program, stock, stock_lab.folder)

    guarded = run(guarded_lab, program, is_guarded=True)
    assert not stock.files.keys() - guarded.files.keys(), guarded.output
    for name, files in stock.files.items():
        expected, found = parts_of(files, stock_lab.folder), parts_of(guarded.files[name], guarded_lab.folder)
        assert found == expected, f"{name} differs\n{guarded.output}"
    assert not stock.lines - guarded.lines, guarded.output
    assert [bool(status) for status in guarded.statuses] == [bool(status) for status in stock.statuses], guarded.output
    assert guarded.had_sentinel, guarded.output
