"""The command that bakes a model."""

import time
from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import PATH, device_option, force_option, json_option, report, settings_option, time_option
from rayloom.progress import log, progress_bars


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model file to write.")
@click.option("--as", "form", default="snerg", show_default=True, metavar="FORM", help="rayloom info lists them.")
@click.option("--capture", type=PATH, help="Tune against these photographs, which is better than against the model.")
@click.option("--seconds", type=float, metavar="S", help="Tune for S seconds.  [default: as suits]")
@click.option("--steps", type=int, metavar="N", help="Tune for N steps instead.")
@settings_option
@time_option
@device_option
@force_option
@json_option
def bake(model: Path, output: Path, device: str | None, as_json: bool, **options: Any) -> None:
    """Cache a model in sparse voxels or in textures, so that it renders in real time."""
    from rayloom.api.requests import check_model_output

    began = time.perf_counter()
    scene = rayloom.load(model, device=device)
    check_model_output(output, force=True, source=model)
    with progress_bars() as progress:
        baked = rayloom.bake(scene, output=output, progress=progress, **options)
    if options["capture"] is None and baked.history.steps and not baked.history.altered:
        log.info("it was tuned against the model; --capture gives a sharper scene in the same time")
    result = {
        "form": options["form"],
        **baked.sizes,
        "megabytes": output.stat().st_size / 1e6,
        "steps": baked.history.steps,
        "seconds": baked.history.seconds,
        "total_seconds": time.perf_counter() - began,
    }
    text = "{form}, {resolution} across, {megabytes:.1f} MB, in {total_seconds:.1f} s"
    report(result, as_json, f"{output}: {text.format(**result)}")
