"""What a photograph's rays say about its exposure and its pose.

Both are small least-squares problems between the photograph, I, and the rendering, C. The pose's is that of direct
image alignment: it takes the photograph's own gradient and the rendered distance, and so needs nothing of the field.
"""

from typing import NamedTuple

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, accumulate, dot, function, largest, smallest, total, vector, xyz
from rayloom.geometry.rays import Rays, aim
from rayloom.training.batches import Source, Targets
from rayloom.training.photos import IGNORED, pixel_index
from rayloom.volume.regularisers import mean_distance
from rayloom.volume.tracer import DROPPED, Batch

POSE = 6  # a turn and a shift

_UNKNOWN = float("nan")
_OUTLIER = 0.2  # a ray with this error counts half
_HEADROOM = 0.1  # a pixel that is rendered within this of white may have been clipped


class Evidence(NamedTuple):
    """Sums over each photograph's rays, where e = C - I and J is its derivative by the pose.

    Attributes:
        sums: (7 views, 8). Six rows hold Σ J Jᵀ, Σ J e and the variance of that; the last Σ C I and Σ C C for each
            channel, Σ e², and the sum of the weights.
        span: the rays to look at.
        reach: (1,) how many pixels away the photograph's gradient is taken, to be as blurred as the scene still is.
            With zero, poses are left out.
    """

    sums: Buffer
    span: Buffer
    reach: Buffer


@function
def _cross(a: Vector, b: Vector) -> Vector:
    return vector(a.y, a.z, a.x) * vector(b.z, b.x, b.y) - vector(a.z, a.x, a.y) * vector(b.y, b.z, b.x)


@function
def _brightness(source: Source, view: int, pixel: Vector, backdrop: float) -> float:
    """The sum of the channels, at the scene's exposure and over the ray's backdrop; NaN under a mask."""
    stored = source.pixels[pixel_index(source.layout, view, pixel)]
    seen = stored / 255.0
    return _UNKNOWN if stored.w == IGNORED else backdrop + seen.w * (total(xyz(seen) / source.gains[view]) - backdrop)


@function
def _gradient(source: Source, view: int, pixel: Vector, reach: int, backdrop: float, rays: Rays, ray: int) -> Vector:
    """Of the brightness over directions, from central differences in the dual basis of a step to the right and a step
    down. The ray is aimed anew to find those."""
    direction, right, down = rays.direction[ray], vector(reach, 0), vector(0, reach)
    aim(rays, ray, source.cameras, view, pixel + right)
    to_right = rays.direction[ray] - direction
    aim(rays, ray, source.cameras, view, pixel + down)
    to_down = rays.direction[ray] - direction
    rightwards = _brightness(source, view, pixel + right, backdrop) - _brightness(source, view, pixel - right, backdrop)
    downwards = _brightness(source, view, pixel + down, backdrop) - _brightness(source, view, pixel - down, backdrop)
    gradient = rightwards * _cross(to_down, direction) + downwards * _cross(direction, to_right)
    return gradient * (0.5 / max(dot(direction, _cross(to_right, to_down)), 1e-12))


@kernel
def gather_evidence(ray: int, source: Source, targets: Targets, batch: Batch, evidence: Evidence) -> None:
    light, colour, place = batch.pixels.transmittance[ray], batch.pixels.colour[ray], targets.place[ray]
    if targets.passing[ray] or light == DROPPED:
        return
    view, pixel, reach = place.x, vector(place.y, place.z), evidence.reach[0]
    seen, gain, first = source.pixels[targets.pixel[ray]] / 255.0, source.gains[view], (POSE + 1) * view
    backdrop = total(targets.backdrop[ray])
    miss = total(colour) + light * backdrop - _brightness(source, view, pixel, backdrop)
    # Unevenly drawn pixels would pull even a right photograph aside, so the drawing is undone.
    weight = targets.tally[ray, 0] / (1.0 + miss * miss / (9.0 * _OUTLIER * _OUTLIER))
    solid = colour if light == 0.0 and seen.w == 1.0 and largest(colour * gain) < 1.0 - _HEADROOM else 0.0 * colour
    accumulate(evidence.sums, first + POSE, weight * vector(solid * xyz(seen) / gain, solid * solid, miss * miss, 1.0))
    if reach == 0 or smallest(pixel) < reach or smallest(source.layout.size[view] - pixel) <= reach:
        return
    origin, direction = batch.rays.origin[ray], batch.rays.direction[ray]
    gradient = _gradient(source, view, pixel, reach, backdrop, batch.rays, ray)
    if not dot(gradient, gradient) > 0.0:
        return
    # A ray that passes beside an object's outline has no distance of its own.
    distance = mean_distance(batch.moments[ray]) if light < 0.9 else max(-dot(origin, direction), 0.1)
    slopes = vector(_cross(direction, gradient), gradient / distance)
    for row in range(POSE):
        slope = weight * slopes[row]
        accumulate(evidence.sums, first + row, slope * vector(slopes, miss, slope * miss * miss))
