"""What a page asks to see, and rendering it a strip at a time."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from rayloom.compute import threads
from rayloom.exports.frames import Picture, painter
from rayloom.geometry.boxes import Box
from rayloom.geometry.stage import Stage, Viewpoint
from rayloom.scene.metrics import to_bytes
from rayloom.scene.scene import WHITE, Colour, Scene
from rayloom.volume.volume_scene import VolumeScene
from rayloom.volume.voxel_view import VoxelView

VOXELS = "voxels"  # in place of a channel


class Look(NamedTuple):
    channel: str = "rgb"
    background: Colour = WHITE
    crop: Box | None = None
    time: float = 0.0
    edited: Scene | None = None  # in place of the photographer's own
    blend: tuple[float, float] | None = None  # another time, and the share of its code


class Shot(NamedTuple):
    viewpoint: Viewpoint
    width: int
    height: int
    look: Look = Look()

    @property
    def rays(self) -> int:
        return self.width * self.height

    def within(self, rays: float) -> "Shot":
        """The same view with about this many rays, unless it has fewer."""
        scale = min((rays / self.rays) ** 0.5, 1)
        return self._replace(width=max(round(self.width * scale), 1), height=max(round(self.height * scale), 1))


class Photographer:
    """Takes a series of shots. The scale of depths is kept until the channel changes, so that it does not flicker."""

    def __init__(self, scene: Scene, stage: Stage) -> None:
        self._scene, self._stage = scene, stage
        self._channel, self._paint = "rgb", painter("rgb")
        self._voxels: tuple[Scene, int, VoxelView] | None = None

    def _subject(self, look: Look) -> Scene:
        scene = look.edited or self._scene
        scene = scene.blend(look.time, look.blend[0]).at(look.blend[1]) if look.blend else scene.at(look.time)
        if look.channel != VOXELS or not isinstance(scene, VolumeScene):
            return scene
        if self._voxels is None or self._voxels[:2] != (scene, scene.history.steps):
            self._voxels = scene, scene.history.steps, VoxelView(scene)
        return self._voxels[2]

    def strips(self, shot: Shot, rays: float) -> Iterator[Picture]:
        """The shot's rows from the top, about `rays` at a time."""
        channel, background, crop = shot.look[:3]
        channel = "rgb" if channel == VOXELS else channel
        if channel != self._channel:
            self._channel, self._paint = channel, painter(channel)
        camera, rows = self._stage.camera(shot.viewpoint, shot.width, shot.height), max(round(rays / shot.width), 1)
        margin = int(channel == "normal")  # a scene with no field takes them from neighbouring depths
        for top in range(0, shot.height, rows):
            first, end = max(top - margin, 0), min(top + rows + margin, shot.height)
            strip = dataclasses.replace(camera, height=end - first, cy=camera.cy - first)
            with threads.exclusive():
                picture = self._subject(shot.look).render(
                    strip, background=background, depth=channel == "depth", normals=channel == "normal", crop=crop
                )
                values = (to_bytes(picture.rgb) if channel == "rgb" else getattr(picture, channel)).cpu().numpy()
            yield self._paint(values[top - first :][:rows])
