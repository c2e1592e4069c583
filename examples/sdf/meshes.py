"""Between triangle meshes and signed distances. Everything lives in the cube from -1 to 1."""

import itertools
import math
from pathlib import Path

import torch
from torch import Tensor


def read_obj(path: Path) -> Tensor:
    """The triangles' corners, as [triangle, corner, axis]."""
    vertices, faces = [], []
    for kind, *values in filter(None, map(str.split, path.read_text("utf-8-sig", "replace").splitlines())):
        if kind == "v":
            vertices.append([float(value) for value in values[:3]])
        elif kind == "f":
            numbers = [int(value.partition("/")[0]) for value in values]
            corners = [number - 1 if number > 0 else len(vertices) + number for number in numbers]
            faces += [(corners[0], one, other) for one, other in zip(corners[1:], corners[2:])]
    if not faces:
        raise ValueError(f"{path} has no faces")
    points = torch.tensor(vertices)
    points -= (points.amax(0) + points.amin(0)) / 2
    return (0.45 * points / points.abs().max())[torch.tensor(faces)]


def write_obj(path: Path, vertices: Tensor, faces: Tensor) -> None:
    lines = [f"v {x:.5f} {y:.5f} {z:.5f}" for x, y, z in vertices.tolist()]
    path.write_text("\n".join(lines + [f"f {a} {b} {c}" for a, b, c in (faces + 1).tolist()]) + "\n")


def signed_distance(points: Tensor, triangles: Tensor) -> Tensor:
    """The distance to points scattered over the surface, with the sign of the winding number."""
    areas = torch.linalg.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]).norm(dim=1)
    weights = torch.distributions.Dirichlet(torch.ones(3)).sample((4096,))
    surface = (triangles[torch.multinomial(areas, 4096, replacement=True)] * weights[..., None]).sum(1)
    distances = []
    for chunk in points.split(256):
        a, b, c = torch.nn.functional.normalize(triangles - chunk[:, None, None], dim=-1).unbind(2)
        angles = 2 * torch.atan2((a * torch.linalg.cross(b, c)).sum(-1), 1 + (a * b + b * c + c * a).sum(-1))
        is_inside = angles.sum(1).abs() > 2 * math.pi
        distances.append(torch.cdist(chunk, surface).amin(1) * torch.where(is_inside, -1.0, 1.0))
    return torch.cat(distances)


def grid_points(size: int) -> Tensor:
    axis = torch.linspace(-1, 1, size)
    return torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), dim=-1)


def extract_mesh(grid: Tensor) -> tuple[Tensor, Tensor]:
    """Marching tetrahedra. Gradients flow from the vertices to the grid's distances."""
    size, values = len(grid), grid.flatten()
    points = grid_points(size).to(grid).flatten(0, 2)
    origins = torch.arange(size**3, device=grid.device).view_as(grid)[:-1, :-1, :-1].flatten()
    # Each cell is six tetrahedra, one for each order in which to walk along its three axes.
    walks = [[0, *itertools.accumulate(order)] for order in itertools.permutations((1, size, size**2))]
    tetrahedra = (origins[:, None, None] + origins.new_tensor(walks)).flatten(0, 1)
    tetrahedra = tetrahedra.gather(1, values[tetrahedra].argsort(1))  # the inner corners come first
    inner = (values[tetrahedra] < 0).sum(1)
    # For each number of inner corners: triangles, as the edges that they cut.
    cuts = [(1, "01 02 03"), (2, "02 03 13"), (2, "02 13 12"), (3, "03 13 23")]
    edges = torch.cat([
        tetrahedra[inner == count][:, origins.new_tensor([[int(corner) for corner in edge] for edge in cut.split()])]
        for count, cut in cuts
    ])  # fmt: skip
    ends, faces = edges.flatten(0, 1).unique(dim=0, return_inverse=True)
    inside, outside = values[ends].unsqueeze(-1).unbind(1)
    vertices = (points[ends[:, 0]] * outside - points[ends[:, 1]] * inside) / (outside - inside)
    faces = faces.view(-1, 3)
    a, b, c = vertices[faces].unbind(1)
    outwards = points[edges[:, 0, 1]] - points[edges[:, 0, 0]]
    is_flipped = (torch.linalg.cross(b - a, c - a) * outwards).sum(1, keepdim=True) < 0
    return vertices, torch.where(is_flipped, faces.flip(1), faces)
