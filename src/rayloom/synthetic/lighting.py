"""A sun and a procedural environment, and the colour that a surface takes under them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    dot,
    exp,
    function,
    log,
    maximum,
    minimum,
    normalised,
    select,
    sqrt,
    to_float,
    total,
    vector,
)
from rayloom.synthetic.materials import linear, mix, noise, smoothstep
from rayloom.synthetic.packets import NOTHING, fan, first_hits
from rayloom.synthetic.shapes import LANES, Bounds, ShapeTable

_GOLDEN_ANGLE = 137.50776405
_SHADOW_LIFT = 1e-3  # keeps a surface from shadowing itself
_GLASS_REFLECTANCE = 0.06
_HIGHLIGHT_SHARPNESS = 180.0
_KNEE = 0.7  # brighter light is compressed rather than clipped


@dataclass(frozen=True)
class Lighting:
    """By default a studio. Colours are "#rrggbb".

    Attributes:
        softness: the sun's angular radius, in radians.
        windows, clouds: how strongly each shows in the environment.
        haze: extinction per unit of distance from the world's origin, which leaves colours the same from all views.
        backdrop: whether rays that hit nothing show the environment, rather than stay transparent.
    """

    towards_sun: tuple[float, float, float] = (-0.45, -0.6, 0.7)
    sunlight: str = "#fff1dc"
    strength: float = 1.45
    softness: float = 0.075
    zenith: str = "#7c8aa6"
    horizon: str = "#c0b6aa"
    nadir: str = "#44342a"
    windows: float = 3.0
    clouds: float = 0.0
    haze: float = 0.0
    backdrop: bool = False


class Light(NamedTuple):
    """`Lighting` as kernels read it. Vectors are tensors of one row."""

    towards_sun: Buffer
    sun_axes: Buffer  # two rows across the sun's disc, as long as its radius
    sun_samples: Buffer  # two rows: the coordinates of points in the unit disc
    sunlight: Buffer
    zenith: Buffer
    horizon: Buffer
    nadir: Buffer
    windows: float
    clouds: float
    haze: float
    backdrop: float

    @classmethod
    def of(cls, lighting: Lighting) -> Self:
        sun = np.divide(lighting.towards_sun, np.linalg.norm(lighting.towards_sun))
        across = np.linalg.svd(sun[None])[2][1:] * lighting.softness
        spiral = np.sqrt((np.arange(LANES) + 0.5) / LANES) * np.exp(1j * np.radians(_GOLDEN_ANGLE) * np.arange(LANES))

        def rows(*values: object) -> torch.Tensor:
            return torch.tensor(np.array(values), dtype=torch.float32)

        return cls(
            towards_sun=rows(sun),
            sun_axes=rows(*across),
            sun_samples=rows(spiral.real, spiral.imag),
            sunlight=rows(linear(lighting.sunlight)) * lighting.strength,
            zenith=rows(linear(lighting.zenith)),
            horizon=rows(linear(lighting.horizon)),
            nadir=rows(linear(lighting.nadir)),
            windows=float(lighting.windows),
            clouds=float(lighting.clouds),
            haze=float(lighting.haze),
            backdrop=float(lighting.backdrop),
        )


class Surface(NamedTuple):
    point: Vector
    normal: Vector
    albedo: Vector
    gloss: float
    metal: float


@function
def environment(light: Light, direction: Vector, blur: float) -> Vector:
    """The light that comes from a unit direction, for a pixel that is `blur` radians wide."""
    height = direction.z
    if height < 0.0:
        return mix(light.horizon[0], light.nadir[0], smoothstep(0.0, 0.3, -height))
    colour = mix(light.zenith[0], light.horizon[0], exp(-6.0 * height))
    if light.clouds > 0.0:
        scale = 1.8 / (height + 0.3)  # a layer overhead crowds towards the horizon
        thickness = noise(direction * scale * vector(1.0, 1.0, 2.5), 4.0 * blur * scale)
        cloud = vector(1.0, 0.97, 0.95) * (1.0 - 0.45 * smoothstep(0.15, 0.55, thickness))
        colour = mix(colour, cloud, light.clouds * smoothstep(0.0, 0.25, thickness) * smoothstep(0.0, 0.08, height))
    wall = smoothstep(0.2, 0.3, height) * (1.0 - smoothstep(0.62, 0.72, height))
    panes = 1.0 - smoothstep(0.2, 0.3, minimum(absolute(direction.x), absolute(direction.y) + 0.08))
    from_sun = 1.0 - dot(direction, light.towards_sun[0])
    glow = (0.3 * exp(-14.0 * from_sun) + 1.5 * exp(-300.0 * from_sun)) * smoothstep(0.0, 0.1, height)
    return colour + light.windows * wall * panes + light.sunlight[0] * glow


@function
def _sun_share(shapes: ShapeTable, light: Light, point: Vector) -> float:
    """How much of the sun's disc the point sees."""
    axes, samples = light.sun_axes, light.sun_samples
    _, hit = first_hits(shapes, fan(point, light.towards_sun[0], axes[0], axes[1], samples[0], samples[1]))
    return to_float(total(hit == NOTHING)) / to_float(LANES)


