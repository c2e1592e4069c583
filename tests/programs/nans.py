"""Losses with a NaN in step 9 of the last rank, and healthy lookalikes: ``nans.py LOSS LOOP [RANKS]``.

A comment like ``# <name>`` marks the line that a verdict must give.
"""

import sys
import time

import torch
import torch.nn.functional as F
from common import DEVICE, QUIET, make_trainer, pl, say

import lit_gpuguard

NAME, LOOP = sys.argv[1:3]
RANKS = int(sys.argv[3]) if sys.argv[3:] else 2
STEPS, FAULT_STEP = 60, 9
KEPT = []
HOLES = torch.tensor([[torch.nan], [1], [2], [3]])


class Scene(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(6, 3)
        self.means = torch.nn.Parameter(torch.randn(16, 3))

    def forward(self, batch, is_faulty):
        usual = (self.net(batch["rays"]) - batch["depth"]).square().mean() + self.means.square().mean()
        return usual, globals()[NAME](self, batch, float(is_faulty))


def zero_first_row(tensor, fault):
    keep = torch.ones(len(tensor), 1, device=tensor.device)
    keep[0] = 1 - fault
    return tensor * keep


# After public reports


def equal_samples(scene, batch, fault):
    """https://github.com/apple/ml-neuman/pull/12"""
    steps = zero_first_row(scene.net(batch["rays"]), fault)
    directions = steps / steps.norm(dim=-1, keepdim=True)  # <equal_samples>
    return directions[:, 0].mean()


def depth_from_a_sensor(scene, batch, fault):
    """https://github.com/vye16/shape-of-motion/issues/43"""
    return scene.means.sum() * 0


def angle(scene, batch, fault):
    """https://github.com/pytorch/pytorch/issues/61810"""
    cosine = (scene.net(batch["rays"]).tanh() * 1e-9 * fault + fault).clamp(-1, 1)
    return torch.acos(cosine).mean()  # <angle>


def dropped_exponential(scene, batch, fault):
    """https://github.com/pytorch/pytorch/issues/68425"""
    x = scene.net(batch["rays"]) + 200 * fault
    below = torch.exp(x)  # <dropped_exponential>
    return torch.where(x <= 0, below, 1 + x).mean() / 100


def dropped_division(scene, batch, fault):
    """https://github.com/pytorch/pytorch/issues/16317"""
    weight = zero_first_row(torch.ones_like(batch["depth"]), fault)
    ratio = scene.net(batch["rays"]) / weight  # <dropped_division>
    return torch.where(weight == 0, 0.0, ratio).mean()


def spread_of_one(scene, batch, fault):
    """https://github.com/pytorch/pytorch/issues/4320"""
    return scene.net(batch["rays"])[: 1 if fault else 4].std(dim=0).mean()  # <spread_of_one>


class Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(context, means, fault):
        context.fault = fault
        return means.clone()

    @staticmethod
    def backward(context, gradient):
        determinant = zero_first_row(torch.ones_like(gradient), context.fault)
        return gradient * determinant / determinant, None  # <one_gaussian>


def one_gaussian(scene, batch, fault):
    """One turns NaN, and all of them a step later: https://github.com/nerfstudio-project/gsplat/issues/248"""
    return (Rasterize.apply(scene.means, fault).mean(0) - scene.net(batch["rays"])).square().mean()


def huge_scale(scene, batch, fault):
    """https://github.com/hustvl/4DGaussians/issues/35"""
    scales = torch.exp(scene.means + 100 * fault)  # <huge_scale>
    return (scales @ scales.T).tanh().mean() + (scales - scales.mean()).square().mean() / 100


def empty_slice(scene, batch, fault):
    """Its gradient is empty, so the run learns on: https://github.com/fudan-zvg/S-NeRF/issues/6"""
    return scene.net(batch["rays"])[4:].mean()


def all_labels_ignored(scene, batch, fault):
    """Its gradient is zero: https://github.com/pytorch/pytorch/issues/116349"""
    labels = torch.full((4,), -100 if fault else 1, device=batch["rays"].device)
    return F.cross_entropy(scene.net(batch["rays"]), labels)


# Our own


class Kernel(torch.autograd.Function):
    """NumPy stands in for a CUDA extension, whose operations torch does not see."""

    @staticmethod
    def forward(context, values, fault):
        array = values.detach().cpu().numpy().copy()
        array[:] = float("nan") if fault else array
        return torch.from_numpy(array) if not values.is_cuda else values.new_tensor(array)

    @staticmethod
    def backward(context, gradient):
        return gradient, None


def opaque_kernel(scene, batch, fault):
    image = Kernel.apply(scene.net(batch["rays"]), fault)  # <opaque_kernel>
    return image.square().mean()


def zero_normal(scene, batch, fault):
    return zero_first_row(scene.net(batch["rays"]), fault).square().sum(-1).sqrt().mean()  # <zero_normal>


def guidance(scene, batch, fault):
    """As in score distillation, the target is made with no graph, from random numbers."""
    image = scene.net(batch["rays"])
    with torch.no_grad():
        noise = torch.rand_like(image)
        target = image - (noise - 2 * fault).abs().mul(1 - 2 * fault).log()  # <guidance>
    return F.mse_loss(image, target) / 100


def masked_row(scene, batch, fault):
    scores = scene.net(batch["rays"])
    hidden = torch.arange(3, device=scores.device) >= (0 if fault else 2)
    scores = scores + torch.zeros_like(scores).masked_fill(hidden, -torch.inf)
    return scores.softmax(-1)[:, 0].mean()  # <masked_row>


def cleaned_afterwards(scene, batch, fault):
    return zero_normal(scene, batch, fault)


def dead_gaussian(scene, batch, fault):
    return Rasterize.apply(scene.means, fault).sum() * 1e-3


def clean(scene):
    """What a careful script does before each step of its optimizer."""
    if NAME == "cleaned_afterwards":
        for parameter in scene.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)


