"""Fits 2D Gaussians to a picture on two ranks, and writes splatting.ppm. It needs no GPU: python splatting.py

Each rank sees other pixels. Gaussians that are pulled hardest are split, which replaces the parameter.
"""

from pathlib import Path

import lightning.pytorch as pl
import torch

from lit_gpuguard import SafeDDP, same_on_all_ranks

SIZE = 48
PIXELS = torch.cartesian_prod(*[torch.linspace(-1, 1, SIZE)] * 2)


def paint_target(pixels: torch.Tensor) -> torch.Tensor:
    """A ring whose colour changes around it."""
    ring = torch.exp(-(((pixels.norm(dim=1, keepdim=True) - 0.6) / 0.15) ** 2))
    return ring * torch.cat([pixels / 2 + 0.5, 0.5 - pixels[:, :1] / 2], dim=1)


class Splats(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # A row holds the position, the logarithm of the radius, and the colour.
        rows = [torch.rand(8, 2) * 1.4 - 0.7, torch.full((8, 1), -1.5), torch.full((8, 3), 0.2)]
        self.gaussians = torch.nn.Parameter(torch.cat(rows, dim=1))
        self.pull = torch.zeros(8)  # no buffer, which DDP would overwrite with rank 0's

    def render(self, pixels: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
        distances = (pixels[:, None] - means).square().sum(-1)
        return torch.exp(-distances / (2 * self.gaussians[:, 2]).exp()) @ self.gaussians[:, 3:]

    def training_step(self, pixels: torch.Tensor) -> torch.Tensor:
        self.means = self.gaussians[:, :2]
        self.means.retain_grad()  # this rank's own gradient, which DDP does not average
        return (self.render(pixels, self.means) - paint_target(pixels)).square().mean()

    @torch.no_grad()
    def on_train_batch_end(self, *_: object) -> None:
        self.pull += self.means.grad.norm(dim=1)
        if self.global_step % 50 == 0 and self.global_step <= 250:
            with same_on_all_ranks(sum=[self.pull]):
                self.split(self.pull > self.pull.median())

    def split(self, chosen: torch.Tensor) -> None:
        halves = self.gaussians[chosen].repeat(2, 1)
        halves[:, :2] += torch.randn(len(halves), 2) * halves[:, 2:3].exp() / 2
        halves[:, 2] -= 0.35
        optimizer = self.trainer.optimizers[0]
        optimizer.state.clear()
        self.gaussians = torch.nn.Parameter(torch.cat([self.gaussians[~chosen], halves]))
        optimizer.param_groups[0]["params"] = [self.gaussians]
        self.pull = torch.zeros(len(self.gaussians))

    @torch.no_grad()
    def on_train_end(self) -> None:
        image = self.render(PIXELS, self.gaussians[:, :2])
        psnr = -10 * (image - paint_target(PIXELS)).square().mean().log10()
        print(f"rank {self.global_rank}: {len(self.gaussians)} Gaussians, PSNR {psnr:.2f} dB\n", end="")
        if self.global_rank == 0:
            values = (image.clamp(0, 1) * 255).byte().flatten().tolist()
            Path("splatting.ppm").write_bytes(f"P6 {SIZE} {SIZE} 255\n".encode() + bytes(values))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.gaussians], lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=SafeDDP(), max_steps=400, logger=False, enable_checkpointing=False
    )
    trainer.fit(Splats(), torch.utils.data.DataLoader(PIXELS, batch_size=192, shuffle=True))
