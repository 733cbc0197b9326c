"""NSVF's and SRN's folders: `rgb/`, a text file for each pose, and `intrinsics.txt`."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.calibration import Calibration, calibrated
from rayloom.captures.finding import ImageFinder, comparable, list_files, list_images
from rayloom.captures.frames import Frame, Listing
from rayloom.captures.images import Size
from rayloom.errors import RayloomError

_MAX_BYTES = 2**16
_MAX_OFF_CENTRE = 0.125  # of each side; a principal point further off along both belongs to another image size
_TRAINING, _VALIDATION, _TEST = "0_", "1_", "2_"


class _Intrinsics(NamedTuple):
    file: Path
    parameters: dict[str, float]
    size: tuple[float, float] | None = None
    world_to_camera: bool = False


def find_poses(folder: Path) -> Path | None:
    """The folder of poses, if there are intrinsics too."""
    if not any((folder / name).exists() for name in ("intrinsics.txt", "intrinsic")):
        return None
    return next((folder / name for name in ("extrinsic", "pose") if (folder / name).exists()), None)


def read_nsvf(poses: Path) -> Listing:
    folder, files = poses.parent, list_files(poses, (".txt",))
    if not files:
        raise RayloomError(f"{poses}: has no .txt files; put one pose for each image in it")
    checks.check_count(poses, len(files))
    intrinsics = _intrinsics_of(files, folder)
    images = list_images(folder / "rgb") if (folder / "rgb").exists() else []
    partners = _paired(files, images)
    paired = partners or [None] * len(files)

    # The prefixes are a split only if all names have one, and some are for training.
    prefixes = [(image or file).name[:2] for file, image in zip(files, paired, strict=True)]
    present = {prefix for prefix, image in zip(prefixes, paired, strict=True) if image}
    has_split = _TRAINING in prefixes and {*prefixes} <= {_TRAINING, _VALIDATION, _TEST}
    held_out = (_TEST if _TEST in present else _VALIDATION) if has_split else None
    frames = []
    for file, image, lens, prefix in zip(files, paired, intrinsics, prefixes, strict=True):
        pose = _read_pose(file, poses.name == "extrinsic" or lens.world_to_camera)
        listed = f"rgb/{image.name}" if image else None
        frames.append(Frame(listed, partial(_calibrate, lens, pose), bool(lens.size), held_out=prefix == held_out))
    used = [
        frame
        for frame, prefix in zip(frames, prefixes, strict=True)
        if held_out is None or prefix in (_TRAINING, held_out)
    ]

    notes = []
    if unused := len(frames) - len(used):
        notes.append(f"{unused} of {len(frames)} frames are in neither the training nor the held-out split")
    if unposed := len(images) - sum(map(bool, paired)):
        notes.append(f"{unposed} of {len(images)} images have no pose and were skipped")
    refusal = None
    if partners is None:
        refusal = (
            f"{poses}: its {len(files)} poses do not pair with the {len(images)} images; give each its image's name"
        )
    is_srn = intrinsics[0].size and not has_split and not (folder / "bbox.txt").exists()
    finder = ImageFinder(folder, home="rgb")
    return Listing("srn" if is_srn else "nsvf", poses, finder, frames, notes, used=used, refusal=refusal)


def _paired(files: list[Path], others: list[Path]) -> list[Path | None] | None:
    """Each file's partner: by name, or by order if no names agree. None if that would be a guess."""
    by_name = {comparable(other.stem): other for other in others}
    partners = [by_name.get(comparable(file.stem)) for file in files]
    if all(partners) or not others:
        return partners
    if len(files) != len(others):
        return partners if any(partners) else None
    order_agrees = all(partner in (None, other) for partner, other in zip(partners, others, strict=True))
    return [*others] if order_agrees else None


def _intrinsics_of(files: list[Path], folder: Path) -> list[_Intrinsics]:
    if not (folder / "intrinsic").exists():
        return [_read_intrinsics(folder / "intrinsics.txt")] * len(files)
    partners = _paired(files, list_files(folder / "intrinsic", (".txt",))) or [None]
    if not all(partners):
        raise RayloomError(f"{folder / 'intrinsic'}: lacks a file for some pose; give each pose one of the same name")
    return [_read_intrinsics(file) for file in partners if file]


def _read_rows(file: Path) -> list[list[float]]:
    with checks.reading(file, _MAX_BYTES):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    rows = [(number, line.partition("#")[0].split()) for number, line in enumerate(lines, 1)]
    return [checks.numbers(words, f"line {number}", str(file)).tolist() for number, words in rows if words]


def _matrix(rows: list[list[float]], shapes: tuple[tuple[int, int], ...]) -> NDArray[np.float64] | None:
    """The matrix that is written as rows or on one line, perhaps with an image size on the first or the last."""
    rows = [row for index, row in enumerate(rows) if len(row) != 2 or 0 < index < len(rows) - 1]
    for height, width in shapes:
        if [len(row) for row in rows] in ([width] * height, [width * height]):
            return np.reshape(rows, (height, width))
    return None


def _read_pose(file: Path, world_to_camera: bool) -> NDArray[np.float64]:
    matrix = _matrix(_read_rows(file), ((4, 4), (3, 4)))
    if matrix is None:
        raise RayloomError(f"{file}: is not a 4x4 or 3x4 matrix; write its rows with spaces between the numbers")
    return (checks.inverted_pose if world_to_camera else checks.rigid_pose)(matrix, str(file))


def _read_intrinsics(file: Path) -> _Intrinsics:
    rows = _read_rows(file)
    matrix = _matrix(rows, ((3, 3), (4, 4), (3, 4)))
    if matrix is not None and matrix[2, 2] == 1 and not np.tril(matrix, -1).any():
        (fx, skew, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        return _Intrinsics(file, {"fx": fx, "fy": fy, "cx": cx, "cy": cy, "skew": skew})
    match rows:  # f, cx, cy; a grid's centre; a near plane or not; a scale; the size; whether poses are inverted
        case [[f, cx, cy, _]]:
            return _Intrinsics(file, {"fx": f, "fy": f, "cx": cx, "cy": cy})
        case [[f, cx, cy, _], [_, _, _], [_], [h, w], *flag] | [[f, cx, cy, _], [_, _, _], [_], [_], [h, w], *flag]:
            if flag in ([], [[0]], [[1]]):
                return _Intrinsics(file, {"fx": f, "fy": f, "cx": cx, "cy": cy}, (w, h), flag == [[1]])
    raise RayloomError(f"{file}: is neither a 3x3 or 4x4 camera matrix nor in SRN's form; write it as one")


def _calibrate(intrinsics: _Intrinsics, pose: NDArray[np.float64], image_size: Size | None) -> Calibration:
    file, parameters, stated, _ = intrinsics
    size = stated or image_size
    remedy = "write it in SRN's form, whose fourth line is the height and the width"
    if size is None:
        raise RayloomError(f"{file}: states no size, and there are no images; {remedy}")
    if not stated:
        x, y = parameters["cx"] / size[0] - 0.5, parameters["cy"] / size[1] - 0.5
        if max(abs(x), abs(y)) >= 0.5 or (x * y > 0 and min(abs(x), abs(y)) > _MAX_OFF_CENTRE):
            raise RayloomError(
                f"{file}: its principal point belongs to another size than {size[0]}x{size[1]}; {remedy}"
            )
    return calibrated(pose, size, "PINHOLE", parameters, str(file))
