"""A loss whose gradient turns NaN in step 20 of rank 1. It needs no GPU.

python nan_loss.py                         # warns, and trains on
GPUGUARD_ON_NAN=stop python nan_loss.py    # stops, and names the line
"""

import lightning.pytorch as pl
import torch

from lit_gpuguard import SafeDDP


class Surface(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(3, 3)

    def training_step(self, points: torch.Tensor) -> torch.Tensor:
        normals = self.net(points)
        if (self.global_rank, self.global_step) == (1, 20):
            normals = normals * 0  # a flat spot
        lengths = normals.square().sum(dim=1).sqrt()  # the fix is to add 1e-12 before the root
        return (lengths - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=SafeDDP(), max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Surface(), torch.utils.data.DataLoader(torch.randn(800, 3), batch_size=4))
