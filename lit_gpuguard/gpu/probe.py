"""Moving real data between devices, and checking it. Fresh processes do it, because NCCL reads its variables once."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from lit_gpuguard.gpu import nvml, presets
from lit_gpuguard.system import log
from lit_gpuguard.system.children import python_running
from lit_gpuguard.system.files import read

START_WITHIN_S = 120.0
"""For what is slow on a healthy machine: importing torch from a network disk, making contexts, NCCL's set-up."""
CHECK_WITHIN_S = 20.0
"""For moving data."""
_NO_ROOM = re.compile(
    r"out of memory|busy or unavailable|cudaErrorMemoryAllocation|cudaErrorDevicesUnavailable"
    # Out of memory, torch's allocator asks NVML who has it. Where NVML does not tell, as with MIG, it fails so:
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED"
)
_BELOW_HOST_BRIDGE = 20
"""NVML's distance of two GPUs with only PCIe switches between them."""
_JOBS_OWN = re.compile(r"_GPUGUARD_|TORCHELASTIC_|NCCL_DEBUG_FILE$")


class Result(NamedTuple):
    problem: str | None = None
    gigabytes_per_s: float | None = None
    """Bytes reduced per second in an all-reduce of 16 MiB."""

    @property
    def lacks_room(self) -> bool:
        """The GPUs are full or taken, which says nothing about the path between them."""
        return bool(_NO_ROOM.search(self.problem or ""))


def probe(devices: list[str], backend: str = "nccl", preset: str | None = None) -> Result:
    """``devices`` are entries for ``CUDA_VISIBLE_DEVICES``."""
    changes = presets.changes_of(preset)
    environment = {name: value for name, value in os.environ.items() if not _JOBS_OWN.match(name)} | changes
    environment |= {"CUDA_VISIBLE_DEVICES": ",".join(devices), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    settings = {name: value for name, (value, _) in presets.user_choices().items()} | changes
    # No setting changes how CUDA itself copies, so a direct copy tells something only where NCCL goes the same way.
    copies = settings.get("NCCL_P2P_DISABLE") != "1" and "NCCL_P2P_LEVEL" not in settings
    with tempfile.TemporaryDirectory(prefix="gpuguard-probe-") as folder, contextlib.ExitStack() as cleanup:
        ranks = {}
        for rank in range(len(devices)):
            output = Path(folder, f"{rank}.log")
            peers = [peer for peer in range(len(devices)) if copies and _is_direct(devices, rank, peer)]
            arguments = [str(rank), str(len(devices)), backend, f"{folder}/store", ",".join(map(str, peers))]
            ranks[output] = subprocess.Popen(
                [*python_running("lit_gpuguard.gpu.probe_rank"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context(output.open("w")),
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=environment | {"LOCAL_RANK": str(rank)},  # from torch 2.15, NCCL takes the GPU of that number
                start_new_session=True,
            )
            cleanup.callback(_kill, ranks[output])
        return _watch(ranks)


def _is_direct(devices: list[str], rank: int, peer: int) -> bool:
    """Whether NCCL's defaults use the peer-to-peer path between two GPUs. A broken path that it avoids does no harm.

    https://github.com/NVIDIA/nccl/blob/master/src/graph/paths.cc, in ``ncclTopoCheckP2p``
    """
    if rank == peer:
        return False
    link = nvml.find_link(devices[rank], devices[peer])
    if link is None or link.nvlink or link.distance is None:
        return True
    is_pair_on_amd = len(devices) == 2 and "AuthenticAMD" in read("/proc/cpuinfo")
    return link.peer_to_peer is not False and (link.distance <= _BELOW_HOST_BRIDGE or is_pair_on_amd)


def _watch(ranks: dict[Path, subprocess.Popen[bytes]]) -> Result:
    before: list[dict[str, Any]] = []
    changed_at = time.monotonic()
    while True:
        exited = [output for output, process in ranks.items() if process.poll() is not None]
        said = {output: _said(output) for output in ranks}
        if wrong := next((words for words in said.values() if "error" in words), None):
            return Result(f"{wrong['check']} {wrong['error']}")
        if crashed := [output for output in exited if "gigabytes_per_s" not in said[output]]:
            reason = reason_for_crash("\n".join(read(output) for output in [*ranks, *crashed]))
            return Result(f"{said[crashed[0]].get('check', 'the start')} failed ({reason})")
        if len(exited) == len(ranks):
            return Result(None, min(words["gigabytes_per_s"] for words in said.values()))
        if (now := list(said.values())) != before:
            before, changed_at = now, time.monotonic()
        # A process that moves data may be waiting for one that is still setting up.
        slowest = min(now, key=lambda words: words.get("moves_data", False))
        if time.monotonic() - changed_at > (CHECK_WITHIN_S if slowest.get("moves_data") else START_WITHIN_S):
            return Result(f"{slowest.get('check', 'the start')} hung")
        time.sleep(0.05)


def reason_for_crash(output: str) -> str:
    """One line of the processes' output. torch and NCCL both add lines after the one that says there is no room."""
    lines = output.strip().splitlines() or ["no message"]
    telling = [line for line in lines if _NO_ROOM.search(line)][:1] or [line for line in lines if "Error" in line]
    line = (telling or lines)[-1]
    found = _NO_ROOM.search(line)
    return line[max(0, found.end() - 300) if found else 0 :][:300]


def _said(output: Path) -> dict[str, Any]:
    lines = re.findall(r"^gpuguard-probe (\{.*\})$", read(output), re.MULTILINE)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    with log.ignoring(subprocess.TimeoutExpired):  # stuck in the driver
        process.wait(5)
