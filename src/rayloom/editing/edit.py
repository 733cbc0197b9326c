"""The operations of editing."""

import copy
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation  # type: ignore[import-untyped]

from rayloom.editing.edited_scene import EditedScene, has_something
from rayloom.editing.parts import MAX_CUTS, MAX_PARTS, SCALES, Motion, Part, is_rotation
from rayloom.editing.placed import Source
from rayloom.errors import RayloomError
from rayloom.geometry.boxes import Box
from rayloom.geometry.cameras import Array
from rayloom.geometry.gaze import up_direction
from rayloom.geometry.rays import camera_rays
from rayloom.scene.scene import Scene
from rayloom.signals.fitted import named
from rayloom.volume.volume_scene import VolumeScene

_LARGEST = 1e12
_SKETCHES, _SKETCH_SIDE, _STRAY_PERCENT = 24, 48, 0.1


def _triple(name: str, values: ArrayLike) -> Array:
    try:
        triple = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        triple = np.empty(0)
    if triple.shape != (3,) or not (np.abs(triple) < _LARGEST).all():
        raise RayloomError(f"{name} cannot be {values!r:.60}; give three numbers")
    return triple


def _positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float | np.number) and SCALES[0] < value < SCALES[1]):
        raise RayloomError(f"{name} cannot be {value!r:.60}; give a positive number")
    return float(value)


def rotation(turn: ArrayLike) -> Array:
    """From degrees about x, then y, then z; or a rotation matrix as it is."""
    if isinstance(turn, np.ndarray) and is_rotation(turn):
        return turn
    return Rotation.from_euler("xyz", _triple("turn", turn), degrees=True).as_matrix()


def _motion(about: Array, shift: ArrayLike, turn: ArrayLike, scale: float) -> Motion:
    matrix, scale = rotation(turn), _positive("scale", scale)
    return Motion(matrix, scale, about + _triple("shift", shift) - scale * matrix @ about)


