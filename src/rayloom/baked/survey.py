"""Which voxels of a field the training cameras can see, and from where."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.baked import harmonic_voxels, nerftree
from rayloom.baked.cells import BLOCK, BLOCK_VOXELS, Cells, Lattice, block_place, masks_of, voxel_of
from rayloom.baked.walking import CUTOFF, Leg, path_of, through_boxes, unseen, voxel_ahead
from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    arange,
    dot,
    exp,
    function,
    lowest_bit,
    maximum,
    section,
    to_float,
    uniform,
    vector,
)
from rayloom.errors import RayloomError
from rayloom.geometry.boxes import ENDLESS, between, reciprocal
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import CameraTable, pixel_ray
from rayloom.scene.protocols import Pixels
from rayloom.training.bounds import pixels_across
from rayloom.volume.occupancy import grown, resampled
from rayloom.volume.volume_scene import VolumeScene

# A voxel's notes: its density, the largest weight that it had in any ray, and sums of weight and weighted direction.
NOTES, DENSITY, LARGEST_WEIGHT = 6, 0, 1

LEAST_WEIGHT = 0.01

_APPROACHES, _OPEN, _LOOK_BACK = 3, 0.2, 6.0
_FAINTEST = 0.004  # of the density for each voxel's length
_REACHED, _BURIED = 1, 2
_MOST_CANDIDATES = 2**29  # voxels
_DENSEST = 1e4
_RAYS_PER_VOXEL = 0.4  # along each side of its picture, when a hundred cameras look
_USUAL_VIEWS, _MOST_VIEWS = 100, 400
_BAND = 8


class Sightings(NamedTuple):
    """The voxels that are not clear, with (voxels, NOTES) `notes`."""

    cells: Cells
    notes: Tensor


class _Probe(NamedTuple):
    lattice: Lattice
    notes: Buffer
    approaches: Buffer  # (blocks · _APPROACHES, 3): directions in which rays came into each block, or zeros
    walk: Any = nerftree.walk
    widen: Any = harmonic_voxels.widen


@function
def position_of(voxel: Vector, offset: Vector, side: int) -> Vector:
    """In normalised space, of the point `offset` from the lowest corner of a voxel (box, x, y, z)."""
    return ((vector(voxel.y, voxel.z, voxel.w) + offset) * (2.0 / to_float(side)) - 1.0) * to_float(1 << voxel.x)


@kernel
def place_centres(row: int, voxels: Buffer, side: int, positions: Buffer) -> None:
    positions[row] = position_of(voxels[row], 0.5, side)


@function
def _add_note(probe: _Probe, row: int, weight: float, direction: Vector) -> None:
    """Two threads may write one row at once. That loses a note or two of many."""
    notes = probe.notes[row]
    sums = section(notes, 2, 4) + weight * vector(1.0, direction)
    probe.notes[row] = vector(notes[DENSITY], maximum(notes[LARGEST_WEIGHT], weight), sums)


@function
def _note(probe: _Probe, approach: int, seen: Pixels, row: int, leg: Leg, t: float, length: float) -> Pixels:
    light = seen.transmittance * exp(-probe.notes[row, DENSITY] * length)
    _add_note(probe, row, seen.transmittance - light, leg.direction)
    if seen.transmittance > _OPEN:
        voxel = voxel_ahead(probe.lattice, leg, t)
        block = probe.lattice.numbers[block_place(probe.lattice, leg.box, voxel.x, voxel.y, voxel.z)]
        probe.approaches[max(block, 0) * _APPROACHES + approach] = leg.direction
    return Pixels(seen.colour, light, seen.distance)


@kernel
def note_sightings(index: int, probe: _Probe, camera: CameraTable, width: int, view: int) -> None:
    band, column = divmod(index // _BAND, width)
    pixel = vector(column, band * _BAND + index % _BAND) + uniform(view, index, arange(2)) - 0.5
    direction = pixel_ray(camera, 0, pixel)[0]
    path = path_of(probe, camera.position[0], direction, vector(0.0, ENDLESS))
    through_boxes(probe, path, 0.0, _note, view % _APPROACHES, unseen(probe))


@function
def _dim(probe: _Probe, own: int, seen: Pixels, row: int, leg: Leg, t: float, length: float) -> Pixels:
    depth = 0.0 if row == own else probe.notes[row, DENSITY] * length
    return Pixels(seen.colour, seen.transmittance * exp(-depth), seen.distance)


@kernel
def look_back(block: int, probe: _Probe, places: Buffer) -> None:
    """Where few cameras see a surface, their rays miss some of its voxels, which would leave holes. So each of those
    looks back along the rays that came into its block."""
    lattice, place = probe.lattice, places[block]
    left, row = lattice.masks[block], lattice.firsts[block]
    while left != 0:
        middle = vector(place.y, place.z, place.w) * BLOCK + voxel_of(lowest_bit(left)) + 0.5
        for approach in range(block * _APPROACHES, (block + 1) * _APPROACHES):
            notes, direction = probe.notes[row], probe.approaches[approach]
            if notes[LARGEST_WEIGHT] < LEAST_WEIGHT < notes[DENSITY] and dot(direction, direction) > 0.0:
                wall = between(0.0, to_float(lattice.side), middle, reciprocal(-direction))[1]
                leg = Leg(place.x, middle, -direction, 0.0, min(wall, _LOOK_BACK), 0.0, 0.0)
                light = probe.walk(probe, leg, _dim, row, unseen(probe)).transmittance
                weight = light * (1.0 - exp(-notes[DENSITY])) if light >= CUTOFF else 0.0
                _add_note(probe, row, weight, direction)
        left &= left - 1
        row += 1


def _dense_cells(scene: VolumeScene[Any, Any], candidates: Cells) -> tuple[Cells, Tensor]:
    """The voxels with any density to speak of, and that density for each voxel's length."""
    side = candidates.side
    at_once, masks, found = 2**18 if devices.is_gpu(scene.device) else 2**12, [], []
    for first in range(0, max(len(candidates.masks), 1), at_once):
        voxels = candidates.voxels(slice(first, first + at_once))
        positions = torch.empty(len(voxels), 3, device=scene.device)
        place_centres(len(voxels), voxels, side, positions)
        density = scene.field.density(positions) * ((2 << voxels[:, 0]) / side)
        dense = density > _FAINTEST
        masks.append(masks_of(dense.view(-1, BLOCK_VOXELS)))
        found.append(density[dense].clamp_(max=_DENSEST).half())
    return Cells(side, candidates.boxes, candidates.places, torch.cat(masks)), torch.cat(found)


