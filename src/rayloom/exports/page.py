"""One HTML file that holds a SNeRG scene and draws it in WebGL2. Its scripts are in `web/`.

| Section | Content |
|---|---|
| clearance | A byte for each place of a block: 0 where there is one, and otherwise the distance to one |
| masks | Which voxels of each of those blocks are sampled |
| cornerBlocks, cornerMasks | Which corners have values, as the model file has them |
| channel0 to channel7 | Each corner's byte over the channel's step, less that of the corner before |
| sky, weights | RGB bytes, and the network as 4×4 float32 matrices |
"""

import base64
import hashlib
import html
import json
import string
import zlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rayloom.baked.deferred import HIDDEN, NETWORK
from rayloom.baked.snerg import Snerg
from rayloom.baked.walking import CUTOFF, DENSEST
from rayloom.compute import threads
from rayloom.files import replacing
from rayloom.geometry.stage import Stage
from rayloom.scene.scene import Scene

_STEPS = (3, 3, 3, 5, 5, 5, 5, 3)  # each divides 255; interpolation and compositing average most of the rounding out
_SCRIPTS = ("unpacking.js", "drawing.js", "controls.js", "main.js")
_ELEMENT_BYTES = 3 * 2**20  # browsers limit the length of one string


def _source(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def _matrices(weights: Tensor) -> Tensor:
    """Each layer as column-major 4×4 parts: by results, and within those by inputs."""
    channels, harmonics, second, last = (block.of(weights) for block in NETWORK.blocks)
    layers = torch.cat([channels, harmonics], 1), second, torch.nn.functional.pad(last, (0, 0, 0, 1))
    return torch.cat([layer.reshape(len(layer) // 4, 4, -1, 4).permute(0, 2, 3, 1).flatten() for layer in layers])


def _sections(volume: Snerg) -> dict[str, Tensor]:
    corners, sections = volume.cells.tensors(), {}
    for number, step in enumerate(_STEPS):
        levels = (volume.rows[:, number] / step).round().byte()
        sections[f"channel{number}"] = levels.diff(prepend=levels.new_zeros(1))
    return sections | {
        "clearance": volume.lattice.numbers.neg().clamp_(min=0).byte(),
        "masks": volume.solid.masks,
        "cornerBlocks": corners["blocks"],
        "cornerMasks": corners["masks"],
        "sky": volume.sky_picture,
        "weights": _matrices(volume.weights["weights"]),
    }


def _elements(name: str, tensor: Tensor) -> Iterator[str]:
    packer = zlib.compressobj(strategy=zlib.Z_RLE if name.startswith("channel") else zlib.Z_DEFAULT_STRATEGY)
    packed = packer.compress(tensor.cpu().numpy().tobytes()) + packer.flush()
    for first in range(0, len(packed), _ELEMENT_BYTES):
        text = base64.b64encode(packed[first : first + _ELEMENT_BYTES]).decode()
        yield f'<script type="application/octet-stream" data-section="{name}">{text}</script>\n'


def _script(volume: Snerg) -> str:
    names = {
        "SIDE": volume.cells.side,
        "BOXES": volume.cells.boxes,
        "HAS_SKY": json.dumps(bool(volume.sky.side)),
        "HIDDEN_QUADS": HIDDEN // 4,
        "CUTOFF": CUTOFF,
        "DENSEST": DENSEST,
    }
    shader = "\n".join(
        ["#version 300 es", *(f"#define {n} {value}" for n, value in names.items()), _source("snerg.frag")]
    )
    return "\n".join([f"const FRAGMENT_SHADER = {json.dumps(shader)};", *map(_source, _SCRIPTS)])


def _description(scene: Scene, volume: Snerg) -> dict[str, object]:
    stage = Stage(scene.space, scene.history.viewpoints)
    start, camera = stage.viewpoint(stage.best_camera()), stage.cameras[stage.best_camera()]
    narrower = 2 * np.arctan(np.tan(start.fov / 2) * min(camera.width / camera.height, 1))
    return {
        "side": volume.cells.side,
        "boxes": volume.cells.boxes,
        "blocks": len(volume.solid.masks),
        "skySide": len(volume.sky_picture),
        "steps": _STEPS,
        "low": volume.lattice.low.tolist(),
        "high": volume.lattice.high.tolist(),
        "centre": scene.space.centre,
        "radius": scene.space.radius,
        "stage": stage.axes.tolist(),
        "start": start._replace(fov=narrower)._asdict(),
    }


def write_page(scene: Scene, volume: Snerg, path: Path, title: str) -> None:
    script, sections = _script(volume), _sections(volume)
    text = string.Template(_source("page.html")).substitute(
        title=html.escape(title),
        description=json.dumps(_description(scene, volume)),
        sections="".join(threads.pool().map(lambda name: "".join(_elements(name, sections[name])), sections)),
        script=script,
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")
