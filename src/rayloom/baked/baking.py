"""From a field to a baked volume that is ready for tuning."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayloom.baked.cells import (
    BLOCK,
    BLOCK_VOXELS,
    MAX_SIDE,
    SIDE_MULTIPLE,
    Cells,
    Lattice,
    bit_of,
    block_place,
    masks_of,
)
from rayloom.baked.projection import project, sky_picture
from rayloom.baked.survey import LARGEST_WEIGHT, LEAST_WEIGHT, Sightings, survey
from rayloom.baked.volume import BakedVolume, Projected, Source
from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, minimum, vector
from rayloom.errors import RayloomError
from rayloom.progress import Progress, Status
from rayloom.scene.protocols import Field
from rayloom.training.bounds import pixels_across
from rayloom.volume.occupancy import grown
from rayloom.volume.volume_scene import VolumeScene

MAX_CELLS = 2**26

_CORNER_DETAIL, _VOXEL_DETAIL = 2.0, 3.0  # voxels for each pixel; interpolation needs fewer
_LEAST_SIDE, _COARSE_SIDE = 64, 192
_GROWTH, _ALLOWANCE = 2.6, 1.1  # visible voxels grow with this power of the side: faster than a thin surface's
_USUAL_BLOCK_PLACES, _EXAMPLES = 2**25, 2**18


@kernel
def mark_corners(row: int, voxels: Buffer, around: Lattice, flags: Buffer) -> None:
    voxel = voxels[row]
    for corner in range(8):
        place = minimum(vector(voxel.y, voxel.z, voxel.w) + (corner >> vector(2, 1, 0) & 1), around.side - 1)
        block = around.numbers[block_place(around, voxel.x, place.x, place.y, place.z)]
        flags[block * BLOCK_VOXELS + bit_of(place)] = 1


def corners_of(cells: Cells) -> Cells:
    """Each corner takes the place of the voxel whose lowest it is."""
    around = Cells.filling(grown(cells.blocks))
    flags = torch.zeros(len(around.masks), BLOCK_VOXELS, dtype=torch.uint8, device=cells.device)
    mark_corners(cells.count, cells.voxels(), around.lattice(leaps=False), flags.view(-1))
    return Cells(cells.side, cells.boxes, around.places, masks_of(flags))


def _visible(sightings: Sightings, kind: type[BakedVolume], most: float = math.inf) -> Cells:
    """The cells that matter to some ray; if those are more than `most`, the ones that matter most."""
    weights, least = sightings.notes[:, LARGEST_WEIGHT], LEAST_WEIGHT
    while True:
        cells = sightings.cells.sifted(weights > least)
        cells = corners_of(cells) if kind.interpolated else cells
        if cells.count <= most:
            return cells
        least *= max(cells.count / most, 1.2) ** 2


def most_cells(scene: VolumeScene[Any, Any], kind: type[BakedVolume]) -> float:
    """What the device can tune in its time. An atlas must also make a web page of a bearable size."""
    if kind.interpolated:
        return 4e6 if scene.space.boxes == 1 else 10e6
    return 16e6 if devices.is_gpu(scene.device) else 7e6


def _rounded(side: float) -> int:
    return SIDE_MULTIPLE * max(int(side / SIDE_MULTIPLE), _LEAST_SIDE // SIDE_MULTIPLE)


def _finest_side(scene: VolumeScene[Any, Any], kind: type[BakedVolume]) -> float:
    """Finer voxels would add nothing that a photograph could show."""
    side = pixels_across(scene.space, scene.history.viewpoints) * (
        _CORNER_DETAIL if kind.interpolated else _VOXEL_DETAIL
    )
    return min(side, MAX_SIDE, BLOCK * (_USUAL_BLOCK_PLACES / scene.space.boxes) ** (1 / 3))


def _survey(scene: VolumeScene[Any, Any], kind: type[BakedVolume], side: int | None) -> Sightings:
    """A coarse one comes first, which tells how fine the voxels can be before they are too many."""
    finest = side or _finest_side(scene, kind)
    coarse = survey(scene, _rounded(min(finest / 2, _COARSE_SIDE)))
    affordable = coarse.cells.side * (most_cells(scene, kind) / max(_visible(coarse, kind).count, 1)) ** (1 / _GROWTH)
    return survey(scene, side or _rounded(min(finest, affordable)), coarse)


def _examples(field: Field, cells: Cells, sightings: Sightings, *, on_corners: bool) -> Projected:
    stride = math.ceil(cells.count / _EXAMPLES)
    some = Cells(cells.side, cells.boxes, cells.places[::stride], cells.masks[::stride])
    parts = [[column.clone() for column in part] for part in project(field, some, sightings, on_corners=on_corners)]
    return Projected._make(map(torch.cat, zip(*parts, strict=True)))


def bake_volume(
    scene: VolumeScene[Any, Any], kind: type[BakedVolume], settings: Mapping[str, Any], progress: Progress
) -> tuple[BakedVolume, Tensor]:
    """The volume, and its rows as floats."""
    progress(Status("surveying", 0))
    sightings = _survey(scene, kind, side := settings.get("resolution"))
    cells = _visible(sightings, kind, MAX_CELLS if side else _ALLOWANCE * most_cells(scene, kind))
    progress(Status("surveying", 1, f"{cells.side} voxels across"))
    if not cells.count:
        raise RayloomError("the scene shows nothing to its own cameras, so there is nothing to bake; train it longer")
    device, done = scene.device, 0
    rows = devices.large_zeros(cells.count, kind.width, dtype=devices.compact_float(device), device=device)
    projected = functools.partial(project, scene.field, cells, sightings, on_corners=kind.interpolated)
    examples = functools.partial(_examples, scene.field, cells, sightings, on_corners=kind.interpolated)
    filling = kind.filling(Source(scene, cells, settings, projected, examples))
    for part in filling.rows:
        rows[done : done + len(part)] = part
        done += len(part)
        progress(Status("averaging", done / len(rows), f"{done / 1e6:.1f} million voxels"))
    sky = sky_picture(scene.field, 2 * cells.side, device) if scene.space.sky else rows.new_zeros(0, 0, 3).byte()
    volume = kind(cells, rows.round().byte(), sky)
    volume.adopt(filling.weights)
    return volume, rows
