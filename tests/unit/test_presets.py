"""NCCL presets, and the doctor's reasoning."""

import struct

import pytest

import lit_gpuguard
from lit_gpuguard.cli.doctor.gpus import probe_paths
from lit_gpuguard.gpu import pci, presets, probe
from lit_gpuguard.gpu.nvml import Link


@pytest.fixture
def environment(clean_environment, tmp_path, monkeypatch):
    clean_environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    monkeypatch.setattr(presets, "SYSTEM_CONF", str(tmp_path / "etc.conf"))
    return clean_environment


def nccl_variables(environment):
    return {name: value for name, value in environment.items() if "NCCL_" in name}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvlink-only", {"NCCL_P2P_LEVEL": "NVL"}),
        ("No-P2P", {"NCCL_P2P_DISABLE": "1"}),
        ("no-ib", {"NCCL_IB_DISABLE": "1"}),
        ("safe", {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}),
    ],
)
def test_a_preset_says_once_what_it_set_and_what_that_costs(environment, capsys, name, expected):
    lit_gpuguard.apply_nccl_preset(name)
    lit_gpuguard.apply_nccl_preset(name)
    (line,) = capsys.readouterr().err.splitlines()
    assert nccl_variables(environment) == expected
    assert "Cost: " in line and all(f"{variable}={value}" in line for variable, value in expected.items())


@pytest.mark.parametrize("place", ["environment", "etc.conf", ".nccl.conf", "named.conf"])
@pytest.mark.parametrize("choice", ["NCCL_P2P_DISABLE=0", "NCCL_P2P_LEVEL=SYS"])
def test_a_users_value_is_never_overridden(environment, tmp_path, capsys, place, choice):
    if place == "environment":
        environment.update([choice.split("=")])
    else:
        (tmp_path / place).write_bytes(f"# NCCL_IB_DISABLE=0\r\n{choice}\r\n".encode())
        environment |= {"NCCL_CONF_FILE": str(tmp_path / place)} if place == "named.conf" else {}
    before = nccl_variables(environment)
    lit_gpuguard.apply_nccl_preset("safe")
    assert nccl_variables(environment) == before | {"NCCL_IB_DISABLE": "1"}
    assert f"Kept {choice} from " in capsys.readouterr().err


@pytest.mark.parametrize(("version", "name"), [((2, 1), "NCCL_DESYNC_DEBUG"), ((2, 2), "TORCH_NCCL_DESYNC_DEBUG")])
def test_names_follow_torchs_version(environment, tmp_path, monkeypatch, version, name):
    monkeypatch.setattr(presets, "_torch_version", lambda: version)
    monkeypatch.chdir(tmp_path)
    lit_gpuguard.apply_nccl_preset("debug")
    assert set(nccl_variables(environment)) == {"NCCL_DEBUG", "NCCL_DEBUG_FILE", name}


def test_an_unknown_preset(environment):
    with pytest.raises(ValueError, match="Did you mean 'no-p2p'"):
        lit_gpuguard.apply_nccl_preset("nop2p")


@pytest.mark.parametrize(
    ("output", "lacks_room"),
    [
        ("torch.AcceleratorError: CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in the docs", True),
        (
            "DistBackendError: NCCL error\nncclUnhandledCudaError: failed\nLast error:\nCuda failure 2 'out of memory'",
            True,
        ),
        (f"RuntimeError: {'x' * 900} CUDA-capable device(s) is/are busy or unavailable\nAnotherError: x", True),
        ('RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":844', True),
        ("DistBackendError: NCCL error\nLast error:\nCuda failure 217 'peer access is not supported'", False),
    ],
)
def test_a_gpu_with_no_room_is_told_from_a_broken_one(output, lacks_room):
    assert probe.Result(probe.reason_for_crash(output)).lacks_room == lacks_room


def test_the_doctor_names_the_failing_pairs_and_what_works(environment, monkeypatch):
    def stand_in(devices, backend, preset=None):
        is_broken = preset not in ("no-p2p", "safe") and any({a, "3"} <= set(devices) for a in "01")
        return probe.Result("all-reduce hung") if is_broken else probe.Result(None, 5.0)

    monkeypatch.setattr(probe, "probe", stand_in)
    (finding,) = probe_paths({number: str(number) for number in range(4)}, "nccl")
    assert finding.level == "problem" and "pairs that fail: 0-3, 1-3" in finding.text
    assert "nccl='no-p2p'" in finding.fix and "CUDA_VISIBLE_DEVICES=0,1,2." in finding.fix


def test_acs_and_the_iommu_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(pci, "SYSFS", tmp_path)
    assert pci.bridges_with_acs() is None and not pci.iommu_translates()
    for name, control in {"0000:00:01.0": 0b11101, "0000:00:02.0": 0}.items():
        (bridge := tmp_path / "bus/pci/devices" / name).mkdir(parents=True)
        (bridge / "class").write_text("0x060400\n")
        capabilities = struct.pack("<I12xIHH", 0x110 << 20 | 0x0001, 0x000D, 0x1F, control)
        (bridge / "config").write_bytes(bytes(256) + capabilities + bytes(64))
    (group := tmp_path / "kernel/iommu_groups/0").mkdir(parents=True)
    (group / "type").write_text("DMA-FQ\n")
    assert pci.bridges_with_acs() == ["0000:00:01.0"] and pci.iommu_translates()


def test_a_line_that_nccl_does_not_understand_is_no_choice(environment, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_P2P_DISABLE = 1\n NCCL_P2P_LEVEL=SYS\n")
    lit_gpuguard.apply_nccl_preset("no-p2p")
    assert nccl_variables(environment) == {"NCCL_P2P_DISABLE": "1"}


@pytest.mark.parametrize(
    ("version", "is_blocked", "own", "expected"),
    [
        ("2.26.2", True, None, "0"),
        ("2.26.2", True, "1", "1"),
        ("2.26.2", False, None, None),
        ("2.21.5", True, None, None),
        ("2.27.3", True, None, None),
    ],
)
def test_nccls_host_allocations_are_off_only_where_docker_would_break_them(
    environment, monkeypatch, version, is_blocked, own, expected
):
    monkeypatch.setattr(presets.packages, "version", lambda name: version)
    monkeypatch.setattr(presets, "_is_numa_blocked", lambda: is_blocked)
    environment |= {"NCCL_CUMEM_HOST_ENABLE": own} if own else {}
    presets.avoid_known_failures()
    assert environment.get("NCCL_CUMEM_HOST_ENABLE") == expected


@pytest.mark.parametrize(
    ("link", "is_direct"),
    [(Link(True, True, 50), True), (Link(True, False, 20), True), (Link(True, False, 30), False), (None, True)],
)
def test_the_probe_copies_directly_only_where_nccl_would(monkeypatch, link, is_direct):
    monkeypatch.setattr(probe.nvml, "find_link", lambda *_: link)
    assert probe._is_direct(["0", "1", "2"], 0, 1) is is_direct
