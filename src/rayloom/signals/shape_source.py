"""A mesh to be fitted: points on it, near it and around it, with their signed distances."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.captures.surfaces import read_mesh
from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, clamp, dot, function, section, uniform, vector, xyz
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.progress import log
from rayloom.scene.scene import History
from rayloom.signals.fitted import cameras_around
from rayloom.signals.fitting import GROUP, Batch, FitJob, Source, stratified
from rayloom.signals.grids import ScalarGrid, trilinear
from rayloom.signals.regression import Regressor
from rayloom.signals.shape import DOMAIN, NORMAL_REACH, FittedShape, cell_middles, crossed_cells
from rayloom.signals.sphere_tracing import UNIT
from rayloom.training.settings import setting

_MARGIN = 1.05
_SHARES = (0, 0, 1, 1, 1, 1, 2, 2)  # of each group of samples: on the surface, near it, and in a band around it
_SLIDES = (0.0, 1.0, 0.7)  # how far each of those may move towards the surface
_ON_SURFACE, _NEAR, _BAND, _LATTICE = 2, 0.7, 0.2, 0.1  # as shares of the queries
_LEAST_NOISE, _MOST_NOISE, _JITTER = 3e-3, 2e-2, 0.75  # the last in spacings of the near points
_QUERIES_A_SECOND = {"cpu": 36_000, "cuda": 100_000}  # of the budget, of which they then take about a sixth
_LOSS_FLOOR, _LOSS_ROUNDING = 0.02, 0.01
_SCORED_POINTS, _SIGN_SIDE = 2**21, 64
_BAND_CELLS, _LEAST_INSIDE = 1.5, 0.02  # the latter of the queries
_Z_UP = (".stl",)


@dataclass(frozen=True)
class ShapeSettings:
    queries: int = setting(400_000, 1000, 10**8, "points whose distance from the mesh is measured")
    up_axis: int = setting(1, 0, 2, "the axis that points up: 0 is x, 1 is y and 2 is z")


class Pool(NamedTuple):
    """Measuring a distance takes twenty times as long as learning one, and a hash learns a fixed set of points by
    heart. So each measurement serves many samples: those on its line to the surface, and just beside that.

    Attributes:
        lines: (count, 8) a point of the surface with a zero; and the way from there to the query, with its distance.
        firsts, counts, slides: for each sample of a group, its stretch of the lines, and how far it moves along one.
        lattice: coarse distances, for the group's last sample, which lies anywhere.
    """

    lines: Buffer
    firsts: Vector
    counts: Vector
    slides: Vector
    jitter: float
    lattice: ScalarGrid


@kernel
def draw_from_pool(row: int, pool: Pool, batch: Batch) -> None:
    member, random = row & GROUP - 1, uniform(batch.seed[0], batch.first + row, vector(1, 2, 3, 4))
    line = pool.lines[pool.firsts[member] + stratified(batch, row, pool.counts[member], GROUP)]
    sample = section(line, 0, 4) + (1.0 - pool.slides[member] * random.w) * section(line, 4, 4)
    point, way = 2.0 * xyz(random) - 1.0, section(line, 4, 3)
    if dot(way, way) > 0.0:
        sample += pool.jitter * vector(point - way * dot(point, way) / dot(way, way), 0.0)
    if member == GROUP - 1:
        distance = trilinear(pool.lattice, point)
        if absolute(distance) > pool.lattice.cell:
            sample = vector(point, distance)
    batch.positions[row], batch.targets[row] = 0.5 * xyz(sample) + 0.5, sample.w


@function
def relative_loss(value: Vector, target: Vector) -> tuple[Vector, Vector]:
    """|error| / (|target| + floor), which puts the effort at the surface. Its slope is rounded near zero, or the
    samples on the surface would hold a slow learner at zero all around it."""
    weight = _LOSS_FLOOR / (absolute(target) + _LOSS_FLOOR)
    error = UNIT * value - target
    return weight * absolute(error), weight * clamp(error / _LOSS_ROUNDING, -1.0, 1.0)


def _cube_around(points: np.ndarray) -> Space:
    low, high = points.min(0), points.max(0)
    return Space(tuple(((low + high) / 2).tolist()), float(_MARGIN * (high - low).max() / 2) or 1.0)


class ShapeSource(Source):
    kind, settings, loss = "mesh", ShapeSettings, relative_loss
    domain, resolution = DOMAIN, 2048

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        try:
            from rayloom.signals.solids import Solid
        except ImportError as error:
            raise RayloomError(f"{path}: needs the package {error.name}; install it with pip") from error

        vertices, faces = read_mesh(path)
        whole = _cube_around(vertices)
        solid = Solid(whole.normalise(vertices).astype(np.float32), faces)
        if not len(solid.skin):
            raise self._no_inside()
        inner = _cube_around(solid.skin.reshape(-1, 3))  # without stray faces, or a sheet for the ground
        solid.rescale(np.array(inner.centre, np.float32), inner.radius)
        solid.close_holes()
        centre = np.add(whole.centre, np.multiply(inner.centre, whole.radius))
        self.solid, self.space = solid, Space(tuple(centre.tolist()), inner.radius * whole.radius)

    def _no_inside(self) -> RayloomError:
        return RayloomError(
            f"{self.path}: encloses nothing, or too little for its extent; thicken a sheet, or remove far parts"
        )

    def defaults(self, job: FitJob) -> dict[str, float]:
        seconds = job.samples / devices.sample_rate(self.device)
        queries = min(max(round(seconds * _QUERIES_A_SECOND[self.device.type]), 20_000), 10**7)
        return {"queries": queries, "up_axis": 2 if self.path.suffix.lower() in _Z_UP else 1}

    def prepare(self, settings: Any, seed: int) -> None:
        random, side = np.random.default_rng(seed), max(round((_LATTICE * settings.queries) ** (1 / 3)), 8)
        middles = cell_middles(side, torch.device("cpu")).numpy()
        lattice = torch.from_numpy(self.solid.measure(middles)[0]).view(side, side, side)
        surface = self.solid.surface_points(_ON_SURFACE * settings.queries, random)
        near = self.solid.surface_points(round(_NEAR * settings.queries), random)
        deviations = _LEAST_NOISE * (_MOST_NOISE / _LEAST_NOISE) ** random.random((len(near), 1), np.float32)
        near += deviations * random.standard_normal(near.shape, np.float32)
        cells, count = middles[crossed_cells(lattice, _BAND_CELLS).view(-1).numpy()], round(_BAND * settings.queries)
        band = cells[np.arange(count) * len(cells) // count] + (2 * random.random((count, 3), np.float32) - 1) / side

        distances, nearest = self.solid.measure(asked := np.concatenate([near.clip(-1, 1), band]))
        if (distances < 0).mean() < _LEAST_INSIDE:
            raise self._no_inside()
        lines = np.zeros((len(surface) + len(asked), 8), np.float32)
        lines[:, :3], lines[len(surface) :, 4:] = np.concatenate([surface, nearest]), np.c_[asked - nearest, distances]
        counts = np.array([len(surface), len(near), len(band)])
        self._pool = Pool(
            torch.from_numpy(lines).to(self.device),
            firsts=np.take(np.cumsum(counts) - counts, _SHARES),
            counts=np.take(counts, _SHARES),
            slides=np.take(_SLIDES, _SHARES),
            jitter=_JITTER * (self.solid.area / len(near)) ** 0.5,
            lattice=ScalarGrid.of(lattice.to(self.device)),
        )

    def cells(self, side: int) -> Tensor:
        """Those that the surface touches, with room for taking its normals."""
        spread = self.solid.surface_points(max(round(4 * self.solid.area * side**2), 2**18), np.random.default_rng(0))
        points = torch.from_numpy(np.concatenate([spread, self.solid.skin.reshape(-1, 3)]))
        cells = torch.zeros(side, side, side, dtype=torch.bool)
        for corner in cell_middles(2, cells.device) * 4 * NORMAL_REACH:
            cells[((points + corner + 1) * (side / 2)).long().clamp_(0, side - 1).unbind(1)] = True
        return cells.to(self.device)

    def draw(self, batch: Batch) -> None:
        draw_from_pool(len(batch.positions), self._pool, batch)

    def scene(self, regressor: Regressor, history: History) -> FittedShape:
        inside = None
        if regressor.cells is not None:
            side = max(len(regressor.cells), _SIGN_SIDE)
            signs = self.solid.contains(cell_middles(side, torch.device("cpu")).numpy())
            inside = torch.from_numpy(signs).view(side, side, side).to(self.device)
        up, reach = history.settings["up_axis"], float(np.linalg.norm(self.solid.skin, axis=2).max())
        history.cameras = cameras_around(self.space, up, reach)
        return FittedShape(regressor, inside, up, self.space, history)

    def score(self, scene: FittedShape) -> dict[str, float]:
        """Intersection over union, at random points all over the cube."""
        points = np.random.default_rng(2**32).random((_SCORED_POINTS, 3), np.float32) * 2 - 1
        cells = ((points + 1) * 16).astype(np.int16) @ np.array([1024, 32, 1], np.int16)
        points = points[np.argsort(cells, kind="stable")]  # neighbours walk the same branches of the library's tree
        true = self.solid.contains(points)
        fitted = (scene.field(torch.from_numpy(points).to(self.device)) < 0).cpu().numpy()
        if true.sum() < 1000:
            log.warning("the shape is so thin that its IoU is a rough estimate")
        return {"iou": float((true & fitted).sum() / max((true | fitted).sum(), 1))}
