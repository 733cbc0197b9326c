"""Fusing views into a truncated signed distance (Curless and Levoy 1996), and finding where that is zero."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from skimage.measure import marching_cubes
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, clamp, function, to_float, to_int, vector
from rayloom.exports.region import PointGrid, Region
from rayloom.exports.triangles import Triangles
from rayloom.exports.views import Views, sight
from rayloom.progress import Progress, Status

TRUNCATION = 3.0  # in cells

_BAND = 3  # only points within so many cells of a hit are fused
_HIDDEN_WEIGHT, _MOST_HIDDEN_WEIGHT = 0.03, 0.3  # of a view from which a point is hidden, and of all such views
_SMALLEST_EXTENT = 1e-3  # float32 cannot tell the cells of a smaller one apart
_POINTS_AT_ONCE = 2**21  # between reports of progress
_UNKNOWN, _NEAR_A_HIT, _KNOWN = range(3)


@function
def _place(point: int, shape: Vector) -> Vector:
    column, z = divmod(point, shape.z)
    x, y = divmod(column, shape.y)
    return vector(x, y, z)


@kernel
def mark_hits(hit: int, local: Buffer, low: Vector, scale: Vector, shape: Vector, marks: Buffer) -> None:
    place = to_int(clamp((local[hit] - low) * scale + 0.5, 0.0, to_float(shape - 1)))
    marks[(place.x * shape.y + place.y) * shape.z + place.z] = _NEAR_A_HIT


@kernel
def widen_marks(point: int, marks: Buffer, shape: Vector, state: Buffer) -> None:
    if marks[point] == _UNKNOWN:
        return
    place = _place(point, shape)
    low, high = clamp(place - _BAND, 0, shape), clamp(place + _BAND + 1, 0, shape)
    for x in range(low.x, high.x):
        for y in range(low.y, high.y):
            for z in range(low.z, high.z):
                state[(x * shape.y + y) * shape.z + z] = _NEAR_A_HIT


@kernel
def fuse_views(
    index: int, first: int, views: Views, lattice: PointGrid, reach: float, state: Buffer, signed: Buffer
) -> None:
    """The weighted mean of the views' distances to the surface, in units of `reach`; positive in empty space."""
    point = first + index
    if state[point] == _UNKNOWN:
        return
    place, steps = to_float(_place(point, lattice.shape)), lattice.steps
    position = lattice.origin + place.x * steps[0] + place.y * steps[1] + place.z * steps[2]
    summed, weights, hidden = 0.0, 0.0, 0.0
    for view in range(views.length):
        pixel, gap, cosine, _ = sight(views, view, position)
        if pixel < 0:
            continue
        distance = min(gap * cosine / reach, 1.0)
        if distance > -1.0:
            # A view knows less about what lies behind a surface the deeper that is: the part may be thin.
            weight = cosine * min(1.0 + distance, 1.0)
            summed, weights = summed + weight * distance, weights + weight
        else:
            hidden = min(hidden + _HIDDEN_WEIGHT, _MOST_HIDDEN_WEIGHT)
    if weights + hidden > 0.0:  # what is only ever hidden is solid, which closes small holes
        state[point], signed[point] = _KNOWN, (summed - hidden) / (weights + hidden)


def tightened(region: Region, hits: Iterable[Tensor], resolution: int) -> Region | None:
    """The part of the region that holds the hits, with room for the band; None if there are none."""
    bounds = [torch.stack(torch.aminmax(points, dim=0)) for points in hits if len(points)]
    if not bounds:
        return None
    extremes = torch.cat(bounds).cpu().double().numpy()
    low, high = extremes.min(0), extremes.max(0)
    margin = _BAND * max((high - low).max(), _SMALLEST_EXTENT) / resolution
    return region._replace(low=np.maximum(low - margin, region.low), high=np.minimum(high + margin, region.high))


def fuse(views: Views, hits: Iterable[Tensor], region: Region, lattice: PointGrid, progress: Progress) -> Triangles:
    """The surface that the views agree on. It is open where none of them sees."""
    state = _band(hits, region, lattice, views.distance.device)
    signed, reach = torch.zeros(len(state), device=state.device), TRUNCATION * lattice.cell
    in_kernels = PointGrid._make([lattice.origin, tuple(lattice.steps), np.array(lattice.shape)])
    for first in range(0, len(state), _POINTS_AT_ONCE):
        count = min(_POINTS_AT_ONCE, len(state) - first)
        fuse_views(count, first, views, in_kernels, reach, state, signed)
        progress(Status("fusing", (first + count) / len(state)))
    return _zero_crossing(signed.view(lattice.shape).cpu(), (state == _KNOWN).view(lattice.shape).cpu(), lattice)


def _band(hits: Iterable[Tensor], region: Region, lattice: PointGrid, device: torch.device) -> Tensor:
    marks, state = (torch.zeros(math.prod(lattice.shape), dtype=torch.uint8, device=device) for _ in range(2))
    shape = np.array(lattice.shape)
    for local in filter(len, hits):
        mark_hits(len(local), local, region.low, (shape - 1) / (region.high - region.low), shape, marks)
    widen_marks(len(marks), marks, shape, state)
    return state


def _zero_crossing(signed: Tensor, known: Tensor, lattice: PointGrid) -> Triangles:
    # scikit-image looks up a cell's mask at its last corner.
    crossed = torch.zeros_like(known)
    outside, inside = known & (signed > 0), known & (signed < 0)
    crossed[1:, 1:, 1:] = _at_all_corners(known) & ~_at_all_corners(~outside) & ~_at_all_corners(~inside)
    if not crossed.any():
        return Triangles(np.empty((0, 3), np.float32), np.empty((0, 3), np.int32))
    indices, faces, _, _ = marching_cubes(signed.numpy(), 0.0, mask=crossed.numpy())
    return Triangles(lattice.at(indices).astype(np.float32), faces.astype(np.int32))


def _at_all_corners(holds: Tensor) -> Tensor:
    """For each cell, from a truth value for each point."""
    for axis, length in enumerate(holds.shape):
        holds = holds.narrow(axis, 0, length - 1) & holds.narrow(axis, 1, length - 1)
    return holds
