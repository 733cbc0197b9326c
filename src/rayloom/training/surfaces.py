"""The cells that known surfaces pass through: those of depth maps, or points that the user gave."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, absolute, largest
from rayloom.errors import RayloomError
from rayloom.geometry.rays import camera_rays, depth_per_distance
from rayloom.training.stages import Job
from rayloom.volume.marching import cell_at
from rayloom.volume.occupancy import Grid, Occupancy, grown, outside_smaller_boxes

_MEASURED_SHARE = 0.5  # of the pixels that show something; with fewer, depth maps would leave holes
_PIXEL_STRIDE = 7


@kernel
def mark_points(index: int, grid: Grid, points: Buffer, cells: Buffer) -> None:
    point = points[index]
    if largest(absolute(point)) <= grid.bounds[1].x:
        cells[cell_at(grid, point.x, point.y, point.z)[0]] = 1


def has_surfaces(job: Job) -> bool:
    photos = job.photos
    if job.surface is not None or not len(photos.depth):
        return job.surface is not None
    shown = photos.pixels[::_PIXEL_STRIDE, 3] > 127
    return photos.mean((photos.depth[::_PIXEL_STRIDE] > 0)[shown]) > _MEASURED_SHARE


def _points(job: Job) -> Iterator[Tensor]:
    photos = job.photos
    if job.surface is not None:
        yield torch.from_numpy(job.surface).float().to(photos.device)
        return
    for view, depth in photos.by_picture(photos.depth).items():
        camera = photos.cameras[view]
        origins, directions = (each[::_PIXEL_STRIDE] for each in camera_rays(camera, photos.device, job.space)[:2])
        distances = depth.flatten()[::_PIXEL_STRIDE].float() * (photos.depth_unit / job.space.radius)
        distances /= depth_per_distance(camera, directions)
        yield (origins + distances[:, None] * directions)[distances > 0]


def cells_on_surfaces(job: Job, side: int) -> Tensor:
    """(boxes, side, side, side). Their neighbours count too, since no measurement is exact."""
    occupancy = Occupancy(side, job.space.boxes, job.photos.device)
    cells = torch.zeros_like(occupancy.clearance)
    for points in _points(job):
        mark_points(len(points), occupancy.grid, points.contiguous(), cells.view(-1))
    if not job.team.combine(cells, "max").any():
        raise RayloomError("none of the surface lies where the cameras look; give one in the capture's coordinates")
    return outside_smaller_boxes(grown(cells.bool()))
