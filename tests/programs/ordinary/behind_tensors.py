"""Scripts whose state hangs on a tensor or on DDP. Losing it leaves the first step's loss as it was."""

import torch
import torch.distributed as dist
from kit import Classifier, KillAt, case, digest, fit, result
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks


def clip_by_usual_norm():
    usual = None

    def clip(gradient):
        nonlocal usual
        norm = gradient.norm().item() + 1e-12
        usual = norm if usual is None else 0.9 * usual + 0.1 * norm
        return gradient * min(1.0, 0.5 * usual / norm)

    return clip


@case
def hooks_and_attributes_of_parameters():
    """One parameter has its hook from the start, one gets it later, and one is replaced together with its own."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net[0].weight.register_hook(clip_by_usual_norm())
            self.net[0].weight.visits = torch.zeros(())

        def on_before_optimizer_step(self, optimizer):
            self.net[0].weight.visits += 1
            self.net[0].weight.grad += 1 / self.net[0].weight.visits

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.net[0].bias.register_hook(clip_by_usual_norm())
                self.net[-1].bias = nn.Parameter(torch.zeros(3))
                self.net[-1].bias.register_hook(clip_by_usual_norm())
                self.trainer.optimizers[0].add_param_group({"params": [self.net[-1].bias]})

    fit(model := Model(), KillAt(20))
    result(weights=digest(model))


@case
def gradients_between_steps():
    """Two offsets add up their gradients over seven steps, and each step reads those of the step before."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.offsets, self.seen = [torch.zeros(6, requires_grad=True)], 0.0

        def on_train_start(self):
            self.offsets.append(torch.zeros(6, requires_grad=True))

        def training_step(self, batch, index):
            if (gradient := self.net[0].weight.grad) is not None:
                self.seen += gradient.norm().item()
            return self.loss((batch[0] + sum(self.offsets), batch[1]))

        def on_train_batch_end(self, *_):
            for offset in self.offsets if self.global_step % 7 == 0 else ():
                offset.data -= offset.grad
                offset.grad = None

    fit(model := Model(), KillAt(20), limit_val_batches=0)
    result(weights=digest(model), seen=model.seen)


@case
def hooks_that_write_into_the_models_dict():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.norms, self.options = {}, {"floor": [1e-6]}

        def on_train_start(self):
            norms, floor = self.norms, self.options["floor"]
            for name, weight in self.named_parameters():
                weight.register_hook(lambda gradient, name=name: norms.update({name: gradient.norm() + floor[0]}))

        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 25:
                self.options["floor"][0] = 1.0
            for name, weight in self.named_parameters():
                weight.grad /= self.norms[name]

    fit(model := Model(), KillAt(20))
    result(weights=digest(model))


def send_signs(residuals, bucket):
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients()):
        whole = gradient + residuals.get(parameter, 0.0)
        gradient.copy_(whole.sign() * whole.abs().max() / 2)
        residuals[parameter] = whole - gradient
    return default_hooks.allreduce_hook(None, bucket)


def fit_on_two_ranks(model):
    trainer = fit(model, KillAt(10), devices=2, strategy="ddp_fork")
    result(weights=digest(model), is_finished=trainer.state.finished)


@case
def state_that_only_a_communication_hook_holds():
    class Model(Classifier):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook({}, send_signs)

    fit_on_two_ranks(Model())


@case
def communication_hook_after_a_warm_up():
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            if self.global_step == 1:
                self.trainer.strategy.model.register_comm_hook(dist.group.WORLD, default_hooks.fp16_compress_hook)

    fit_on_two_ranks(Model())
