"""A stand-in for the viewer's page, which speaks its protocol and draws nothing. The viewer's tests use it too."""

import contextlib
import io
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import viser
import zstandard
from PIL import Image
from viser.transforms import SO3
from websockets.sync.client import connect

from rayloom import Camera


class Client(contextlib.AbstractContextManager):
    """`frames` has each picture that has arrived, decoded, and `messages` has everything else."""

    def __init__(self, url: str, size: tuple[int, int], **options: Any) -> None:
        protocol = f"viser-v{viser.__version__}"
        self._socket = connect("ws" + url[4:], subprotocols=[protocol], max_size=None, proxy=None, **options)
        self.size, self.frames, self.messages, self._controls = size, [], [], {}
        self.eye, self.pivot, self.fov = np.full(3, 3.0), np.zeros(3), 1.0
        self.move(self.eye)

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send(self, kind: str, **fields: Any) -> None:
        self._socket.send(msgspec.msgpack.encode({"type": kind, **fields}))

    def move(self, eye: np.ndarray) -> None:
        self.eye, (width, height) = eye, self.size
        rotation = Camera.looking_at(eye, self.pivot, width=1, height=1, focal=1).pose[:3, :3]
        pose = {"wxyz": SO3.from_matrix(rotation).wxyz, "position": eye, "look_at": self.pivot}
        lens = {"fov": self.fov, "near": 0.01, "far": 1000.0, "image_width": width, "image_height": height}
        self.send(
            "ViewerCameraMessage", **{k: v.tolist() for k, v in pose.items()}, **lens, up_direction=[0.0, 0.0, 1.0]
        )

    def orbit(self, radians: float) -> None:
        self.move(self.pivot + SO3.from_z_radians(radians) @ (self.eye - self.pivot))

    def control(self, label: str) -> dict[str, Any]:
        """The latest properties of the control with this label."""
        return next((each for each in self._controls.values() if each.get("label") == label), {})

    def set(self, label: str, value: object = True) -> None:
        """Changes a control once it is there and enabled, or presses a button."""
        self.wait_for(lambda: self.control(label).get("disabled") is False)
        self.send("GuiUpdateMessage", uuid=self.control(label)["uuid"], updates={"value": value})

    def receive(self, seconds: float) -> None:
        """Takes in what arrives for this long."""
        end = time.perf_counter() + seconds
        with contextlib.suppress(TimeoutError):
            while (left := end - time.perf_counter()) > 0:
                packet = self._socket.recv(left)
                length = int.from_bytes(packet[8:16], "little")
                for message in msgspec.msgpack.decode(zstandard.decompress(packet[16 : 16 + length]))["messages"]:
                    self._take(message)

    def wait_for(self, condition: Callable[[], object], seconds: float = 30) -> None:
        end = time.perf_counter() + seconds
        while not condition():
            if time.perf_counter() > end:
                raise TimeoutError("the viewer did not do what was expected")
            self.receive(0.01)

    def sharp_frame(self) -> np.ndarray:
        """Waits for the next frame that fills the window."""
        seen = len(self.frames)
        self.wait_for(lambda: len(self.frames) > seen and self.frames[-1].shape[1::-1] == self.size)
        return self.frames[-1]

    def _take(self, message: dict[str, Any]) -> None:
        match message:
            case {"type": "BackgroundImageMessage", "rgb_data": bytes(data)}:
                self.frames.append(np.asarray(Image.open(io.BytesIO(data))))
                return
            case {"type": "SetCameraPositionMessage", "position": eye}:
                self.eye = np.array(eye)
            case {"type": "SetCameraLookAtMessage", "look_at": pivot}:
                self.pivot = np.array(pivot)
            case {"type": "SetCameraFovMessage", "fov": fov}:
                self.fov = fov
            case {"type": "GuiUpdateMessage", "uuid": uuid, "updates": updates}:
                self._controls.setdefault(uuid, {}).update(updates)
            case {"uuid": uuid, "props": properties, "value": value}:
                self._controls[uuid] = properties | {"uuid": uuid, "value": value}
        self.messages.append(message)
