"""Facts about this machine, a capture or a model."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from rayloom.api.capture_info import describe_capture, describe_space
from rayloom.api.models import FORMS, METHODS, find_form, find_method, load
from rayloom.api.signals import SIGNAL_METHODS, SIGNALS, find_signal_method
from rayloom.captures.load import may_be_capture
from rayloom.captures.volumes import is_grid
from rayloom.compute import cache, devices
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.scene import model_file
from rayloom.signals.fitted import Fitted
from rayloom.training.priors import Prior

_PACKAGES = ("rayloom", "torch", "numpy", "numba", "numba-cuda", "triton", "pycolmap", "av", "viser", "lpips")


def info(path: FilePath | None = None) -> dict[str, Any]:
    """Describes a capture or a model; with no path, the devices, versions and methods. The result is valid JSON."""
    if path is None:
        return _installation()
    if Path(path).is_file() and not model_file.is_model(Path(path)):
        for kind, signal in SIGNALS.items():
            if Path(path).suffix.lower() in signal.suffixes and (kind != "volume" or is_grid(Path(path))):
                raise RayloomError(f"{path}: is no capture or model; rayloom fit makes a model of this {kind}")
    is_capture = may_be_capture(Path(path)) and not model_file.is_model(Path(path))
    return describe_capture(Path(path)) if is_capture else _model(Path(path))


def _installation() -> dict[str, Any]:
    found = {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    return {
        "devices": {str(device): devices.describe(device) for device in devices.usable()},
        "versions": {"python": platform.python_version()} | found,
        "methods": {name: find_method(name).summary for name in METHODS},
        "fitting_methods": {name: find_signal_method(name).summary for name in SIGNAL_METHODS},
        "baked_forms": {name: find_form(name).summary for name in FORMS},
        "cache": str(cache.directory()),
        "notes": [f"the GPU is not used: {reason}"] if (reason := devices.unused_gpu()) else [],
    }


def _model(path: Path) -> dict[str, Any]:
    scene = load(path, device="cpu")
    history, space = scene.history, scene.space
    if isinstance(scene, Fitted):
        subject = {"signal": scene.facts(), "parameters": scene.regressor.size}
    else:
        subject = {"moves": scene.moves, "trained_images": len(history.cameras)}
    if isinstance(scene, Prior):
        subject["trained_captures"] = len(scene.family.fingerprints)
    return {
        "method": history.method,
        "steps": history.steps,
        "seconds": history.seconds,
        "finished": history.finished,
        **subject,
        "megabytes": path.stat().st_size / 1e6,
        "space": describe_space(space),
        "settings": history.settings,
    }
