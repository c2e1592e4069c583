"""What the guard costs a healthy run: per step, at start-up, and in memory."""

import json
import math
import statistics
import sys
import time
from typing import Any

import psutil
from common import HERE, harness, new_lab, spread


def run_ranks(ranks: int, script: str, *arguments: object) -> dict[str, Any]:
    with new_lab() as lab:
        job = lab.start(*harness.torchrun(ranks), HERE / script, *arguments)
        while job.status is None:
            time.sleep(1)  # a faster poll would compete with the ranks
        assert job.status == 0, job.output
        return json.loads(job.output.splitlines()[-1])


def step_ratio(pairs: list[tuple[float, float]]) -> str:
    """Of the total times, so that rare costs count too. The interval is that of the mean difference within a pair."""
    stock_s = statistics.mean(stock for stock, _ in pairs)
    ratios = [1 + (guarded - stock) / stock_s for stock, guarded in pairs]
    ratio, margin = statistics.mean(ratios), 1.96 * statistics.stdev(ratios) / math.sqrt(len(pairs))
    interval = f"95% interval {ratio - margin:.4f} to {ratio + margin:.4f}, {len(pairs)} pairs"
    return f"{ratio:.4f} of stock's {1e3 * stock_s:.2f} ms ({interval})"


def paired_fits() -> None:
    found = run_ranks(2, "paired_fits.py")
    for pace, microseconds in found["step_us"].items():
        print(f"Cost per step, {pace}: {microseconds:.1f} µs")
    print(f"EvenSteps, per step: {spread([1e3 * (even - plain) for plain, even in found['even_steps_s']], 'ms', 2)}")
    print(f"Step time in paired fits: {step_ratio(found['step_s'])}")
    print(f"Start of a fit, over stock's: {spread([guarded - stock for stock, guarded in found['start_s']], 's', 3)}")


def paired_blocks() -> None:
    cases = [("Tiny", 1, 1500, 30), ("Tiny", 1, 3000, 0), ("Tiny", 2, 1500, 0), ("Sdf", 2, 600, 0)]
    for model, ranks, pairs, planted_us in cases:
        found = run_ranks(ranks, "paired_blocks.py", model, pairs, planted_us)
        case = f"{model}, {ranks} on as many cores, {planted_us} µs planted"
        print(f"Step time in paired blocks, {case}: {step_ratio(found['step_s'])}", flush=True)


def first_import() -> None:
    """What a process pays once, and paired fits in one job cannot show."""
    code = (
        "import lightning.pytorch, time; began = time.perf_counter(); import lit_gpuguard; lit_gpuguard.SafeDDP();"
        "import lit_gpuguard.frameworks.launch, lit_gpuguard.frameworks.rendezvous; print(time.perf_counter() - began)"
    )
    with new_lab() as lab:
        seconds = [float(lab.run(sys.executable, "-c", code).output.split()[-1]) for _ in range(3)]
    print(f"Importing and creating SafeDDP: {spread(seconds, 's', 3)}")


def footprint() -> None:
    """Short epochs with validation and fresh loader workers, which is what could leak."""
    steps = (400, 4000)
    planted = [*(["mark_progress", "step", 0, step] for step in steps), ["block", "step", 0, steps[-1]]]
    for guard in (None, "SafeDDP"):
        with new_lab() as lab:
            job = lab.train(guard=guard, ranks=2, workers=1, faults=planted, trainer={"max_epochs": 1000})
            readings = []
            for times, step in enumerate(steps, 1):
                while job.output.count("planted mark_progress") < times:
                    assert job.status is None, job.output
                    time.sleep(0.05)
                rank = psutil.Process(int(job.output.split("planted mark_progress in ")[1].split()[0]))
                sizes = [f"rank {size_of(rank)}", *(f"sentinel {size_of(process)}" for process in lab.sentinels())]
                readings.append((time.monotonic(), sum(map(cpu_s, lab.sentinels()))))
                print(f"{guard or 'Stock'}, step {step}: {', '.join(sizes)}", flush=True)
    (began, used_before), (ended, used) = readings
    print(f"Sentinel, with 2 new workers every 8 steps: {100 * (used - used_before) / (ended - began):.2f}% of a core")


def size_of(process: psutil.Process) -> str:
    return f"{process.memory_info().rss / 1e6:.1f} MB and {process.num_fds()} files"


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def sentinel_cpu() -> None:
    with new_lab() as lab:
        job = lab.train(ranks=2, faults=[["mark_progress", "step", 0, 100]], trainer={"max_epochs": 10**6})
        job.wait_for_output("planted")
        (sentinel,) = lab.sentinels()
        before = cpu_s(sentinel)
        time.sleep(30)
        print(f"Sentinel over 30 s of training: {(cpu_s(sentinel) - before) / 0.3:.2f}% of a core")


if __name__ == "__main__":
    for measure in (paired_fits, paired_blocks, first_import, sentinel_cpu, footprint):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            measure()
