"""The crop box and its controls, which all pages share."""

import itertools
from collections.abc import Callable

import numpy as np
import viser
from viser.transforms import SO3

from rayloom.geometry.boxes import Box
from rayloom.geometry.stage import Stage
from rayloom.viewer.server import set_value

_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_EDGES = np.array([pair for pair in itertools.combinations(_CORNERS, 2) if np.abs(pair[0] - pair[1]).sum() == 1])
_ORANGE = (255, 140, 0)
_PERCENT = 0.02  # of the inner box's width, on the stage


class CropBox:
    """`box` is in the capture's coordinates, and None while cropping is off. Each change makes a new one."""

    def __init__(self, server: viser.ViserServer, stage: Stage, changed: Callable[[], None]) -> None:
        self.box: Box | None = None
        self._stage, self._changed, gui = stage, changed, server.gui
        largest = 150 if stage.space.boxes == 1 else 400
        with gui.add_folder("Crop box", order=2, expand_by_default=False):
            self._on, self._handles = gui.add_checkbox("Crop", False), gui.add_checkbox("Handles", True)
            self._sides = [
                gui.add_slider(f"{side} %", min=1, max=largest, step=1, initial_value=100, marks=())
                for side in ("Length", "Width", "Height")
            ]
            self._centre, self._size = (
                gui.add_text(name, "", disabled=True, hint="In the capture's units") for name in ("Centre", "Size")
            )
            self._turn = gui.add_text("Turn", "", disabled=True, hint="Degrees about the capture's x, y and z")
            gui.add_button("Reset the box").on_click(self._reset)
        self._gizmo = server.scene.add_transform_controls("/crop", scale=0.5, depth_test=False, visible=False)
        self._outline = server.scene.add_line_segments(
            "/crop/outline", _EDGES, _ORANGE, thickness=2, thickness_units="screen"
        )
        for control in (self._on, self._handles, self._gizmo):
            control.on_update(self._update)
        for side in self._sides:
            side.on_update(self._update)

    def switch_off(self) -> None:
        set_value(self._on, False)
        self.box, self._gizmo.visible = None, False

    async def _reset(self, event: object) -> None:
        self._gizmo.position, self._gizmo.wxyz = (0, 0, 0), (1, 0, 0, 0)
        for side in self._sides:
            set_value(side, 100)
        await self._update(event)

    async def _update(self, _: object) -> None:
        size = _PERCENT * np.array([max(side.value, 1) for side in self._sides])
        box = self._stage.box(self._gizmo.position, size, SO3(self._gizmo.wxyz).normalize().as_matrix())
        self._gizmo.visible = self._on.value and self._handles.value
        self._outline.points = (_EDGES * size).astype(np.float32)
        decimals = self._stage.space.decimals
        for text, values in ((self._centre, box.centre), (self._size, box.size)):
            set_value(text, ", ".join(f"{value:.{decimals}f}" for value in np.asarray(values)))
        angles = np.degrees(SO3.from_matrix(np.asarray(box.axes)).as_rpy_radians())
        set_value(self._turn, ", ".join(f"{angle:.1f}" for angle in angles))
        self.box = box if self._on.value else None
        self._changed()
