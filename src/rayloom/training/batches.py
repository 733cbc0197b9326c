"""Drawing pixels where the picture is still wrong, and comparing them with what was rendered."""

from typing import NamedTuple

import torch

from rayloom.compute.devices import compact_float
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    arange,
    clamp,
    dot,
    function,
    minimum,
    prefetch,
    running_sums,
    select,
    sqrt,
    to_float,
    to_int,
    total,
    uniform,
    vector,
    xyz,
)
from rayloom.geometry.cameras import LENSES
from rayloom.geometry.rays import CameraTable, Rays, aim
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Pixels
from rayloom.training.passers import Suspicion, is_passer_by, note_ray
from rayloom.training.photos import IGNORED, Layout, Photos, pixel_index, tile_corner
from rayloom.volume.compositing import Blend
from rayloom.volume.tracer import DROPPED, Batch

LOSS_SCALE = 64.0  # keeps gradients in the middle of float16's range
OTHER_STREAMS = 8  # of `uniform`, which the choice of a tile leaves to its caller

_PERSPECTIVE = float(LENSES.index("perspective"))
_CANDIDATES = 16
_FIRST_ERROR, _TYPICAL_ERROR, _LEAST_ERROR = 0.1, 0.02, 0.002
_NEVER = -0.99 * _LEAST_ERROR  # the error of a masked tile
_ERROR_UPDATE = 0.3
_SCOUT_SHARE = 0.5
_HUBER, _BETA = 0.3, 0.11
_PASSER_BY_WEIGHT = 0.02
_BRIGHTEST = 0.98  # a channel above this may have been clipped
_DARKEST = 0.3 / 255  # it still rounds to 0; chasing 0 or 1 itself would drive a sigmoid to where it cannot learn


class Source(NamedTuple):
    cameras: CameraTable
    layout: Layout
    views: int
    pixels: Buffer
    errors: Buffer  # each tile's recent error
    scout_error: Buffer  # (1,) of the rays from tiles with more error than this, some are scouts
    regularisers: Buffer  # (1, 2) the weights of the distortion loss and the depth loss
    transparency: Buffer  # (1,) the weight of the loss that makes rays either clear or opaque
    gains: Buffer  # (views, 3) how much brighter than the scene each photograph is
    suspicion: Suspicion
    has_depth: bool
    depth: Buffer
    depth_unit: float
    chosen: Buffer  # int32: the views that rays take, at random or `in_turn`
    choices: int
    in_turn: bool = False

    def choosing(self, count: int) -> "Source":
        """One whose user fills `chosen`."""
        return self._replace(chosen=self.chosen.new_zeros(count), choices=count, in_turn=True)

    @classmethod
    def of(cls, photos: Photos, space: Space) -> "Source":
        errors = torch.where(photos.covered, _FIRST_ERROR, _FIRST_ERROR / 10).masked_fill_(photos.masked, _NEVER)
        device, views = photos.device, len(photos.cameras)
        return cls(
            cameras=CameraTable.of(photos.cameras, space, device),
            layout=photos.layout,
            views=views,
            pixels=photos.pixels,
            errors=errors.to(compact_float(device)),
            scout_error=torch.ones(1, device=device),
            regularisers=torch.zeros(1, 2, device=device),
            transparency=torch.zeros(1, device=device),
            gains=torch.ones(views, 3, device=device),
            suspicion=Suspicion.none(views, device),
            has_depth=len(photos.depth) > 0,
            depth=photos.depth,
            depth_unit=photos.depth_unit / space.radius,
            chosen=torch.tensor(photos.held, dtype=torch.int32, device=device),
            choices=len(photos.held),
        )


class Targets(NamedTuple):
    """For each drawn ray."""

    place: Buffer  # view, column, row
    pixel: Buffer
    tile: Buffer
    passing: Buffer  # whether it seems to show a passer-by
    error: Buffer  # its own; negative if it was dropped
    regularisers: Buffer  # the weights of the distortion loss and the depth loss, and the measured distance
    backdrop: Buffer  # random, so that transparent pixels can be matched only by empty space
    tally: Buffer  # its weight in an unbiased mean over pixels, and its squared error times that

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Targets":
        integers = [torch.zeros(count, *shape, dtype=torch.int32, device=device) for shape in ((3,), (), (), ())]
        floats = [torch.zeros(count, *shape, device=device) for shape in ((), (3,), (3,), (2,))]
        return cls(*integers, *floats)


@function
def draw_tile(source: Source, seed: int, view_key: int, key: int, chance: float) -> tuple[int, int, float, float]:
    """Keeps one of several random tiles of one photograph, in proportion to its error; this needs no tables.

    Returns the view, the tile within it, its error, and its weight in an unbiased mean.
    """
    choice = to_int(uniform(seed, -1 - view_key, arange(1)).x * to_float(source.choices))
    view = source.chosen[view_key % source.choices if source.in_turn else choice]
    tiles = source.layout.tiles[view]
    candidates = to_int(uniform(seed, key, arange(_CANDIDATES) + OTHER_STREAMS) * (tiles.x * tiles.y))
    errors = source.errors[candidates + source.layout.first_tile[view]] + _LEAST_ERROR
    sums = running_sums(errors)
    chosen = min(total(sums < chance * sums[_CANDIDATES - 1]), _CANDIDATES - 1)
    return view, candidates[chosen], errors[chosen], sums[_CANDIDATES - 1] / (to_float(_CANDIDATES) * errors[chosen])


