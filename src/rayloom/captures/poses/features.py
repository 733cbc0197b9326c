"""SIFT features of every shot, in a COLMAP database. A shot's index plus one is its image's id there."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pycolmap
from PIL import Image

from rayloom.captures.images import read_image
from rayloom.captures.poses.shots import Shot
from rayloom.captures.resizing import Size
from rayloom.progress import Progress, Status

WORKING_SIDE = 1600

_MAX_FEATURES = 4096
_MIN_CONTRAST = 0.002  # a third of COLMAP's, so that plain floors and walls give some features
_USUAL_FOCAL = 0.9  # of the longer side: between a phone's lens and a standard one
_SHOTS_FOR_FULL_LENS = 8  # fewer cannot pin down more than one focal length and one coefficient


def working_size(shot: Shot) -> Size:
    """Small pictures are enlarged, as SIFT would otherwise do itself, so tolerances in pixels suit every size."""
    scale = min(2, WORKING_SIDE / max(shot.size))
    return max(1, round(shot.size[0] * scale)), max(1, round(shot.size[1] * scale))


def extract(shots: Sequence[Shot], database: Path, threads: int, progress: Progress) -> None:
    """Fills a new database. Grey copies pass through its folder, a few at a time."""
    _declare(shots, database)
    options = pycolmap.FeatureExtractionOptions(num_threads=threads, use_gpu=False)
    options.sift.mergedict({"first_octave": 0, "max_num_features": _MAX_FEATURES, "peak_threshold": _MIN_CONTRAST})
    with ThreadPoolExecutor(min(threads, 8)) as readers:  # each may hold a whole photograph
        for first in range(0, len(shots), batch := 6 * threads):
            progress(Status("features", first / len(shots), f"{first} of {len(shots)} images"))
            some = shots[first : first + batch]
            copies = [database.parent / _name(first + index) for index in range(len(some))]
            list(readers.map(_write_grey, some, copies))
            names = [copy.name for copy in copies]
            pycolmap.extract_features(database, database.parent, names, extraction_options=options, device="cpu")
            for copy in copies:
                copy.unlink()
    progress(Status("features", 1, f"{len(shots)} images"))


def _name(index: int) -> str:
    return f"{index}.pgm"


def pair_line(first: int, second: int) -> str:
    """As COLMAP's lists of pairs have it."""
    return f"{_name(first)} {_name(second)}\n"


def _declare(shots: Sequence[Shot], database: Path) -> None:
    groups = defaultdict(list)
    for index, shot in enumerate(shots):
        groups[shot.lens, shot.size, shot.orientation, shot.focal].append(index)
    with pycolmap.Database.open(database) as tables:
        for members in groups.values():
            camera_id = tables.write_camera(_first_guess(shots[members[0]], len(members)))
            sensor, rig = pycolmap.sensor_t(type=pycolmap.SensorType.CAMERA, id=camera_id), pycolmap.Rig()
            rig.add_ref_sensor(sensor)
            rig_id = tables.write_rig(rig)
            for index in members:
                image = pycolmap.Image(name=_name(index), camera_id=camera_id, image_id=index + 1)
                tables.write_image(image, use_image_id=True)
                frame = pycolmap.Frame(rig_id=rig_id)
                frame.add_data_id(image.data_id)
                tables.write_frame(frame)


def _first_guess(shot: Shot, sharing: int) -> pycolmap.Camera:
    width, height = working_size(shot)
    focal = shot.focal * width / shot.size[0] if shot.focal else _USUAL_FOCAL * max(width, height)
    model = "OPENCV" if sharing >= _SHOTS_FOR_FULL_LENS else "SIMPLE_RADIAL"
    camera = pycolmap.Camera.create_from_model_name(0, model, focal, width, height)
    camera.has_prior_focal_length = shot.focal is not None
    return camera


def _write_grey(shot: Shot, copy: Path) -> None:
    size = working_size(shot)
    rgba = Image.fromarray(read_image(shot.file, min(size, shot.size), shot.orientation))
    grey = Image.new("L", rgba.size, 255)
    grey.paste(rgba.convert("L"), mask=rgba.getchannel("A"))
    grey.resize(size, Image.Resampling.BICUBIC).save(copy)
