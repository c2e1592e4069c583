"""The whole use: one import and one argument. Run it with ``python examples/minimal.py``."""

import lightning.pytorch as pl
import torch

from lit_gpuguard import SafeDDP


class Sphere(pl.LightningModule):
    """Learns the signed distance to a sphere."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.sdf = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))

    def training_step(self, points: torch.Tensor) -> torch.Tensor:
        return (self.sdf(points) - (points.norm(dim=1, keepdim=True) - 1)).square().mean()

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(torch.randn(640, 3), batch_size=32)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=3, logger=False, strategy=SafeDDP())
    trainer.fit(Sphere())