@function
def aim_at_target(source: Source, targets: Targets, rays: Rays, ray: int, view: int, tile: int, pixel: Vector) -> None:
    aim(rays, ray, source.cameras, view, pixel)
    targets.pixel[ray], targets.tile[ray] = (
        pixel_index(source.layout, view, pixel),
        source.layout.first_tile[view] + tile,
    )
    targets.place[ray] = vector(view, pixel)
    prefetch(source.pixels, targets.pixel[ray])


@function
def draw_pixel(
    source: Source, seed: int, view_key: int, key: int, rays: Rays, targets: Targets, ray: int
) -> tuple[int, float, Vector]:
    """Returns its view, its tile's error, and random numbers of which the fourth and the last are unused."""
    chance = uniform(seed, key, arange(OTHER_STREAMS))
    view, tile, error, weight = draw_tile(source, seed, view_key, key, chance[0])
    corner, extent = tile_corner(source.layout, view, tile)
    aim_at_target(source, targets, rays, ray, view, tile, corner + to_int(vector(chance[1], chance[2]) * extent))
    targets.backdrop[ray], targets.tally[ray] = vector(chance[4], chance[5], chance[6]), vector(weight, 0.0)
    return view, error, chance


@kernel
def draw_rays(ray: int, source: Source, per_view: int, seed: Buffer, batch: Batch, targets: Targets) -> None:
    view, error, chance = draw_pixel(source, seed[0], ray // per_view, ray, batch.rays, targets, ray)
    if source.has_depth:
        along_axis = dot(batch.rays.direction[ray], source.cameras.forward[view])
        if source.cameras.wide and source.cameras.lens[view].x != _PERSPECTIVE:
            along_axis = 1.0
        targets.regularisers[ray, 2] = source.depth[targets.pixel[ray]] * source.depth_unit / along_axis
    batch.jitter[ray] = chance[3]
    # Where the picture stays wrong, a part may have been pruned. Only a ray that ignores the pruning can bring it back.
    batch.scouts[ray] = error > source.scout_error[0] and chance[7] < _SCOUT_SHARE


@function
def _place_in_view(source: Source, place: Vector) -> Vector:
    return (vector(place.y, place.z) + 0.5) / source.layout.size[place.x]


@kernel
def compare(ray: int, source: Source, targets: Targets, pixels: Pixels, d_pixels: Blend, share: float) -> None:
    """The gradient of the Huber loss. A tile that is drawn more often counts for less, by the root of that.

    NSVF's transparency loss is log(1 + T (1 - T) / 0.11).
    """
    light, backdrop, known = pixels.transmittance[ray], targets.backdrop[ray], source.errors[targets.tile[ray]]
    stored, gain = source.pixels[targets.pixel[ray]], source.gains[targets.place[ray].x]
    if light == DROPPED or stored.w == IGNORED:
        targets.error[ray], targets.tally[ray], pixels.transmittance[ray] = -1.0, 0.0, DROPPED
        return
    seen = stored / 255.0
    wanted = seen.w * clamp(xyz(seen) / gain, _DARKEST, 1.0 - _DARKEST)
    error = pixels.colour[ray] - wanted + (light + seen.w - 1.0) * backdrop
    if seen.w == 1.0:  # a clipped channel only says that the scene is at least so bright
        error = select((xyz(seen) > _BRIGHTEST) & (gain > 1.0 / _BRIGHTEST), minimum(error, 0.0), error)
    squared, place = dot(error, error) / 3.0, targets.place[ray]
    targets.error[ray] = miss = clamp(sqrt(squared), 0.0, 1.0)
    targets.passing[ray] = passing = is_passer_by(source.suspicion, place.x, _place_in_view(source, place), miss)
    weight = LOSS_SCALE * sqrt(_TYPICAL_ERROR / (known + _LEAST_ERROR)) * (_PASSER_BY_WEIGHT if passing else 1.0)
    slope = clamp(error, -_HUBER, _HUBER) * weight * share
    d_transparency = LOSS_SCALE * source.transparency[0] * (1.0 - 2.0 * light) / (_BETA + light * (1.0 - light))
    d_pixels.colour[ray], d_pixels.transmittance[ray] = slope, dot(slope, backdrop) + d_transparency
    # A thin part begins as a faint layer in front of something else, which the distortion loss would wipe out.
    spared = share * vector(0.0 if known > source.scout_error[0] else 1.0, 1.0)
    targets.regularisers[ray] = vector(LOSS_SCALE * source.regularisers[0] * spared, targets.regularisers[ray, 2])
    targets.tally[ray, 1] = targets.tally[ray, 0] * squared


@kernel
def remember_errors(ray: int, source: Source, targets: Targets) -> None:
    error, tile, place = targets.error[ray], targets.tile[ray], targets.place[ray]
    if error < 0.0:
        return
    note_ray(source.suspicion, place.x, _place_in_view(source, place), error)
    if targets.passing[ray]:  # it should draw no more rays than others do
        error = 0.5 * source.suspicion.tolerance[0]
    source.errors[tile] += _ERROR_UPDATE * (error - source.errors[tile])
