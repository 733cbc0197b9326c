"""The export command."""

from pathlib import Path
from typing import Any

import click

import rayloom
from rayloom.cli.options import (
    PATH,
    detail_option,
    device_option,
    force_option,
    json_option,
    region_option,
    report,
    size_option,
    time_option,
)
from rayloom.progress import progress_bars


def _box(corners: tuple[float, ...]) -> "rayloom.Box":
    pairs = list(zip(corners[:3], corners[3:], strict=True))
    if not all(low < high for low, high in pairs):
        raise click.BadParameter("give the lowest corner, and then the highest.", param_hint="'--crop'")
    return rayloom.Box([(low + high) / 2 for low, high in pairs], [high - low for low, high in pairs])


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE.html|.glb|.ply|.obj|.npz|.png")
@click.option("--points", is_flag=True, help="Write a point cloud instead of a mesh.")
@click.option("--crop", type=float, nargs=6, metavar="X Y Z X Y Z", help="Only the box between these two corners.")
@click.option("--resolution", type=int, metavar="N", help="Cells along the longest side, up to 768.  [default: 320]")
@click.option("--faces", type=int, metavar="N", help="Simplify to N faces.  [default: all; 50000 with --texture]")
@click.option("--texture", is_flag=True, help="Paint a texture instead of the vertices.")
@click.option("--texture-size", type=int, metavar="N", help="Its side, up to 8192.  [default: 2048]")
@click.option("--title", metavar="TEXT", help="Of a web page.  [default: the file's name]")
@region_option
@size_option
@detail_option
@time_option
@device_option
@force_option
@json_option
def export(
    model: Path,
    detail: float | None,
    output: Path,
    crop: tuple[float, ...] | None,
    device: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Export a model as a web page, a coloured mesh, a point cloud or a PlenOctree; a fitted image, as a picture."""
    box = _box(crop) if crop else None
    scene = rayloom.load(model, device=device, detail=detail)
    with progress_bars() as progress:
        result = rayloom.export(scene, output, crop=box, progress=progress, **options)
    files, counts = [str(file) for file in result.files], {"vertices": result.vertices, "faces": result.faces}
    sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    report({"files": files} | counts, as_json, ": ".join(filter(None, [f"Wrote {', '.join(files)}", sizes])))
