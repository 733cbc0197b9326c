"""Fields that are formulas in plain PyTorch, and ways to look at what any field or sampler does."""

from types import SimpleNamespace

import torch

from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.scene.scene import History
from rayloom.volume.marcher import Marcher
from rayloom.volume.tracer_gradient import SampleGradients
from rayloom.volume.volume_scene import VolumeScene

CPU = torch.device("cpu")
CAMERA = Camera.looking_at((0.5, -3, 1), (0, 0, 0), width=48, height=40, focal=60)


class Formula:
    """`shaded` counts the samples that it was asked for."""

    channels, recordable = 3, False

    def __init__(self, density, colour=lambda positions: 0.5 + 0.5 * (3 * positions).sin()):
        self.density, self.colour, self.shaded = density, colour, 0

    def shader(self, rays, samples, shading):
        def shade(span):
            rows = slice(*span.tolist())
            self.shaded += rows.stop - rows.start
            shading.density[rows] = self.density(samples.position[rows])
            shading.colour[rows] = self.colour(samples.position[rows])

        return SimpleNamespace(shade=shade)


def slab(near, far, density):
    """Across the x axis."""
    return Formula(lambda positions: density * ((near < positions[:, 0]) & (positions[:, 0] < far)))


def scene_of(field, space=Space(), step=0.01):  # noqa: B008
    marcher = Marcher(field, space, CPU, resolution=16, step=step)
    return VolumeScene(field, marcher, space, History("test", {}, [CAMERA]), CPU)


def rays_along_x(count):
    """They enter the inner box at a distance of 2."""
    origins = torch.cat([torch.full((count, 1), -3.0), torch.rand(count, 2) - 0.5], 1)
    return Rays(origins, torch.eye(3)[0].repeat(count, 1), *torch.zeros(2, count))


def traced(sampler, rays, *, training=False):
    """The tracer that has just traced them."""
    count = len(rays.origin)
    tracer = sampler.tracer(rays=count, samples=400 * count, unpruned=sampler.boxes if training else None)
    for buffer, column in zip(tracer.batch.rays[:-1], rays[:-1], strict=True):
        buffer.copy_(column)
    if training:
        tracer.batch.jitter.uniform_()
    tracer.ray_span[1] = count
    tracer.trace()
    return tracer


def samples_of(tracer):
    return Samples._make(column[: tracer.batch.samples_used[1]] for column in tracer.batch.samples)


class Probe:
    """A field, shaded at points that each lie on a ray of their own."""

    def __init__(self, field, positions, directions=None, *, footprint=0.0, distance=3.0, step=0.01):
        count, device = len(positions), positions.device
        if directions is None:
            directions = torch.nn.functional.normalize(torch.randn_like(positions))
        self.field, self.directions, self.shading = field, directions, Shading.zeros(count, 3, device)
        self.rows = torch.arange(count, dtype=torch.int32, device=device)
        self.span = self.rows.new_tensor([0, count])
        footprints, distances, steps = (positions.new_full((count,), each) for each in (footprint, distance, step))
        rays, samples = Rays(positions, directions, footprints), Samples(positions, distances, steps, self.rows)
        self.shader = field.shader(rays, samples, self.shading)
        self.shader.shade(self.span)

    def gradients(self, d_shading):
        """Of the field's parameters. The rows go in backwards, since roulette also leaves them in another order."""
        parameters = self.field.parameters
        found = SampleGradients(self.span, self.rows.flip(0), Shading._make(each.flip(0) for each in d_shading))
        self.shader.backward(found)
        self.field.collect([(self.shader, found)])
        return [parameter.gradient.float() for parameter in parameters]
