"""The commands. They reach the library through `rayloom`'s lazy names, so that --help imports nothing heavy."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.bake import bake
from rayloom.cli.edit import edit
from rayloom.cli.export import export
from rayloom.cli.fit import fit
from rayloom.cli.generate import generate
from rayloom.cli.options import (
    PATH,
    device_option,
    downscale_option,
    force_option,
    inputs_option,
    json_option,
    preset_option,
    report,
    seconds_option,
    settings_option,
    steps_option,
)
from rayloom.cli.reconstruct import reconstruct
from rayloom.cli.render import render
from rayloom.cli.view import port_option, view
from rayloom.launch import processes
from rayloom.progress import log, progress_bars


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="rayloom")
def commands() -> None:
    """Photographs in, a 3D scene out, on a CPU or an NVIDIA GPU."""
    if processes().size > 1 and click.get_current_context().invoked_subcommand not in ("train", "render"):
        raise click.UsageError("Only train and render share their work among several processes.")


for command in (bake, edit, export, fit, generate, reconstruct, render, view):
    commands.add_command(command)


@commands.command()
@click.option("-o", "--output", type=PATH, default="rayloom-demo", show_default=True, metavar="DIR")
@seconds_option
@device_option
@force_option
@json_option
def demo(output: Path, as_json: bool, **options: Any) -> None:
    """Generate a scene, train on it, and bake it, and leave pictures, a video and a web page."""
    with progress_bars() as progress:
        result = rayloom.demo(output, progress=progress, **options)
    text = f"{result.psnr:.1f} dB on unseen views after {result.seconds:.0f} s. Open {output / 'scene.html'}"
    report(dataclasses.asdict(result), as_json, text)


@commands.command()
@click.argument("capture", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model file to write.")
@click.option("--method", default="ngp", show_default=True, metavar="NAME", help="rayloom info lists them.")
@seconds_option
@steps_option
@downscale_option
@click.option("--hold-out", type=int, metavar="K", help="Keep every K-th image for eval, if there is no split.")
@preset_option
@settings_option
@click.option("--teacher", type=PATH, metavar="MODEL", help="A model for kilonerf, donerf or lfn to learn from.")
@click.option("--surface", type=PATH, metavar="FILE", help="A mesh or point cloud for nsvf or mvp to start from.")
@click.option("--plot", type=PATH, metavar="FILE.png", help="Plot the samples for each ray, and the PSNR.")
@click.option("--seed", type=int, default=0, metavar="N")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint beside MODEL.")
@click.option("--view", "watched", is_flag=True, help="Watch it train in a browser.")
@port_option
@device_option
@force_option
@json_option
def train(
    capture: Path,
    output: Path,
    watched: bool,
    port: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a scene on a video, a folder of photographs, or a capture that has poses.

    From a folder of captures, lfn and pixelnerf learn a prior for reconstruct.
    """
    began = time.perf_counter()
    if port is not None and not watched:
        raise click.UsageError("--port needs --view.")
    watched &= processes().rank == 0
    if watched:
        viewer = rayloom.Viewer(port=port, title=output.stem, videos=output.parent)
        options["watch"] = click.get_current_context().with_resource(viewer).watch
    try:
        with progress_bars() as progress:
            history = rayloom.train(capture, output=output, distributed=True, progress=progress, **options).history
    except rayloom.Interrupted as stop:
        log.warning("stopped after %d steps and saved %s; go on with --resume", stop.scene.history.steps, output)
        raise
    result = {"steps": history.steps, "seconds": history.seconds, "total_seconds": time.perf_counter() - began}
    text = "{steps} steps in {seconds:.1f} s; this run took {total_seconds:.1f} s with loading and compiling"
    report(result, as_json, f"{output}: {text.format(**result)}")
    if watched and viewer.pages:
        log.info("the viewer stays until its pages are closed, or Ctrl-C")
        with contextlib.suppress(KeyboardInterrupt):
            viewer.wait(while_watched=True)


@commands.command("eval")
@click.argument("model", type=PATH)
@click.argument("capture", type=PATH)
@downscale_option
@inputs_option
@device_option
@json_option
def evaluate(model: Path, capture: Path, device: str | None, as_json: bool, **options: Any) -> None:
    """Score a model on the views that it was not trained on."""
    scene = rayloom.load(model, device=device)
    with progress_bars() as progress:
        scores = rayloom.evaluate(scene, capture, progress=progress, **options)
    lpips = "" if scores.lpips is None else f"  LPIPS {scores.lpips:.4f}"
    text = f"PSNR {scores.psnr:.2f} dB  SSIM {scores.ssim:.4f}{lpips}  ({scores.views} views)"
    report(dataclasses.asdict(scores), as_json, text)


@commands.command()
@click.argument("source", type=PATH, metavar="PHOTOS|VIDEO")
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="Gets transforms.json and its images.")
@force_option
@json_option
def poses(source: Path, output: Path, force: bool, as_json: bool) -> None:
    """Recover the cameras of a video or a folder of photographs."""
    with progress_bars() as progress:
        result = rayloom.recover_poses(source, output, force=force, progress=progress)
    for note in result.notes:
        log.warning("%s", note)
    text = f"{result.images} images with poses, {result.reprojection_error:.2f} pixels of error, {result.seconds:.0f} s"
    report(dataclasses.asdict(result), as_json, f"Wrote {output}: {text}")


@commands.command()
@click.argument("path", type=PATH, required=False, metavar="[CAPTURE|MODEL]")
@json_option
def info(path: Path | None, as_json: bool) -> None:
    """Describe a capture, a model, or this machine."""
    facts = rayloom.info(path)
    report(facts, as_json, "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in facts.items():
        if isinstance(value, dict):
            lines += [f"{indent}{name}:", *_lines(value, indent + "  ")]
        elif values := value if isinstance(value, list) else [value]:
            lines.append(
                f"{indent}{name}: " + ", ".join(f"{v:.9g}" if isinstance(v, float) else str(v) for v in values)
            )
    return lines
