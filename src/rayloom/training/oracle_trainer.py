"""Teaching a depth oracle from depth maps: a teacher's, or else the capture's."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.counters import count_up
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, arange, dot, exp, function, sqrt, to_float, to_int, uniform, vector
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import CameraTable, Rays, aim, camera_rays, depth_per_distance
from rayloom.training.optimiser import Parameter, drain
from rayloom.training.photos import Layout, pixel_index
from rayloom.training.stages import Job, warmed
from rayloom.volume.oracle import Bins, Consultation, Oracle, entry_distance, place_of

_REACH = 2  # pixels to each side, and bins to each side
_TRIES = 16
_MAP_PIXELS, _GPU_MAP_PIXELS, _SKETCH_PIXELS = 2**21, 2**25, 2**17  # in all views together
_STRAY_SHARE, _MARGIN = 1e-3, 1.05


class DepthMaps(NamedTuple):
    """`distances` are along each pixel's ray, in normalised space, and zero where there is no surface."""

    cameras: CameraTable
    layout: Layout
    views: int
    distances: Buffer


def _distance_maps(job: Job, most_pixels: int) -> list[tuple[Camera, Tensor]]:
    photos, maps = job.photos, []
    factor = max(math.sqrt(photos.pixel_count / most_pixels), 1)
    depths = {} if job.teacher else photos.by_picture(photos.depth)
    for view in photos.held:
        full = photos.cameras[view]
        camera = full.downscaled(min(factor, full.width, full.height))
        rays = camera_rays(camera, photos.device, job.space)
        if job.teacher:
            distances = job.teacher.trace(rays).distance.nan_to_num(0)
        else:
            depth = depths[view][None, None].float()
            depth = torch.nn.functional.interpolate(depth, (camera.height, camera.width), mode="nearest-exact")
            distances = depth.flatten() * (photos.depth_unit / job.space.radius)
            distances /= depth_per_distance(camera, rays.direction)
        maps.append((camera, distances))
    return maps


def depth_maps(job: Job) -> DepthMaps:
    device = job.photos.device
    cameras, distances = zip(
        *_distance_maps(job, _GPU_MAP_PIXELS if devices.is_gpu(device) else _MAP_PIXELS), strict=True
    )
    table, layout = CameraTable.of(cameras, job.space, device), Layout.of(cameras, device)
    return DepthMaps(table, layout, len(cameras), torch.cat(distances))


@kernel
def count_from_sphere(ray: int, bins: Bins, origins: Buffer, directions: Buffer, distances: Buffer) -> None:
    distances[ray] -= entry_distance(bins, origins[ray], directions[ray])


def view_cell(job: Job) -> Tensor:
    """A sphere, and the range of depths from it. It goes around the cameras; or, where they all look in at an
    object, around that, since the space between would only waste bins."""
    found = []
    for camera, distances in _distance_maps(job, _SKETCH_PIXELS):
        rays = camera_rays(camera, job.photos.device, job.space)
        found.append([column[distances > 0] for column in (rays.origin, rays.direction, distances)])
    origins, directions, distances = (job.team.joined(torch.cat(each)) for each in zip(*found, strict=True))
    if not len(distances):
        raise RayloomError("the teacher shows no surface for the oracle to learn; train for longer")
    around = origins + distances[:, None] * directions if job.space.boxes == 1 else origins
    centre = (around.amin(0) + around.amax(0)) / 2
    radius = _MARGIN * float((around - centre).norm(dim=1).max()) + 0.01
    sphere = Bins(centre.cpu().numpy(), radius, 0.0, 1.0, 1, job.space.bounded)
    count_from_sphere(len(distances), sphere, origins, directions, distances)
    near, far = np.quantile(distances.cpu().numpy(), [_STRAY_SHARE, 1 - _STRAY_SHARE])
    return torch.tensor([*sphere.centre, radius, near / _MARGIN, far * _MARGIN + 0.01], dtype=torch.float64)


@function
def mark_bins(maps: DepthMaps, view: int, pixel: Vector, bins: Bins, entry: float, marks: Buffer, ray: int) -> None:
    """The bins of the pixel and of its neighbours, which count for less the farther off they are."""
    size = maps.layout.size[view]
    marks[ray] = 0.0
    for row in range(max(pixel.y - _REACH, 0), min(pixel.y + _REACH + 1, size.y)):
        for column in range(max(pixel.x - _REACH, 0), min(pixel.x + _REACH + 1, size.x)):
            distance = maps.distances[pixel_index(maps.layout, view, vector(column, row))]
            if distance > 0.0:
                offset = to_float(vector(column, row) - pixel)
                index = min(to_int(place_of(bins, distance - entry)), bins.total - 1)
                weight = 1.0 - sqrt(dot(offset, offset) / to_float(2 * _REACH * _REACH))
                marks[ray, index] = max(marks[ray, index], weight)


