"""Editing with handles. The crop box selects, and a second handle carries what it holds."""

import contextlib
import queue
from collections.abc import Callable
from pathlib import Path

import numpy as np
import viser
from viser.transforms import SO3

from rayloom.editing.edit import Edit
from rayloom.errors import RayloomError
from rayloom.geometry.boxes import Box
from rayloom.geometry.stage import Stage
from rayloom.scene.scene import Scene
from rayloom.viewer.crop import CropBox
from rayloom.viewer.names import claimed
from rayloom.viewer.server import set_value

_ACTIONS = {
    "Keep only the box": "crop",
    "Delete the box": "delete",
    "Move the box": "move",
    "Copy the box": "copy",
    "Put it down": "drop",
    "Undo": "undo",
    "Save the scene": "save",
}


class Editor:
    """All pages share it. Its controls only leave orders, which `update` carries out on the thread that renders."""

    def __init__(
        self, server: viser.ViserServer, scene: Scene, stage: Stage, crop: CropBox, changed: Callable[[], None]
    ) -> None:
        self.scene, self._stage, self._crop, self._changed = scene, stage, crop, changed
        self._earlier: list[Scene] = []
        self._carried: tuple[Edit, str, Box] | None = None
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._dragged = False
        with server.gui.add_folder("Edit", order=2.5, expand_by_default=False):
            self.buttons = {action: server.gui.add_button(label) for label, action in _ACTIONS.items()}
            self.scale = server.gui.add_slider("Scale %", min=10, max=400, step=1, initial_value=100, marks=())
            self.state = server.gui.add_text("State", "Select with the crop box", disabled=True)
        self.handle = server.scene.add_transform_controls("/carried", scale=0.5, depth_test=False, visible=False)
        for action, button in self.buttons.items():
            button.on_click(lambda _, action=action: self.order(action))  # type: ignore[misc]
        for control in (self.handle, self.scale):
            control.on_update(self._on_drag)
        self._show_controls()

    def order(self, action: str) -> None:
        self._orders.put(action)
        self._changed()

    def update(self, time: float, folder: Path, title: str) -> None:
        """A scene that moves is edited at `time`."""
        try:
            with contextlib.suppress(queue.Empty):
                while True:
                    self._carry()
                    self._carry_out(self._orders.get_nowait(), time, folder, title)
        except RayloomError as error:
            set_value(self.state, str(error))
            self._changed()  # for the orders that are left
        self._show_controls()

    def _carry_out(self, action: str, time: float, folder: Path, title: str) -> None:
        self._carried = None
        if action == "undo" and self._earlier:
            self.scene = self._earlier.pop()
            set_value(self.state, "Undone")
        elif action == "save":
            with claimed(folder, f"{title}-edited", ".rayloom") as path:
                self.scene.save(path)
            set_value(self.state, f"Wrote {path}")
        elif action in ("crop", "delete", "move", "copy"):
            if (box := self._crop.box) is None:
                raise RayloomError("Switch on the crop box, and put it around something")
            edit = Edit(self.scene.at(time))
            edited = getattr(edit, action)(box).scene()
            self._earlier.append(self.scene)
            self.scene = edited
            self._crop.switch_off()
            if action in ("move", "copy"):
                self._carried = edit, action, box
                self.handle.position, self.handle.wxyz = self._stage.from_capture(np.asarray(box.centre)), (1, 0, 0, 0)
                set_value(self.scale, 100)
            set_value(self.state, "Drag the handle" if self._carried else "Not saved")

    def _carry(self) -> None:
        dragged, self._dragged = self._dragged, False
        if dragged and self._carried:
            (edit, action, box), axes = self._carried, self._stage.axes
            turn = axes.T @ SO3(self.handle.wxyz).normalize().as_matrix() @ axes
            shift = self._stage.to_capture(self.handle.position) - np.asarray(box.centre)
            self.scene = getattr(edit, action)(box, shift=shift, turn=turn, scale=self.scale.value / 100).scene()

    def _show_controls(self) -> None:
        for control in (self.handle, self.scale, self.buttons["drop"]):
            if control.visible != (self._carried is not None):
                control.visible = self._carried is not None

    async def _on_drag(self, _: object) -> None:
        self._dragged = True
        self._changed()
