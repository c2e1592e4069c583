"""``gpuguard install-threestudio``"""

import argparse
import json
import sysconfig
from pathlib import Path

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.errors import InputError
from lit_gpuguard.system.files import write_whole
from lit_gpuguard.system.terminal import say

_FILE = "custom/gpuguard.py"  # named lit_gpuguard, it could hide the package
_FIRST_LINE = "# Written by `gpuguard install-threestudio`."
_CONTENT = (
    f"{_FIRST_LINE} Delete this file to remove the guard.\nfrom lit_gpuguard.threestudio import install\n\ninstall()\n"
)
_EARLY_FILE = "lit_gpuguard_threestudio.pth"
# threestudio imports the files of custom/ in no fixed order, and any may compile. Python runs a .pth file first.
_EARLY_LINE = (
    f"import os; os.path.exists({_FILE!r}) and __import__('importlib.util').util.find_spec('lit_gpuguard') "
    "and __import__('lit_gpuguard').guard_jit()\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the folder that holds threestudio's launch.py")
    parser.add_argument("--uninstall", action="store_true", help="remove the guard again")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    if not ((folder / "launch.py").is_file() and (folder / "threestudio").is_dir()):
        raise InputError(f"{folder} is not threestudio: it must hold launch.py and the folder threestudio.")
    file = folder / _FILE
    try:
        existed = file.exists() or file.is_symlink()
        if existed and _FIRST_LINE.encode() not in file.read_bytes():
            raise InputError(f"{file} exists and is not ours. Rename it first.")
        if arguments.uninstall:
            file.unlink(missing_ok=True)
        elif not existed:
            file.parent.mkdir(exist_ok=True)
            file.write_text(_CONTENT)
    except OSError as error:
        raise InputError(f"Cannot change {file}: {error.strerror}.") from None
    if not arguments.uninstall:
        _guard_builds_from_the_start()
    if arguments.json:
        print(json.dumps({"file": str(file), "installed": not arguments.uninstall}))
    elif arguments.uninstall:
        print(f"Removed {file}." if existed else "The guard was not installed there.")
    else:
        print(f"{'Already installed:' if existed else 'Wrote'} {file}. Every run of launch.py is guarded.")
    return 0


def _guard_builds_from_the_start() -> None:
    file = Path(sysconfig.get_path("purelib"), _EARLY_FILE)
    try:
        write_whole(file, _EARLY_LINE)
    except OSError as error:
        say(
            f"cannot write {file}: {error.strerror}. If another extension in custom/ compiles when it is imported, "
            "start threestudio with `gpuguard run -- python launch.py ...`."
        )
