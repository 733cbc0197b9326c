"""Drawing pixels where the picture is still wrong, and comparing them with what was rendered."""

from typing import NamedTuple

import torch

from rayloom.compute.devices import compact_float
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    arange,
    clamp,
    dot,
    prefetch,
    running_sums,
    sqrt,
    to_float,
    to_int,
    total,
    uniform,
    vector,
    xyz,
)
from rayloom.geometry.rays import CameraTable, Rays, aim
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Pixels
from rayloom.training.photos import Layout, Photos, pixel_index, tile_corner
from rayloom.volume.compositing import Blend
from rayloom.volume.tracer import DROPPED

LOSS_SCALE = 64.0  # keeps gradients in the middle of float16's range

_CANDIDATES = 16
_RAYS_PER_VIEW = 4  # neighbours in a batch share a photograph, whose errors are then in the cache
_FIRST_ERROR, _TYPICAL_ERROR, _LEAST_ERROR = 0.1, 0.02, 0.002
_ERROR_UPDATE = 0.3
_SCOUT_SHARE = 0.5
_HUBER = 0.3
_DARKEST = 0.3 / 255  # it still rounds to 0; chasing 0 or 1 itself would drive a sigmoid to where it cannot learn


class Source(NamedTuple):
    cameras: CameraTable
    layout: Layout
    views: int
    pixels: Buffer
    errors: Buffer  # each tile's recent error
    scout_error: Buffer  # (1,) of the rays from tiles with more error than this, some are scouts
    distortion: Buffer  # (1,) the weight of the distortion loss

    @classmethod
    def of(cls, photos: Photos, space: Space) -> "Source":
        errors = torch.where(photos.covered, _FIRST_ERROR, _FIRST_ERROR / 10).to(compact_float(photos.device))
        cameras = CameraTable.of(photos.cameras, space, photos.device)
        scout_error, distortion = torch.ones(1, device=photos.device), torch.zeros(1, device=photos.device)
        return cls(cameras, photos.layout, len(photos.cameras), photos.pixels, errors, scout_error, distortion)


class Targets(NamedTuple):
    """For each drawn ray."""

    pixel: Buffer
    tile: Buffer
    error: Buffer
    d_distortion: Buffer
    backdrop: Buffer  # random, so that transparent pixels can be matched only by empty space
    tally: Buffer  # its weight in an unbiased mean over pixels, and its squared error times that

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Targets":
        pixel, tile = (torch.zeros(count, dtype=torch.int32, device=device) for _ in range(2))
        floats = [torch.zeros(count, *shape, device=device) for shape in ((), (), (3,), (2,))]
        return cls(pixel, tile, *floats)


@kernel
def draw_rays(
    ray: int,
    source: Source,
    seed: Buffer,
    rays: Rays,
    jitter: Buffer,
    scouts: Buffer,
    targets: Targets,
) -> None:
    """Keeps one of several random tiles of one photograph, in proportion to its error; this needs no tables."""
    chance, layout = uniform(seed[0], ray, arange(8)), source.layout
    view = to_int(uniform(seed[0], -1 - ray // _RAYS_PER_VIEW, arange(1)).x * to_float(source.views))
    tiles, first = layout.tiles[view], layout.first_tile[view]
    candidates = to_int(uniform(seed[0], ray, arange(_CANDIDATES) + len(chance)) * (tiles.x * tiles.y))
    errors = source.errors[candidates + first] + _LEAST_ERROR
    sums = running_sums(errors)
    chosen = min(total(sums < chance[0] * sums[_CANDIDATES - 1]), _CANDIDATES - 1)
    corner, extent = tile_corner(layout, view, candidates[chosen])
    pixel = corner + to_int(vector(chance[1], chance[2]) * extent)
    aim(rays, ray, source.cameras, view, pixel)
    targets.pixel[ray], targets.tile[ray] = pixel_index(layout, view, pixel), first + candidates[chosen]
    prefetch(source.pixels, targets.pixel[ray])
    jitter[ray], targets.backdrop[ray] = chance[3], vector(chance[4], chance[5], chance[6])
    # Where the picture stays wrong, a part may have been pruned. Only a ray that ignores the pruning can bring it back.
    scouts[ray] = errors[chosen] > source.scout_error[0] and chance[7] < _SCOUT_SHARE
    targets.tally[ray] = vector(sums[_CANDIDATES - 1] / (to_float(_CANDIDATES) * errors[chosen]), 0.0)


@kernel
def compare(ray: int, source: Source, targets: Targets, pixels: Pixels, d_pixels: Blend) -> None:
    """The gradient of the Huber loss. A tile that is drawn more often counts for less, by the root of that."""
    light, backdrop, known = pixels.transmittance[ray], targets.backdrop[ray], source.errors[targets.tile[ray]]
    if light == DROPPED:
        targets.error[ray], targets.tally[ray] = known, 0.0
        return
    seen = source.pixels[targets.pixel[ray]] / 255.0
    error = pixels.colour[ray] - seen.w * clamp(xyz(seen), _DARKEST, 1.0 - _DARKEST) + (light + seen.w - 1.0) * backdrop
    slope = clamp(error, -_HUBER, _HUBER) * (LOSS_SCALE * sqrt(_TYPICAL_ERROR / (known + _LEAST_ERROR)))
    d_pixels.colour[ray], d_pixels.transmittance[ray] = slope, dot(slope, backdrop)
    # A thin part begins as a faint layer in front of something else, which the distortion loss would wipe out.
    targets.d_distortion[ray] = 0.0 if known > source.scout_error[0] else LOSS_SCALE * source.distortion[0]
    squared = dot(error, error) / 3.0
    targets.error[ray] = known + _ERROR_UPDATE * (clamp(sqrt(squared), 0.0, 1.0) - known)
    targets.tally[ray, 1] = targets.tally[ray, 0] * squared


@kernel
def remember_errors(ray: int, source: Source, targets: Targets) -> None:
    source.errors[targets.tile[ray]] = targets.error[ray]