@function
def _sky_share(bounds: Bounds, point: Vector, normal: Vector) -> float:
    """Ambient occlusion by the spheres, which are their own bounds: each hides cos θ (radius / distance)²."""
    hidden = 0.0
    for group in range(bounds.groups):
        x, y, z = bounds.x[group] - point.x, bounds.y[group] - point.y, bounds.z[group] - point.z
        u, v, w, radius = bounds.span_x[group], bounds.span_y[group], bounds.span_z[group], bounds.radius[group]
        squared = x * x + y * y + z * z
        cosine = maximum(x * normal.x + y * normal.y + z * normal.z, 0.0) / sqrt(squared)
        hidden += total(select(u * u + v * v + w * w > 0.0, 0.0, cosine * radius * radius / squared))
    return exp(-1.3 * hidden)


@function
def shade(shapes: ShapeTable, light: Light, surface: Surface, direction: Vector) -> Vector:
    """The linear RGB that the surface sends back along a unit direction."""
    point, normal, albedo, gloss, metal = surface
    facing = dot(normal, light.towards_sun[0])
    sun = 0.0
    if facing > 0.0:
        sun = _sun_share(shapes, light, point + normal * _SHADOW_LIFT)
    sky = _sky_share(shapes.bounds, point, normal)
    ambient = 0.5 * light.horizon[0] + 0.5 * mix(light.nadir[0], light.zenith[0], 0.5 + 0.5 * normal.z)
    colour = albedo * (1.0 - 0.9 * metal) * (ambient * sky + light.sunlight[0] * (sun * facing))
    if gloss > 0.0:
        cosine = clamp(-dot(direction, normal), 0.0, 1.0)
        grazing = (1.0 - cosine) * (1.0 - cosine)
        reflectance = mix(_GLASS_REFLECTANCE, albedo, metal)
        reflectance = mix(reflectance, 1.0, 0.4 * grazing * grazing)
        mirrored = environment(light, direction + normal * (2.0 * cosine), 0.05) * sky
        halfway = normalised(light.towards_sun[0] - direction)
        highlight = exp(_HIGHLIGHT_SHARPNESS * gloss * (dot(normal, halfway) - 1.0)) * sun
        colour += (reflectance * mirrored + light.sunlight[0] * mix(0.9, albedo, metal) * highlight) * gloss
    return mix(light.horizon[0], colour, exp(-light.haze * sqrt(dot(point, point))))


@function
def to_srgb(colour: Vector) -> Vector:
    excess = maximum(colour - _KNEE, 0.0)
    colour = maximum(minimum(colour, _KNEE) + excess / (1.0 + excess / (1.0 - _KNEE)), 1e-9)
    return select(colour < 0.0031308, 12.92 * colour, 1.055 * exp(log(colour) / 2.4) - 0.055)
