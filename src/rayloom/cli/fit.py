"""The command that fits an image, a mesh or a volume."""

import os
import time
from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import (
    PATH,
    device_option,
    force_option,
    json_option,
    preset_option,
    report,
    seconds_option,
    settings_option,
    steps_option,
)
from rayloom.progress import log, progress_bars


@click.command()
@click.argument("path", type=PATH, metavar="IMAGE|MESH|VOLUME")
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model file to write.")
@click.option("--method", default="hash", show_default=True, metavar="NAME", help="Or frequency, nglod or acorn.")
@seconds_option
@steps_option
@preset_option
@settings_option
@click.option("--seed", type=int, default=0, metavar="N")
@device_option
@force_option
@json_option
def fit(path: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Fit an image, the distance to a mesh, or the light in a density grid (.npy)."""
    began, existed = time.perf_counter(), os.path.exists(output)  # noqa: PTH110, as Path.exists can raise
    try:
        with progress_bars() as progress:
            scene = rayloom.fit(path, output=output, progress=progress, **options)
    except rayloom.Interrupted as stop:
        outcome = "kept the earlier" if existed else "saved"
        log.warning("stopped after %d steps and %s %s", stop.scene.history.steps, outcome, output)
        raise
    result = {**scene.score, "parameters": scene.regressor.size, "steps": scene.history.steps}
    result |= {"seconds": scene.history.seconds, "total_seconds": time.perf_counter() - began}
    text = "IoU {iou:.4f}" if "iou" in result else "{psnr:.2f} dB"
    text += (
        " with {parameters:,} parameters, after {steps} steps in {seconds:.1f} s; this run took {total_seconds:.1f} s"
    )
    report(result, as_json, f"{output}: {text.format(**result)}")
