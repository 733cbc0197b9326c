"""Plots of a training run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rayloom.errors import RayloomError
from rayloom.files import check_free, replacing
from rayloom.progress import Progress, Status

SUFFIXES = (".png", ".svg", ".pdf")

_SPACING = 1.005  # between the steps that are plotted


def check_plot(path: Path, *, force: bool) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise RayloomError(f"{path}: cannot hold a plot; name a file that ends in one of {', '.join(SUFFIXES)}")
    check_free(path, force=force)


@contextmanager
def plotting(path: Path | None, progress: Progress) -> Iterator[Progress]:
    """Yields a `progress` that also keeps training's figures. They are plotted at the end, even after Ctrl-C."""
    rows: list[Mapping[str, float]] = []

    def note(status: Status) -> None:
        figures = status.figures if path and status.task == "training" else None  # a teacher's are left out
        if figures and figures["steps"] >= (rows[-1]["steps"] * _SPACING if rows else 0):
            rows.append(figures)
        progress(status)

    try:
        yield note
    finally:
        if path and rows:
            _plot(rows, path)


def _plot(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    """Each row has `steps`, `PSNR`, and counts for each ray if its stage traces any."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    counts, quality = figure.subplots(1, 2)
    for name in [name for name in rows[-1] if name != "steps"]:
        axes = quality if name == "PSNR" else counts
        axes.plot([row["steps"] for row in rows], [row.get(name, math.nan) for row in rows], label=name, linewidth=1)
    counts.set(xlabel="Steps", ylabel="For each ray", xscale="log", ylim=(0, None))
    quality.set(xlabel="Steps", ylabel="PSNR on the training pixels (dB)", xscale="log")
    if counts.lines:
        counts.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=120)
