"""What the commands have in common."""

import json
from pathlib import Path
from typing import Any

import click

from rayloom.launch import processes

PATH = click.Path(path_type=Path, readable=False)

device_option = click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: the best one]")
downscale_option = click.option(
    "--downscale", type=click.FloatRange(1, 1e4), default=1, metavar="K", help="Divide each side of the images by K."
)
force_option = click.option("--force", is_flag=True, help="Replace an existing output.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
seconds_option = click.option("--seconds", type=float, metavar="S", help="Optimise for S seconds.  [default: as suits]")
steps_option = click.option("--steps", type=int, metavar="N", help="Optimise for N steps instead.")
preset_option = click.option("--preset", metavar="NAME", help="paper: start from the settings of the method's paper.")
detail_option = click.option(
    "--detail", type=float, metavar="L", help="The level of detail of an nglod model, from 1 up."
)
region_option = click.option(
    "--region",
    type=float,
    nargs=4,
    metavar="X Y X Y",
    help="Of a fitted image: left, top, right and bottom, in pixels.",
)
size_option = click.option("--size", type=int, nargs=2, metavar="W H", help="Of a fitted image: the size to give it.")
blend_option = click.option(
    "--blend", type=float, nargs=2, metavar="T T", help="Of mvp: go straight from one moment's code to another's."
)
time_option = click.option("--time", type=float, metavar="T", help="The moment, from 0 to 1, of a scene that moves.")


def _settings(context: click.Context, option: click.Parameter, changes: tuple[str, ...]) -> dict[str, str]:
    if broken := [change for change in changes if "=" not in change]:
        raise click.BadParameter(f"{broken[0]!r} is not NAME=VALUE.")
    return {name: value for name, _, value in (change.partition("=") for change in changes)}


settings_option = click.option(
    "--set", "settings", multiple=True, callback=_settings, metavar="NAME=VALUE", help="Change a setting."
)


def _places(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 0,5.") from None


inputs_option = click.option(
    "--inputs", callback=_places, metavar="N,N", help="The views that a prior is given, counted from 0."
)


def report(result: dict[str, Any], as_json: bool, text: str) -> None:
    if processes().rank == 0:
        click.echo(json.dumps(result) if as_json else text)
