"""Builders killed at random moments, and what a warm load costs."""

import os
import random
import shutil
import signal
import time

from common import builds, harness, new_lab, spread

KILLS = 100
WARM_LOADS = """
import os, sys, time, extension, lit_gpuguard
if "guarded" in sys.argv:
    lit_gpuguard.guard_jit()
began = time.perf_counter()
extension.build()
print(1e3 * (time.perf_counter() - began), flush=True)
os._exit(0)
"""


def kills() -> None:
    """A second process loads at the same time. One more loads afterwards."""
    rng, failures, mid_build = random.Random(0), 0, 0
    with new_lab() as lab:
        builds.prepare(lab)
        for _ in range(KILLS):
            shutil.rmtree(lab.folder / "extensions", ignore_errors=True)
            habit = rng.choice(["plain", "gsplat", "nerfacc"])
            builder = lab.start(builds.EXTENSION, habit, "guarded")
            harness.wait_for(lambda: list(lab.folder.glob("extensions/.*gpuguard-lock")))
            waiter = lab.start(builds.EXTENSION, habit, "guarded")
            time.sleep(rng.uniform(0, 0.35))
            if builder.status is None:
                rng.choice([os.kill, os.killpg])(builder.pid, signal.SIGKILL)
            later = lab.start(builds.EXTENSION, habit, "guarded")
            outputs = [job.wait_for_output("answer").output for job in (waiter, later)]
            lab.close()
            failures += not all("answer 42" in output for output in outputs)
            mid_build += any("killed" in output for output in outputs)
    print(f"{KILLS} builders killed, {mid_build} of them holding the lock: {failures} hangs or failures")


def warm_load() -> None:
    with new_lab() as lab:
        script = builds.prepare(lab).script(WARM_LOADS)
        lab.run(script)
        pairs = [[float(lab.run(script, mode).output.split()[-1]) for mode in ("stock", "guarded")] for _ in range(15)]
    print(f"Warm load with torch alone: {spread([stock for stock, _ in pairs], 'ms')}")
    print(f"The guard adds: {spread([guarded - stock for stock, guarded in pairs], 'ms')}")


if __name__ == "__main__":
    warm_load()
    kills()
