"""The proof that a process belongs to a job, which holds even after its parent has died.

A program inherits the tag in its environment. ``/proc`` does not show a variable that was set after a program
started, so for forked processes the tag is also the name of an open file. Inheriting it is not enough: a process that
has made a session of its own, such as a tmux server, hands the tag on to whatever the user starts in it.
"""

from __future__ import annotations

import os
import re
from contextlib import AbstractContextManager
from typing import NamedTuple, Optional

from lit_gpuguard.link.channel import running_jobs
from lit_gpuguard.system import procfs
from lit_gpuguard.system.descriptors import anonymous_file
from lit_gpuguard.system.patching import environment
from lit_gpuguard.system.procfs import Identity

VARIABLE = "_GPUGUARD_JOB"
CLEAN_UP_VARIABLE = "_GPUGUARD_CLEAN_UP"
"""Marks a program that a rank's clean-up has started. It is left running."""
_FORM = re.compile(r"gpuguard\.(job-\w+)\.(\d+)\.(\d+)(?:\.(\d+))?")


class JobId(NamedTuple):
    """Names a job on this node. As text, it begins the tag that the job's processes carry."""

    key: str
    """Where the job's sentinel listens."""
    main: Identity
    """The process that the user started."""

    def __str__(self) -> str:
        return f"gpuguard.{self.key}.{self.main.pid}.{self.main.started}"

    @classmethod
    def parse(cls, text: str) -> JobId | None:
        match = _FORM.search(text)
        return cls.of(match) if match else None

    @classmethod
    def of(cls, match: re.Match[str]) -> JobId:
        return cls(match[1], Identity(int(match[2]), int(match[3])))

    @classmethod
    def inherited(cls) -> JobId | None:
        return cls.parse(os.environ.get(VARIABLE, ""))

    def tag_forks(self) -> int:
        """Tag this process and those that it forks, until the returned descriptor is closed."""
        return anonymous_file(self._tag())

    def tagging_programs(self) -> AbstractContextManager[None]:
        """Tag the programs that this process starts meanwhile."""
        return environment({VARIABLE: self._tag()})

    def _tag(self) -> str:
        return f"{self}.{os.getsid(0)}"


class Tag(NamedTuple):
    job_id: JobId
    session: Optional[int]
    """That of the rank which made the tag. Release 0.1.0 wrote none."""


def tagged_processes() -> dict[Identity, Tag]:
    """This user's tagged processes. Those in other containers are left out: their pids mean something else."""
    found = {}
    for pid in procfs.own_processes():
        if all(
            procfs.link(f"/proc/{pid}/ns/{kind}") == procfs.link(f"/proc/self/ns/{kind}") for kind in ("pid", "net")
        ):
            files = [name for name in procfs.open_files(pid).values() if name.endswith(" (deleted)")]
            match = _FORM.search(" ".join([*reversed(files), procfs.environment(pid).get(VARIABLE, "")]))
            if match:
                found[Identity.of(pid)] = Tag(JobId.of(match), int(match[4]) if match[4] else None)
    return found


def leftovers() -> list[Identity]:
    """Processes whose job has lost both its main process and its sentinel."""
    running, ours = running_jobs(), {os.getpid(), *procfs.ancestors(os.getpid())}
    found = []
    for process, (job_id, session) in tagged_processes().items():
        is_job_gone = job_id.key not in running and not job_id.main.alive
        is_of_job = session in (None, process.session) and not is_clean_up(process)
        if is_job_gone and is_of_job and process.pid not in ours:
            found.append(process)
    return sorted(found)


def is_clean_up(process: Identity) -> bool:
    return CLEAN_UP_VARIABLE in procfs.environment(process.pid)


def is_fork(process: Identity) -> bool:
    """Whether the process is a copy of a rank, as opposed to another program."""
    return any(map(_FORM.search, procfs.open_files(process.pid).values()))


def name_processes(processes: list[Identity]) -> str:
    named = ", ".join(f"{process.pid} ({procfs.short_command(process.pid)})" for process in processes[:6])
    return named + (" and more" if len(processes) > 6 else "")
