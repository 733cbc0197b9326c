"""SNeRG (Hedman et al. 2021): a block-sparse atlas of bytes, and one call of a tiny network for each pixel.

The corners of voxels hold a diffuse colour, four features and a density, which are interpolated and composited.
A block of the atlas has all 5³ corners of its voxels, so a sample never looks beyond its block.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.baked import deferred
from rayloom.baked.cells import BLOCK, BLOCK_VOXELS, MISSING, Cells, Lattice, bit_of, block_place, row_at, voxel_of
from rayloom.baked.deferred import CHANNELS, NETWORK, OPACITY, DeferredFinisher
from rayloom.baked.features import FeatureCoder
from rayloom.baked.sky import Sky
from rayloom.baked.volume import BakedVolume, Filling, Projected, Source
from rayloom.baked.walking import CUTOFF, Leg, Table, density_of, density_slope
from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    accumulate,
    arange,
    bit_mask,
    clamp,
    corner_products,
    dot,
    function,
    largest,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    section,
    select,
    smallest,
    to_float,
    to_int,
    vector,
)
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import Evaluator
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.training.optimiser import Parameter

SLOTS = 125  # corners in a block, at 25 x + 5 y + z
_WINDOW_ON_CPU, _WINDOW_ON_GPU = 16, 4
_NETWORK_RATE = 0.01


class Place(NamedTuple):
    slot: int  # of the voxel's lowest corner
    share: Vector  # how far the sample is towards the highest


@function
def _corner_offsets() -> Vector:
    return (arange(8) & 1) * 25 + (arange(8) >> 1 & 1) * 5 + (arange(8) >> 2)


@function
def _place(block: int, point: Vector) -> Place:
    voxel = to_int(point)
    return Place(block * SLOTS + dot(voxel & 3, vector(25, 5, 1)), point - voxel)


@function
def _prefetch_block(form: Any, block: int) -> None:
    """Neighbouring rays will want the rest of it, and memory answers many requests almost as soon as one."""
    for slot in range(0, SLOTS, 8):
        prefetch(form.slots, block * SLOTS + slot)


@function
def walk(form: Any, leg: Leg, visit: Any, task: Any, seen: Pixels) -> Pixels:
    """One sample for each voxel's length. A window of them is tested at once, as the occupancy marcher does."""
    lattice, window, t = form.lattice, form.window[0], to_float(to_int(leg.first)) + 0.5
    origin, direction, edge = leg.origin, leg.direction, to_float(lattice.side) - 0.001
    block_length = to_float(BLOCK) / maximum(largest(absolute(direction)), 0.5)  # as any unit vector's is
    while t < leg.length:
        ts = t + window
        xs, ys = clamp(origin.x + ts * direction.x, 0.0, edge), clamp(origin.y + ts * direction.y, 0.0, edge)
        zs = clamp(origin.z + ts * direction.z, 0.0, edge)
        x, y, z = to_int(xs), to_int(ys), to_int(zs)
        blocks = lattice.numbers[block_place(lattice, leg.box, x, y, z)]
        left = bit_mask((blocks >= 0) & (ts < leg.length))
        if left != 0:
            _prefetch_block(form, blocks[lowest_bit(left)])
            halves = form.half_masks[2 * maximum(blocks, 0) + (x >> 1 & 1)]
            left &= bit_mask(halves >> ((x & 1) * 16 + (y & 3) * 4 + (z & 3)) & 1 != 0)
        slots = blocks * SLOTS + (x & 3) * 25 + (y & 3) * 5 + (z & 3)
        xs, ys, zs = xs - x, ys - y, zs - z
        while left != 0:
            lane = lowest_bit(left)
            left &= left - 1
            place = Place(slots[lane], vector(xs[lane], ys[lane], zs[lane]))
            seen = visit(form, task, seen, place, leg, t + to_float(lane) - 0.5, 1.0)
            if seen.transmittance < CUTOFF:
                return seen
        t += to_float(len(window) + to_int(to_float(max(-1 - blocks[len(window) - 1], 0)) * block_length))
    return seen


@function
def locate(form: Any, box: int, point: Vector) -> tuple[bool, Place]:
    voxel = to_int(point)
    block = form.lattice.numbers[block_place(form.lattice, box, voxel.x, voxel.y, voxel.z)]
    return block >= 0 and form.lattice.masks[block] >> bit_of(voxel) & 1 == 1, _place(block, point)


@function
def _in_atlas(form: Any, slot: int) -> Vector:
    """The corner in a slot, and the next one along z."""
    return to_float(vector(form.slots[slot], form.slots[slot + 1]))


@function
def _through_links(form: Any, slot: int) -> Vector:
    return to_float(vector(form.rows[form.slots[slot]], form.rows[form.slots[slot + 1]]))


@function
def _mix(low: Vector, high: Vector, share: float) -> Vector:
    return low + share * (high - low)


