"""Models whose parameters change while they train: ``changing.py RANKS VARIANT...``, under torchrun.

A variant is a change, a loop and options, joined by ``+``. For each, the program says whether the replicas are equal,
and whether they match a plain loop over the whole batch.
"""

import contextlib
import gc
import sys
import weakref

import torch
import torch.distributed as dist
from common import DEVICE, make_trainer, pl, points, say
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from lit_gpuguard import same_on_all_ranks

RANKS, STEPS = int(sys.argv[1]), 14
hook_calls = []


class Scene(nn.Module):
    def __init__(self, words):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.earlier, self.passes = words, [], 0
        self.means = nn.Parameter(torch.randn(4, 6))
        self.net = nn.Linear(6, 1).requires_grad_("alone" not in words)
        self.backbone = nn.Linear(6, 6).requires_grad_(False)
        self.heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(0 if "alone" in words else 4))
        self.pull = torch.zeros(4)
        if "early" in words:
            self.heads[0].weight.register_hook(lambda gradient: gradient * 2)
        if "buffer" in words:
            del self.pull
            self.register_buffer("pull", torch.zeros(4))

    def forward(self, batch):
        if "checkpointed" in self.words:
            features = checkpoint(self.backbone, batch.clone().requires_grad_(), use_reentrant=True)
        else:
            features = self.backbone(batch)
        distances = (batch[:, None] - self.means).square().sum(-1)
        if len(self.pull) == len(self.means):
            self.pull = self.pull.to(batch.device) + (-distances.detach()).softmax(1).sum(0)
        loss = -(-distances).logsumexp(1).mean() + self.net(features).square().mean()
        self.passes += 1
        if "early" in self.words and self.passes % 2 == 0:  # only the pass that DDP does not reduce uses the heads
            return loss
        return loss + sum(head(features).square().mean() for head in self.heads)

    def change(self, step, optimizer, rank):
        if step and step % 4 == 0 and not ("on_rank_1" in self.words and rank != 1):
            with torch.no_grad():
                getattr(self, self.words[0])(optimizer, rank)

    def set_means(self, values, optimizer):
        self.earlier.append(weakref.ref(self.means))
        optimizer.state.pop(self.means, None)
        self.means = optimizer.param_groups[0]["params"][0] = nn.Parameter(values)

    def replace(self, optimizer, rank):
        self.set_means(torch.cat([self.means, self.means[:2] + 0.5]), optimizer)

    def permute(self, optimizer, rank):
        self.set_means(self.means.roll(rank, 0), optimizer)

    def by_views(self, optimizer, rank):
        with same_on_all_ranks(sum=[self.pull]) if "together" in self.words else contextlib.nullcontext():
            clones = self.means[self.pull > self.pull.mean()]
            self.set_means(torch.cat([self.means, clones + torch.randn(clones.shape).to(clones) / 10]), optimizer)
        self.pull = torch.zeros(len(self.means), device=self.means.device)

    def resize(self, optimizer, rank):
        self.means.data, self.means.grad = torch.cat([self.means, self.means[:2] + 0.5]), None
        optimizer.state.pop(self.means, None)

    def budget(self, optimizer, rank):
        """It ends at the old shape."""
        self.resize(optimizer, rank)
        self.means.data = self.means.data[2:].clone()

    def add(self, optimizer, rank):
        with same_on_all_ranks():
            self.heads.append(nn.Linear(6, 1).to(self.means.device))
        optimizer.add_param_group({"params": self.heads[-1].parameters()})

    def remove(self, optimizer, rank):
        del self.heads[0]

    def unfreeze(self, optimizer, rank):
        self.backbone.requires_grad_(True)

    def attach(self, optimizer, rank):
        """A network for a metric, which nothing trains."""
        self.critic = nn.Linear(2, 2).to(self.means.device)
        self.critic.weight += rank

    def average(self, optimizer, rank):
        """It is equal on all ranks, asks for gradients, and gets none."""
        self.critic = torch.optim.swa_utils.AveragedModel(self.net)

    def attach_and_replace(self, optimizer, rank):
        if rank == 0:
            self.attach(optimizer, rank)
        self.replace(optimizer, rank)

    def make_optimizer(self):
        others = [parameter for parameter in self.parameters() if parameter is not self.means]
        return torch.optim.SGD([{"params": [self.means]}, {"params": others}], 0.02, momentum=0.5)


