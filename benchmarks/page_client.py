"""Opens an exported page in a browser, and takes pictures through it."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import rayloom
from rayloom.scene import metrics

CHROMIUM_FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Page:
    """`requests` are all that it made beside its own file, and `errors` all that it reported."""

    def __init__(self, browser: Any, path: Path, **options: Any) -> None:
        self.tab, self.requests, self.errors = (
            browser.new_page(viewport={"width": 200, "height": 160}, **options),
            [],
            [],
        )
        self.tab.on("request", lambda request: request.url == path.as_uri() or self.requests.append(request.url))
        self.tab.on("pageerror", self.errors.append)
        self.tab.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.tab.goto(path.as_uri(), timeout=0)
        self.tab.evaluate("rayloom.then(() => true)")

    def picture(self, camera: rayloom.Camera) -> torch.Tensor:
        lens = {name: getattr(camera, name) for name in ("width", "height", "fx", "fy", "cx", "cy")}
        script = "async (camera) => (await rayloom).picture(camera)"
        address = self.tab.evaluate(script, lens | {"pose": camera.pose.tolist()})
        return torch.tensor(np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))).convert("RGB")))

    def psnr(self, views: list[rayloom.View]) -> float:
        truths = (metrics.over_white(torch.tensor(view.read())) for view in views)
        return float(np.mean([metrics.psnr(self.picture(v.camera), t) for v, t in zip(views, truths, strict=True)]))
