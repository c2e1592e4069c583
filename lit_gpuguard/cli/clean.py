"""``gpuguard clean``"""

import argparse
import json
import signal
import time

from lit_gpuguard import leftovers
from lit_gpuguard.cli import add_json_option
from lit_gpuguard.jit import cache
from lit_gpuguard.report.text import harmless
from lit_gpuguard.system import procfs, secrets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="end and remove what is listed")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    left = leftovers.find()
    if arguments.yes:
        _end([each.process for each in left if not each.is_working])
    processes = [
        {"pid": each.process.pid, **each._asdict(), "removed": arguments.yes and not each.process.alive}
        for each in left
    ]
    for listed in processes:
        del listed["process"]
    builds = [{**found._asdict(), "removed": arguments.yes and cache.remove(found)} for found in cache.find_remains()]
    lines = [(f"leftover {each}", item["removed"]) for each, item in zip(left, processes)]
    lines += [(f"{item['kind']}: {item['path']}", item["removed"]) for item in builds]
    if arguments.json:
        print(json.dumps(secrets.redact_all({"processes": processes, "builds": builds})))
    else:
        for line, removed in lines:
            outcome = "removed" if removed else "kept"
            print(harmless(f"{outcome} {line}" if arguments.yes else line))
        if not lines or not arguments.yes:
            print("Run `gpuguard clean --yes` to remove these." if lines else "Nothing to clean.")
    return int(arguments.yes and not all(removed for _, removed in lines))


def _end(processes: list[procfs.Identity]) -> None:
    for process in processes:
        process.send(signal.SIGKILL)
    deadline = time.monotonic() + 5
    while any(process.alive for process in processes) and time.monotonic() < deadline:
        time.sleep(0.02)
