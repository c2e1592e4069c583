"""Choosing free GPUs, and holding them for the life of the job."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from lit_gpuguard.diagnosis.words import count as counted
from lit_gpuguard.errors import ClaimError
from lit_gpuguard.gpu import claim_locks, heirs, nvml, tickets, visibility
from lit_gpuguard.gpu.claim_locks import LockFolder
from lit_gpuguard.gpu.nvml import Gpu, Link
from lit_gpuguard.settings import CLAIM_VARIABLE
from lit_gpuguard.system import cuda_driver, procfs, run_names
from lit_gpuguard.system.terminal import say, say_once

_TICKET_VARIABLE = "_GPUGUARD_TICKET"
_POLL_EVERY_S = 0.25
_LET_AHEAD_S = 2.0
"""Even a job that will not wait gives those before it this long to take what is free."""


def claim(count: int, wait_s: float) -> list[str]:
    """The locks' descriptors are left open on purpose: the kernel closes them, however the process ends."""
    if inherited := _inherit(count):
        return inherited
    if _cuda_has_started():
        raise ClaimError(
            "CUDA has started, and no longer heeds CUDA_VISIBLE_DEVICES. "
            "Call claim_gpus() first of all, even before torch.cuda.is_available()."
        )
    try:
        uuids = _wait_and_take(count, time.monotonic() + wait_s)
    except nvml.Unavailable as error:
        raise ClaimError(f"No GPU can be claimed: {error}. Check that `nvidia-smi` works here.") from None
    os.environ[visibility.VARIABLE] = os.environ[CLAIM_VARIABLE] = ",".join(uuids)
    device_count: Any = getattr(sys.modules.get("torch.cuda"), "device_count", None)
    if hasattr(device_count, "cache_clear"):  # through torch 2.3 the first count is kept for good
        device_count.cache_clear()
    return uuids


def best_set(free: list[Gpu], count: int, links: dict[tuple[int, int], Link]) -> list[Gpu]:
    """The fewest display GPUs, then the best links. It grows a set from each GPU in turn and keeps the best."""

    def cost(gpus: list[Gpu]) -> tuple[int, int]:
        pairs = (links[one.index, other.index] for one in gpus for other in gpus if one is not other)
        return sum(gpu.drives_display for gpu in gpus), sum(map(_link_cost, pairs))

    candidates = []
    for seed in free:
        chosen = [seed]
        while len(chosen) < count:
            chosen.append(min((gpu for gpu in free if gpu not in chosen), key=lambda gpu: cost([*chosen, gpu])))
        candidates.append(chosen)
    return sorted(min(candidates, key=cost), key=lambda gpu: gpu.index)


def _link_cost(link: Link) -> int:
    if link.nvlink:
        return 0
    return 10 + (50 if link.distance is None else link.distance) + (0 if link.peer_to_peer else 100)


def _wait_and_take(count: int, deadline: float) -> list[str]:
    entry = tickets.Entry(run_names.choose(), count, [str(gpu.uuid) for gpu in _visible_gpus(count)])
    with claim_locks.take_turn():
        try:
            ticket = tickets.Ticket(entry)
        except OSError as error:
            raise ClaimError(f"No file can be made in {claim_locks.FOLDER}: {error.strerror}.") from None
    try:
        return _wait_in_line(ticket, entry, deadline)
    except BaseException:
        ticket.discard()
        raise


def _wait_in_line(ticket: tickets.Ticket, entry: tickets.Entry, deadline: float) -> list[str]:
    """A job may take no GPU that an earlier one waits for. Otherwise jobs of one GPU would starve a job of two."""
    count, said_place = entry.wanted, None
    while True:
        gpus = _visible_gpus(count)
        obstacles: list[str] = []
        with claim_locks.take_turn() as folder:
            others = tickets.read_all(before=ticket)
            if uuids := _join_sibling(folder, gpus, count) or _take(folder, gpus, count, others, obstacles):
                ticket.write(entry._replace(gpus=uuids, is_waiting=False))
                os.environ[_TICKET_VARIABLE] = ticket.file_name
                return uuids
            usable = [gpu.uuid for gpu in gpus if gpu.uuid and gpu.users is not None and not gpu.refuses_compute]
            entry = entry._replace(gpus=usable if len(usable) >= count else [])  # a hopeless wait blocks nobody
            ticket.write(entry)
        place = 1 + sum(other.is_waiting and not set(other.gpus).isdisjoint(entry.gpus) for other in others)
        summary = f"{counted(count, 'GPU')}, and {len(gpus) - len(obstacles)} of {len(gpus)} are free."
        if time.monotonic() >= deadline + _LET_AHEAD_S * (place > 1):
            raise ClaimError("\n".join([f"This job needs {summary}", *obstacles, "Ask for fewer, or allow a wait."]))
        if place != said_place and time.monotonic() < deadline:
            say("\n".join([f"waiting: this job is number {place} in line. It needs {summary}", *obstacles]))
            said_place = place
        time.sleep(_POLL_EVERY_S)


