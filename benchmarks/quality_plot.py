"""Draws docs/quality.png from the first two tables of docs/benchmarks.md, so that their figures stand only there."""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PANELS = ("H100", "lego"), ("H100", "garden"), ("Two cores", "lego")


def curves() -> dict[tuple[str, str], dict[str, list[tuple[float, float]]]]:
    """For each machine and capture, each program's seconds and PSNRs."""
    section = (DOCS / "benchmarks.md").read_text().split("\n## ")[1]
    found: dict = defaultdict(lambda: defaultdict(list))
    for machine, capture, seconds, psnr in re.findall(
        r"^\| ([^|]+) \| (\w+) \| ([\d.]+) s \| ([\d.]+) ", section, re.M
    ):
        found[machine, capture]["Rayloom"].append((float(seconds), float(psnr)))
    for program, machine, capture, scores in re.findall(
        r"^\| (.+?) \| ([^|]+) \| (\w+) \| ([^|]+ in [^|]+)", section, re.M
    ):
        name = "nerfstudio" if program.startswith("nerfstudio") else "instant-ngp"
        found[machine, capture][name] += [
            (float(s), float(p)) for p, s in re.findall(r"([\d.]+) in ([\d.]+) s", scores)
        ]
    return found


if __name__ == "__main__":
    figure, found = Figure(figsize=(9, 3), layout="constrained"), curves()
    for axes, (machine, capture) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        for program, points in found[machine, capture].items():
            axes.plot(*zip(*points, strict=True), "o-", label=program)
        axes.set(title=f"{capture}, {machine}", xlabel="Training (s)", ylabel="PSNR (dB)", xscale="log")
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
        axes.margins(y=0.3)
        axes.legend(loc="lower right")
    figure.savefig(DOCS / "quality.png", dpi=100)