@function
def fetch(form: Any, place: Place, basis: float) -> tuple[float, Vector]:
    slot, share = place
    near = _mix(form.pair(form, slot), form.pair(form, slot + 5), share.y)
    far = _mix(form.pair(form, slot + 25), form.pair(form, slot + 30), share.y)
    pair = _mix(near, far, share.x)
    values = _mix(section(pair, 0, CHANNELS), section(pair, CHANNELS, CHANNELS), share.z)
    return density_of(values[OPACITY]), select(arange(CHANNELS) == OPACITY, 1.0, values / 255.0)


@function
def push(
    form: Any,
    place: Place,
    basis: float,
    density: float,
    channels: Vector,
    d_density: float,
    d_channels: Vector,
    table: Table,
) -> None:
    d_values = select(arange(CHANNELS) == OPACITY, d_density * density_slope(density), d_channels / 255.0)
    weights, offsets = corner_products(1.0 - place.share, place.share), _corner_offsets()
    for corner in range(8):
        row = form.slots[place.slot + offsets[corner]]
        accumulate(table.gradient, row, weights[corner] * d_values)
        table.touched[row] = 1


@function
def _no_basis(form: Any, direction: Vector) -> float:
    return 0.0


@function
def _widen(colour: Vector) -> Vector:
    return vector(colour, 0.0, 0.0, 0.0, 0.0, 0.0)


class Atlas(NamedTuple):
    """For a frame, `slots` hold the values. In tuning, blocks share their corners, so they hold links to `rows`."""

    lattice: Lattice
    sky: Sky
    rows: Buffer
    slots: Buffer
    pair: Any
    half_masks: Buffer
    window: tuple[Vector]
    columns: Buffer
    walk: Any = walk
    locate: Any = locate
    basis: Any = _no_basis
    fetch: Any = fetch
    push: Any = push
    finish: Any = deferred.finish
    widen: Any = _widen


@kernel
def link_corners(block: int, corners: Lattice, places: Buffer, links: Buffer, masks: Buffer) -> None:
    """Finds a block's corners, and the mask of its voxels that have all eight. The box's last layer is repeated."""
    place, first, mask = places[block], block * SLOTS, 0
    for slot in range(SLOTS):
        corner = vector(place.y, place.z, place.w) * BLOCK + vector(slot // 25, slot // 5 % 5, slot % 5)
        links[first + slot] = row_at(corners, place.x, minimum(corner, corners.side - 1))
    for bit in range(BLOCK_VOXELS):
        if smallest(links[first + dot(voxel_of(bit), vector(25, 5, 1)) + _corner_offsets()]) != MISSING:
            mask |= 1 << bit
    masks[block] = mask


@kernel
def fill_atlas(slot: int, links: Buffer, rows: Buffer, atlas: Buffer) -> None:
    atlas[slot] = rows[max(links[slot], 0)]


class Snerg(BakedVolume):
    summary = "SNeRG: an 8-bit atlas, with one tiny network call for each pixel"
    width, rates, interpolated = CHANNELS, np.full(CHANNELS, 24.0), True

    def __init__(self, cells: Cells, rows: Tensor, sky: Tensor) -> None:
        super().__init__(cells, rows, sky)
        self._weights = self.weights["weights"] = torch.zeros(NETWORK.size, device=self.device)
        links = torch.empty(len(cells.masks), SLOTS, dtype=torch.int32, device=self.device)
        masks = torch.empty_like(cells.masks)
        link_corners(len(masks), cells.lattice(leaps=False), cells.places, links.view(-1), masks)
        self.solid, self._links = Cells(cells.side, cells.boxes, cells.places, masks), links[masks != 0].view(-1)

    @staticmethod
    def filling(source: Source) -> Filling:
        coder = FeatureCoder(source.examples())

        def rows(voxels: Projected) -> Tensor:
            return torch.cat([255 * coder.channels(voxels), voxels.density[:, None].clamp(0, 255)], 1)

        return Filling(map(rows, source.projected()), {"weights": coder.decoder})

    @cached_property
    def lattice(self) -> Lattice:
        return self.solid.lattice()

    def form_over(self, rows: Tensor) -> Atlas:
        window = np.arange(_WINDOW_ON_GPU if devices.is_gpu(self.device) else _WINDOW_ON_CPU, dtype=np.float32)
        halves, columns = self.solid.masks.view(torch.int32), deferred.columns_of(self._weights)
        return Atlas(self.lattice, self.sky, rows, self._links, _through_links, halves, (window,), columns)

    def _finished_form(self) -> Atlas:
        atlas = devices.large_zeros(len(self._links), CHANNELS, dtype=torch.uint8, device=self.device)
        fill_atlas(len(atlas), self._links, self.rows, atlas)
        return self.form_over(atlas)._replace(rows=None, slots=atlas, pair=_in_atlas)

    @cached_property
    def _network(self) -> Evaluator:
        network = evaluator(NETWORK, self._weights)
        network.load()
        return network

    @property
    def finisher_is_recordable(self) -> bool:  # type: ignore[override]
        return self._network.recordable

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self._weights, torch.zeros_like(self._weights), _NETWORK_RATE)]

    def after_update(self) -> None:
        self._network.load()

    def finisher(self, rays: Rays) -> DeferredFinisher:
        return DeferredFinisher(self._network, self.parameters[0].gradient, rays)
