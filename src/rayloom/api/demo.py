"""A whole run on a generated scene, with no download."""

from dataclasses import dataclass
from pathlib import Path

from rayloom.api.evaluate import evaluate
from rayloom.api.models import Device, FilePath, choose_device
from rayloom.api.render import orbit, render
from rayloom.api.train import train
from rayloom.files import check_free
from rayloom.progress import Progress, Status, silent
from rayloom.synthetic.scenes import write_capture

_SIZE, _VIEWS, _TEST_VIEWS, _STILLS, _ORBIT_FRAMES = 400, 100, 8, 3, 90


@dataclass(frozen=True)
class Demo:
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
    """Leaves `capture/`, `scene.rayloom`, `pictures/` and `orbit.mp4` in `folder`."""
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
    video = render(scene, orbit(scene, _ORBIT_FRAMES), folder / "orbit.mp4", force=True, progress=progress)
    return Demo(scores.psnr, scores.ssim, scene.history.steps, scene.history.seconds, video.ms_per_frame)
