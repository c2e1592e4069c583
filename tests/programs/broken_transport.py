"""Breaks gloo in the probe's processes as TEST_TRANSPORT says: FAULT WORKS_WITH [BAD_DEVICE]. Read at start-up."""

import os
import time

from lit_gpuguard.system.patching import after_import, wrap


def is_broken():
    _, works_with, *bad = os.environ["TEST_TRANSPORT"].split()
    return works_with not in os.environ and set(bad) <= set(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def all_reduce(real, tensor):
    fault = os.environ["TEST_TRANSPORT"].split()[0]
    if fault == "hang":
        time.sleep(1000)
    real(tensor)
    tensor.zero_() if fault == "zeros" else tensor[-1:].add_(1)


if "probe_rank" in open("/proc/self/cmdline").read():  # noqa: SIM115
    with open(os.path.join(os.environ["TEST_LAB"], "probes.log"), "a") as log:
        log.write("started\n")
    if is_broken():
        after_import("torch.distributed", lambda distributed: wrap(distributed, "all_reduce", all_reduce))
