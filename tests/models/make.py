"""Adds a small model of each kind that this folder lacks, with its picture. Those that are here are never made again:
they show that later releases open what earlier ones stored."""

import dataclasses
import functools
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import rayloom
from rayloom.scene.metrics import to_bytes
from rayloom.synthetic.scenes import write_capture
from rayloom.synthetic.signals import cloud, land_map

HERE = Path(__file__).parent
NETWORK = {"layers": 2, "width": 16, "frequencies": 3, "colour_width": 8, "direction_frequencies": 1, "rate": 0.02}
HASH = {"levels": 2, "features": 2, "log2_entries": 11, "coarsest": 8, "finest": 24, "width": 16, "rate": 0.03}
SPARSE = {"voxels": 4, "subdivisions": 1}
OF_ONE_CAPTURE = {
    "ngp": HASH | {"grid": 16},
    "frequency": NETWORK | {"grid": 16},
    "nerf": NETWORK,
    "mipnerf": NETWORK,
    "efficientnerf": NETWORK | {"voxels": 16, "coarse_width": 8},
    "nsvf": NETWORK | SPARSE | {"features": 8},
    "plenoxels": SPARSE,
    "kilonerf": NETWORK | {"cells": 2, "grid": 16, "width": 8},
    "derf": NETWORK | {"heads": 2},
    "donerf": NETWORK | {"bins": 16, "oracle_width": 16, "oracle_layers": 2},
    "autoint": {"width": 16, "layers": 2},
    "fastnerf": NETWORK | {"grid": 16, "components": 2},
    "lfn": {"layers": 2, "width": 16, "batch": 256},
}
FAMILY = {"lfn": {"layers": 2, "width": 8, "code": 4, "hyper_width": 4, "rate": 0.02}}
FAMILY["pixelnerf"] = {"side": 16, "encoder_width": 8, "encoder_blocks": 0, "features": 4, "width": 8}
SIGNALS = {
    "image-hash": ("a.png", "hash", HASH),
    "image-frequency": ("a.png", "frequency", {"layers": 2, "width": 16}),
    "mesh-nglod": ("a.off", "nglod", {"levels": 2, "features": 4, "width": 8, "queries": 2000}),
    "mesh-hash": ("a.off", "hash", HASH | {"queries": 2000}),
    "volume-acorn": ("a.npy", "acorn", {"blocks": 16, "grid": 3, "features": 4, "encoder_width": 8, "width": 8}),
}


def picture_of(scene):
    return to_bytes(scene.at(0.5).render(scene.history.viewpoints[0].resized(24, 24)).rgb).cpu().numpy()


def makers(scratch):
    def train(capture, method, settings, **options):
        settings = {"batch": 2**12} | settings
        return rayloom.train(capture, method=method, steps=300, settings=settings, device="cpu", **options)

    def ahead(camera):
        aside = np.array([camera.position[0], 0, camera.position[1]]) / 8
        return dataclasses.replace(
            camera,
            pose=rayloom.Camera.looking_at(
                np.add(aside, (0, -4, 1.5)), np.add(aside, (0, 4, 0.3)), width=1, height=1, focal=1
            ).pose,
        )

    def stop(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    def checkpoint():
        try:
            train(still, "ngp", OF_ONE_CAPTURE["ngp"], output=scratch / "a", progress=stop)
        except rayloom.Interrupted:
            return scratch / "a.checkpoint"

    def stored(name):
        return rayloom.load(HERE / f"{name}.rayloom", device="cpu")

    def baked(name, form, **settings):
        return rayloom.bake(stored(name), form, steps=0, settings={"resolution": 16} | settings)

    def edited():
        box = rayloom.Box((space := stored("ngp").space).centre, [space.radius] * 3)
        return rayloom.Edit(stored("ngp")).copy(box, shift=(0, 0, 1)).scene()

    still, forward, juggler = (
        write_capture(name, scratch / name, size=96, views=20, test_views=0, **options)
        for name, options in (("still-life", {}), ("landscape", {"through": ahead}), ("juggler", {}))
    )
    chairs = rayloom.generate("chairs", scratch / "chairs", size=16, views=3, count=4)
    octopus = rayloom.generate("octopus", scratch / "octopus", size=32, views=4, count=3)
    Image.fromarray(land_map(512, 384)[::16, ::16]).save(scratch / "a.png")
    np.save(scratch / "a.npy", cloud(16))
    (scratch / "a.off").write_text("OFF\n4 4 0\n1 1 1\n1 -1 -1\n-1 1 -1\n-1 -1 1\n3 0 1 2\n3 0 3 1\n3 0 2 3\n3 1 3 2\n")
    bind = functools.partial
    for method, settings in OF_ONE_CAPTURE.items():
        yield method, bind(train, still, method, settings)
    yield "checkpoint", checkpoint
    yield "ngp-nested", bind(train, forward, "ngp", OF_ONE_CAPTURE["ngp"])
    yield "nex", bind(train, forward, "nex", NETWORK | {"groups": 2, "group_planes": 2, "texels": 16, "basis": 2})
    yield "nsvf-moving", bind(train, juggler, "nsvf", OF_ONE_CAPTURE["nsvf"] | {"code_features": 4, "hyper_width": 4})
    yield "mvp", bind(train, octopus, "mvp", {"primitives": 16, "voxels": 3, "code": 4, "width": 4, "channels": 4})
    for method, settings in FAMILY.items():
        yield f"{method}-prior", bind(train, chairs, method, settings)
    yield "pixelnerf", lambda: rayloom.reconstruct(stored("pixelnerf-prior"), chairs.source / "test/00000", inputs=[0])
    for form in ("snerg", "nerftree", "plenoctree"):
        yield f"baked-{form}", bind(baked, "ngp", form)
    yield "baked-fastnerf", bind(baked, "fastnerf", "fastnerf", directions=8)
    yield "baked-nex", lambda: rayloom.bake(stored("nex"), "nex", settings={"directions": 8})
    yield "edit", edited
    for name, (file, method, settings) in SIGNALS.items():
        yield name, bind(rayloom.fit, scratch / file, method=method, steps=300, settings=settings, device="cpu")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name, make in makers(Path(folder)):
            if not (path := HERE / f"{name}.rayloom").exists():
                made = make()
                path.write_bytes(made.read_bytes()) if isinstance(made, Path) else made.save(path)
                Image.fromarray(picture_of(rayloom.load(path, device="cpu"))).save(path.with_suffix(".png"))
