"""Each name in ``upstream`` exists in the installed torch and Lightning, and no other module spells a private one."""

import ast
import functools
import importlib
import re
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from harness import ROOT, version_of

from lit_gpuguard import upstream

pytestmark = [pytest.mark.oldest, pytest.mark.nccl_in_ci, pytest.mark.gpu(count=0)]  # so it runs on each stack
NAMESPACES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def listed(kind):
    for name, value in vars(upstream).items():
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, kind):
                yield pytest.param(item, id=name)


def in_each_namespace(path):
    return {path, *(path.replace(one, other) for one, other in NAMESPACES.items())}


def resolve(path):
    if path == "torch.distributed.ProcessGroupGloo.options":
        return torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1).options
    parent, _, name = path.rpartition(".")
    try:
        return sys.modules.get(path) or importlib.import_module(path)
    except ImportError:
        return getattr(resolve(parent), name)


def is_set_on_instances(owner, name):
    files = [sys.modules[base.__module__].__file__ for base in getattr(owner, "__mro__", ()) if base is not object]
    return any(re.search(rf"self\.{name}\b[^=\n]*= |__setattr__\(.{name}.", Path(file).read_text()) for file in files)


@pytest.mark.parametrize("attribute", list(listed(upstream.Attribute)))
def test_an_attribute_exists(attribute):
    if version_of(attribute.owner) < attribute.since or (attribute.needs_cuda_build and not torch.version.cuda):
        pytest.skip("the guard does without it on this stack")
    for owner in map(resolve, in_each_namespace(attribute.owner)):
        instance = owner
        if attribute is upstream.ROOT_FOLDER:  # a helper of the Trainer sets it
            instance = owner(accelerator="cpu", logger=False)
        assert hasattr(instance, attribute.name) or is_set_on_instances(owner, attribute.name)


@functools.cache
def files_of(package):
    return list(Path(importlib.import_module(package).__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("function", list(listed(upstream.Function)))
def test_a_function_exists(function):
    if not function.since <= version_of(function.package) < function.before:
        pytest.skip("this version has no such function")
    for package in in_each_namespace(function.package):
        files = [file for file in files_of(package) if function.runs_in(str(file), function.name)]
        assert any(f"def {function.name}(" in file.read_text() for file in files)


@pytest.mark.parametrize("is_automatic", [True, False])
def test_the_counters_are_the_trainers_own(is_automatic):
    trainer, model = pl.Trainer(accelerator="cpu", logger=False), pl.LightningModule()
    model.automatic_optimization = is_automatic
    trainer.strategy.connect(model)
    steps, epochs = upstream.find_step_counters(trainer)
    steps.completed, epochs.completed = 7, 2
    assert (trainer.global_step, trainer.current_epoch) == (7, 2)
    batches = upstream.find_batch_counter(trainer)
    assert (batches.is_last_batch, batches.current.ready, batches.current.completed) == (False, 0, 0)


def test_no_other_module_reads_a_private_attribute_of_theirs():
    trees = {file: ast.parse(file.read_text()) for file in (ROOT / "lit_gpuguard").rglob("*.py")}
    attributes = [(file, n) for file, tree in trees.items() for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    known = {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        known.add(node.name if isinstance(node, ast.FunctionDef) else getattr(node, "id", ""))
    known |= {"_replace", "_asdict", "_fields", "_exit", "_getframe", "_current_frames", "_config"}  # Python's own
    known |= {"_GeneratorContextManager", "_run_exitfuncs"}
    foreign = [(file.name, n.attr) for file, n in attributes if re.match(r"_[^_]", n.attr) and n.attr not in known]
    assert not foreign
