"""How near exported meshes come to the true surface of a generated scene."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import trimesh
from bench import Bench, Row
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

import rayloom
from rayloom.geometry.rays import camera_rays
from rayloom.synthetic.scenes import SCENES, photograph, write_capture
from rayloom.synthetic.shapes import BOX, SPHERE, Shape

_SAMPLES, _DENSE_SAMPLES = 100_000, 2_000_000
_EXPORTS = ((), ("--faces", 20_000), ("--texture",))


def meshes(bench: Bench) -> Iterator[Row]:
    """Meshes of the still life: distances from the true surface, as shares of its longest side"""
    capture = write_capture("still-life", bench.scratch / "meshed", size=400, views=100, test_views=8)
    bench.train(capture.source)
    seen, output = _seen_points(capture.cameras), bench.scratch / "mesh.glb"
    bench.command("export", bench.model, "-o", output, "--force", "--resolution", 32)  # compiles
    for options in _EXPORTS:
        result = bench.command("export", bench.model, "-o", output, "--force", *options)
        cost = {"Time": f"{result['wall']:.1f} s", "Peak memory": f"{result['gigabytes']:.2f} GB"}
        name = " ".join(map(str, ("export", *options)))
        yield {"Mesh": f"`{name}`"} | _errors(trimesh.load_mesh(output), seen) | cost
    plain = _density_mesh(rayloom.load(bench.model, device=bench.device))
    for name, mesh in (("Marching cubes on the density", plain), ("Convex hull", trimesh.convex.convex_hull(seen))):
        yield {"Mesh": name} | _errors(mesh, seen) | {"Time": "", "Peak memory": ""}


def _errors(mesh: trimesh.Trimesh, seen: np.ndarray) -> Row:
    """Accuracy is from the mesh to the true surface; completeness, from what the cameras see of that to the mesh."""
    size, samples = np.ptp(seen, axis=0).max(), trimesh.sample.sample_surface(mesh, _DENSE_SAMPLES, seed=0)[0]
    inside_positive = np.max([-_signed(shape, samples[:_SAMPLES]) for shape in SCENES["still-life"].shapes()], axis=0)
    missing = KDTree(samples, balanced_tree=False, compact_nodes=False).query(seen)[0] / size
    return {
        "Faces": f"{len(mesh.faces):,}",
        "Accuracy": f"{np.abs(inside_positive).mean() / size:.2%}",
        "Completeness": f"{missing.mean():.2%}",
        "Seen within 0.5%": f"{(missing < 0.005).mean():.1%}",
    }


def _signed(shape: Shape, points: np.ndarray) -> np.ndarray:
    """The distance from the shape, which is negative inside it."""
    local = (points - shape.centre) @ shape.axes.T
    if shape.form == SPHERE:
        return np.linalg.norm(local, axis=1) - shape.size[0]
    if shape.form == BOX:
        beyond = np.abs(local) - shape.size
    else:
        (outer, inner, half_height), radius = shape.size, np.hypot(local[:, 0], local[:, 1])
        across = np.maximum(radius - outer, inner - radius) if inner else radius - outer
        beyond = np.stack([across, np.abs(local[:, 2]) - half_height], 1)
    return np.linalg.norm(beyond.clip(min=0), axis=1) + beyond.max(1).clip(max=0)


def _seen_points(cameras: Sequence[rayloom.Camera]) -> np.ndarray:
    points = []
    for camera in (camera.downscaled(5) for camera in cameras):
        directions, depth = camera_rays(camera).direction.numpy(), photograph("still-life", camera)[1].ravel()
        points.append((camera.position + directions * (depth / (directions @ camera.forward))[:, None])[depth > 0])
    return np.concatenate(points)


def _density_mesh(scene: rayloom.Scene, side: int = 256) -> trimesh.Trimesh:
    """Where one cell stops half of the light."""
    axis, cell = torch.linspace(-1, 1, side, device=scene.device), 2 / (side - 1)
    density = torch.stack([scene.field.density(torch.cartesian_prod(x[None], axis, axis)) for x in axis])
    vertices, faces, _, _ = marching_cubes(density.view(side, side, side).cpu().numpy(), np.log(2) / cell)
    return trimesh.Trimesh((vertices * cell - 1) * scene.space.radius + scene.space.centre, faces, process=False)