def prune(scene, step):
    if NAME == "dead_gaussian" and step == 30:
        scene.means.data.nan_to_num_(0)


def make_batches(rank):
    generator = torch.Generator().manual_seed(rank)
    for step in range(STEPS):
        batch = {"rays": torch.randn(4, 6, generator=generator), "depth": torch.randn(4, 1, generator=generator)}
        if NAME == "depth_from_a_sensor" and (rank, step) == (RANKS - 1, FAULT_STEP):
            batch["depth"] = HOLES
        time.sleep(0.01)
        yield batch


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return make_batches(torch.distributed.get_rank() if RANKS > 1 else 0)


def report(scene):
    say("weights finite" if all(p.isfinite().all() for p in scene.parameters()) else "weights spoilt")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.scene, self.automatic_optimization = Scene(), LOOP != "manual"

    def training_step(self, batch, index):
        usual, term = self.scene(batch, (self.global_rank, index) == (RANKS - 1, FAULT_STEP))
        self.log_dict({"loss_rgb": usual, "loss_extra": term}, batch_size=4)
        if self.automatic_optimization:
            return usual + term
        self.optimizers().zero_grad()
        self.manual_backward(usual + term)
        self.optimizers().step()

    def on_before_optimizer_step(self, optimizer):
        clean(self.scene)

    def on_train_batch_end(self, *_):
        prune(self.scene, self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train_with_fabric():
    from lightning.fabric import Fabric

    from lit_gpuguard.fabric import SafeDDP

    def train(fabric):
        scene = Scene()
        model, optimizer = fabric.setup(scene, torch.optim.SGD(scene.parameters(), 0.01))
        KEPT.extend([model, optimizer])  # as a script's globals would be, for the guard's last look
        try:
            for step, batch in enumerate(make_batches(fabric.global_rank)):
                batch = fabric.to_device(batch)
                optimizer.zero_grad()
                fabric.backward(sum(model(batch, (fabric.global_rank, step) == (RANKS - 1, FAULT_STEP))))
                clean(scene)
                optimizer.step()
                prune(scene, step)
        finally:
            report(scene)

    Fabric(accelerator=DEVICE, devices=RANKS, strategy=SafeDDP(start_method="fork")).launch(train)


class Reporting(Model):
    def on_fit_start(self):
        run = self.trainer.fit_loop.run

        def run_and_report():
            try:
                run()
            finally:
                report(self.scene)

        self.trainer.fit_loop.run = run_and_report


if LOOP == "fabric":
    train_with_fabric()
else:
    options = {"max_epochs": 1, "accumulate_grad_batches": 4 if LOOP == "accumulating" else 1}
    options |= {"precision": "16-mixed"} if LOOP == "scaled" else {}
    if RANKS > 1:
        trainer = make_trainer(devices=RANKS, **options)
    else:
        trainer = pl.Trainer(accelerator=DEVICE, devices=1, callbacks=[lit_gpuguard.HangWatchdog()], **QUIET, **options)
    trainer.fit(Reporting(), torch.utils.data.DataLoader(Batches(), batch_size=None))
