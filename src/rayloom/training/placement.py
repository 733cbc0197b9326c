"""Choosing a scene's space. One with a background gets nested boxes, by its cameras and its known surfaces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.capture import Capture
from rayloom.captures.depth_scale import Sketch
from rayloom.geometry.cameras import Camera
from rayloom.geometry.gaze import centred, see_all_around, subject, up_direction
from rayloom.geometry.space import MAX_BOXES, Kind, Space
from rayloom.training.bounds import Bounds

Points = NDArray[np.float64]

_KINDS: dict[Kind, str] = {
    "object": "an object with nothing around it",
    "surround": "the cameras look at one subject",
    "room": "the cameras look around a room or a place",
    "forward-facing": "the cameras all face one way",
    "aerial": "the cameras pass over a surface",
}
_MOST_VIEWS, _MOST_POINTS = 32, 50_000
_BOXES = 6
_INNER_SHARE = 0.6  # of the cameras' distance from what they look at: about what they frame
_PARALLEL = 0.96  # the length of the mean optical axis: they differ by 16 degrees or less
_DOWNWARDS = 0.7  # 45 degrees below the horizon
_ROOM_SPREADS = 2.0
_STRAY_PERCENT = 5


def find_space(capture: Capture, bounds: Bounds, points: Points | None = None) -> Space:
    """`points` are the capture's `surface_points`, if the caller has them already."""
    points = surface_points(capture) if points is None else points
    cameras = [view.camera for view in capture.training]
    return bounds.object_space() or open_space(cameras, points, sky=bounds.sky)


def describe(space: Space) -> str:
    boxes = "one box" if space.boxes == 1 else f"{space.boxes} nested boxes, the inner one"
    return f"{_KINDS[space.kind]}: {boxes} {2 * space.radius:.3g} wide"


def surface_points(capture: Capture) -> Points:
    """Some places where the scene is known to be: from depth maps, a point cloud or stated depths. Maybe none."""
    views = capture.training[:: -(-len(capture.training) // _MOST_VIEWS)]
    sketches = (Sketch.of(view) for view in views if view.has_depth)
    found = [np.empty((0, 3)), *(s.camera.position + s.offset[np.isfinite(s.offset[:, 0])] for s in sketches)]
    if not any(map(len, found)):
        found.append(capture.points())
    if not any(map(len, found)):
        found += [
            view.camera.position + np.outer(view.depth_range, view.camera.forward) for view in views if view.depth_range
        ]
    return np.concatenate(found)


def open_space(cameras: Sequence[Camera], points: Points, *, sky: bool) -> Space:
    """The inner box, which has the finest cells, goes around the cameras' subject. If they have none it goes around
    themselves: farther cells then grow as the pixels that see them do."""
    middle, offsets, spread = centred(cameras)
    points = points[:: len(points) // _MOST_POINTS + 1]
    forward = np.mean([camera.forward for camera in cameras], axis=0)
    kind: Kind
    target, downwards = subject(cameras), -forward @ up_direction(cameras) > _DOWNWARDS
    if (np.linalg.norm(forward) > _PARALLEL or (downwards and target is None)) and not see_all_around(cameras):
        near = float(np.percentile(np.abs((points - middle) @ forward), _STRAY_PERCENT)) if len(points) else None
        looks_down = downwards or (near is not None and near < spread / 2)
        kind, radius = "aerial" if looks_down else "forward-facing", max(spread, (near or 0) / 2) or 1.0
    elif target is not None:
        distance = float(np.median(np.linalg.norm(middle + offsets - target, axis=1)))
        kind, middle, radius = "surround", target, _INNER_SHARE * distance
    elif len(points):
        low, high = np.percentile(points, [_STRAY_PERCENT, 100 - _STRAY_PERCENT], axis=0)
        # A window or a street shows far more than the cameras can resolve.
        reach = float(np.median(np.linalg.norm(points - middle, axis=1))) + spread
        low, high = np.maximum(low, middle - reach), np.minimum(high, middle + reach)
        kind, middle, radius = "room", (low + high) / 2, max(float((high - low).max()) / 2, spread) or 1.0
    else:
        kind, radius = "room", _ROOM_SPREADS * spread or 1.0
    boxes = _BOXES if kind == "surround" or len(points) else MAX_BOXES
    if len(points):
        farthest = np.percentile(np.abs(points - middle).max(1), 100 - _STRAY_PERCENT / 5)
        boxes = int(np.clip(np.ceil(np.log2(farthest / radius + 1)) + 1, boxes, MAX_BOXES))
    return Space(tuple(middle.tolist()), radius, boxes, sky, kind)
