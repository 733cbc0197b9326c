"""Fast neural radiance fields on a CPU or an NVIDIA GPU. The PyTorch building blocks are in `rayloom.nn`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayloom.api.bake import bake
    from rayloom.api.captures import open_capture
    from rayloom.api.demo import demo
    from rayloom.api.edit import edit
    from rayloom.api.epipolar import epipolar_image
    from rayloom.api.evaluate import Scores, evaluate
    from rayloom.api.export import Exported, export, extract_mesh
    from rayloom.api.fit import fit
    from rayloom.api.generate import generate
    from rayloom.api.info import info
    from rayloom.api.models import load
    from rayloom.api.poses import RecoveredPoses, recover_poses
    from rayloom.api.reconstruct import reconstruct
    from rayloom.api.render import fly_through, load_path, orbit, render, render_image
    from rayloom.api.requests import Interrupted
    from rayloom.api.train import train
    from rayloom.captures.capture import Capture, View
    from rayloom.captures.load import NoPosesError, load_cameras, load_capture
    from rayloom.editing.edit import Edit
    from rayloom.errors import DivergedError, RayloomError
    from rayloom.exports.mesh import Mesh
    from rayloom.geometry.boxes import Box
    from rayloom.geometry.cameras import Camera
    from rayloom.progress import Status, progress_bars
    from rayloom.scene.scene import Picture, Scene
    from rayloom.signals.cloud import FittedVolume
    from rayloom.signals.image import FittedImage
    from rayloom.signals.shape import FittedShape
    from rayloom.viewer.viewer import Viewer, view

__all__ = [
    "Box",
    "Camera",
    "Capture",
    "DivergedError",
    "Edit",
    "Exported",
    "FittedImage",
    "FittedShape",
    "FittedVolume",
    "Interrupted",
    "Mesh",
    "NoPosesError",
    "Picture",
    "RayloomError",
    "RecoveredPoses",
    "Scene",
    "Scores",
    "Status",
    "View",
    "Viewer",
    "bake",
    "demo",
    "edit",
    "epipolar_image",
    "evaluate",
    "export",
    "extract_mesh",
    "fit",
    "fly_through",
    "generate",
    "info",
    "load",
    "load_cameras",
    "load_capture",
    "load_path",
    "open_capture",
    "orbit",
    "progress_bars",
    "reconstruct",
    "recover_poses",
    "render",
    "render_image",
    "train",
    "view",
]

_HOMES = {  # imported on first use, because PyTorch alone takes a second
    "api.bake": ("bake",),
    "api.captures": ("open_capture",),
    "api.demo": ("demo",),
    "api.edit": ("edit",),
    "api.epipolar": ("epipolar_image",),
    "api.evaluate": ("Scores", "evaluate"),
    "api.export": ("Exported", "export", "extract_mesh"),
    "api.fit": ("fit",),
    "api.generate": ("generate",),
    "api.info": ("info",),
    "api.models": ("load",),
    "api.poses": ("RecoveredPoses", "recover_poses"),
    "api.reconstruct": ("reconstruct",),
    "api.render": ("fly_through", "load_path", "orbit", "render", "render_image"),
    "api.requests": ("Interrupted",),
    "api.train": ("train",),
    "captures.capture": ("Capture", "View"),
    "captures.load": ("NoPosesError", "load_cameras", "load_capture"),
    "editing.edit": ("Edit",),
    "errors": ("DivergedError", "RayloomError"),
    "exports.mesh": ("Mesh",),
    "geometry.boxes": ("Box",),
    "geometry.cameras": ("Camera",),
    "progress": ("Status", "progress_bars"),
    "scene.scene": ("Picture", "Scene"),
    "signals.cloud": ("FittedVolume",),
    "signals.image": ("FittedImage",),
    "signals.shape": ("FittedShape",),
    "viewer.viewer": ("Viewer", "view"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"rayloom.{module}"), name)
    raise AttributeError(f"module 'rayloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
