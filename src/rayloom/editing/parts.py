"""A part is a piece of a scene, put somewhere. All of it is in the user's coordinates, in float64."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from rayloom.geometry.boxes import Box
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.space import Space

MAX_PARTS, MAX_CUTS = 256, 256
SCALES = 1e-9, 1e9


class Motion(NamedTuple):
    """Takes p to scale · turn p + shift."""

    turn: Array = np.eye(3)
    scale: float = 1.0
    shift: Array = np.zeros(3)

    @classmethod
    def normalising(cls, space: Space) -> Self:
        return cls(np.eye(3), 1 / space.radius, -np.array(space.centre) / space.radius)

    def of_points(self, points: Any) -> Array:
        return self.scale * (np.asarray(points, np.float64) @ self.turn.T) + self.shift

    def of_box(self, box: Box) -> Box:
        return Box(self.of_points(box.centre), self.scale * np.asarray(box.size), self.turn @ np.asarray(box.axes))

    def of_camera(self, camera: Camera) -> Camera:
        pose = camera.pose.copy()
        pose[:3, :3], pose[:3, 3] = self.turn @ pose[:3, :3], self.of_points(camera.position)
        return replace(camera, pose=pose)

    def then(self, later: "Motion") -> "Motion":
        return Motion(later.turn @ self.turn, later.scale * self.scale, later.of_points(self.shift))

    def inverse(self) -> "Motion":
        return Motion(self.turn.T, 1 / self.scale, -(self.shift @ self.turn) / self.scale)


class Cut(NamedTuple):
    """Only what lies inside the box is kept, or only what lies outside."""

    box: Box
    keeps_inside: bool


@dataclass(frozen=True, eq=False)
class Part:
    """What the `cuts` leave of the scene numbered `source`, in whose coordinates they are, after its `motion`."""

    source: int
    motion: Motion = Motion()  # noqa: RUF009
    cuts: tuple[Cut, ...] = ()

    @property
    def is_cropped(self) -> bool:
        return any(cut.keeps_inside for cut in self.cuts)

    def cut(self, box: Box, *, keeps_inside: bool) -> Self:
        """By a box around the part as it now stands."""
        return replace(self, cuts=(*self.cuts, Cut(self.motion.inverse().of_box(box), keeps_inside)))

    def moved(self, motion: Motion) -> Self:
        return replace(self, motion=self.motion.then(motion))

    def description(self) -> dict[str, Any]:
        def plain(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: np.asarray(value, np.float64).tolist() for name, value in values.items()}

        cuts = [plain(vars(cut.box)) | {"keeps_inside": cut.keeps_inside} for cut in self.cuts]
        return {"source": self.source, **plain(self.motion._asdict()), "cuts": cuts}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> Self:
        """Raises ValueError if it makes no sense."""
        turn, shift = (np.array(description[name], np.float64) for name in ("turn", "shift"))
        motion, cuts = Motion(turn.reshape(3, 3), float(description["scale"]), shift.reshape(3)), description["cuts"]
        if not (is_rotation(motion.turn) and np.isfinite(shift).all() and SCALES[0] <= motion.scale <= SCALES[1]):
            raise ValueError("a part's placement is impossible")
        if len(cuts) > MAX_CUTS:
            raise ValueError("a part has too many cuts")
        boxes = (Cut(Box(cut["centre"], cut["size"], cut["axes"]), bool(cut["keeps_inside"])) for cut in cuts)
        return cls(description["source"], motion, tuple(boxes))


def is_rotation(matrix: Array) -> bool:
    return matrix.shape == (3, 3) and np.allclose(matrix.T @ matrix, np.eye(3), atol=1e-3) and np.linalg.det(matrix) > 0
