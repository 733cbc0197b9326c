"""The table of methods, and opening what they made."""

import importlib
import pkgutil
from pathlib import Path

import torch

from rayloom.api.signals import at_detail, open_fitted
from rayloom.baked.textures import Textures
from rayloom.baked.volume import BakedVolume
from rayloom.compute import devices
from rayloom.compute.team import own_device
from rayloom.editing import edited_scene
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.progress import log
from rayloom.scene import model_file
from rayloom.scene.scene import Scene, stored_origin
from rayloom.training import settings
from rayloom.training.stages import Method

METHODS = {  # each module has a METHOD, and is imported only when it is used
    "ngp": "rayloom.methods.ngp",
    "frequency": "rayloom.methods.frequency",
    "nerf": "rayloom.methods.nerf",
    "mipnerf": "rayloom.methods.mipnerf",
    "efficientnerf": "rayloom.methods.efficientnerf",
    "nsvf": "rayloom.methods.nsvf",
    "plenoxels": "rayloom.methods.plenoxels",
    "kilonerf": "rayloom.methods.kilonerf",
    "derf": "rayloom.methods.derf",
    "donerf": "rayloom.methods.donerf",
    "autoint": "rayloom.methods.autoint",
    "fastnerf": "rayloom.methods.fastnerf",
    "nex": "rayloom.methods.nex",
    "lfn": "rayloom.methods.lfn",
    "pixelnerf": "rayloom.methods.pixelnerf",
    "mvp": "rayloom.methods.mvp",
}
FORMS = {  # of baked scenes; the first is the default
    "snerg": "rayloom.baked.snerg:Snerg",
    "nerftree": "rayloom.baked.nerftree:NerfTree",
    "plenoctree": "rayloom.baked.plenoctree:PlenOctree",
    "fastnerf": "rayloom.baked.factor_cache:FactorCache",
    "nex": "rayloom.baked.textures:Textures",
}
# What a baked scene's history calls its form, which must not be the name of a method.
BAKED_NAMES = {f"baked {form}" if form in METHODS else form: form for form in FORMS}

Device = str | torch.device | None


def find_method(name: str) -> Method:
    if name in FORMS and name not in METHODS:
        raise RayloomError(f"{name} is a baked form; train first, and then use rayloom bake --as {name}")
    if name not in METHODS:
        raise RayloomError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return importlib.import_module(METHODS[name]).METHOD


def find_form(name: str) -> type[BakedVolume] | type[Textures]:
    if name not in FORMS:
        raise RayloomError(f"there is no baked form {name!r}; choose from {', '.join(FORMS)}")
    return pkgutil.resolve_name(FORMS[name])


def choose_device(name: Device, *, distributed: bool = False) -> torch.device:
    name = own_device(name) if distributed else name
    if name is None and (reason := devices.unused_gpu()):
        log.warning("using the CPU: %s", reason)
    return devices.choose(name)


def load(path: FilePath, *, device: Device = None, detail: float | None = None, distributed: bool = False) -> Scene:
    """Opens a model file on `device`: "cpu", "cuda" or "cuda:N", and the best one by default.

    `detail` chooses one of nglod's levels, or a blend of two. If `distributed`, each of torchrun's processes takes
    its own GPU.
    """
    where = choose_device(device, distributed=distributed)
    return at_detail(open_scene(Path(path), model_file.read(Path(path)), where), detail)


def open_scene(path: Path, contents: model_file.Contents, device: torch.device) -> Scene:
    with model_file.understanding(path):
        if contents.description["method"] == edited_scene.METHOD:
            return edited_scene.restore(contents, lambda source: open_scene(path, source, device))
        space, history = stored_origin(contents)
        try:
            if "signal" in contents.description:
                return open_fitted(contents, space, history, device)
            form = BAKED_NAMES.get(history.method)
            method = find_form(form) if form else find_method(history.method)
            history.settings = settings.checked(method.settings, history.settings)
        except RayloomError as error:
            cause = str(error).partition(";")[0]
            raise RayloomError(f"{path}: cannot be opened, because {cause}; a newer Rayloom may open it") from error
        return method.restore(history, space, contents.tensors, device)
