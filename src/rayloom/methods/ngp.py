"""Instant-NGP (Müller, Evans, Schied and Keller, 2022): a hash encoding, read by two tiny networks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import MAX_WIDTH, Layer, Network, Output
from rayloom.encodings.hash_grid import HashGrid
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space, place_in_grid, to_unit_cube
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Samples, Shading
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.optimiser import Parameter, drain
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import VolumeSettings, remedies
from rayloom.training.volume_trainer import VolumeTrainer, marched_scene
from rayloom.volume.marcher import Marcher
from rayloom.volume.tracer_gradient import SampleGradients
from rayloom.volume.volume_scene import VolumeScene

_GEOMETRY_WIDTH = 16
_CLEAR_LOG_DENSITY = -2.0
_GPU_STEP_SECONDS, _PIXELS_PER_ROW = 1.5e-3, 24
_AMPLE_PIXELS, _AMPLE_VIEWS = 12e6, 40
_SHORT_RUN = 50e6  # samples: ten seconds on two cores, which the settings' own defaults suit


@dataclass(frozen=True)
class Settings(VolumeSettings):
    levels: int = setting(8, 1, 32, "hash levels, L")
    features: int = setting(4, 1, 8, "features in each level, F")
    log2_entries: int = setting(17, 8, 22, "table rows for each level, as a power of two, T")
    coarsest: int = setting(32, 2, 2**16, "vertices across the coarsest level")
    finest: int = setting(512, 2, 2**16, "vertices across the finest level")
    width: int = setting(64, 4, MAX_WIDTH, "of the hidden layers")
    colour_layers: int = setting(1, 1, 4, "hidden layers in the colour network")

    def hash_grid(self) -> HashGrid:
        names = ("levels", "features", "log2_entries", "coarsest", "finest")
        return HashGrid(3, **{name: getattr(self, name) for name in names})

    def network(self) -> Network:
        """Features → geometry, whose first value is the log of the density; geometry and direction → colour."""
        features, direction, hidden, geometry = range(4)
        layers = [Layer((features,), self.width), Layer((hidden,), _GEOMETRY_WIDTH, relu=False)]
        sources: tuple[int, ...] = (geometry, direction)
        for _ in range(self.colour_layers):
            layers.append(Layer(sources, self.width))
            sources = (direction + len(layers),)
        layers.append(Layer(sources, 3, relu=False))
        outputs = (Output(geometry, 1, "exp"), Output(direction + len(layers), 3, "sigmoid"))
        return Network((self.levels * self.features, HARMONICS), tuple(layers), outputs)


@kernel
def prepare_samples(sample: int, rays: Rays, samples: Samples, bounded: bool, unit: Buffer, directions: Buffer) -> None:
    unit[sample] = to_unit_cube(samples.position[sample], bounded)
    directions[sample] = harmonics(rays.direction[samples.ray[sample]])


class HashField:
    channels = 3

    def __init__(self, settings: Settings, space: Space, table: Tensor, weights: Tensor, device: torch.device) -> None:
        self.grid, self.bounded = settings.hash_grid(), space.bounded
        self.table, self.weights = table.to(device, devices.compact_float(device)), weights.to(device, torch.float32)
        self.network = evaluator(settings.network(), self.weights)
        self.network.load()
        self.recordable = self.network.recordable

    def density(self, positions: Tensor) -> Tensor:
        density, size = positions.new_empty(len(positions)), 2**20 if devices.is_gpu(positions.device) else 2**15
        unit = positions.new_empty(min(len(positions), size), 3)
        features = self.table.new_empty(len(unit), self.grid.width)
        for points, result in zip(positions.contiguous().split(size), density.split(size), strict=True):
            place_in_grid(len(points), points, self.bounded, unit)
            self.grid.encode(len(points), self.table, unit, features)
            self.network.forward(len(points), (features, None), (result, None))
        return density

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "HashShader":
        return HashShader(self, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return {"table": self.table, "weights": self.weights}

    @cached_property
    def parameters(self) -> tuple[Parameter, Parameter]:
        d_table = torch.zeros_like(self.table, dtype=devices.gradient_float(self.table.device))
        return Parameter(self.table, d_table, is_table=True), Parameter(self.weights, torch.zeros_like(self.weights))

    def collect(self, parts: Sequence[tuple["HashShader", SampleGradients]]) -> None:
        table, weights = self.parameters
        batches = [(found.span, shader.unit, found.sample, shader.d_features) for shader, found in parts]
        self.grid.add_table_gradient(batches, table.gradient)
        for shader, _ in parts:
            drain(shader.d_weights, weights.gradient)

    def after_update(self) -> None:
        self.network.load()


class HashShader:
    def __init__(self, field: HashField, rays: Rays, samples: Samples, shading: Shading) -> None:
        self.field, self.rays, self.samples, self.shading = field, rays, samples, shading
        self.unit = torch.empty_like(samples.position)
        self.inputs = tuple(field.table.new_empty(len(self.unit), width) for width in (field.grid.width, HARMONICS))

    def shade(self, span: Tensor) -> None:
        field, (features, directions) = self.field, self.inputs
        prepare_samples(span, self.rays, self.samples, field.bounded, self.unit, directions)
        field.grid.encode(span, field.table, self.unit, features)
        field.network.forward(span, self.inputs, self.shading)

    @cached_property
    def d_features(self) -> Tensor:
        return torch.empty_like(self.inputs[0])

    @cached_property
    def d_weights(self) -> Tensor:
        return torch.zeros_like(self.field.weights)

    def backward(self, gradients: SampleGradients) -> None:
        span, rows, d_shading = gradients
        self.field.network.backward(span, rows, self.inputs, d_shading, (self.d_features, None), self.d_weights)


def _gpu_decay(job: Job) -> float:
    """A GPU goes through the pixels many times, and would learn each photograph by heart: the sooner, the fewer."""
    usual = 0.2 if job.space.boxes == 1 else 1.5 * min(max(_AMPLE_VIEWS / len(job.photos.cameras), 1), 3)
    return usual * min(job.photos.pixel_count / _AMPLE_PIXELS, 1)


def _defaults(job: Job) -> Settings:
    """Detail that a run has too few samples to learn is only noise, so sizes follow the budget, up to the pixels."""
    device, bounded, base = job.photos.device, job.space.boxes == 1, Settings()
    gpu, detail = devices.is_gpu(device), 1.5 * pixels_across(job.space, job.photos.cameras)
    batch = 2**17 if gpu else max(base.batch, 2**12 * devices.workers(device))
    samples = 0.6 * batch * (job.budget.steps or 0) + (job.budget.seconds or 0) * job.sample_rate
    length = samples / _SHORT_RUN
    steps_across = min(base.steps_across * length**0.3 * (1 if bounded else 0.55), detail, 768 if bounded else 400)
    finest = min(base.finest * length**0.25 * (1 if bounded else 1.5), detail, 4096)
    grid = min(256 if gpu else 128 if length < 2 else 192, max(steps_across, 64)) / (1 if bounded else 2)
    if gpu and job.budget.seconds:  # a step waits for its longest rays, however few others there are
        batch = max(min(round(job.sample_rate * _GPU_STEP_SECONDS * job.budget.seconds**0.2), 2**20), 2**16)
    elif job.budget.seconds:
        batch = min(max(batch // 2, round(base.batch * length**0.7)), 2**19)
    if gpu:  # with more rows than the photographs can pin down, each learns its own view
        resolved = round(math.log2(job.photos.pixel_count / _PIXELS_PER_ROW))
        log2_entries = max(19, min(resolved, 19 + (length > 4) + (length > 16 and not bounded)))
    else:  # the cache is the limit
        log2_entries = 16 + sum(length > mark for mark in (0.4, 6, 25))
    return Settings(
        batch=batch,
        steps_across=max(round(steps_across), 32),
        grid=16 * max(round(grid / 16), 4),
        decay=_gpu_decay(job) if gpu else 0.0 if bounded else 0.05,
        log2_entries=log2_entries,
        coarsest=32 if bounded and finest > 256 else 16,
        finest=max(round(finest), 32) * (1 if job.space.bounded else 2),  # contraction halves the inner box
        width=64 if gpu or length > 2 else 32,
        colour_layers=2 if gpu or length > 8 else 1,
        **remedies(job),
    )


def _start_clear(settings: Settings, table: Tensor, weights: Tensor) -> None:
    """At a density of one, the fog around a camera would hide a large scene. The networks have no biases, so one
    feature starts as a constant, and the weights turn that into a lower density."""
    to_hidden, to_geometry = (block.of(weights) for block in settings.network().blocks[:2])
    table[: settings.hash_grid().entries[0], 0] = 1
    hidden = to_hidden[:, 0].relu()
    to_geometry[0] += (_CLEAR_LOG_DENSITY - to_geometry[0] @ hidden) * hidden / (hidden @ hidden).clamp(min=0.1)


def _create(history: History, job: Job) -> VolumeScene[HashField, Marcher]:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    table, weights = settings.hash_grid().initial_table(generator), settings.network().initial_weights(generator)
    if job.space.boxes > 1:
        _start_clear(settings, table, weights)
    device = job.photos.device
    return marched_scene(HashField(settings, job.space, table, weights, device), job.space, history, device)


def _restore(
    history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device
) -> VolumeScene[HashField, Marcher]:
    settings = Settings(**history.settings)
    table = expect(tensors, "table", *settings.hash_grid().shape)
    field = HashField(settings, space, table, expect(tensors, "weights", settings.network().size), device)
    return marched_scene(field, space, history, device, tensors)


def _stages(scene: VolumeScene[HashField, Marcher], job: Job) -> list[Stage]:
    return [Stage(1, lambda: VolumeTrainer(scene, Settings(**scene.history.settings), job))]


_PAPER = {"levels": 16, "features": 2, "log2_entries": 19, "coarsest": 16, "finest": 2048, "width": 64}
_PAPER |= {"colour_layers": 2, "batch": 2**18, "grid": 128, "steps_across": 1182}

METHOD = Method(
    "Instant-NGP: a hash grid and two tiny networks", Settings, _defaults, _create, _restore, _stages, _PAPER
)
