"""Prints the tables of docs/benchmarks.md.

Usage: python benchmarks/run.py [TABLE ...] [--capture FOLDER]... [--seconds S]... [--device NAME]
"""

import argparse
import pkgutil
import tempfile
from pathlib import Path

from bench import Bench

from rayloom.compute import devices

TABLES = {  # each is imported only when it is asked for, since some need the extra `dev`
    "quality": "engine_tables:quality",
    "seeds": "engine_tables:seeds",
    "startup": "engine_tables:startup",
    "commands": "command_table:commands",
    "team": "team_tables:team",
    "kills": "team_tables:kills",
    "contention": "engine_tables:contention",
    "faults": "capture_tables:faults",
    "poses": "capture_tables:poses",
    "scale": "capture_tables:scale",
    "methods": "method_tables:methods",
    "frames": "frame_tables:frames",
    "heads": "frame_tables:heads",
    "light-field": "frame_tables:light_field",
    "networks": "method_tables:networks",
    "ablations": "method_tables:ablations",
    "foreground": "method_tables:foreground",
    "motion": "method_tables:motion",
    "priors": "family_tables:priors",
    "primitives": "family_tables:primitives",
    "baking": "baking_tables:baking",
    "pages": "baking_tables:pages",
    "meshes": "mesh_table:meshes",
    "viewer": "viewer_table:viewer",
    "signals": "signal_tables:signals",
    "hash-sizes": "signal_tables:hash_sizes",
    "gigapixel": "signal_tables:gigapixel",
    "radiance-cache": "signal_tables:radiance_cache",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints Rayloom's benchmark tables.")
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--capture", type=Path, action="append", help="generated scenes by default")
    parser.add_argument("--signal", type=Path, action="append", help="to fit; a generated image and mesh by default")
    parser.add_argument("--seconds", type=float, action="append", help="budgets, in place of a table's own")
    parser.add_argument("--downscale", type=float, default=1, help="for faults, gigapixel and the methods' tables")
    parser.add_argument("--method", action="append", help="for the methods, priors or signals table")
    parser.add_argument("--family", action="append", help="for the priors table: chairs or rooms; both by default")
    parser.add_argument("--plots", type=Path, default=Path("plots"), help="the folder that gets them")
    parser.add_argument("--form", action="append", help="for the baking table; all by default")
    parser.add_argument("--device")
    options = parser.parse_args()
    if unknown := set(options.tables) - TABLES.keys():
        parser.error(f"there is no table {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        print(devices.describe(bench.device))
        for table in (pkgutil.resolve_name(TABLES[name]) for name in options.tables or TABLES):
            print(f"\n## {table.__doc__}\n")
            for index, row in enumerate(table(bench)):
                if index == 0:
                    print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
                print("| " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
