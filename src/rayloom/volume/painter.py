"""The painter's algorithm: each convex cell is composited alone, and the layers are painted from the back."""

import math

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, function, zeros_like
from rayloom.volume.compositing import SKY_STEP, Blend, absorb
from rayloom.volume.tracer import Batch

_HALF_DEPTH = math.log(2)  # the optical depth that stops half of the light


@function
def _note_distance(batch: Batch, ray: int, first: int, end: int) -> None:
    left = _HALF_DEPTH
    for sample in range(first, end):
        density, step = batch.shading.density[sample], batch.samples.step[sample]
        if step < SKY_STEP and density * step >= left:
            batch.pixels.distance[ray] = batch.samples.distance[sample] - 0.5 * step + left / density
            return
        left -= density * step


@kernel
def paint_layers(run: int, batch: Batch, cells: Buffer) -> None:
    """A ray crosses a convex cell once, so a layer is one stretch of its samples. For Voronoi cells, their order
    along any ray is that of their sites' distances from the eye."""
    place, shading = batch.runs.place[run], batch.shading
    clear = Blend(zeros_like(shading.colour[place.y]), 1.0)
    painted, end = clear, place.z + 0
    while end > place.y:
        first, layer = end - 1, clear
        while first > place.y and cells[first - 1] == cells[end - 1]:
            first -= 1
        for sample in range(first, end):
            layer = absorb(layer, shading.density[sample], batch.samples.step[sample], shading.colour[sample])
        painted = Blend(
            layer.colour + layer.transmittance * painted.colour, layer.transmittance * painted.transmittance
        )
        end = first
    batch.pixels.colour[place.x], batch.pixels.transmittance[place.x] = painted
    _note_distance(batch, place.x, place.y, place.z)