@function
def target_of(marks: Buffer, ray: int, index: int, total: int) -> float:
    """The marks, blurred along depth by (1, 2, 3, 2, 1) / 3."""
    target = 0.0
    for other in range(max(index - _REACH, 0), min(index + _REACH + 1, total)):
        target += marks[ray, other] * to_float(_REACH + 1 - abs(other - index))
    return min(target / to_float(_REACH + 1), 1.0)


@kernel
def draw_depths(ray: int, part: int, maps: DepthMaps, bins: Bins, seed: Buffer, rays: Rays, marks: Buffer) -> None:
    """Rays that meet nothing need no samples anywhere, so the oracle is not troubled with them."""
    view, pixel, tries, found = 0, vector(0, 0), 0, False
    while tries < _TRIES and not found:
        chance = uniform(seed[0], part + ray, arange(3) + 3 * tries)
        view = to_int(chance.z * to_float(maps.views)) + 0
        pixel = to_int(vector(chance.x, chance.y) * maps.layout.size[view])
        found, tries = maps.distances[pixel_index(maps.layout, view, pixel)] > 0.0, tries + 1
    aim(rays, ray, maps.cameras, view, pixel)
    mark_bins(maps, view, pixel, bins, entry_distance(bins, rays.origin[ray], rays.direction[ray]), marks, ray)
    rays.condition[ray] = 1.0 if found else 0.0


@kernel
def classify(ray: int, total: int, counts: Buffer, marks: Buffer, logits: Buffer, errors: Buffer) -> None:
    """The gradient of the binary cross-entropy takes the logits' place."""
    for index in range(total):
        logits[ray, index] = counts[ray] * (
            1.0 / (1.0 + exp(-logits[ray, index])) - target_of(marks, ray, index, total)
        )
    errors[ray] = dot(logits[ray], logits[ray]) / to_float(total)


class _Part(NamedTuple):
    first: int
    consultation: Consultation
    marks: Tensor
    errors: Tensor
    d_weights: Tensor


class OracleTrainer:
    burst = 16
    figures: Mapping[str, float] = MappingProxyType({})

    def __init__(self, oracle: Oracle, job: Job, *, rays: int, rate: float) -> None:
        self.oracle, self.maps, self.rate, self._stream = oracle, depth_maps(job), rate, job.stream
        rays = job.team.share(rays)
        self.recordable, device = oracle.network.recordable, oracle.weights.device
        self.parameters: Sequence[Parameter] = [Parameter(oracle.weights, torch.zeros_like(oracle.weights))]
        size = math.ceil(rays / (devices.workers(device) if self.recordable else 1))
        self._parts = [self._part(first, size) for first in range(0, rays, size)]
        self._seed = torch.zeros(1, dtype=torch.int32, device=device)

    def _part(self, first: int, size: int) -> _Part:
        weights = self.oracle.weights
        consultation = Consultation(self.oracle, Rays.empty(size, weights.device))
        marks = torch.zeros_like(consultation.logits)
        return _Part(first, consultation, marks, weights.new_zeros(size), torch.zeros_like(weights))

    def plan(self, progress: float, steps: int) -> float:
        self._seed.fill_((self._stream + steps) % 2**30)
        return self.rate * warmed(progress)

    def _learn(self, part: _Part) -> None:
        asked, count, bins = part.consultation, len(part.errors), self.oracle.bins
        draw_depths(count, part.first, self.maps, bins, self._seed, asked.rays, part.marks)
        asked.ask(count)
        classify(count, bins.total, asked.rays.condition, part.marks, asked.logits, part.errors)
        self.oracle.network.backward(count, None, asked.inputs, (asked.logits,), (None, None), part.d_weights)

    def step(self) -> None:
        count_up(1, self._seed)
        if self.recordable:
            graphs.each(self._parts, self._learn)
        else:
            self._learn(self._parts[0])
        for part in self._parts:
            drain(part.d_weights, self.parameters[0].gradient)

    def after_update(self) -> None:
        self.oracle.network.load()

    def review(self) -> float:
        return float(torch.cat([part.errors for part in self._parts]).mean())

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Its rays follow from the step's number."""
