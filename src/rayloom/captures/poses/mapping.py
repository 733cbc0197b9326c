"""COLMAP's mappers and its bundle adjustment."""

from pathlib import Path

import numpy as np
import pycolmap

from rayloom.captures.colmap import camera_from_colmap
from rayloom.captures.poses.checks import Model, Placed

_MIN_POINTS = 15  # for a shot's pose to be believed
_MAX_TRACKS = 1000  # for each shot, to start from; triangulating again brings the others back
_SHOTS_FOR_PRINCIPAL_POINT = 20


def calibrate(database: Path) -> None:
    """Estimates the focal lengths that no file stated, and with them each pair's geometry again."""
    pycolmap.calibrate_view_graph(database, pycolmap.ViewGraphCalibrationOptions(random_seed=0))


def map_globally(database: Path, threads: int) -> list[pycolmap.Reconstruction]:
    """Places all shots at once, which is quick. The pieces come largest first."""
    options = pycolmap.GlobalPipelineOptions(num_threads=threads, random_seed=0)
    options.mapper.track_required_tracks_per_view = _MAX_TRACKS
    return _pieces(pycolmap.global_mapping(database, database.parent, database.with_name("models"), options))


def map_incrementally(database: Path, threads: int) -> list[pycolmap.Reconstruction]:
    """Places one shot after another, which is slow but copes with weaker matches."""
    options = pycolmap.IncrementalPipelineOptions(num_threads=threads, random_seed=0, extract_colors=False)
    options.mergedict({"min_model_size": 3, "max_num_models": 5, "init_num_trials": 30})
    return _pieces(pycolmap.incremental_mapping(database, database.parent, database.with_name("models"), options))


def _pieces(found: dict[int, pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    for piece in found.values():
        drop(piece, {index - 1 for index in piece.reg_image_ids() if _is_doubtful(piece.image(index))})
    return sorted((piece for piece in found.values() if piece.num_reg_images()), key=lambda x: -x.num_reg_images())


def _is_doubtful(image: pycolmap.Image) -> bool:
    absurd_lens = image.camera.has_bogus_params(
        min_focal_length_ratio=0.1, max_focal_length_ratio=50, max_extra_param=20
    )
    return bool(image.num_points3D < _MIN_POINTS or absurd_lens)


def drop(piece: pycolmap.Reconstruction, shots: set[int]) -> None:
    for index in shots:
        piece.deregister_frame(piece.image(index + 1).frame_id)


def polish(piece: pycolmap.Reconstruction, threads: int) -> None:
    """Frees the principal points too, if every lens took enough shots: an error in one tilts all of its cameras."""
    lenses = [piece.image(index).camera_id for index in piece.reg_image_ids()]
    if np.unique(lenses, return_counts=True)[1].min() >= _SHOTS_FOR_PRINCIPAL_POINT:
        options = pycolmap.BundleAdjustmentOptions(refine_principal_point=True, print_summary=False)
        options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
        options.ceres.solver_options.num_threads, options.ceres.solver_options.function_tolerance = threads, 1e-5
        pycolmap.bundle_adjustment(piece, options)
    piece.update_point_3d_errors()


def placed(piece: pycolmap.Reconstruction) -> Model:
    """The registered shots, with cameras at the size that their features were found at."""
    model = {}
    positions = {number: point.xyz for number, point in piece.points3D.items()}
    for index in piece.reg_image_ids():
        image = piece.image(index)
        camera = camera_from_colmap(image.camera, image.cam_from_world())
        pixels = np.array([feature.xy for feature in image.points2D])
        rays = np.column_stack([image.camera.cam_from_img(pixels), np.ones(len(pixels))]) @ camera.pose[:3, :3].T
        points = np.full_like(rays, np.nan)
        for feature in image.get_observation_point2D_idxs():
            points[feature] = positions[image.point2D(feature).point3D_id]
        model[index - 1] = Placed(camera, rays / np.linalg.norm(rays, axis=1, keepdims=True), points)
    return model


def depth_angle(piece: pycolmap.Reconstruction) -> float:
    """The median angle in degrees between the two rays to a point that differ most."""
    centres = {index: piece.image(index).projection_center() for index in piece.reg_image_ids()}
    angles = []
    for point in list(piece.points3D.values())[:: piece.num_points3D() // 1000 + 1]:
        rays = point.xyz - np.array([centres[seen.image_id] for seen in point.track.elements])
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        angles.append(np.arccos((rays @ rays.T).min().clip(-1, 1)))
    return float(np.degrees(np.median(angles))) if angles else 0.0
