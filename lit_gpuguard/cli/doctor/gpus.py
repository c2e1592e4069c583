"""The doctor's checks of the GPUs and of the paths between them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from tqdm import tqdm

from lit_gpuguard.cli.doctor import history
from lit_gpuguard.cli.doctor.finding import Finding, Level
from lit_gpuguard.errors import LaunchError
from lit_gpuguard.gpu import auto, nvml, pci, presets, probe, visibility
from lit_gpuguard.gpu.nvml import Gpu, Link, User
from lit_gpuguard.system import procfs
from lit_gpuguard.system.packages import torch_cuda

_HARDWARE_FIX = "Turn off ACS and the IOMMU in the BIOS, or update the driver."
_CONTAINER_FIX = "In Docker, start the container with `--cap-add SYS_NICE --shm-size=8g`."


def examine() -> Iterator[Finding]:
    usable: list[Gpu] = []
    try:
        gpus = nvml.list_gpus()
        if not gpus:
            raise nvml.Unavailable("the driver lists none")
        yield from map(_describe, gpus)
        if any(entry.startswith("MIG-") for entry in visibility.entries() or ()):
            raise nvml.Unavailable("only MIG slices are visible, and NCCL does not connect those")
        usable = [gpus[index] for index in visibility.visible_indices([gpu.uuid or "" for gpu in gpus])]
        yield Finding(Level.OK, "driver", f"{nvml.driver_version()}; {len(usable)} of {len(gpus)} GPUs are visible")
        if len(gpus) > 1:
            yield Finding(Level.OK, "links", _matrix(len(gpus), nvml.list_links([gpu.index for gpu in gpus])))
            yield from _platform()
    except nvml.Unavailable as error:
        if error.hung:
            usable = []
            yield Finding(
                Level.PROBLEM, "driver", str(error), "Look for Xid errors in `dmesg`, and reboot the machine."
            )
        else:
            yield Finding(Level.NOTE, "GPUs", f"no GPU was found ({error})")
    except LaunchError as error:
        yield Finding(Level.PROBLEM, "GPUs", str(error), f"Correct or unset {visibility.VARIABLE}.")
    if usable and not torch_cuda():
        yield Finding(Level.PROBLEM, "torch", "this torch cannot use the GPUs", "Install a CUDA build of torch.")
    if chosen := presets.user_choices():
        yield Finding(
            Level.NOTE, "NCCL", "\n".join(f"{name}={value} from {by}" for name, (value, by) in chosen.items())
        )
    if usable and torch_cuda():
        devices = {gpu.index: gpu.uuid or str(gpu.index) for gpu in usable}
        yield from probe_paths(devices, "nccl")
        yield history.examine(devices[usable[0].index])
    else:
        yield _probe_loopback()


def probe_paths(devices: dict[int, str], backend: str) -> Iterator[Finding]:
    """``devices`` maps each GPU's number to its entry for ``CUDA_VISIBLE_DEVICES``."""
    results = dict(auto.try_candidates(list(devices.values()), backend))
    preset, last = list(results.items())[-1]
    if results[None].problem is None:
        yield Finding(Level.OK, "probe", f"{backend} works on {len(devices)} GPUs, {_speed(last)}")
        return
    if last.lacks_room:
        yield Finding(
            Level.NOTE, "probe", f"the GPUs are too busy to be probed: {last.problem}", "Try when they are free."
        )
        return
    lines, fixes = [f"with the default settings, {results[None].problem}"], []
    if last.problem is None:
        lines.append(f"with the preset {preset}, it works, {_speed(last)}")
        fixes.append(f"Use nccl='{preset}' or nccl='auto'.")
    if last.problem is None and preset in ("no-cumem", "no-shm"):
        yield Finding(Level.PROBLEM, "probe", "\n".join(lines), f"{fixes[0]} {_CONTAINER_FIX}")
        return
    pairs = list(combinations(devices, 2))
    tested = tqdm(pairs, desc="probing pairs", leave=False, disable=len(pairs) < 2)
    failing = [pair for pair in tested if len(pairs) == 1 or probe.probe([devices[n] for n in pair], backend).problem]
    if failing:
        lines.append(f"pairs that fail: {', '.join(f'{one}-{other}' for one, other in failing)}")
    working = _largest_set(list(devices), set(failing))
    if 1 < len(working) < len(devices) and not probe.probe([devices[number] for number in working], backend).problem:
        chosen = f"CUDA_DEVICE_ORDER=PCI_BUS_ID {visibility.VARIABLE}={','.join(map(str, working))}"
        fixes.append(f"These GPUs work together with no preset: {chosen}.")
    yield Finding(Level.PROBLEM, "probe", "\n".join(lines), " ".join([*fixes, _HARDWARE_FIX]))


def _largest_set(numbers: list[int], failing: set[tuple[int, int]]) -> tuple[int, ...]:
    sets = (chosen for size in range(len(numbers), 0, -1) for chosen in combinations(numbers, size))
    return next(chosen for chosen in sets if failing.isdisjoint(combinations(chosen, 2)))


def _probe_loopback() -> Finding:
    result = probe.probe(["", ""], "gloo")
    if result.problem:
        return Finding(Level.PROBLEM, "probe", f"with gloo on loopback, {result.problem}", "Check that torch imports.")
    return Finding(Level.OK, "probe", f"gloo works on loopback, {_speed(result)}")


def _speed(result: probe.Result) -> str:
    return f"all-reduce at {result.gigabytes_per_s:.2f} GB/s"


def _describe(gpu: Gpu) -> Finding:
    memory = f"{gpu.memory_used_mib} of {gpu.memory_total_mib} MiB used" if gpu.memory_total_mib else "memory unknown"
    users = "users unknown" if gpu.users is None else ", ".join(map(_describe_user, gpu.users[:4])) or "free"
    if gpu.has_hidden_user:
        users = "in use by a process that cannot be seen from here"
    text = f"{gpu.name or 'unknown model'}, {memory}, {users}" + (", drives a display" if gpu.drives_display else "")
    return Finding(Level.OK if users == "free" else Level.NOTE, f"GPU {gpu.index}", text)


def _describe_user(user: User) -> str:
    return procfs.describe(user.pid) + (f" ({user.memory_mib} MiB)" if user.memory_mib else "")


def _matrix(size: int, links: dict[tuple[int, int], Link]) -> str:
    def cell(link: Link | None) -> str:
        if link is None:
            return "."
        return "NV" if link.nvlink else {True: "P2P", False: "-", None: "?"}[link.peer_to_peer]

    rows = [
        ["", *map(str, range(size))],
        *([str(a), *(cell(links.get((a, b))) for b in range(size))] for a in range(size)),
    ]
    legend = "NV: NVLink, P2P: peer-to-peer over PCIe, -: through host memory"
    return "\n".join([legend, *("".join(f"{cell:>4}" for cell in row) for row in rows)])


def _platform() -> Iterator[Finding]:
    bridges, fix = pci.bridges_with_acs(), f"Only if the probe fails: {_HARDWARE_FIX}"
    if bridges:
        yield Finding(Level.NOTE, "ACS", f"{len(bridges)} PCI bridges redirect peer-to-peer traffic", fix)
    else:
        yield Finding(Level.OK, "ACS", "cannot be read here; it takes root" if bridges is None else "off")
    translates = pci.iommu_translates()
    text = "translates addresses" if translates else "off or in pass-through"
    yield Finding(Level.NOTE if translates else Level.OK, "IOMMU", text, fix if translates else None)