def _surface(scene: Scene) -> Array:
    """Some points of what its cameras see."""
    cameras, points = scene.history.viewpoints, []
    for camera in cameras[:: -(-len(cameras) // _SKETCHES)]:
        rays = camera_rays(camera.resized(_SKETCH_SIDE, _SKETCH_SIDE), scene.device, scene.space)
        points.append((rays.origin + scene.trace(rays).distance[:, None] * rays.direction)[rays.footprint > 0])
    found = torch.cat(points).double().cpu().numpy()
    return scene.space.denormalise(found[np.isfinite(found).all(1)])


class Edit:
    """Each operation returns a new edit, and `scene` gives the result. No scene that goes in is changed.

    All lengths and places are in the first scene's coordinates. A box takes whatever then lies in it, of any scene.
    What is moved is first scaled and turned about the point `about`, by default its middle, and then shifted. `turn`
    is in degrees about x, then y, then z.
    """

    def __init__(self, scene: Scene) -> None:
        if not isinstance(scene, Scene):
            raise RayloomError(f"{scene!r:.60} is no scene; open a model with rayloom.load")
        if not isinstance(scene, VolumeScene):
            raise RayloomError(f"{named(scene)} has no field to edit; train a scene with ngp")
        if scene.moves:
            raise RayloomError("a scene that moves cannot be edited whole; take one moment, with scene.at(time)")
        self._sources: Sequence[Source] = scene.sources if isinstance(scene, EditedScene) else [Source(scene)]
        self._parts: Sequence[Part] = scene.parts if isinstance(scene, EditedScene) else [Part(0)]
        self._parts = self._filled(self._parts, "the scene is empty; train it longer")

    def crop(self, box: Box) -> Self:
        """Keeps only what lies in the box."""
        return self._with(self._inside(box))

    def delete(self, box: Box) -> Self:
        self._inside(box)
        return self._with(self._filled(self._outside(box), "the box holds everything, so nothing would be left"))

    def move(
        self,
        box: Box | None = None,
        *,
        shift: ArrayLike = (0, 0, 0),
        turn: ArrayLike = (0, 0, 0),
        scale: float = 1,
        about: ArrayLike | None = None,
    ) -> Self:
        """Moves what lies in the box; with none, everything."""
        rest = [] if box is None else [p for p in self._outside(box) if has_something(p, self._sources[p.source])]
        return self._with([*rest, *self._moved(box, shift, turn, scale, about)])

    def copy(
        self,
        box: Box | None = None,
        *,
        shift: ArrayLike = (0, 0, 0),
        turn: ArrayLike = (0, 0, 0),
        scale: float = 1,
        about: ArrayLike | None = None,
    ) -> Self:
        """As `move`, but the original stays."""
        return self._with([*self._parts, *self._moved(box, shift, turn, scale, about)])

    def add(self, other: "Scene | Edit") -> Self:
        """Puts another scene in as it is, coordinate for coordinate. Move it first, or use `place`."""
        other = other if isinstance(other, Edit) else Edit(other)
        if (device := other._sources[0].scene.device) != self._sources[0].scene.device:
            raise RayloomError(f"a scene on {device} cannot join one on another device; load both on the same")
        known = {id(source.scene): source for source in (*other._sources, *self._sources)}
        result = copy.copy(self)
        result._sources = sources = list(known.values())
        parts = [
            replace(part, source=sources.index(known[id(edit._sources[part.source].scene)]))
            for edit in (self, other)
            for part in edit._parts
        ]
        return result._with(parts)

    def place(self, other: "Scene | Edit", *, at: ArrayLike, size: float, heading: float = 0) -> Self:
        """Stands another scene upright on the point `at`, as wide as `size`, and turned by `heading` degrees.

        Both scenes' cameras say which way is up.
        """
        other, at, size = other if isinstance(other, Edit) else Edit(other), _triple("at", at), _positive("size", size)
        if not isinstance(heading, numbers.Real):
            raise RayloomError(f"heading cannot be {heading!r:.60}; give a number of degrees")
        shown, up = other.scene(), up_direction(self.scene().history.viewpoints)
        if shown.space.boxes > 1 or not len(points := _surface(shown)):
            raise RayloomError("only an object can be placed, not its surroundings; crop it with a box first")
        to_upright = Rotation.align_vectors([(0, 0, 1)], [up_direction(shown.history.viewpoints)])[0]
        low, high = np.percentile(to_upright.apply(points), [_STRAY_PERCENT, 100 - _STRAY_PERCENT], axis=0)
        foot = to_upright.inv().apply([*(low + high)[:2] / 2, low[2]])
        turn = (
            Rotation.align_vectors([up], [(0, 0, 1)])[0].as_matrix()
            @ rotation([0, 0, heading])
            @ to_upright.as_matrix()
        )
        return self.add(other.move(about=foot, shift=at - foot, turn=turn, scale=size / (high - low)[:2].max()))

    def scene(self) -> EditedScene:
        used = sorted({part.source for part in self._parts})
        parts = [replace(part, source=used.index(part.source)) for part in self._parts]
        return EditedScene([self._sources[number] for number in used], parts)

    def _moved(
        self, box: Box | None, shift: ArrayLike, turn: ArrayLike, scale: float, about: ArrayLike | None
    ) -> list[Part]:
        parts = self._parts if box is None else self._inside(box)
        if about is None:
            about = self.scene().space.centre if box is None else box.centre
        motion = _motion(_triple("about", about), shift, turn, scale)
        return [part.moved(motion) for part in parts]

    def _inside(self, box: Box) -> list[Part]:
        _triple("a box's centre", box.centre)
        if not ((_triple("a box's size", box.size) > 0).all() and is_rotation(np.asarray(box.axes, np.float64))):
            raise RayloomError("a box needs three positive sizes, and a rotation for its axes")
        parts = [part.cut(box, keeps_inside=True) for part in self._parts]
        return self._filled(parts, "nothing lies in the box; the viewer shows a box's centre and size")

    def _outside(self, box: Box) -> list[Part]:
        """A part that the box misses gets no cut, which each of its samples would pay for."""
        touched = [has_something(p.cut(box, keeps_inside=True), self._sources[p.source]) for p in self._parts]
        return [p.cut(box, keeps_inside=False) if cut else p for p, cut in zip(self._parts, touched, strict=True)]

    def _filled(self, parts: Sequence[Part], otherwise: str) -> list[Part]:
        if not (filled := [part for part in parts if has_something(part, self._sources[part.source])]):
            raise RayloomError(otherwise)
        return filled

    def _with(self, parts: Sequence[Part]) -> Self:
        if len(parts) > MAX_PARTS or max(len(part.cuts) for part in parts) > MAX_CUTS:
            raise RayloomError(f"an edit has at most {MAX_PARTS} pieces, of {MAX_CUTS} cuts each; bake it, and go on")
        if not all(SCALES[0] <= part.motion.scale <= SCALES[1] for part in parts):
            raise RayloomError("a piece would be a billion times larger or smaller than it was; check the scales")
        result = copy.copy(self)
        result._parts = parts
        return result