def _take(
    folder: LockFolder, gpus: list[Gpu], count: int, others: list[tickets.Entry], obstacles: list[str]
) -> list[str]:
    """All or nothing. What stands in the way is added to ``obstacles``."""
    held, keep = {}, []
    try:
        for gpu in gpus:
            outcome = _try_to_take(folder, gpu, [other for other in others if gpu.uuid in other.gpus])
            if isinstance(outcome, str):
                obstacles.append(f"  GPU {gpu.index} ({gpu.name or 'unknown model'}): {outcome}")
            else:
                held[gpu.index] = outcome
        if len(held) >= count:
            links = nvml.list_links(list(held)) if count > 1 else {}
            keep = best_set([gpu for gpu in gpus if gpu.index in held], count, links)
    finally:
        for index in set(held) - {gpu.index for gpu in keep}:
            os.close(held[index])
    heirs.pass_on(held[gpu.index] for gpu in keep)
    return [str(gpu.uuid) for gpu in keep]


def _try_to_take(folder: LockFolder, gpu: Gpu, others: list[tickets.Entry]) -> int | str:
    if gpu.uuid is None or gpu.users is None:
        return "NVML does not tell who uses it"
    try:
        fd = folder.take(gpu.uuid)
    except OSError as error:
        return f"its lock file in {claim_locks.FOLDER} cannot be used ({error.strerror})"
    if fd is None:
        name = next((f", the run `{other.name}`" for other in others if not other.is_waiting), "")
        return f"claimed by {procfs.describe(claim_locks.find_holder(gpu.uuid))}{name}"
    if gpu.users:
        obstacle = f"in use by {', '.join(_name_user(user) for user in gpu.users)}"
    elif gpu.has_hidden_user:
        obstacle = f"in use by a process that cannot be seen from here ({gpu.memory_used_mib} MiB)"
    elif gpu.refuses_compute:
        obstacle = "its compute mode is 'prohibited'"
    elif ahead := next((other for other in others if other.is_waiting), None):
        obstacle = f"kept for `{ahead.name}`, which has waited longer"
    else:
        return fd
    os.close(fd)
    return obstacle


def _name_user(user: nvml.User) -> str:
    command = procfs.short_command(user.pid)
    return f"{user}, {command}" if command else str(user)


def _visible_gpus(count: int) -> list[Gpu]:
    gpus = nvml.list_gpus()
    visible = [gpus[index] for index in sorted(visibility.visible_indices([gpu.uuid or "" for gpu in gpus]))]
    if count > len(visible):
        raise ClaimError(
            f"This job needs {counted(count, 'GPU')}, and only {len(visible)} of {len(gpus)} are visible. "
            "Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    by_number = len(visible) < len(gpus) and os.environ[visibility.VARIABLE].strip()[0].isdigit()
    if by_number and len({gpu.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        say_once("the GPUs differ, so the numbers in CUDA_VISIBLE_DEVICES are taken to be those of nvidia-smi.")
    return visible


def _inherit(count: int) -> list[str]:
    """The claim of the process that started this one, or an earlier one of its own."""
    claimed = os.environ.get(CLAIM_VARIABLE)
    if not claimed or claimed != os.environ.get(visibility.VARIABLE):
        return []
    uuids = claimed.split(",")
    holders = [each.file_name for each in tickets.read_all() if not each.is_waiting and set(each.gpus) & set(uuids)]
    if holders and os.environ.get(_TICKET_VARIABLE) not in holders:
        return []  # the environment has outlived its job, as in tmux, and another job has those GPUs now
    if len(uuids) != count:
        raise ClaimError(f"This job has claimed {counted(len(uuids), 'GPU')} already, and cannot claim {count} now.")
    with claim_locks.take_turn() as folder:
        _join(folder, uuids)
    return uuids


def _join_sibling(folder: LockFolder, gpus: list[Gpu], count: int) -> list[str]:
    """Share the claim of another rank of this job.

    Under torchrun or srun, every rank of a node runs the same call, and the first one claims for all.
    """
    if not _launch(os.environ):
        return []
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid and _is_sibling(claim_locks.find_holder(gpu.uuid))]
    return uuids if len(uuids) == count and _join(folder, uuids) else []


def _join(folder: LockFolder, uuids: list[str]) -> bool:
    fds = [folder.take(uuid, join=True) for uuid in uuids]
    heirs.pass_on(filter(None, fds))
    return all(fds)


def _is_sibling(pid: int | None) -> bool:
    is_beside_us = "TORCHELASTIC_RUN_ID" not in os.environ or pid in procfs.children(os.getppid())
    return pid is not None and is_beside_us and _launch(procfs.environment(pid)) == _launch(os.environ)


def _launch(environment: Mapping[str, str]) -> tuple[str, ...]:
    """What the ranks of one launch have in common. Empty for a process that is on its own."""
    if "TORCHELASTIC_RUN_ID" in environment:
        return (environment["TORCHELASTIC_RUN_ID"],)
    is_one_of_several = environment.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return (environment.get("SLURM_JOB_ID", ""), environment.get("SLURM_STEP_ID", "")) if is_one_of_several else ()


def _cuda_has_started() -> bool:
    """``torch.cuda.is_available()`` starts the driver, and torch still says that it is not initialized."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized()) or cuda_driver.has_started()
