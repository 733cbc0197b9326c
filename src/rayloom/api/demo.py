"""A whole run on a generated scene, with no download."""

from dataclasses import dataclass
from pathlib import Path

from rayloom.api.bake import bake
from rayloom.api.evaluate import evaluate
from rayloom.api.export import export
from rayloom.api.models import Device, choose_device
from rayloom.api.render import orbit, render
from rayloom.api.train import train
from rayloom.files import FilePath, check_free
from rayloom.progress import Progress, Status, silent
from rayloom.synthetic.scenes import write_capture

_SIZE, _VIEWS, _TEST_VIEWS, _STILLS, _ORBIT_FRAMES = 400, 100, 8, 3, 90
_TUNING_SHARE = 0.4


@dataclass(frozen=True)
class Demo:
    """The scores and the training are the field's, and the frames the baked scene's."""

    psnr: float
    ssim: float
    steps: int
    seconds: float
    ms_per_frame: float


def demo(
    folder: FilePath = "rayloom-demo",
    *,
    seconds: float | None = None,
    device: Device = None,
    force: bool = False,
    progress: Progress = silent,
) -> Demo:
    """Leaves `capture/`, `scene.rayloom`, `baked.rayloom`, `pictures/`, `orbit.mp4` and `scene.html` in `folder`."""
    folder, device = Path(folder), choose_device(device)
    check_free(folder, force=force)
    progress(Status("generating", 0, f"{_VIEWS + _TEST_VIEWS} photographs"))
    capture = write_capture("still-life", folder / "capture", size=_SIZE, views=_VIEWS, test_views=_TEST_VIEWS)
    progress(Status("generating", 1, f"{_VIEWS + _TEST_VIEWS} photographs"))
    scene = train(
        capture, seconds=seconds, device=device, output=folder / "scene.rayloom", force=True, progress=progress
    )
    scores = evaluate(scene, capture, progress=progress)
    render(scene, orbit(scene, _STILLS), folder / "pictures", channels=("rgb", "depth", "normal"), force=True)
    tuning = _TUNING_SHARE * scene.history.seconds
    baked = bake(scene, capture=capture, seconds=tuning, output=folder / "baked.rayloom", force=True, progress=progress)
    video = render(baked, orbit(scene, _ORBIT_FRAMES), folder / "orbit.mp4", force=True, progress=progress)
    export(baked, folder / "scene.html", title="Rayloom: a still life", force=True)
    return Demo(scores.psnr, scores.ssim, scene.history.steps, scene.history.seconds, video.ms_per_frame)