def list_batches(words, rank=None):
    """Each step has two batches where it accumulates."""
    whole = [points(2 * RANKS, seed) for seed in range(STEPS * (1 + ("accumulating" in words)))]
    return whole if rank is None else [batch[rank::RANKS] for batch in whole]


def count_calls(state, bucket):
    hook_calls.append(bucket.buffer().numel())
    return default_hooks.allreduce_hook(state, bucket)


def list_ddp_options(words):
    names = {"unused": "find_unused_parameters", "views": "gradient_as_bucket_view", "static": "static_graph"}
    return {option: True for word, option in names.items() if word in words}


def add_hook(ddp, words):
    if "hook" in words:
        ddp.register_comm_hook(None, count_calls)
    if "powersgd" in words:
        ddp.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)


class Model(pl.LightningModule):
    def __init__(self, words):
        super().__init__()
        self.words, self.scene, self.automatic_optimization = words, Scene(words), "manual" not in words
        if "ignored" in words:
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ["scene.means"])

    def on_train_start(self):
        torch.manual_seed(self.global_rank)
        add_hook(self.trainer.strategy.model, self.words)

    def change(self, index):
        if "accumulating" not in self.words or index % 2 == 0:
            self.scene.change(self.global_step, self.trainer.optimizers[0], self.global_rank)

    def on_train_batch_start(self, batch, index):
        if not {"in_step", "after_loss"} & set(self.words):
            self.change(index)

    def training_step(self, batch, index):
        if "in_step" in self.words:
            self.change(index)
        loss = self.scene(batch)
        if "after_loss" in self.words:
            self.change(index)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        return self.scene.make_optimizer()


def train_with_trainer(words):
    options = {"accumulate_grad_batches": 1 + ("accumulating" in words), "max_epochs": 1, "devices": RANKS}
    options["use_distributed_sampler"] = False
    options |= {"precision": "bf16-mixed"} if "mixed" in words else {}
    trainer, model = make_trainer(list_ddp_options(words), "popen", **options), Model(words)
    batches = list_batches(words, trainer.global_rank)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None, generator=torch.Generator()))
    return model.scene


def train_with_fabric(words):
    from lightning.fabric import Fabric

    from lit_gpuguard.fabric import SafeDDP

    fabric = Fabric(accelerator=DEVICE, devices=RANKS, strategy=SafeDDP(**list_ddp_options(words)))
    fabric.launch()
    scene = Scene(words)
    model = torch.compile(scene, backend="eager") if "compiled" in words else scene
    model, optimizer = fabric.setup(model, scene.make_optimizer())
    torch.manual_seed(fabric.global_rank)
    for step, batch in enumerate(list_batches(words, fabric.global_rank)):
        scene.change(step, optimizer, fabric.global_rank)
        if "preview" in words and step in (4, 6):
            if fabric.global_rank == 0:
                model(batch.to(fabric.device))
            fabric.barrier()
        optimizer.zero_grad()
        fabric.backward(model(batch.to(fabric.device)))
        optimizer.step()
    return scene


def train_alone(words):
    scene, batches = Scene(words), list_batches(words)
    optimizer, each = scene.make_optimizer(), len(batches) // STEPS
    torch.manual_seed(0)
    size, dist.get_world_size = dist.get_world_size, lambda: 1
    for step in range(STEPS):
        scene.change(step, optimizer, 0)
        optimizer.zero_grad()
        for batch in batches[step * each :][:each]:
            (scene(batch) / each).backward()
        optimizer.step()
    dist.get_world_size = size
    return scene


def flatten(scene):
    return torch.cat([p.detach().cpu().flatten() for name, p in scene.named_parameters() if "critic" not in name])


for variant in sys.argv[2:]:
    words = variant.split("+")
    hook_calls.clear()
    scene = (train_with_fabric if "fabric" in words else train_with_trainer)(words)
    gc.collect()
    own, replicas = flatten(scene), [None] * RANKS
    dist.all_gather_object(replicas, own.tolist())
    if dist.get_rank() == 0:
        whole = flatten(train_alone(words))
        facts = ["equal" if replicas.count(replicas[0]) == RANKS else "different"]
        facts += ["matches"] * (own.shape == whole.shape and torch.allclose(own, whole, atol=1e-4))
        facts += ["freed"] * all(earlier() is None for earlier in scene.earlier)
        facts += ["hooked"] * (len(hook_calls) >= STEPS)
        say(f"{variant}: {' '.join(facts)}. Sums {[sum(replica) for replica in replicas]}")
    dist.barrier()
