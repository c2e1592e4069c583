"""``gpuguard status``"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import Any

from lit_gpuguard import leftovers
from lit_gpuguard.cli import add_json_option
from lit_gpuguard.diagnosis.evidence import MemoryUse
from lit_gpuguard.diagnosis.words import count, duration, ranks_do, size
from lit_gpuguard.errors import InputError
from lit_gpuguard.gpu import claim_locks, nvml, tickets
from lit_gpuguard.link import channel, messages
from lit_gpuguard.report import schema, text
from lit_gpuguard.system import log, procfs, secrets

_ANSWER_WITHIN_S = 20.0
_STANDSTILL_S = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", nargs="?", help="show only the job that has this name or process, or runs in this folder"
    )
    parser.add_argument("--stacks", action="store_true", help="also take every rank's stacks; this harms nothing")
    parser.add_argument("--all-frames", action="store_true", help="with --stacks, do not fold the libraries' frames")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    jobs = list(filter(None, (_ask(key, arguments.stacks) for key in channel.running_jobs())))
    if arguments.job is not None:
        jobs = [job for job in jobs if _is_meant(job, arguments.job)]
        if not jobs:
            raise InputError(
                f"No guarded job has the name, process or folder {arguments.job}. `gpuguard status` lists them."
            )
    jobs.sort(key=lambda job: -job.get("age_s", 0))
    gpus = _describe_gpus(jobs) if arguments.job is None else []
    if arguments.json:
        print(json.dumps({"jobs": jobs, "gpus": secrets.redact_all(gpus)}))
        return 0
    blocks = [_render_jobs(jobs) if jobs else "No guarded job is running.", _render_gpus(gpus)]
    for job in jobs if arguments.stacks else ():
        dumps = (text.render_dump(schema.read_rank(rank), not arguments.all_frames).rstrip() for rank in job["ranks"])
        blocks += [f"{_name(job)}, in {job['folder']}:", *dumps]
    print(text.harmless("\n\n".join(filter(None, blocks))))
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
    return is_its_folder or name in (job.get("name"), *map(str, pids))


def _name(job: dict[str, Any]) -> str:
    return job.get("name") or job["folder"]  # a job that an earlier release guards has none


def _render_jobs(jobs: list[dict[str, Any]]) -> str:
    heading = ["run", "age", "speed", "rank", "pid", "GPU", "step", "state", "waits", "host memory", "GPU memory"]
    rows, notes = [heading], []
    for job in jobs:
        pace = job.get("steps_per_s")
        speed = "-" if not pace else f"{pace:.1f} steps/s" if pace >= 1 else f"{1 / pace:.1f} s/step"
        about_job = [_name(job), duration(job.get("age_s", 0)), speed]
        for rank in job["ranks"]:
            rows.append([*about_job, *_describe_rank(rank, job.get("total_steps"))])
            about_job = [""] * len(about_job)
        if awaited := job["keeps_others_waiting"]:
            notes.append(f"{_name(job)}: {ranks_do(awaited, 'keeps', 'keep')} the others waiting.")
        if job["paused"]:
            notes.append(f"{_name(job)}: The timers are stopped for: {job['paused']}.")
    return "\n".join([_tabulate(rows), *notes])


def _describe_rank(listed: dict[str, Any], total_steps: int | None) -> list[str]:
    rank = schema.read_rank(listed)
    use, share = rank.memory or MemoryUse(), listed.get("waiting_share")
    step = None if rank.step is None else f"{rank.step}" + (f" of {total_steps}" if total_steps else "")
    state = listed["state"] + (f" in {rank.hook}" if rank.hook and rank.in_trainer_call else "")
    if rank.since_progress_s >= _STANDSTILL_S:
        state += f" for {duration(rank.since_progress_s)}"
    cells = [
        rank.rank,
        rank.pid,
        rank.gpu.get("index", rank.device),
        step,
        state,
        None if share is None else f"{share:.0%}",
    ]
    cells += [size(held) if held else None for held in (use.host, use.gpu_reserved)]
    return ["-" if cell is None else str(cell) for cell in cells]


def _describe_gpus(jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    try:
        gpus = nvml.list_gpus()
    except nvml.Unavailable as error:
        log.ignored(error)
        return []
    line = tickets.read_all()
    runs = {rank["pid"]: _name(job) for job in jobs for rank in job["ranks"]}
    return [
        {
            "index": gpu.index,
            "model": gpu.name,
            "utilisation": gpu.utilisation,
            "claimed_by": _name_claimer(gpu.uuid or "", line),
            "used_by": [runs.get(user.pid) or _name_stranger(user.pid) for user in gpu.users or ()],
            "waiting": [f"{e.name} ({count(e.wanted, 'GPU')})" for e in line if gpu.uuid in e.gpus and e.is_waiting],
        }
        for gpu in gpus
    ]


def _name_claimer(uuid: str, line: list[tickets.Entry]) -> str | None:
    """A worker that has outlived its launcher holds the lock, and no ticket."""
    name = next((entry.name for entry in line if uuid in entry.gpus and not entry.is_waiting), None)
    holder = None if name else claim_locks.find_holder(uuid)
    return procfs.describe(holder) if holder else name


def _name_stranger(pid: int) -> str:
    return ("leftover " if leftovers.is_leftover(pid) else "") + procfs.describe(pid)


def _render_gpus(gpus: list[dict[str, Any]]) -> str:
    rows = [["GPU", "model", "busy", "claimed by", "used by", "waiting, in order"]]
    for gpu in gpus:
        busy = None if gpu["utilisation"] is None else f"{gpu['utilisation']}%"
        users = "; ".join(dict.fromkeys(gpu["used_by"]))
        cells = [str(gpu["index"]), gpu["model"], busy, gpu["claimed_by"], users, "; ".join(gpu["waiting"])]
        rows.append([cell or "-" for cell in cells])
    return _tabulate(rows) if gpus else ""


def _tabulate(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
