"""``gpuguard status``"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import Any

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.diagnosis.evidence import MemoryUse
from lit_gpuguard.diagnosis.words import count, duration, ranks_do, size
from lit_gpuguard.errors import InputError
from lit_gpuguard.link import channel, messages
from lit_gpuguard.report import schema, text
from lit_gpuguard.system import procfs

_ANSWER_WITHIN_S = 20.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", help="show only the job that has this process, or runs in this folder")
    parser.add_argument("--stacks", action="store_true", help="also take every rank's stacks; this harms nothing")
    parser.add_argument("--all-frames", action="store_true", help="with --stacks, do not fold the libraries' frames")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    jobs = list(filter(None, (_ask(key, arguments.stacks) for key in channel.running_jobs())))
    if arguments.job is not None:
        jobs = [job for job in jobs if _is_meant(job, arguments.job)]
        if not jobs:
            raise InputError(f"No guarded job has the process or folder {arguments.job}. `gpuguard status` lists them.")
    if arguments.json:
        print(json.dumps({"jobs": jobs}))
    else:
        shown = "\n\n".join(_render(job, arguments.stacks, not arguments.all_frames) for job in jobs)
        print(text.harmless(shown) or "No guarded job is running.")
    return 0


def _ask(key: str, with_stacks: bool) -> dict[str, Any] | None:
    """Ask a sentinel for its job's status. ``None`` if the job has just ended, or the sentinel is stopped."""
    sentinel = channel.connect(key)
    if sentinel is None:
        return None
    with sentinel.socket:
        sentinel.send(messages.StatusQuery(with_stacks))
        answer = sentinel.first_message(_ANSWER_WITHIN_S)
    return answer.job if isinstance(answer, messages.Status) else None


def _is_meant(job: dict[str, Any], name: str) -> bool:
    """The process may be a rank, or whatever has started the ranks."""
    pids = {pid for rank in job["ranks"] if rank["pid"] for pid in (rank["pid"], *procfs.ancestors(rank["pid"]))}
    is_its_folder = os.path.isdir(name) and Path(job["folder"]).is_relative_to(os.path.realpath(name))
    return is_its_folder or name in map(str, pids)


def _render(job: dict[str, Any], with_stacks: bool, folds: bool) -> str:
    ranks = [schema.read_rank(rank) for rank in job["ranks"]]
    table = [["rank", "pid", "hook", "step", "no progress for", "state", "waits", "host memory", "GPU memory", "GPU"]]
    for rank, listed in zip(ranks, job["ranks"]):
        load = f", {rank.gpu['utilisation']}% busy" if rank.gpu.get("utilisation") is not None else ""
        waits = f"{listed['waiting_share']:.0%}" if listed.get("waiting_share") is not None else None
        cells: tuple[object, ...] = (
            rank.rank,
            rank.pid,
            rank.hook,
            rank.step,
            duration(rank.since_progress_s),
            listed["state"],
            waits,
        )
        use = rank.memory or MemoryUse()
        cells += (size(use.host) if use.host else None, size(use.gpu_reserved) if use.gpu_reserved else None)
        table.append([*("-" if cell is None else str(cell) for cell in cells), f"{rank.device or '-'}{load}"])
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = [f"Job in {job['folder']}, {count(len(ranks), 'rank')}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if awaited := job["keeps_others_waiting"]:
        lines.append(f"  {ranks_do(awaited, 'keeps', 'keep')} the others waiting.")
    if job["paused"]:
        lines.append(f"  The timers are stopped for: {job['paused']}.")
    return "\n".join(lines + [f"\n{text.render_dump(rank, folds).rstrip()}" for rank in ranks if with_stacks])
