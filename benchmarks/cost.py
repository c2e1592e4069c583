"""What the guard costs a healthy run: per step, at start-up, and in memory."""

import itertools
import json
import statistics
import sys
import time

import psutil
from common import HERE, harness, new_lab, spread


def paired_fits() -> None:
    with new_lab() as lab:
        job = lab.start(*harness.torchrun(2), HERE / "paired_fits.py")
        harness.wait_for(lambda: job.status is not None, timeout_s=900)
        assert job.status == 0, job.output
        found = json.loads(job.output.splitlines()[-1])
    for name, (guarded_us, stock_us) in found["hook_us"].items():
        print(f"Cost per step, {name}: {guarded_us - stock_us:.1f} µs more than the stock hook's {stock_us:.1f} µs")
    ratios = [guarded / stock for stock, guarded in found["step_s"]]
    low, _, high = statistics.quantiles(ratios)
    print(f"Stock step: {1e3 * statistics.median(stock for stock, _ in found['step_s']):.2f} ms")
    quartiles = f"quartiles {low:.3f} and {high:.3f}, n={len(ratios)}"
    print(f"Step time over stock's: median {statistics.median(ratios):.3f} ({quartiles})")
    print(f"Start of a fit, over stock's: {spread([guarded - stock for stock, guarded in found['start_s']], 's', 3)}")


def first_import() -> None:
    """What a process pays once, and paired fits in one job cannot show."""
    code = (
        "import lightning.pytorch, time; began = time.perf_counter(); import lit_gpuguard; lit_gpuguard.SafeDDP();"
        "import lit_gpuguard.plugin.launching, lit_gpuguard.plugin.rendezvous; print(time.perf_counter() - began)"
    )
    with new_lab() as lab:
        seconds = [float(lab.run(sys.executable, "-c", code).output.split()[-1]) for _ in range(3)]
    print(f"Importing and creating SafeDDP: {spread(seconds, 's', 3)}")


def footprint() -> None:
    """Short epochs with validation and fresh loader workers, which is what could leak."""
    planted = [["mark_progress", "step", 0, step] for step in (400, 4000)] + [["block", "step", 0, 4000]]
    with new_lab() as lab:
        job = lab.train(ranks=2, workers=1, faults=planted, trainer={"max_epochs": 1000})
        readings = []
        for step, times in zip((400, 4000), itertools.count(1)):
            harness.wait_for(lambda times=times: job.output.count("planted mark_progress") == times, timeout_s=900)
            rank = psutil.Process(int(job.output.split("planted mark_progress in ")[1].split()[0]))
            (sentinel,) = lab.sentinels()
            readings.append((time.monotonic(), sum(sentinel.cpu_times()[:4])))
            sizes = (f"{p.memory_info().rss / 1e6:.1f} MB and {p.num_fds()} files" for p in (rank, sentinel))
            print("Step {}: rank {}, sentinel {}".format(step, *sizes))
    (began, used_before), (ended, used) = readings
    print(f"Sentinel, with 2 new workers every 8 steps: {100 * (used - used_before) / (ended - began):.2f}% of a core")


def sentinel_cpu() -> None:
    with new_lab() as lab:
        job = lab.train(ranks=2, faults=[["mark_progress", "step", 0, 100]], trainer={"max_epochs": 10**6})
        job.wait_for_output("planted")
        (sentinel,) = lab.sentinels()
        before = sum(sentinel.cpu_times()[:4])
        time.sleep(30)
        print(f"Sentinel over 30 s of training: {(sum(sentinel.cpu_times()[:4]) - before) / 0.3:.2f}% of a core")


if __name__ == "__main__":
    for measure in (paired_fits, first_import, sentinel_cpu, footprint):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            measure()
