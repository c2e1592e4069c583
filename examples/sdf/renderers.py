"""Two differentiable ways from a grid of signed distances to a view: [row, column, (coverage, nearness)]."""

import math
import struct
import zlib
from pathlib import Path

import torch
from meshes import extract_mesh, grid_points
from torch import Tensor


def camera(azimuth: float, elevation: float) -> Tensor:
    """Its rows are right, up, and towards the viewer. The projection is orthographic."""
    towards = [math.cos(elevation) * math.sin(azimuth), math.sin(elevation), math.cos(elevation) * math.cos(azimuth)]
    right, back = torch.tensor([math.cos(azimuth), 0.0, -math.sin(azimuth)]), torch.tensor(towards)
    return torch.stack([right, torch.linalg.cross(back, right), back])


class VolumeRenderer:
    """Marches rays through the grid, in plain torch."""

    name = "torch"

    def __call__(self, grid: Tensor, view: Tensor, size: int) -> Tensor:
        samples = grid_points(size).to(grid).transpose(0, 1).flip(2)  # row, column, from near to far
        where = (samples @ view).flip(-1)  # grid_sample takes the axes in reverse
        distances = torch.nn.functional.grid_sample(grid[None, None], where[None], "bilinear", "border", True)[0, 0]
        opacity = torch.sigmoid(-2 * size * distances)
        light = torch.nn.functional.pad((1 - opacity).cumprod(-1), (1, -1), value=1.0)
        weights = opacity * light
        return torch.stack([weights.sum(-1), (weights * (samples[..., 2] + 1) / 2).sum(-1)], dim=-1)


class MeshRenderer:
    """Extracts a mesh and rasterises it with nvdiffrast, as Fantasia3D does."""

    name = "nvdiffrast"

    def __init__(self, device: torch.device) -> None:
        import nvdiffrast.torch

        self.context = nvdiffrast.torch.RasterizeCudaContext(device=device)

    def __call__(self, grid: Tensor, view: Tensor, size: int) -> Tensor:
        import nvdiffrast.torch as dr

        vertices, faces = extract_mesh(grid)
        x, y, z = (vertices @ view.T).unbind(1)
        one, faces = torch.ones_like(z), faces.int().contiguous()
        clip = torch.stack([x, y, -z / 2, one], dim=1)[None]
        raster, _ = dr.rasterize(self.context, clip, faces, resolution=[size, size])
        image, _ = dr.interpolate(torch.stack([one, (z + 1) / 2], dim=1)[None], raster, faces)
        return dr.antialias(image, raster, clip, faces)[0]


def shade(view: Tensor) -> Tensor:
    """Grey levels, lit from the upper left, with the top row first."""
    coverage, nearness = view.unbind(-1)
    up, right = (slope * len(view) for slope in torch.gradient(nearness))
    light = (0.4 * right - 0.5 * up + 0.75) / (1 + up**2 + right**2).sqrt()
    return (coverage * (0.2 + 0.75 * light.clamp(0, 1))).flip(0)


def write_png(path: Path, grey: Tensor) -> None:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(bytes([0, *row]) for row in (255 * grey.clamp(0, 1)).byte().tolist())
    header = struct.pack(">IIBBBBB", grey.shape[1], grey.shape[0], 8, 0, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
