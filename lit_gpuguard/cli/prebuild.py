"""``gpuguard prebuild``"""

import argparse
import contextlib
import json
import os
import sys

from lit_gpuguard import prebuild
from lit_gpuguard.cli import add_json_option
from lit_gpuguard.diagnosis.known_errors import ANY_BUILD_ADVICE
from lit_gpuguard.diagnosis.signatures import recognise
from lit_gpuguard.errors import BuildError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "nvdiffrast, nvdiffrast-gl, gsplat, nerfacc, or a module that builds when it is imported"
    parser.add_argument("targets", nargs="+", metavar="TARGET", help=help)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    sys.path.append(os.getcwd())  # for a module of the user's project
    with contextlib.redirect_stdout(sys.stderr):
        try:
            prebuild(*arguments.targets)
        except (BuildError, ImportError, OSError) as error:
            known = recognise(f"{type(error).__name__}: {error}")
            if known is None or known.advice == ANY_BUILD_ADVICE:
                raise
            raise BuildError(f"{error}\n\nFix: {known.advice}") from error
    print(json.dumps({"built": arguments.targets}) if arguments.json else f"Ready: {', '.join(arguments.targets)}")
    return 0
