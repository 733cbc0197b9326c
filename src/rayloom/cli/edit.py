"""The command that edits models."""

from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import PATH, device_option, force_option, json_option, report


@click.command()
@click.argument("recipe", type=PATH, metavar="RECIPE.toml")
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model file to write.")
@device_option
@force_option
@json_option
def edit(recipe: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Crop, delete, move, copy and compose scenes."""
    scene: Any = rayloom.edit(recipe, output=output, **options)
    result = {"scenes": len(scene.sources), "parts": len(scene.parts), "megabytes": output.stat().st_size / 1e6}
    report(result, as_json, f"{output}: " + "{parts} parts of {scenes} scenes, {megabytes:.1f} MB".format(**result))
