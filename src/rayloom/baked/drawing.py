"""The kernels that read any baked form: a whole frame at once, single rays, and points."""

import math

from rayloom.baked.beams import clear_distance
from rayloom.baked.cells import Lattice
from rayloom.baked.sky import sky_colour
from rayloom.baked.walking import Form, box_around, in_voxels, look, unseen, voxel_width
from rayloom.compute import devices
from rayloom.compute.arguments import Constant, Prepared
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, clamp, function, largest, to_float, to_int, vector
from rayloom.geometry.boxes import ENDLESS, span_within
from rayloom.geometry.rays import CameraTable, pixel_ray
from rayloom.scene.protocols import Pixels, Samples, Shading
from rayloom.scene.scene import Framing, Picture, develop
from rayloom.volume.compositing import SKY_STEP

_TILE = 4  # pixels across, for which a CPU crosses empty space together; a GPU's thread takes one pixel
_LENS_MARGIN = 1.05
_BAND = 16  # rows of tiles that are drawn together, column by column, so that neighbouring rays share their voxels


@function
def _finished(form: Form, seen: Pixels, direction: Vector) -> Pixels:
    return Pixels(form.finish(form, seen.colour, direction), seen.transmittance, seen.distance)


@function
def _pixel_seen(form: Form, origin: Vector, direction: Vector, span: Vector, clear: float) -> Pixels:
    return _finished(form, look(form, origin, direction, span, clear, 0.5), direction)


@function
def _clear_for_tile(lattice: Lattice, camera: CameraTable, corner: Vector, tile: int) -> float:
    direction, spread = pixel_ray(camera, 0, corner + 0.5 * to_float(tile - 1))[0], 0.0
    for each in range(4):
        outermost = pixel_ray(camera, 0, corner + (tile - 1) * vector(each & 1, each >> 1))[0]
        spread = max(spread, largest(absolute(outermost - direction)))
    return clear_distance(lattice, camera.position[0], direction, _LENS_MARGIN * spread)


@kernel
def draw_pixels(index: int, form: Form, framing: Framing, tile: int, across: int, picture: Picture) -> None:
    camera, (band, column) = framing.camera, divmod(index // _BAND, across)
    corner = tile * vector(column, band * _BAND + index % _BAND)
    size, origin = to_int(camera.size[0]), camera.position[0]
    clear = _clear_for_tile(form.lattice, camera, corner, tile) if tile > 1 and not camera.wide else 0.0
    for row in range(corner.y, min(corner.y + tile, size.y)):
        for column in range(corner.x, min(corner.x + tile, size.x)):
            if clear == ENDLESS and not form.sky.side:
                develop(framing, picture, row * size.x + column, origin, 1.0, _finished(form, unseen(form), origin))
                continue
            direction, footprint = pixel_ray(camera, 0, vector(column, row))
            seen = _pixel_seen(form, origin, direction, span_within(framing.crop, origin, direction), clear)
            develop(framing, picture, row * size.x + column, direction, footprint, seen)


def draw_frame(form: Prepared, framing: Framing, picture: Picture) -> None:
    tile = 1 if devices.is_gpu(picture.rgb.device) else _TILE
    across, down = (math.ceil(pixels / tile) for pixels in framing.camera.size[0].tolist())
    draw_pixels(across * math.ceil(down / _BAND) * _BAND, form, framing, Constant(tile), across, picture)


@kernel
def trace_rays(ray: int, form: Form, origins: Buffer, directions: Buffer, spans: Buffer, pixels: Pixels) -> None:
    span = vector(0.0, ENDLESS) if spans is None else spans[ray]
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = _pixel_seen(
        form, origins[ray], directions[ray], span, 0.0
    )


@function
def _query(form: Form, point: Vector, direction: Vector) -> tuple[float, Vector]:
    """The density for each unit of length, and the channels."""
    lattice = form.lattice
    box = box_around(lattice, point)
    within = clamp(in_voxels(lattice, box, point), 0.0, to_float(lattice.side) - 0.001)
    found, place = form.locate(form, box, within)
    if not (found and largest(absolute(point)) <= to_float(1 << box)):
        return 0.0, form.widen(vector(0.0, 0.0, 0.0))
    density, channels = form.fetch(form, place, form.basis(form, direction))
    return density / voxel_width(lattice, box), channels


@kernel
def query_density(point: int, form: Form, positions: Buffer, density: Buffer) -> None:
    density[point] = _query(form, positions[point], vector(0.0, 0.0, 1.0))[0]


@kernel
def query_samples(sample: int, form: Form, directions: Buffer, samples: Samples, shading: Shading) -> None:
    direction = directions[samples.ray[sample]]
    shading.density[sample], channels = _query(form, samples.position[sample], direction)
    shading.colour[sample] = form.finish(form, channels, direction)
    if form.sky.side and samples.step[sample] >= SKY_STEP:
        shading.colour[sample] = sky_colour(form.sky, direction)
