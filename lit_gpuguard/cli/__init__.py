"""The ``gpuguard`` command. Each subcommand is a module with ``add_arguments(parser)`` and ``run(arguments)``."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys

from lit_gpuguard import __version__
from lit_gpuguard.errors import GPUGuardError
from lit_gpuguard.system import log
from lit_gpuguard.system.terminal import say

_COMMANDS = {
    "demo": "train a small model with a planted fault, and see the verdict",
    "doctor": "check whether multi-GPU training will work on this machine",
    "run": "guard a program with no edit to it",
    "status": "show your runs on this machine, and who holds or waits for each GPU",
    "explain": "explain a report, flight-recorder dumps, or a log",
    "incidents": "list a folder's verdicts and warnings, and what became of each run",
    "prebuild": "build extensions now",
    "clean": "list or remove stale build locks and leftover processes",
    "install-threestudio": "add the guard to a threestudio checkout",
}
_BAD_USE, _FAILED, _INTERRUPTED = 2, 1, 130


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="gpuguard", description="No training run hangs in silence.")
    parser.add_argument("--version", action="version", version=f"gpuguard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold what the terminal cannot show
    try:
        return arguments.run(arguments)
    except GPUGuardError as error:
        say(str(error))
        return _BAD_USE if isinstance(error, ValueError) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError as error:
        log.ignored(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again when it exits
        return _FAILED


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
