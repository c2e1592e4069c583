"""What the adapters share about a job that one of Lightning's strategies starts."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.rank import jobs
from lit_gpuguard.rank.session import Stage, session
from lit_gpuguard.settings import Settings
from lit_gpuguard.system.boundary import contained
from lit_gpuguard.system.files import can_make_files_in
from lit_gpuguard.system.patching import wrap
from lit_gpuguard.system.terminal import say_once


def make_spec(strategy: Any, settings: Settings, root: str) -> JobSpec:
    settings = settings.reporting_under(os.curdir if "://" in root else root)
    cluster = getattr(strategy, "cluster_environment", None)
    if cluster is None or strategy.world_size == 1:
        return jobs.make_spec(settings, 1, None)
    first = strategy.node_rank * len(strategy.parallel_devices)
    local_ranks = range(first, min(first + len(strategy.parallel_devices), strategy.world_size))
    return jobs.make_spec(settings, strategy.world_size, local_ranks, (cluster.main_address, int(cluster.main_port)))


@contained
def greet(rank: int, spec: JobSpec) -> None:
    if rank != 0 or session.stage is Stage.UNGUARDED:
        return
    folder = spec.settings.report_dir or os.curdir
    if can_make_files_in(folder):
        say_once(f"on. Reports go to {folder}/")
    else:
        say_once(f"on, but {folder}/ cannot be written, so a verdict would only be printed. Set report_dir.")


def patch_child_observer(fabric: str) -> None:
    observer = upstream.CHILD_OBSERVER.find(sys.modules.get(f"{fabric}.strategies.launchers.subprocess_script"))
    if observer is not None:  # since Lightning 2.1
        wrap(observer, upstream.CHECK_CHILDREN.name, _ask_before_killing)


def _ask_before_killing(check_children: Callable[..., bool], observer: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Let the sentinel look first. Lightning's ``_ChildProcessObserver`` kills every rank once one has failed."""
    reporter = session.reporter
    if reporter is not None and any(child.poll() for child in upstream.OBSERVED_CHILDREN.of(observer)):
        reporter.request_exit()
        if reporter.job_is_over:
            return True
    return check_children(observer, *args, **kwargs)