def _lookouts(scene: VolumeScene[Any, Any], side: int) -> Sequence[Camera]:
    """The training cameras, with as many pixels as it takes for a few rays to meet each voxel that they see."""
    cameras = scene.history.viewpoints
    cameras = cameras[:: math.ceil(len(cameras) / _MOST_VIEWS)]
    scale = side / pixels_across(scene.space, cameras) * _RAYS_PER_VOXEL * (_USUAL_VIEWS / len(cameras)) ** 0.35
    scale = min(scale, 2.0)
    return [c.resized(math.ceil(c.width * scale), _BAND * math.ceil(c.height * scale / _BAND)) for c in cameras]


@kernel
def mark_states(row: int, voxels: Buffer, side: int, notes: Buffer, states: Buffer) -> None:
    box, x, y, z = voxels[row].x, voxels[row].y, voxels[row].z, voxels[row].w
    states[((box * side + x) * side + y) * side + z] = _REACHED if notes[row, LARGEST_WEIGHT] > 0.0 else _BURIED


def _unburied(coarse: Sightings) -> Tensor:
    """(boxes, x, y, z), false for voxels well inside what no light reached."""
    cells = coarse.cells
    states = torch.zeros(cells.boxes, *[cells.side] * 3, dtype=torch.uint8, device=cells.device)
    mark_states(cells.count, cells.voxels(), cells.side, coarse.notes, states.view(-1))
    return (states == 0) | grown(states == _REACHED)


def survey(scene: VolumeScene[Any, Any], side: int, coarse: Sightings | None = None) -> Sightings:
    """A `coarse` survey spares it the insides of things, which in a real scene are most of the occupied cells."""
    blocks = resampled(scene.sampler.occupied(), side // BLOCK)
    if coarse is not None:
        blocks &= resampled(_unburied(coarse), side // BLOCK)
    if int(blocks.count_nonzero()) > _MOST_CANDIDATES // BLOCK_VOXELS:
        raise RayloomError(f"the scene is too foggy to bake at a resolution of {side}; --set a lower resolution")
    cells, density = _dense_cells(scene, Cells.filling(blocks))
    notes = devices.large_zeros(cells.count, NOTES, dtype=devices.compact_float(scene.device), device=scene.device)
    notes[:, DENSITY] = density
    probe = _Probe(cells.lattice(), notes, notes.new_zeros(len(cells.masks) * _APPROACHES, 3))
    for view, camera in enumerate(_lookouts(scene, side)):
        note_sightings(camera.width * camera.height, probe, CameraTable.of_one(camera, scene.space), camera.width, view)
    look_back(len(cells.masks), probe, cells.places)
    return Sightings(cells, notes)
