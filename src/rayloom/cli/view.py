"""The command that opens the live viewer."""

from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import PATH, detail_option, device_option

port_option = click.option("--port", type=int, metavar="N", help="The viewer's port.  [default: 8080 or the next free]")


@click.command()
@click.argument("model", type=PATH)
@port_option
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option("--videos", type=PATH, default=".", metavar="DIR", help="Gets videos and edits.  [default: this folder]")
@detail_option
@device_option
def view(model: Path, detail: float | None, device: str | None, **options: Any) -> None:
    """Look around a model in a browser, until Ctrl-C."""
    rayloom.view(rayloom.load(model, device=device, detail=detail), title=model.stem, **options)
