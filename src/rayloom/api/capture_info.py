"""What was read of a capture, and what training on it will take."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from rayloom.api.poses import kept_capture
from rayloom.captures.capture import Capture, View
from rayloom.captures.finding import list_images
from rayloom.captures.images import read_header
from rayloom.captures.load import NoPosesError, load_capture
from rayloom.captures.screening import screened
from rayloom.compute import devices, threads
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.training import memory
from rayloom.training.bounds import Bounds
from rayloom.training.photos import Photos
from rayloom.training.placement import find_space

_SAMPLED_VIEWS, _SAMPLED_SIDE = 32, 800  # enough to tell an object from a scene with a background


def describe_capture(path: Path) -> dict[str, Any]:
    try:
        return _with_poses(load_capture(path))
    except NoPosesError as error:
        kept = kept_capture(error.pictures)
        return _with_poses(kept) if kept else _without_poses(error.pictures)


def describe_space(space: Space) -> dict[str, Any]:
    return dataclasses.asdict(space) | {"centre": list(space.centre)}


def _with_poses(capture: Capture) -> dict[str, Any]:
    capture = screened(capture)
    views, points, notes = capture.views, len(capture.points()), list(capture.notes)
    try:
        found = describe_space(_space(capture))
    except RayloomError as error:
        found, notes = {}, [*notes, f"it cannot be trained on: {error}"]
    return {
        "format": capture.format,
        **({"captures": capture.members} if capture.members else {}),
        "images": len(views),
        "training": len(capture.training),
        "held_out": len(capture.held_out),
        "sizes": _sizes((camera.width, camera.height) for camera in capture.cameras),
        "lenses": sorted({camera.lens for camera in capture.cameras}),
        "colour_spaces": sorted({read_header(view.image).colour_space for view in views}),
        "masks": sum(view.has_mask for view in views),
        "depth_maps": sum(view.has_depth for view in views),
        "times": len({view.time for view in views} - {None}),
        "points": points,
        "space": found,
        "memory": _memory(capture.training),
        "notes": notes,
    }


def _without_poses(pictures: Path) -> dict[str, Any]:
    notes = ["it has no poses yet; `rayloom train` or `rayloom poses` recovers them"]
    if pictures.is_dir():
        headers = [read_header(file) for file in list_images(pictures)]
        sizes, colours = _sizes(h.upright_size for h in headers), sorted({h.colour_space for h in headers})
        return {
            "format": "photographs",
            "images": len(headers),
            "sizes": sizes,
            "colour_spaces": colours,
            "notes": notes,
        }
    from rayloom.captures.video import open_video

    video = open_video(pictures)
    return {"format": "video", "images": video.frames, "colour_spaces": [str(video.colours)], "notes": notes}


def _sizes(sizes: Iterable[tuple[int, int]]) -> list[str]:
    return sorted({f"{width}x{height}" for width, height in sizes})


def _space(capture: Capture) -> Space:
    views = capture.training[:: -(-len(capture.training) // _SAMPLED_VIEWS)]
    factors = (-(-max(view.camera.width, view.camera.height) // _SAMPLED_SIDE) for view in views)
    small = [view.downscaled(by) for view, by in zip(views, factors, strict=True)]
    with threads.exclusive():
        return find_space(capture, Bounds(Photos(small, torch.device("cpu"))))


def _memory(views: Sequence[View]) -> dict[str, Any]:
    device = devices.choose()
    budget = memory.photo_budget(device)
    downscale = memory.downscale_to_fit(views, budget)
    photographs = memory.photo_bytes(views, downscale)
    return {
        "device": str(device),
        "downscale": downscale,
        "photographs_gigabytes": round(photographs / 1e9, 2),
        "training_gigabytes": round(memory.training_bytes(photographs, device) / 1e9, 1),
    }
