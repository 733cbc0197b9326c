"""pixelNeRF's field. A point picks up features from each input picture, where that shows it, and is told in that
camera's frame. One network takes each view alone, and a second takes the mean of its results."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, dot, function, maximum, select, sqrt, to_int, vector
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import Layer, Network, Output
from rayloom.encodings.sines import Waves, sines
from rayloom.encodings.textures import add_bilinear, bilinear, square_at
from rayloom.fields.networks import NESTED_UNIT, density_at, scale_density, scale_density_gradient
from rayloom.geometry.rays import CameraTable, Rays, project
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.optimiser import Parameter, drain
from rayloom.volume.tracer_gradient import SampleGradients

_LOOK = 8  # values that carry the direction to the colour


class PixelDesign(NamedTuple):
    features: int
    width: int
    view_layers: int
    joint_layers: int
    frequencies: int

    def networks(self) -> tuple[Network, Network]:
        """The first reads the point with its pixel, its sines, its features and the direction. Every second one of its
        layers reads the features again. The direction reaches the colour alone, so that the field can be baked."""
        layers = [Layer((0, 1, 2), self.width)]
        layers += [Layer((3 + at, 2) if at % 2 == 0 else (3 + at,), self.width) for at in range(1, self.view_layers)]
        last = 3 + len(layers)
        layers[-1] = layers[-1]._replace(relu=False)
        layers.append(Layer((2, 3), _LOOK, relu=False))
        inputs = 8, 6 * self.frequencies, self.features, 4
        each = Network(inputs, tuple(layers), (Output(last, self.width), Output(last + 1, _LOOK)))
        hidden = [Layer((at + 1 if at else 0,), self.width) for at in range(self.joint_layers)]
        last = 1 + self.joint_layers
        ends = Layer((last,), 1, relu=False), Layer((last, 1), 3, relu=False)
        outputs = Output(last + 1, 1, "exp"), Output(last + 2, 3, "sigmoid")
        return each, Network((self.width, _LOOK), (*hidden, *ends), outputs)


class Sights(NamedTuple):
    """The input pictures of one subject, or in training of several. Row `view * subjects + subject` is one picture.

    Attributes:
        pictures, features: side² and (side / 2)² rows for each.
        anchor: (1, 3) where the middle of space usually is, in a camera's frame.
        photos: int32, the row of `cameras` for each picture.
        subject_of: int32, in training the subject that each photograph shows.
    """

    cameras: CameraTable
    photos: Buffer
    pictures: Buffer
    features: Buffer
    side: int
    anchor: Buffer
    subjects: int
    subject_of: Buffer


class _Inputs(NamedTuple):
    plain: Buffer
    sines: Buffer
    features: Buffer
    direction: Buffer


class _Found(NamedTuple):
    """For each row, the picture that it read and the place in that."""

    picture: Buffer
    place: Buffer


@function
def _in_frame(cameras: CameraTable, camera: int, way: Vector) -> Vector:
    return vector(dot(way, cameras.right[camera]), dot(way, cameras.down[camera]), dot(way, cameras.forward[camera]))


@kernel
def look_up(
    row: int,
    rows: Buffer,
    view: int,
    sights: Sights,
    waves: Waves,
    rays: Rays,
    samples: Samples,
    inputs: _Inputs,
    found: _Found,
) -> None:
    sample = row if rows is None else rows[row]
    ray, cameras, side = samples.ray[sample], sights.cameras, sights.side
    picture = view * sights.subjects + (sights.subject_of[to_int(rays.condition[ray])] if sights.subjects > 1 else 0)
    camera = sights.photos[picture]
    offset = samples.position[sample] - cameras.position[camera]
    place = project(cameras, camera, offset)[0] / cameras.size[camera]
    point = _in_frame(cameras, camera, offset) - sights.anchor[0]
    reach = maximum(sqrt(dot(point, point)), 1.0)
    point *= (2.0 - 1.0 / reach) / reach
    pixel = bilinear(sights.pictures, picture * side * side, square_at(place, side, side))
    inputs.plain[row], inputs.sines[row] = vector(point, 1.0, pixel), sines(waves, 0.5 * point)
    side >>= 1
    inputs.features[row] = bilinear(sights.features, picture * side * side, square_at(place, side, side))
    inputs.direction[row] = vector(_in_frame(cameras, camera, rays.direction[ray]), 1.0)
    if found is not None:
        found.picture[row], found.place[row] = picture, place


@kernel
def pool_views(sample: int, kept: float, share: float, floor: float, result: Buffer, pooled: Buffer) -> None:
    before = pooled[sample] if kept > 0.0 else 0.0 * result[sample]
    pooled[sample] = maximum(before + share * result[sample], floor)


@kernel
def pool_views_backward(row: int, rows: Buffer, share: float, pooled: Buffer, d_pooled: Buffer) -> None:
    d_pooled[row] = select(pooled[rows[row]] > 0.0, share * d_pooled[row], 0.0)


@kernel
def find_units(sample: int, nested: bool, samples: Samples, unit: Buffer) -> None:
    """Round, unlike the boxes, so that nothing depends on the world's axes."""
    reach = sqrt(dot(samples.position[sample], samples.position[sample]))
    unit[sample] = NESTED_UNIT / max(reach, 1.0) if nested else 1.0 if reach < 1.0 else 0.0


