"""Each command and its Python call, on a small input and on one with ten times as many pixels."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench import Bench, Row
from PIL import Image

import rayloom
from rayloom.synthetic.signals import land_map

_SIDES, _VIEWS, _FRAMES = (200, 632), 40, 10


class _Work(NamedTuple):
    name: str
    line: str  # is run in the input's folder
    call: Callable[[Path], object]


def _opened(folder: Path, name: str = "scene") -> rayloom.Scene:
    return rayloom.load(folder / name)


def _rendering(model: str, output: str) -> Callable[[Path], object]:
    return lambda at: rayloom.render(s := _opened(at, model), rayloom.orbit(s, _FRAMES), at / output, force=True)


def _exporting(model: str, output: str) -> Callable[[Path], object]:
    return lambda at: rayloom.export(_opened(at, model), at / output, force=True)


_WORK = (
    _Work("Describing a capture", "info capture", lambda at: rayloom.info(at / "capture")),
    _Work(
        "Loading, a step, and saving",
        "train capture -o step --steps 1 --force",
        lambda at: rayloom.train(at / "capture", steps=1, output=at / "step", force=True),
    ),
    _Work("Opening a model", "info scene", _opened),
    _Work("Scoring 8 views", "eval scene capture", lambda at: rayloom.evaluate(_opened(at), at / "capture")),
    _Work("10 frames", f"render scene --orbit --frames {_FRAMES} -o frames --force", _rendering("scene", "frames")),
    _Work(
        "Baking, without tuning",
        "bake scene -o baked --steps 0 --force",
        lambda at: rayloom.bake(_opened(at), steps=0, output=at / "baked", force=True),
    ),
    _Work("A baked video", f"render baked --orbit --frames {_FRAMES} -o a.mp4 --force", _rendering("baked", "a.mp4")),
    _Work("The page", "export baked -o a.html --force", _exporting("baked", "a.html")),
    _Work("A mesh", "export scene -o a.glb --force", _exporting("scene", "a.glb")),
    _Work("An edit", "edit a.toml -o edited --force", lambda at: rayloom.edit(at / "a.toml").save(at / "edited")),
    _Work(
        "Fitting an image: a step", "fit a.png -o fit --steps 1 --force", lambda at: rayloom.fit(at / "a.png", steps=1)
    ),
    _Work(
        "Poses",
        "poses photographs -o posed --force",
        lambda at: rayloom.recover_poses(at / "photographs", at / "posed", force=True),
    ),
)


def _seconds(work: Callable[..., object], *arguments: object, **options: object) -> str:
    began = time.perf_counter()
    work(*arguments, **options)
    return f"{time.perf_counter() - began:.2f} s"


def _prepared(folder: Path, side: int) -> Path:
    rayloom.train(rayloom.generate("still-life", folder / "capture", size=side, views=_VIEWS), seconds=10).save(
        folder / "scene"
    )
    photographs = rayloom.generate("landscape", folder / "landscape", size=2 * side, views=_VIEWS).source / "train"
    shutil.move(photographs, folder / "photographs")
    Image.fromarray(land_map(5 * side, 5 * side)).save(folder / "a.png")
    (folder / "a.toml").write_text('scene = "scene"\n')
    return folder


def commands(bench: Bench) -> Iterator[Row]:
    """Every command, warm"""
    folders = {side: _prepared(bench.scratch / str(side), side) for side in _SIDES}
    for work in _WORK:
        row, line = {"Work": work.name}, [sys.executable, "-m", "rayloom", *work.line.split()]
        if work.name != "Poses":  # which compiles nothing
            work.call(folders[_SIDES[0]])
        for side, folder in folders.items():
            row[f"Python, {side}²"] = _seconds(work.call, folder)
            row[f"Command, {side}²"] = _seconds(subprocess.run, line, cwd=folder, check=True, capture_output=True)
        yield row
