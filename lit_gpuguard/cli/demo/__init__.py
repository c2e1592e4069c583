"""``gpuguard demo``"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.diagnosis.verdict import Cause
from lit_gpuguard.errors import SettingError
from lit_gpuguard.report.folder import REPORT_FILE
from lit_gpuguard.system.children import die_with_parent
from lit_gpuguard.system.terminal import say

_FAULTY_RANK = 1
_FAULTS = {
    "deadlock": (Cause.COLLECTIVE_MISMATCH, "logs with sync_dist=True, alone"),
    "stall": (Cause.RANK_STALLED, "waits for a lock that is never released"),
    "loader": (Cause.DATALOADER_STALLED, "has a loader worker that blocks"),
    "uneven": (Cause.UNEVEN_INPUTS, "has fewer batches than the others"),
    "exception": (Cause.RANK_EXCEPTION, "raises an exception"),
    "crash": (Cause.RANK_KILLED, "has a segmentation fault"),
    "exit": (Cause.RANK_EXITED, "exits with status 0"),
}
_CURABLE = ("stall", "loader", "crash")
_DISTRACTIONS = re.compile(
    r"_?GPUGUARD_(?!LOG_LEVEL)|SLURM_|TORCHELASTIC_|MASTER_|(LOCAL_|NODE_|GROUP_)?RANK$|WORLD_SIZE$"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fault", choices=_FAULTS, help="the fault (default: deadlock, or with --restart crash)")
    parser.add_argument("--restart", action="store_true", help="rescue the run, start it again and finish it")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    fault = arguments.fault or ("crash" if arguments.restart else "deadlock")
    if arguments.restart and fault not in _CURABLE:
        raise SettingError(f"A restart does not cure the fault {fault}. Choose one of: {', '.join(_CURABLE)}.")
    cause, story = _FAULTS[fault]
    wrapper = [sys.executable, "-m", "lit_gpuguard", "run", "--restarts=1", "--"] if arguments.restart else []
    # Copied out of the package, the script counts as the user's own code. It stays, beside its report.
    folder = Path(tempfile.mkdtemp(prefix="gpuguard-demo-"))
    code = folder / "code"  # paths inside the working directory would be printed as relative ones
    code.mkdir()
    shutil.copy(Path(__file__).with_name("train.py"), code)
    say(f"demo. {code}/train.py trains on 3 CPU ranks, and rank {_FAULTY_RANK} {story}.")
    environment = {name: value for name, value in os.environ.items() if not _DISTRACTIONS.match(name)}
    environment["GPUGUARD_REPORT_DIR"] = str(folder / "gpuguard")
    training = subprocess.run(
        [*wrapper, sys.executable, "train.py", fault],
        cwd=code,
        env=environment | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        stdout=sys.stderr,
        preexec_fn=die_with_parent,
    )
    reports = [json.loads(file.read_text()) for file in folder.glob(f"gpuguard/*/{REPORT_FILE}")]
    if arguments.json and reports:
        print(json.dumps(reports[0]))
    verdicts = [(report["verdict"]["cause"], report["verdict"]["culprit_ranks"]) for report in reports]
    if verdicts != [(cause, [_FAULTY_RANK])]:
        say(f"the demo should have ended in {cause.value} on rank {_FAULTY_RANK}, and did not. Run `gpuguard doctor`.")
        return 1
    if arguments.restart and training.returncode:
        say("the demo should have finished after its restart, and did not. Run `gpuguard doctor`.")
        return 1
    return 0
