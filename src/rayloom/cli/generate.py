"""The command that makes captures to try things on."""

from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import PATH, json_option, report
from rayloom.progress import progress_bars


@click.command()
@click.argument("name")
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--size", type=int, metavar="N", help="Pixels along each side.  [default: as suits]")
@click.option("--views", type=int, metavar="N", help="Training cameras.  [default: as suits]")
@click.option("--count", type=int, metavar="N", help="A family's members, or the octopus's moments.")
@json_option
def generate(name: str, output: Path, as_json: bool, **options: Any) -> None:
    """Ray-trace a capture to try things on.

    NAME is a family (chairs, rooms), a video with tracked meshes (octopus), or one scene (still-life, wire, landscape,
    juggler).
    """
    with progress_bars() as progress:
        images = len(rayloom.generate(name, output, progress=progress, **options).views)
    report({"images": images}, as_json, f"Wrote {output}: {images} images")
