"""Matches between the shots' features, and what each matched pair says of its two cameras."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray

from rayloom.captures.poses.checks import Overlap, coverage
from rayloom.captures.poses.features import pair_line
from rayloom.captures.poses.pairs import Pair
from rayloom.progress import Progress, Status

_PAIRS_IN_A_BATCH = 100  # for each thread; a batch indexes its images' descriptors anew
_MAX_TRIALS = 2000  # of RANSAC. Pairs that do not overlap use them all


def match(database: Path, pairs: Iterable[Pair], threads: int, progress: Progress) -> None:
    """Adds the pairs' matches and geometries to the database."""
    lines, listing = [pair_line(*pair) for pair in sorted(pairs)], database.with_name("pairs.txt")
    matching = pycolmap.FeatureMatchingOptions(num_threads=threads, use_gpu=False)
    verifying = pycolmap.TwoViewGeometryOptions()
    verifying.ransac.mergedict({"random_seed": 0, "max_num_trials": _MAX_TRIALS})
    for first in range(0, len(lines), batch := _PAIRS_IN_A_BATCH * threads):
        progress(Status("matching", first / len(lines), f"{first} of {len(lines)} pairs"))
        listing.write_text("".join(lines[first : first + batch]))
        pairing = pycolmap.ImportedPairingOptions(match_list_path=listing)
        pycolmap.match_image_pairs(database, matching, pairing, verifying, device="cpu")
    progress(Status("matching", 1, f"{len(lines)} pairs"))


def read_geometries(database: Path) -> dict[Pair, pycolmap.TwoViewGeometry]:
    """Of the pairs that overlap. Matches that only a watermark or a caption explains do not count."""
    kinds = pycolmap.TwoViewGeometryConfiguration
    with pycolmap.Database.open(database) as tables:
        ids, geometries = tables.read_two_view_geometries()
    pairs = ((first - 1, second - 1) for first, second in map(pycolmap.pair_id_to_image_pair, ids))
    return {
        pair: geometry
        for pair, geometry in zip(pairs, geometries, strict=True)
        if len(geometry.inlier_matches) and geometry.config not in (kinds.UNDEFINED, kinds.DEGENERATE, kinds.WATERMARK)
    }


def write_geometries(database: Path, geometries: dict[Pair, pycolmap.TwoViewGeometry]) -> None:
    """Leaves the mappers these pairs and no others."""
    with pycolmap.Database.open(database) as tables, pycolmap.DatabaseTransaction(tables):
        tables.clear_two_view_geometries()
        for (first, second), geometry in geometries.items():
            tables.write_two_view_geometry(first + 1, second + 1, geometry)


def read_features(database: Path) -> tuple[list[pycolmap.Camera], list[NDArray[np.float64]]]:
    """For each shot, its camera and its features' (features, 2) pixels."""
    with pycolmap.Database.open(database) as tables:
        images = sorted(tables.read_all_images(), key=lambda image: image.image_id)
        cameras = [tables.read_camera(image.camera_id) for image in images]
        return cameras, [tables.read_keypoints(image.image_id)[:, :2].astype(np.float64) for image in images]


def overlaps(database: Path, geometries: dict[Pair, pycolmap.TwoViewGeometry]) -> dict[Pair, Overlap]:
    """With rotations by the database's present focal lengths."""
    cameras, pixels = read_features(database)
    kinds, found = pycolmap.TwoViewGeometryConfiguration, {}
    for (a, b), geometry in geometries.items():
        kind = kinds.UNCALIBRATED if geometry.config == kinds.CALIBRATED else geometry.config  # E is by a first guess
        posed = pycolmap.TwoViewGeometry()
        posed.config, posed.F, posed.H, posed.inlier_matches = kind, geometry.F, geometry.H, geometry.inlier_matches
        if pycolmap.estimate_two_view_geometry_pose(cameras[a], pixels[a], cameras[b], pixels[b], posed):
            ends = zip((a, b), geometry.inlier_matches.T, strict=True)
            strength = min(coverage(pixels[i][own] / (cameras[i].width, cameras[i].height)) for i, own in ends)
            found[a, b] = Overlap(geometry.inlier_matches, posed.cam2_from_cam1.rotation.matrix(), strength)
    return found
