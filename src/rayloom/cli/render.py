"""The render command."""

import dataclasses
from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import (
    PATH,
    blend_option,
    detail_option,
    device_option,
    downscale_option,
    force_option,
    json_option,
    region_option,
    report,
    size_option,
    time_option,
)
from rayloom.launch import processes
from rayloom.progress import progress_bars

_ONE_PATH = "Give one of --cameras FILE (with an optional --world FILE), --orbit and --fly."
_OF_CAMERAS, _OF_IMAGES = (
    ("cameras", "world", "orbit", "fly", "frames", "channels", "fps", "time", "blend"),
    ("region", "size"),
)


@click.command()
@click.argument("model", type=PATH)
@click.option("--cameras", type=PATH, metavar="FILE", help="A camera file, or another program's camera path.")
@click.option("--world", type=PATH, metavar="FILE", help="The file that places that path, if it is not near it.")
@click.option("--orbit", is_flag=True, help="Circle the scene instead.")
@click.option("--fly", is_flag=True, help="Fly along the capture's own cameras instead.")
@click.option("--frames", type=int, metavar="N", help="The length of the path.  [default: as suits]")
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR|FILE.mp4")
@downscale_option
@click.option("--background", default="white", show_default=True, metavar="COLOUR", help="Or transparent.")
@click.option("--channels", default="rgb", show_default=True, metavar="LIST", help="Any of rgb,depth,normal,epipolar.")
@click.option("--fps", type=int, metavar="N", help="Of a video.  [default: the path's own, or 30]")
@region_option
@size_option
@detail_option
@time_option
@blend_option
@device_option
@force_option
@json_option
def render(model: Path, output: Path, detail: float | None, device: str | None, as_json: bool, **options: Any) -> None:
    """Render a model to pictures or a video. A fitted image needs no cameras."""
    paths = sum(bool(options[name]) for name in ("cameras", "orbit", "fly"))
    if paths > 1 or (options["world"] and not options["cameras"]):
        raise click.UsageError(_ONE_PATH)
    scene = rayloom.load(model, device=device, detail=detail, distributed=True)
    is_image = isinstance(scene, rayloom.FittedImage)
    for name in _OF_CAMERAS if is_image else _OF_IMAGES:
        if click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name} {'does not apply' if is_image else 'applies only'} to a fitted image.")
        del options[name]
    if not (is_image or paths):
        raise click.UsageError(_ONE_PATH)
    if is_image and processes().rank > 0:  # it is one frame
        return
    write: Any = rayloom.render_image if is_image else _along_a_path
    with progress_bars() as progress:
        result = write(scene, output, progress=progress, **options)
    text = f"Wrote {output}: {result.frames} frames, {result.ms_per_frame:.1f} ms each"
    report(dataclasses.asdict(result), as_json, text)


def _along_a_path(
    scene: "rayloom.Scene",
    output: Path,
    *,
    cameras: Path | None,
    world: Path | None,
    orbit: bool,
    fly: bool,
    fps: int | None,
    frames: int | None,
    downscale: float,
    channels: str,
    blend: tuple[float, float] | None,
    **options: Any,
) -> Any:
    scene, rate = scene.blend(*blend) if blend else scene, 30 if fps is None else fps
    if cameras:
        path, rate = rayloom.load_path(cameras, scene, frames=frames, fps=rate, world=world)
    else:
        path = (rayloom.orbit if orbit else rayloom.fly_through)(scene, frames)
    path, names = [camera.downscaled(downscale) for camera in path], [name.strip() for name in channels.split(",")]
    return rayloom.render(
        scene, path, output, channels=names, fps=rate if fps is None else fps, distributed=True, **options
    )
