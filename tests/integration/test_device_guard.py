"""``DeviceGuard``. The meta device stands in for another rank's GPU."""

import types

import pytest
import torch

from lit_gpuguard import DeviceError
from lit_gpuguard.api import device_guard
from lit_gpuguard.rank.store_scope import StoreScope

ELSEWHERE = torch.ones(1, device="meta")


class RasterizeCudaContext:
    def __init__(self, device=None):
        pass


def trainer_on(device):
    return types.SimpleNamespace(global_rank=1, strategy=types.SimpleNamespace(root_device=torch.device(device)))


def run_batches(model, batches, trainer=None):
    guard, trainer = device_guard.DeviceGuardLogic(), trainer or trainer_on("cpu")
    guard.setup(trainer, model, "fit")
    guard.on_fit_start(trainer, model)
    for index, batch in enumerate(batches):
        guard.on_train_batch_start(trainer, model, batch, index)


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        (lambda inner: setattr(inner, "weight", torch.nn.Parameter(ELSEWHERE)), "model.geometry.weight"),
        (lambda inner: inner.register_buffer("grid", ELSEWHERE), "model.geometry.grid"),
        (lambda inner: setattr(inner, "background", ELSEWHERE), "model.geometry.background"),
        (
            lambda inner: setattr(inner, "gaussians", types.SimpleNamespace(xyz=[ELSEWHERE])),
            "geometry.gaussians.xyz[0]",
        ),
    ],
)
def test_the_wrong_attribute_is_named(plant, path):
    model = torch.nn.ModuleDict({"geometry": torch.nn.Linear(1, 1)})
    model.geometry.cycle = [model]
    run_batches(model, [torch.ones(1)])
    plant(model.geometry)
    with pytest.raises(DeviceError) as raised:
        run_batches(model, [])
    assert f"{path} is on meta, but rank 1 runs on cpu" in str(raised.value)


def test_only_the_first_batches_are_checked():
    with pytest.raises(DeviceError, match=r"batch\['camera'\] is on meta"):
        run_batches(torch.nn.Module(), [{}, {}, {"camera": ELSEWHERE}])
    run_batches(torch.nn.Module(), [{}, {}, {}, {"camera": ELSEWHERE}])


def test_the_current_device_and_nvdiffrasts_contexts(monkeypatch):
    device_guard._note_devices_of_contexts(types.SimpleNamespace(RasterizeCudaContext=RasterizeCudaContext))
    model, trainer = torch.nn.Linear(1, 1), trainer_on("cuda:1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    made_too_early = RasterizeCudaContext()
    with pytest.raises(DeviceError, match="current device is cuda:0, but rank 1 runs on cuda:1"):
        run_batches(model, [], trainer)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    model.context = RasterizeCudaContext(device="cuda:1")
    run_batches(model, [], trainer)
    model.context = made_too_early
    with pytest.raises(DeviceError, match=r"model.context \(an nvdiffrast context\) is on cuda:0"):
        run_batches(model, [], trainer)


def test_two_ranks_on_one_gpu():
    scope = StoreScope(torch.distributed.HashStore(), "gpus")
    for rank, gpu in enumerate(["GPU a on x", "GPU b on x", "GPU a on y"]):
        device_guard.check_one_rank_per_gpu(scope, rank, gpu)
    with pytest.raises(DeviceError, match="ranks 1 and 3 both use GPU b on x"):
        device_guard.check_one_rank_per_gpu(scope, 3, "GPU b on x")
