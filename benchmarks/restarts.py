"""Random faults under ``gpuguard run --restarts``. Usage: cpu|cuda|threestudio [RUNS] [SEED], or latency

``cuda`` needs two GPUs, real or virtual. ``threestudio`` needs what its tests need.
With NVRX=/path/to/its/unpacked/wheel, ``latency`` includes the launcher of NVIDIA's resiliency extension.
"""

from __future__ import annotations

import functools
import json
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import HERE, harness, new_lab, resuming, spread
from verdicts import TIMEOUT_S, nvrx_launcher

KIND = sys.argv[1]
FAULTS = ["kill", "segfault", "block", "stop", "hold_gil", "kill_soon", "kill_in_next_copy", "kill_in_next_save"]
LAUNCHERS = ["popen", "fork", "popen", "torchrun"]
PROGRAMS = [{}, {"data": "workers"}, {"data": "stateful"}, {"data": "stream"}, {"variant": "hook collective"}]


def restarting(*options: str) -> list[str]:
    return [*harness.GPUGUARD, "run", "--restarts=2", *options, "--", sys.executable]


@functools.cache
def undisturbed(program: int) -> list[str]:
    with new_lab() as lab:
        return resuming.undisturbed(lab, device=KIND, saves_every=6, **PROGRAMS[program])


def soak_script(seed: int) -> str | None:
    """The script has no line of the guard's, and no code for resuming."""
    rng = random.Random(seed)
    fault, program = rng.choice(FAULTS), rng.randrange(len(PROGRAMS))
    rank = 0 if fault.startswith("kill_in") else rng.randrange(2)  # only rank 0 saves
    point, step = rng.choice(
        [(point, rng.randrange(1, 18)) for point in ("step", "batch_end")] * 3 + [("validation", 8)]
    )
    options = {"guard": None, "saves_every": 6, "faults": [[fault, point, rank, step]], **PROGRAMS[program]}
    launcher, command = LAUNCHERS[seed % len(LAUNCHERS)], restarting("--barrier-timeout=20")
    options["start"] = "fork" if launcher == "fork" else "popen"
    if launcher == "torchrun":
        command += harness.torchrun(2)[1:]
    with new_lab() as lab:
        job = resuming.start(lab, command, KIND, constants={}, **options).wait()
        lab.assert_nothing_left()
        is_right = job.status == 0 and len(lab.reports()) == 1 and lab.weights() == undisturbed(program)
        return None if is_right else f"{options}\n{job.output}"


def run_studio(lab: Any, fault: tuple[str, int, int] | None) -> tuple[Any, set[str]]:
    environment = {"RIG_WORK": str(lab.folder), "RIG_JIT": "0", "PYTHON": sys.executable, "RIG_TIMEOUT": "600"}
    environment |= {"RIG_CUSTOM": str(HERE / "studio_fault.py"), "STUDIO_FAULT": json.dumps(fault)}
    environment["PYTHONPATH"] = os.pathsep.join([lab.environment["PYTHONPATH"], str(harness.PROGRAMS)])
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    if fault:
        environment["RIG_LAUNCHER"] = " ".join(restarting("--barrier-timeout=90")[1:])
    job = lab.run(harness.RIG, "trainer.max_steps=12", "trainer.val_check_interval=5", env=environment)
    return job, {json.loads(file.read_text())["weights"] for file in lab.folder.glob("state/fit.rank*.json")}


@functools.cache
def undisturbed_studio() -> set[str]:
    with new_lab() as lab:
        job, weights = run_studio(lab, None)
        assert job.status == 0 and weights, job.output
        return weights


def soak_studio(seed: int) -> str | None:
    rng = random.Random(seed)
    fault = (rng.choice(["kill", "segfault", "block"]), rng.randrange(2), rng.randrange(2, 12))
    with new_lab() as lab:
        job, weights = run_studio(lab, fault)
        is_right = job.status == 0 and "resumed exactly" in job.output and weights == undisturbed_studio()
        return None if is_right else f"{fault}: {weights} for {undisturbed_studio()}\n{job.output}"


def soak(runs: int, first: int) -> None:
    def attempt(seed: int) -> bool:
        try:
            problem = (soak_studio if KIND == "threestudio" else soak_script)(seed)
        except AssertionError as error:
            problem = str(error)
        print(f"seed {seed}: {problem or 'fine'}", file=sys.stderr, flush=True)
        return problem is None

    if KIND == "threestudio":
        undisturbed_studio()
    with ThreadPoolExecutor(2 if KIND == "threestudio" else 4) as pool:
        print(f"{KIND}: {sum(pool.map(attempt, range(first, first + runs)))} of {runs} have the undisturbed weights")


def time_to_first_step(launcher: list[str], script: Any, fault: str, path: str) -> float:
    options = {"guard": None, "start": "popen", "faults": [[fault, "step", 1, 11]]}
    with new_lab() as lab:
        output = lab.run(*launcher, script, json.dumps(options), env={"PYTHONPATH": path}).output
    planted, first_steps = (re.findall(rf"{what} \w+ at ([\d.]+)", output) for what in ("planted", "first step is"))
    assert len(first_steps) == 2, output
    return float(first_steps[1]) - float(planted[0])


def latency() -> None:
    path = os.pathsep.join(map(str, [os.environ.get("NVRX", ""), harness.PROGRAMS, harness.ROOT]))
    launchers = {"gpuguard run": (lambda: restarting(f"--hang-timeout={TIMEOUT_S}"), resuming.RESUMABLE)}
    if "NVRX" in os.environ:
        launchers["nvidia-resiliency-ext"] = (lambda: nvrx_launcher(ranks=2, restarts=1), HERE / "nvrx_resumable.py")
    for name, (launcher, script) in launchers.items():
        for fault in ("kill", "block"):
            seconds = [time_to_first_step(launcher(), script, fault, path) for _ in range(3)]
            print(f"{name}, from {fault} to the first new step: {spread(seconds, 's')}", flush=True)


if __name__ == "__main__":
    if KIND == "latency":
        latency()
    else:
        soak(int((sys.argv[2:] or [100])[0]), int((sys.argv[3:] or [0])[0]))
