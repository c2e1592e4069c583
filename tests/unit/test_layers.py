"""Imports point one way."""

import ast
import subprocess
import sys

import pytest
from harness import ROOT

PACKAGE = ROOT / "lit_gpuguard"
BASE = {"errors", "upstream", "system", "settings", "diagnosis"}
RUNTIME = {*BASE, "launchers", "link", "rank", "checks", "non_finite", "recovery"}
MAY_IMPORT = {
    "errors": set(),
    "upstream": set(),
    "system": {"errors"},
    "settings": {"errors", "system"},
    "diagnosis": {"upstream", "system"},
    "supervisor": {"diagnosis", "settings", "system"},
    "launchers": BASE,
    "report": {*BASE, "checks"},
    "gpu": BASE,
    "alerts": BASE,
    "postmortem": {*BASE, "report"},
    "link": {*BASE, "checks", "recovery"},
    "rank": RUNTIME - {"recovery"},
    "checks": {*BASE, "rank", "non_finite"},
    "non_finite": {*BASE, "rank", "checks"},
    "recovery": {*BASE, "launchers", "rank"},
    "replicas": {*BASE, "rank", "checks", "recovery"},
    "leftovers": {*BASE, "gpu", "link"},
    "jit": {*BASE, "rank"},
    "sentinel": {*RUNTIME, "supervisor", "report", "gpu", "alerts", "leftovers"} - {"rank"},
    "frameworks": {*RUNTIME, "api", "jit", "gpu", "leftovers", "pytorch_lightning"},
    "api": {*RUNTIME, "frameworks", "jit", "gpu", "replicas"},
}
PURE = {"__future__", "collections", "dataclasses", "enum", "functools", "itertools", "math", "re", "typing"}
PURE |= {"statistics"}


def nodes(layer):
    for file in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        yield from ast.walk(ast.parse(file.read_text()))


def imports(layer):
    for node in nodes(layer):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    found = list(imports(layer))
    assert {path[1] for path in found if path[0] == "lit_gpuguard"} <= {layer, *MAY_IMPORT[layer]}
    assert layer in ("api", "frameworks") or not any("lightning" in path[0] for path in found)


@pytest.mark.parametrize("module", ["frameworks.plain", "rank.early", "sentinel.main", "cli"])
def test_what_runs_before_torch_or_beside_it_does_not_import_it(module):
    subprocess.run(
        [sys.executable, "-c", f"import sys, lit_gpuguard.{module}; assert 'torch' not in sys.modules"], check=True
    )


def test_every_folder_is_a_layer_or_an_entry_point():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} - set(MAY_IMPORT) == {"cli"}


def test_recovery_knows_no_framework():
    assert not [file.name for file in PACKAGE.glob("recovery/*.py") if "trainer" in file.read_text().lower()]


def test_only_one_file_patches_the_trainers_loops():
    patchers = {file.name for file in PACKAGE.glob("frameworks/trainer/**/*.py") if "wrap(" in file.read_text()}
    assert patchers == {"patches.py", "guard.py", "curves.py"}  # the last two patch signals and loggers


JUDGEMENTS = ["checks/comparison", "checks/mixed_metrics", "checks/replicas", "checks/slow_rank", "recovery/retry"]
JUDGEMENTS += ["checks/growth", "checks/memory_faults", "checks/spoilt_run", "checks/wasted_data"]


@pytest.mark.parametrize("layer", ["diagnosis", "supervisor", *JUDGEMENTS])
def test_the_judgements_do_no_io_and_read_no_clock(layer):
    assert {path[0] for path in imports(layer)} <= {"lit_gpuguard", *PURE}
    assert {path[2] for path in imports(layer) if path[:2] == ["lit_gpuguard", "system"]} <= {"log"}
    assert not {node.id for node in nodes(layer) if isinstance(node, ast.Name)} & {"open", "print", "__import__"}