@kernel
def spread_over_features(row: int, side: int, found: _Found, d_inputs: Buffer, d_features: Buffer) -> None:
    square = square_at(found.place[row], side, side)
    add_bilinear(d_features, found.picture[row] * side * side, square, d_inputs[row], 0.0, None)


class PixelField:
    """`views` of the sights count. Training changes that number, and so records a graph for each."""

    channels = 3

    def __init__(
        self, design: PixelDesign, space: Space, weights: Sequence[Tensor], sights: Sights, views: int
    ) -> None:
        self.design, self.space, self.sights, self.views = design, space, sights, views
        self.device = sights.anchor.device
        self.weights = [each.to(self.device, torch.float32) for each in weights]
        self.networks = [evaluator(*pair) for pair in zip(design.networks(), self.weights, strict=True)]
        self.waves = Waves.of(3, design.frequencies, self.device)
        self.recordable = all(network.recordable for network in self.networks)
        self.after_update()

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "PixelShader":
        return PixelShader(self, rays, samples, shading)

    def density(self, positions: Tensor) -> Tensor:
        return density_at(self, positions)

    def tensors(self) -> dict[str, Tensor]:
        maps = {"pictures": self.sights.pictures, "features": self.sights.features}
        return {"view_weights": self.weights[0], "weights": self.weights[1], "anchor": self.sights.anchor, **maps}

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter(each, torch.zeros_like(each)) for each in self.weights]

    @cached_property
    def d_features(self) -> Tensor:
        return torch.zeros_like(self.sights.features)

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        def spread(view: int) -> None:
            for shader, gradients in parts:
                found, d_inputs = shader.looks[view]
                spread_over_features(gradients.span, self.sights.side // 2, found, d_inputs, self.d_features)

        graphs.each(range(self.views), spread)
        for shader, _ in parts:
            for d_weights, parameter in zip(shader.d_weights, self.parameters, strict=True):
                drain(d_weights, parameter.gradient)

    def after_update(self) -> None:
        for network in self.networks:
            network.load()


class PixelShader:
    """It takes the views in turn, so that its memory does not grow with their number."""

    def __init__(self, field: PixelField, rays: Rays, samples: Samples, shading: Shading) -> None:
        self.field, self.rays, self.samples, self.shading = field, rays, samples, shading
        each, joint = field.design.networks()
        self._inputs = _Inputs._make(self._rows(width, devices.compact_float(field.device)) for width in each.inputs)
        self._results, self._pooled = ([self._rows(width) for width in joint.inputs] for _ in range(2))
        self._unit = torch.empty_like(samples.step)
        self.looks: list[tuple[_Found, Tensor]] = []

    def _rows(self, width: int, kind: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(len(self.samples.ray), width, dtype=kind, device=self.field.device)

    def evaluate(self, over: int | Tensor, density: Tensor, colour: Tensor | None = None) -> None:
        field, (each, joint), views = self.field, self.field.networks, self.field.views
        for view in range(views):
            look_up(over, None, view, field.sights, field.waves, self.rays, self.samples, self._inputs, None)
            each.forward(over, self._inputs, self._results)
            for result, pooled in zip(self._results, self._pooled, strict=True):
                pool_views(over, float(view), 1 / views, 0.0 if view == views - 1 else -1e30, result, pooled)
        joint.forward(over, self._pooled, (density, colour))
        find_units(over, field.space.boxes > 1, self.samples, self._unit)
        scale_density(over, self._unit, density)

    def shade(self, span: Tensor) -> None:
        self.evaluate(span, *self.shading)

    @cached_property
    def d_weights(self) -> list[Tensor]:
        return [torch.zeros_like(each) for each in self.field.weights]

    def backward(self, gradients: SampleGradients) -> None:
        field, (each, joint), d_pooled = self.field, self.field.networks, self._results
        span, rows, d_shading = gradients
        scale_density_gradient(span, self._unit, gradients)
        joint.backward(span, rows, self._pooled, d_shading, d_pooled, self.d_weights[1])
        for pooled, gradient in zip(self._pooled, d_pooled, strict=True):
            pool_views_backward(span, rows, 1 / field.views, pooled, gradient)
        for view in range(field.views):
            if view == len(self.looks):
                self.looks.append((_Found(torch.empty_like(rows), self._rows(2)), self._rows(field.design.features)))
            found, d_features = self.looks[view]
            look_up(span, rows, view, field.sights, field.waves, self.rays, self.samples, self._inputs, found)
            each.backward(span, None, self._inputs, d_pooled, (None, None, d_features, None), self.d_weights[0])
