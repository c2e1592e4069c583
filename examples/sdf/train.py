"""A small pipeline in the style of Fantasia3D: an SDF starts as an OBJ shape, and views turn it into a mushroom.

    python examples/sdf/train.py

It writes ``outputs/views.png``, whose rows are the start, the result and the target, and ``outputs/mesh.obj``.
On two CPU cores it takes about 35 s.
"""

import argparse
import importlib.util
import math
from pathlib import Path

import lightning.pytorch as pl
import meshes
import renderers
import torch
from torch import Tensor

from lit_gpuguard import DeviceGuard, JITPrebuild, SafeDDP, expect_slow

GRID, VIEW, PICTURE = 32, 40, 128
SHOWN_VIEWS = [(0.5, 0.4), (2.0, 0.0), (4.0, -0.5)]


def mushroom(points: Tensor) -> Tensor:
    """Stands in for the diffusion model: views of this shape are the guidance."""
    x, y, z = points.unbind(-1)
    cap = torch.maximum(points.norm(dim=-1) - 0.72, 0.1 - y)
    stem = torch.maximum(torch.hypot(x, z) - 0.24, (y + 0.2).abs() - 0.5)
    return torch.minimum(cap, stem)


class Sculptor(pl.LightningModule):
    def __init__(self, shape: Path, uses_nvdiffrast: bool, folder: Path) -> None:
        super().__init__()
        self.shape, self.uses_nvdiffrast, self.folder = shape, uses_nvdiffrast, folder
        linear, smooth = torch.nn.Linear, torch.nn.SiLU
        self.network = torch.nn.Sequential(linear(21, 48), smooth(), linear(48, 48), smooth(), linear(48, 1))
        self.register_buffer("points", meshes.grid_points(GRID), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        angles = torch.cat([points * frequency for frequency in (2, 4, 8)], dim=-1)
        return self.network(torch.cat([points, angles.sin(), angles.cos()], dim=-1))[..., 0]

    def on_fit_start(self) -> None:
        # Made here and not in __init__, where every rank's current device is still GPU 0.
        self.render = renderers.MeshRenderer(self.device) if self.uses_nvdiffrast else renderers.VolumeRenderer()
        if self.trainer.is_global_zero:
            with expect_slow("fitting the SDF to the OBJ shape"):
                self.fit_to(meshes.read_obj(self.shape))
        for parameter in self.parameters():
            torch.distributed.broadcast(parameter.data, src=0)
        self.start = self(self.points).detach()

    def fit_to(self, triangles: Tensor) -> None:
        points = 2 * torch.rand(16384, 3) - 1
        points, distances = points.to(self.device), meshes.signed_distance(points, triangles).to(self.device)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        for _ in range(600):
            chosen = torch.randint(len(points), (2048,))
            loss = (self(points[chosen]) - distances[chosen]).square().mean()
            # Not backward(): DDP is attached by now, and the other ranks take no part in this.
            for parameter, gradient in zip(self.parameters(), torch.autograd.grad(loss, list(self.parameters()))):
                parameter.grad = gradient
            optimizer.step()
        optimizer.zero_grad()

    def training_step(self, angles: Tensor) -> Tensor:
        grid = self(self.points)
        error = self.view_error(grid, *angles[0].tolist())
        slope = torch.stack(torch.gradient(grid, spacing=2 / (GRID - 1))).norm(dim=0)
        self.log("view_error", error, prog_bar=True)
        return error + 0.02 * (slope - 1).square().mean()

    def view_error(self, grid: Tensor, azimuth: float, elevation: float) -> Tensor:
        view = renderers.camera(azimuth, elevation).to(self.device)
        return (self.render(grid, view, VIEW) - self.render(mushroom(self.points), view, VIEW)).square().mean()

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[dict[str, object]]]:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def on_train_end(self) -> None:
        if not self.trainer.is_global_zero:
            return
        grids = [self.start, self(self.points), mushroom(self.points)]
        views = [renderers.camera(*angles).to(self.device) for angles in SHOWN_VIEWS]
        rows = [torch.cat([renderers.shade(self.render(grid, view, PICTURE)) for view in views], 1) for grid in grids]
        self.folder.mkdir(parents=True, exist_ok=True)
        renderers.write_png(self.folder / "views.png", torch.cat(rows))
        meshes.write_obj(self.folder / "mesh.obj", *meshes.extract_mesh(grids[1]))
        before, after = (sum(self.view_error(grid, *angles) for angles in SHOWN_VIEWS) for grid in grids[:2])
        print(f"\nRendered with {self.render.name}. View error: {before:.4f} -> {after:.4f}. See {self.folder}/")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--shape", type=Path, default=Path(__file__).with_name("cube.obj"))
    parser.add_argument("--devices", type=int, default=min(2, torch.cuda.device_count()) or 2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()

    pl.seed_everything(0)
    uses_nvdiffrast = torch.cuda.is_available() and importlib.util.find_spec("nvdiffrast") is not None
    angles = (torch.rand(arguments.steps * arguments.devices, 2) - 0.5) * torch.tensor([2 * math.pi, 2.4])
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=arguments.devices,
        strategy=SafeDDP(),
        callbacks=[DeviceGuard(), *([JITPrebuild("nvdiffrast")] if uses_nvdiffrast else [])],
        max_steps=arguments.steps,
        default_root_dir=arguments.folder,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Sculptor(arguments.shape, uses_nvdiffrast, arguments.folder), torch.utils.data.DataLoader(angles))


if __name__ == "__main__":
    main()
