"""The scene that parts make together: its space, its cameras, its sampler and its file."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rayloom.editing.parts import MAX_PARTS, Motion, Part
from rayloom.editing.placed import Map, Shape, Source, extent, mark
from rayloom.editing.union import Member, UnionField
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.scene import History, Scene
from rayloom.volume.marcher import Marcher
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import outside_smaller_boxes
from rayloom.volume.volume_scene import VolumeScene

METHOD = "edit"

_LEAST_SIDE, _MOST_SIDE = 128, 256
_MOST_DIVISIONS, _SLACK = 16, 0.25


def _moved_space(part: Part, source: Source) -> Space:
    space = source.scene.space
    centre = tuple(part.motion.of_points(space.centre).tolist())
    return Space(centre, space.radius * part.motion.scale, space.boxes, space.sky, space.kind)


def _bounds(parts: Sequence[Part], sources: Sequence[Source], space: Space) -> tuple[Tensor, Tensor]:
    extents = [extent(part, sources[part.source], space) for part in parts]
    return torch.cat([low for low, _ in extents]).amin(0), torch.cat([high for _, high in extents]).amax(0)


def _setting(parts: Sequence[Part], sources: Sequence[Source]) -> tuple[Space, list[Camera], Part | None]:
    """The space, the cameras, and the part whose sky shows.

    The first part that still has its surroundings gives all three. With none, one box goes around everything, and the
    first part's cameras step back if they must.
    """
    whole = [part for part in parts if not (part.is_cropped or sources[part.source].scene.space.bounded)]
    anchor = (whole or parts)[0]
    space = _moved_space(anchor, sources[anchor.source])
    cameras = [anchor.motion.of_camera(camera) for camera in sources[anchor.source].scene.history.viewpoints]
    if nested := [part for part in whole if sources[part.source].scene.space.boxes > 1]:
        if nested[0] is not anchor:
            return _setting(nested, sources)
        return space, cameras, anchor if space.sky else None
    low, high = (corner.double().cpu().numpy() for corner in _bounds(parts, sources, space))
    middle, half = (low + high) / 2, float((high - low).max()) / 2
    centre = space.denormalise(middle)
    if space.boxes == 1 and max(-low.min(), high.max()) > 1 + _SLACK:
        growth = max(half, 1)
        back = Motion(scale=growth, shift=centre - growth * np.array(space.centre))
        cameras = [back.of_camera(camera) for camera in cameras]
    return Space(tuple(centre.tolist()), space.radius * half, sky=bool(whole)), cameras, anchor if whole else None


class EditedScene(VolumeScene[UnionField, Marcher]):
    """Every part must have something in it."""

    def __init__(self, sources: Sequence[Source], parts: Sequence[Part]) -> None:
        self.sources, self.parts, device = sources, parts, sources[0].scene.device
        space, cameras, sky_part = _setting(parts, sources)
        outwards = Motion.normalising(space).inverse()
        motions = [
            outwards.then(p.motion.inverse()).then(Motion.normalising(sources[p.source].scene.space)) for p in parts
        ]
        wanted = [sources[p.source].scene.sampler.spacing / m.scale for p, m in zip(parts, motions, strict=True)]
        step = min(max(min(wanted) * _MOST_DIVISIONS, 2 / MAX_STEPS_ACROSS), max(*wanted, 2 / MAX_STEPS_ACROSS), 1 / 16)
        side = min(max(_LEAST_SIDE, *(source.occupancy.resolution for source in sources)), _MOST_SIDE)
        if space.boxes > 1:  # so that the surroundings keep their own cells
            side = next(s.occupancy.resolution for s in sources if s.scene.space.boxes == space.boxes)
        cells, members = torch.zeros(space.boxes, side, side, side, dtype=torch.bool, device=device), []
        for part, inwards, own_step in zip(parts, motions, wanted, strict=True):
            source = sources[part.source]
            lows, highs = extent(part, source, space)
            if torch.maximum(lows, -highs).amax(1).min() >= 2 ** (space.boxes - 1):
                reach = space.radius * 2 ** (space.boxes - 1)
                raise RayloomError(
                    f"a piece lies beyond the scene, which ends {reach:.3g} from its middle; check the units"
                )
            growth = max(float(torch.maximum(-lows, highs).amax(1).min()), 1) if space.boxes > 1 else 1
            divisions = min(max(math.ceil(step * growth / own_step - _SLACK), 1), _MOST_DIVISIONS)
            mark(lows, highs, step / 2 if divisions > 1 else 0.0, cells)
            members.append(Member(source, Map.of(inwards), Shape.of(part, source), divisions, part is sky_part))
        field = UnionField(members)
        marcher = Marcher(field, space, device, resolution=side, step=step)
        marcher.occupancy.assign(outside_smaller_boxes(cells))
        super().__init__(field, marcher, space, History(METHOD, {}, cameras, finished=True, altered=True), device)

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def contents(self) -> model_file.Contents:
        """Each source as in its own file, with its number before its tensors' names."""
        description, tensors = super().contents()
        sources = [source.scene.contents() for source in self.sources]
        for number, source in enumerate(sources):
            tensors |= {f"{number}.{name}": tensor.clone() for name, tensor in source.tensors.items()}
        parts = [part.description() for part in self.parts]
        return model_file.Contents(description | {"sources": [s.description for s in sources], "parts": parts}, tensors)


def has_something(part: Part, source: Source) -> bool:
    return len(extent(part, source, _moved_space(part, source))[0]) > 0


def restore(contents: model_file.Contents, open_source: Callable[[model_file.Contents], Scene]) -> EditedScene:
    """Raises ValueError if the contents do not fit."""
    described, sources = contents.description, list[Source]()
    if not 0 < len(described["sources"]) <= len(described["parts"]) <= MAX_PARTS:
        raise ValueError("it has too few or too many parts")
    for number, description in enumerate(described["sources"]):
        if description["method"] == METHOD:
            raise ValueError("an edit lies within an edit")
        prefix = f"{number}."
        tensors = {
            name.removeprefix(prefix): each for name, each in contents.tensors.items() if name.startswith(prefix)
        }
        if not isinstance(scene := open_source(model_file.Contents(description, tensors)), VolumeScene):
            raise ValueError("one of its scenes has no field")
        sources.append(Source(scene))
    parts = [Part.described(part) for part in described["parts"]]
    try:
        if not all(has_something(part, sources[part.source]) for part in parts):
            raise ValueError("a part is empty")
    except RayloomError as error:
        raise ValueError(str(error).partition(";")[0]) from error
    return EditedScene(sources, parts)
