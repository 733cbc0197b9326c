"""The tables of signals and of their methods, and opening what was fitted."""

import dataclasses
import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rayloom.captures import surfaces, volumes, whole_images
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.scene import History, Scene
from rayloom.signals.fitted import Fitted
from rayloom.signals.fitting import Kind, SignalMethod, Source
from rayloom.signals.regression import NO_DETAIL
from rayloom.training.settings import checked

SIGNAL_METHODS = {name: f"rayloom.signals.methods.{name}" for name in ("hash", "frequency", "nglod", "acorn")}


class Signal(NamedTuple):
    """Its classes are imported only when they are used."""

    suffixes: tuple[str, ...]
    source: str
    scene: str


SIGNALS: dict[Kind, Signal] = {
    "image": Signal(whole_images.SUFFIXES, "image_source:ImageSource", "image:FittedImage"),
    "mesh": Signal(surfaces.MESH_SUFFIXES, "shape_source:ShapeSource", "shape:FittedShape"),
    "volume": Signal(volumes.SUFFIXES, "cloud_source:VolumeSource", "cloud:FittedVolume"),
}


def _resolved(name: str) -> Any:
    return pkgutil.resolve_name(f"rayloom.signals.{name}")


def find_source(path: Path) -> type[Source]:
    for signal in SIGNALS.values():
        if path.suffix.lower() in signal.suffixes and not path.is_dir():
            return _resolved(signal.source)
    suffixes = ", ".join(suffix for signal in SIGNALS.values() for suffix in signal.suffixes)
    raise RayloomError(f"{path}: is no image, mesh or volume; give one of {suffixes}, or use train for a capture")


def find_signal_method(name: str, kind: Kind | None = None) -> SignalMethod:
    if name not in SIGNAL_METHODS:
        raise RayloomError(f"there is no method {name!r} for fitting; choose from {', '.join(SIGNAL_METHODS)}")
    method: SignalMethod = importlib.import_module(SIGNAL_METHODS[name]).METHOD
    if kind is not None and kind not in method.paper:
        raise RayloomError(f"{name} fits only a {' or a '.join(method.paper)}; choose another method, such as hash")
    return method


@functools.cache
def joined_settings(method: type, source: type) -> type:
    return dataclasses.make_dataclass("Settings", [], bases=(source, method), frozen=True)


def open_fitted(contents: model_file.Contents, space: Space, history: History, device: torch.device) -> Fitted:
    facts = contents.description["signal"]
    if facts["kind"] not in SIGNALS:
        raise RayloomError(f"there is no kind of signal {facts['kind']!r}")
    signal, method = SIGNALS[facts["kind"]], find_signal_method(history.method, facts["kind"])
    kind = joined_settings(method.settings, _resolved(signal.source).settings)
    settings = kind(**checked(kind, history.settings))
    history.settings = dataclasses.asdict(settings)
    scene: Fitted = _resolved(signal.scene).restore(
        contents, space, history, lambda domain: method.restore(settings, domain, contents.tensors, device)
    )
    scene.score = {name: float(facts[name]) for name in ("psnr", "iou") if name in facts}
    return scene


def at_detail(scene: Scene, level: float | None) -> Scene:
    if level is None:
        return scene
    if not isinstance(scene, Fitted):
        raise RayloomError(NO_DETAIL)
    return scene.at_detail(level)
