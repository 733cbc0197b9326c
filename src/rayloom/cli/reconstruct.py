"""The command that makes a scene from a few pictures and a prior."""

import time
from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import (
    PATH,
    device_option,
    force_option,
    inputs_option,
    json_option,
    report,
    seconds_option,
    steps_option,
)
from rayloom.progress import progress_bars


@click.command()
@click.argument("prior", type=PATH)
@click.argument("capture", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model file to write.")
@inputs_option
@seconds_option
@steps_option
@click.option("--seed", type=int, default=0, metavar="N")
@device_option
@force_option
@json_option
def reconstruct(prior: Path, capture: Path, output: Path, device: str | None, as_json: bool, **options: Any) -> None:
    """Make a scene from one posed picture or a few, with a prior that lfn or pixelnerf learned."""
    from rayloom.api.requests import check_model_output

    began = time.perf_counter()
    check_model_output(output, force=options["force"], source=prior)
    with progress_bars() as progress:
        scene = rayloom.reconstruct(
            rayloom.load(prior, device=device), capture, output=output, progress=progress, **options
        )
    result = {
        "images": len(scene.history.cameras),
        "steps": scene.history.steps,
        "total_seconds": time.perf_counter() - began,
    }
    report(
        result, as_json, f"Wrote {output} " + "from {images} of the images, in {total_seconds:.1f} s".format(**result)
    )
