"""Ways of training that keep state beside the weights and the optimiser."""

import copy
import random
from collections import deque, namedtuple

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from kit import Classifier, KillAt, batches, case, digest, fit, make_trainer, mlp, result, samples
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, softplus
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

Experience = namedtuple("Experience", "state action reward next_state")


@case
def gan_with_a_pool_of_fakes():
    """Both optimisers, the pool of old fakes (as in CycleGAN) and the generator's slower turn all carry on."""

    class Pool:
        def __init__(self, size):
            self.size, self.fakes = size, []

        def swap(self, fake):
            if len(self.fakes) < self.size:
                self.fakes.append(fake)
                return fake
            slot = random.randrange(self.size)
            old, self.fakes[slot] = self.fakes[slot], fake
            return old

    class GAN(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = mlp(inputs=2, outputs=6)
            self.critic = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 1))
            self.pool, self.critic_steps = Pool(5), 0

        def training_step(self, batch, index):
            for_generator, for_critic = self.optimizers()
            real, fake = batch[0], self.generator(torch.randn(4, 2))
            pooled = self.pool.swap(fake.detach())
            self.descend(for_critic, softplus(-self.critic(real)) + softplus(self.critic(pooled)))
            self.critic_steps += 1
            if self.critic_steps % 3 == 0:
                self.descend(for_generator, softplus(-self.critic(fake)))

        def descend(self, optimizer, losses):
            optimizer.zero_grad()
            self.manual_backward(losses.mean())
            optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.01, (0.5, 0.99)) for part in (self.generator, self.critic)]

    model = GAN()
    trainer = fit(model, KillAt(26))
    result(weights=digest(model), critic_steps=model.critic_steps, steps=trainer.global_step)


@case
def manual_accumulation_across_epochs():
    """Gradients summed over three batches, and not yet applied when an epoch ends, are neither lost nor doubled."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch) / 3)
            if (self.current_epoch * self.trainer.num_training_batches + index + 1) % 3 == 0:
                optimizer = self.optimizers()
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()
                self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    model = Model()
    trainer = fit(model, KillAt(6))
    result(weights=digest(model), steps=trainer.global_step)


@case
def dqn_with_a_replay_buffer():
    """As in Lightning's DQN example, the replay buffer, the environment and the reward so far belong to the run."""

    class Ring:
        """Six cells, with a reward in the last."""

        def __init__(self):
            self.cell = 0

        def observe(self):
            return np.eye(6, dtype=np.float32)[self.cell]

        def step(self, action):
            self.cell = (self.cell + action - 1) % 6
            return np.float32(self.cell == 5)

    class Replay(IterableDataset):
        def __init__(self, buffer):
            self.buffer = buffer

        def __iter__(self):
            yield from [self.buffer[i] for i in np.random.choice(len(self.buffer), 32, replace=False)]

    class DQN(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.target = mlp(), mlp()
            self.env, self.buffer, self.total_reward = Ring(), deque(maxlen=48), 0.0
            for _ in range(32):
                self.play(epsilon=1)

        @torch.no_grad()
        def play(self, epsilon):
            state = self.env.observe()
            explores = np.random.random() < epsilon
            action = np.random.randint(3) if explores else int(self.net(torch.from_numpy(state)).argmax())
            reward = self.env.step(action)
            self.buffer.append(Experience(state, action, reward, self.env.observe()))
            self.total_reward += float(reward)

        def training_step(self, batch, index):
            self.play(epsilon=1 - self.global_step / 40)
            if self.global_step % 5 == 0:
                self.target.load_state_dict(self.net.state_dict())
            expected = batch.reward + 0.9 * self.target(batch.next_state).detach().amax(1)
            return mse_loss(self.net(batch.state).gather(1, batch.action[:, None])[:, 0], expected)

        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters(), 0.01)

        def train_dataloader(self):
            return DataLoader(Replay(self.buffer), batch_size=4)

    model = DQN()
    make_trainer(KillAt(20)).fit(model)
    result(weights=digest(model), reward=model.total_reward, cell=model.env.cell)


@case
def hard_example_mining():
    """Each sample's last loss, kept in the sampler's weights, still decides what later epochs draw."""
    features, labels = samples().tensors
    sampler = WeightedRandomSampler(torch.ones(32), 32, generator=torch.Generator().manual_seed(5))

    class Model(Classifier):
        def training_step(self, rows, index):
            losses = self.loss((features[rows], labels[rows]), reduction="none")
            self.trainer.train_dataloader.sampler.weights[rows] = losses.detach().double() + 0.05
            return losses.mean()

    model = Model()
    fit(model, KillAt(20), data=DataLoader(range(32), batch_size=4, sampler=sampler))
    result(weights=digest(model), difficulty=float(sampler.weights.sum()))


@case
def metrics_decide_when_to_stop():
    """Metrics that span an epoch or the whole run keep their counts, and early stopping keeps its patience."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(lr=0.1)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.best, self.history = torchmetrics.MaxMetric(), torchmetrics.CatMetric()

        def training_step(self, batch, index):
            self.accuracy.update(self(batch[0]), batch[1])
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("accuracy", accuracy := self.accuracy.compute())
            self.best.update(accuracy)
            self.history.update(accuracy)
            self.accuracy.reset()

    model = Model()
    stop = EarlyStopping("accuracy", mode="max", min_delta=0.3, patience=4, check_on_train_epoch_end=True)
    every_five = ModelCheckpoint(every_n_train_steps=5)
    trainer = fit(model, stop, every_five, KillAt(27), max_epochs=7)
    result(weights=digest(model), steps=trainer.global_step)
    result(best=float(model.best.compute()), history=model.history.compute().tolist())


@case
def adapter_with_checkpoint_hooks():
    """Hooks that leave the frozen base out of a checkpoint, and put the adapter's average in, restore all of it."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.net.requires_grad_(False).eval()
            self.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 2), nn.Linear(2, 3))
            self.average = copy.deepcopy(self.adapter.state_dict())

        def forward(self, features):
            return self.net(features) + self.adapter(features)

        def on_train_batch_end(self, *_):
            for name, value in self.adapter.state_dict().items():
                self.average[name].lerp_(value, 0.1)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = self.adapter.state_dict(prefix="adapter.")
            checkpoint["average"] = self.average

        def on_load_checkpoint(self, checkpoint):
            self.average = checkpoint["average"]

        def on_train_end(self):
            self.adapter.load_state_dict(self.average)

    model = Model()
    fit(model, KillAt(10), accumulate_grad_batches=2, precision="bf16-mixed")
    result(weights=digest(model))


@case
def mixup_on_two_ranks():
    """Each rank keeps its own NumPy generator, its share of the shuffled data and its own list of losses."""

    class Model(Classifier):
        def setup(self, stage):
            self.rng, self.losses = np.random.default_rng(self.global_rank), []

        def training_step(self, batch, index):
            features, labels = batch
            share, order = self.rng.beta(0.4, 0.4), self.rng.permutation(len(labels))
            logits = self(share * features + (1 - share) * features[order])
            loss = share * cross_entropy(logits, labels) + (1 - share) * cross_entropy(logits, labels[order])
            self.losses.append(loss.item())
            return loss

        def on_train_end(self):
            result(**{f"rank{self.global_rank}": [digest(self), len(self.losses), sum(self.losses)]})

    fit(Model(nn.BatchNorm1d(8)), KillAt(20), data=batches(64, shuffle=True), devices=2, strategy="ddp_fork")
