"""How smooth the live viewer is.

The frames are counted by a websocket client that moves as a browser does and decodes each one, but draws nothing: with
no GPU, a browser's own drawing would take the cores that are being measured.
"""

import time
from collections.abc import Iterator

import numpy as np
from bench import Bench, Row

import rayloom

_WINDOW = (800, 800)
_MOVE_SECONDS, _RADIANS_A_SECOND = 0.02, 0.8  # viser's page reports its camera this often
_SECONDS = 8  # a whole turn


def viewer(bench: Bench) -> Iterator[Row]:
    """The live viewer in an 800×800 window"""
    for capture in bench.captures:
        bench.train(capture)
        yield {"Capture": capture.name} | measure(rayloom.load(bench.model, device=bench.device))


def measure(scene: rayloom.Scene) -> Row:
    from viewer_client import Client  # the other tables run without viser

    with rayloom.view(scene, port=0, block=False) as served, Client(served.url, _WINDOW) as client:
        client.sharp_frame()
        client.frames.clear()
        began = time.perf_counter()
        while (rested := time.perf_counter()) < began + _SECONDS:
            client.orbit(_RADIANS_A_SECOND * _MOVE_SECONDS)
            client.receive(_MOVE_SECONDS)
        sides = np.sqrt([frame.shape[0] * frame.shape[1] for frame in client.frames])
        client.sharp_frame()
        return {
            "Frames a second, moving": f"{len(sides) / (rested - began):.1f}",
            "Rays, median": f"{np.median(sides):.0f}²",
            "Rays, lowest tenth": f"{np.percentile(sides, 10):.0f}²",
            "Sharp after": f"{time.perf_counter() - rested:.1f} s",
        }
