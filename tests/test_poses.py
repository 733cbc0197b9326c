import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from test_heif_and_exr import write_heif
from test_video import write

from rayloom.api import poses
from rayloom.api.poses import kept_capture, posed_capture, recover_poses
from rayloom.captures.load import load_capture
from rayloom.captures.poses import checks, mapping, pairs, shots, solver, worker
from rayloom.captures.poses.checks import Neighbourhood, Overlap, Placed
from rayloom.captures.poses.worker import Job, Solution
from rayloom.captures.transforms_writer import write_transforms
from rayloom.errors import RayloomError
from rayloom.geometry import gaze
from rayloom.geometry.cameras import Camera
from rayloom.progress import silent
from rayloom.synthetic.scenes import photograph

FOCAL = 300
SENSOR = {"FocalPlaneXResolution": 2000.0, "FocalPlaneResolutionUnit": 3, "ExifImageWidth": 4800}  # 24 mm wide
STORED = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def on_orbit(azimuth, height=1.9, *, size=(320, 240), focal=FOCAL):
    eye = 3.4 * np.cos(np.radians(azimuth)), 3.4 * np.sin(np.radians(azimuth)), height
    return Camera.looking_at(eye, (0, 0, 0.6), width=size[0], height=size[1], focal=focal)


def picture(camera):
    return Image.fromarray(photograph("landscape", camera)[0][..., :3])


def noise(seed, size=(320, 240)):
    grains = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(grains).resize(size, Image.Resampling.BICUBIC)


def save(image, path, orientation=1, **tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    path.parent.mkdir(exist_ok=True)
    (image.transpose(STORED[orientation]) if orientation > 1 else image).save(path, exif=exif, quality=95)
    return path


def degrees(rotations):
    return np.degrees(np.arccos(((np.trace(rotations, axis1=-2, axis2=-1) - 1) / 2).clip(-1, 1)))


def turns(cameras):
    axes = np.stack([camera.pose[:3, :3] for camera in cameras])
    return degrees(axes[1:] @ axes[:-1].swapaxes(1, 2))


def similarity(found, true):
    """The scale, rotation and shift that take the found positions nearest to the true ones."""
    a, b = (np.stack([camera.position for camera in cameras]) for cameras in (found, true))
    left, values, right = np.linalg.svd((b - b.mean(0)).T @ (a - a.mean(0)))
    signs = np.array([1, 1, np.linalg.det(left @ right)])
    scale, rotation = values @ signs / np.square(a - a.mean(0)).sum(), left * signs @ right
    return scale, rotation, b.mean(0) - scale * rotation @ a.mean(0)


def assert_same_poses(found, true, tolerance=1.0):
    scale, rotation, shift = similarity(found, true)
    for one, other in zip(found, true, strict=True):
        assert np.linalg.norm(scale * rotation @ one.position + shift - other.position) < 0.05 * tolerance
        assert degrees(rotation @ one.pose[:3, :3] @ other.pose[:3, :3].T) < tolerance
        assert (one.width, one.height) == (other.width, other.height)
        assert one.fx == pytest.approx(other.fx, rel=0.03 * tolerance)


def contents(path):
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def walk():
    cameras = [on_orbit(7 * step, 1.9 + 0.3 * np.sin(step)) for step in range(12)]
    return cameras, [picture(camera) for camera in cameras]


@pytest.fixture
def photos(walk, tmp_path):
    for index, image in enumerate(walk[1]):
        save(image, tmp_path / "photos" / f"{index:02d}.jpg")
    return tmp_path / "photos"


@pytest.fixture
def solved(monkeypatch, tmp_path):
    """Stands in for COLMAP, for tests of what surrounds it: all shots but the second lie on an orbit."""
    jobs = []

    def solve(job, progress):
        jobs.append(job)
        cameras = {index: on_orbit(30 * index, size=shot.size) for index, shot in enumerate(job.shots) if index != 1}
        return Solution(cameras, np.eye(3), 0.5, 1, [], [])

    monkeypatch.setattr(poses, "solve_apart", solve)
    monkeypatch.setenv("RAYLOOM_CACHE", str(tmp_path / "cache"))
    return jobs


def test_untidy_photographs_from_two_cameras(walk, tmp_path, capfd):
    source, true = tmp_path / "mes photos", {}
    for index, (camera, image) in enumerate(zip(*walk, strict=True)):
        name = f"vue é {5 * index % 12:02d}.{'JPG' if index % 4 else 'png'}"  # out of order
        true[name] = camera
        if index % 4:
            save(image, source / name, 6, FocalLengthIn35mmFilm=32)
        else:
            save(image, source / name, 3 if index else 1, FocalLengthIn35mmFilm=32)
    for index in range(4):
        true[name := f"zoom {index}.webp"] = on_orbit(10 + 18 * index, 2.3, size=(270, 360), focal=420)
        save(picture(true[name]), source / name, FocalLengthIn35mmFilm=40)
    save(noise(0), source / "receipt.jpg")
    (source / "._vue.jpg").write_bytes(b"\0\5\26\7")
    before = contents(source)

    report = recover_poses(source, output := tmp_path / "résultat")

    assert capfd.readouterr() == ("", "")
    assert contents(source) == before
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["mes photos", "résultat"]
    assert json.loads(json.dumps(asdict(report)))["dropped"] == ["receipt.jpg"]
    assert (report.images, report.attempts) == (16, 1) and 0 < report.reprojection_error < 0.5
    assert report.notes == ("1 of 17 images did not fit the others and were dropped: receipt.jpg",)
    shutil.rmtree(source)
    capture = load_capture(output)
    assert [view.name for view in capture.views] == [f"images/{name}" for name in sorted(true)]
    expected = [true[name] for name in sorted(true)]
    assert_same_poses(capture.cameras, expected, tolerance=1.5)
    for view, camera in zip(capture.views[:6], expected, strict=False):
        assert np.abs(view.read()[..., :3].astype(int) - picture(camera)).mean() < 4
    assert capture.views[1].image.read_bytes() == before["vue é 01.JPG"]

    scale, rotation, shift = similarity(capture.cameras, expected)
    assert rotation[2, 2] > np.cos(np.radians(3))  # level
    np.testing.assert_allclose(gaze.focus(capture.cameras), 0, atol=1e-9)
    heights = (scale * capture.points() @ rotation.T + shift)[:, 2]
    assert len(heights) > 300 and np.percentile(heights, 10) == pytest.approx(0, abs=0.05)  # the ground


@pytest.mark.slow
def test_a_video_with_a_cut(tmp_path):
    cameras = [
        on_orbit(azimuth, 1.9 + 0.3 * np.sin(azimuth / 9)) for azimuth in (*range(0, 55, 6), *range(114, 55, -6))
    ]
    source = write(tmp_path / "walk.mp4", [np.asarray(picture(camera)) for camera in cameras], options={"qp": "8"})
    tasks = []
    capture = posed_capture(source, progress=tasks.append)
    assert len(capture.views) >= 18
    assert_same_poses(capture.cameras, [cameras[int(view.image.stem)] for view in capture.views])
    assert capture.notes[0] == f"poses were recovered, and are kept in {tmp_path / 'walk.mp4.poses'}"
    assert capture.notes[1].endswith("its colours are BT.601, limited range, converted to sRGB")
    assert not any("dropped" in note for note in capture.notes)
    finished = [status.task for status in tasks if status.done == 1]
    assert finished == ["watching", "frames", "features", "matching", "mapping"]


@pytest.mark.parametrize(
    "image", [noise, lambda seed: Image.new("RGB", (64, 48), (seed, 0, 0))], ids=["noise", "blank"]
)
def test_photographs_that_do_not_match(tmp_path, image):
    for seed in range(5):
        save(image(seed), tmp_path / "photos" / f"{seed}.png")
    with pytest.raises(RayloomError, match="photos: none of its 5 images fit together; take sharp pictures"):
        recover_poses(tmp_path / "photos", tmp_path / "out")
    assert [entry.name for entry in tmp_path.iterdir()] == ["photos"]


@pytest.mark.parametrize(("focal", "k1", "stride"), [(200, -0.15, 0.5), (960, 0, 0.12)], ids=["wide", "long"])
def test_a_camera_that_turns_on_the_spot(tmp_path, focal, k1, stride):
    for step in range(8):
        camera = Camera.looking_at((3.4, 0, 1.9), (0, stride * (step - 4), 0.6), width=320, height=240, focal=focal)
        save(picture(replace(camera, distortion=(k1, k1 * k1, 0, 0, 0))), tmp_path / "photos" / f"{step}.png")
    with pytest.raises(RayloomError, match=r"only turns on the spot.*; walk around the subject"):
        recover_poses(tmp_path / "photos", tmp_path / "out")


def job_for(photos, count):
    return Job(photos, shots.from_photographs(photos, shots.source_files(photos)[:count]), photos.parent, 2)


@pytest.mark.slow
def test_the_incremental_mapper_steps_in(photos, walk, monkeypatch):
    monkeypatch.setattr(mapping, "map_globally", lambda database, threads: [])
    solution = solver.solve(job_for(photos, 8), silent)
    assert solution.attempts == 2
    assert_same_poses(list(solution.cameras.values()), walk[0][:8], tolerance=2)


def test_a_tear_that_stays_is_an_error(photos, monkeypatch):
    monkeypatch.setattr(Neighbourhood, "tears", lambda self, model: [(2, 3)])
    with pytest.raises(RayloomError, match=r"photos: the poses jump between 02\.jpg and 03\.jpg even with stricter"):
        solver.solve(job_for(photos, 5), silent)


def test_an_interruption_ends_the_worker_and_leaves_nothing(photos, monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])

    def interrupt(status):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recover_poses(photos, photos.parent / "out", progress=interrupt)
    assert children[-1].wait(5) != 0
    assert [entry.name for entry in photos.parent.iterdir()] == ["photos"]


def test_a_crash_is_one_line(photos, monkeypatch):
    monkeypatch.setattr(worker, "_COMMAND", (sys.executable, "-c", "raise SystemExit('first\\nCheck failed')"))
    with pytest.raises(RayloomError, match=r"photos: COLMAP stopped with status 1 \(Check failed\); check that memory"):
        recover_poses(photos, photos.parent / "out")


def test_a_truncated_photograph_is_named(photos):
    (photos / "03.jpg").write_bytes((photos / "03.jpg").read_bytes()[:5000])
    with pytest.raises(RayloomError, match=r"03\.jpg: is truncated"):
        recover_poses(photos, photos.parent / "out")


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "does not exist"), (".", "has 0 photographs"), ("photos/00.jpg", "is not a video")],
)
def test_sources_without_enough_pictures(photos, name, message):
    with pytest.raises(RayloomError, match=message):
        recover_poses(photos.parent / name, photos.parent / "out")
    assert [entry.name for entry in photos.parent.iterdir()] == ["photos"]


@pytest.mark.parametrize(
    ("tags", "focal"),
    [
        ({"FocalLengthIn35mmFilm": 26}, 240.4),
        ({"FocalLength": 18.0, **SENSOR}, 240),
        ({"FocalLength": 4.2}, None),
        ({"FocalLengthIn35mmFilm": 0}, None),
        ({"FocalLengthIn35mmFilm": 1}, None),
    ],
)
def test_focal_lengths_from_exif(tmp_path, tags, focal):
    shot, *_ = shots.from_photographs(tmp_path, [save(noise(0), tmp_path / "a.jpg", 8, **tags)] * 3)
    assert (shot.size, shot.orientation, shot.focal) == ((320, 240), 8, pytest.approx(focal, abs=0.1))


def test_tags_that_a_camera_file_cannot_show_are_applied_to_the_copies(tmp_path, solved):
    cases = {"a.jpg": 3, "b.jpg": 1, "c.png": 3, "c.tif": 3, "d.webp": 3, "square.png": 6}
    images = {name: noise(seed, (48 if "square" in name else 64, 48)) for seed, name in enumerate(cases)}
    for name, orientation in cases.items():
        save(images[name], tmp_path / "photos" / name, orientation)
    recover_poses(tmp_path / "photos", tmp_path / "out")
    capture = load_capture(tmp_path / "out")
    assert [view.image.name for view in capture.views] == ["a.jpg", "c.png", "c.tif.png", "d.png", "square.png"]
    del images["b.jpg"]
    for view, image in zip(capture.views, images.values(), strict=True):
        assert np.abs(view.read()[..., :3].astype(int) - image).mean() < 6


def test_a_heic_keeps_its_bytes_and_is_turned_once(tmp_path, solved):
    (source := tmp_path / "photos").mkdir()
    stored = np.asarray(noise(0, (128, 64)))
    for name in "abc":
        write_heif(source / f"{name}.HEIC", stored / 255, quarter_turns=3, tag=6)
    recover_poses(source, tmp_path / "out")
    view = load_capture(tmp_path / "out").views[0]
    assert (view.name, view.image.read_bytes()) == ("images/a.HEIC", (source / "a.HEIC").read_bytes())
    assert np.abs(view.read()[..., :3].astype(int) - np.rot90(stored, 3)).max() <= 3


def test_force_replaces_only_an_earlier_result(photos, solved):
    output = photos.parent / "out"
    recover_poses(photos, output)
    with pytest.raises(RayloomError, match="already exists"):
        recover_poses(photos, output)
    (output / "scene.rayloom").write_text("mine")
    (photos / "11.jpg").unlink()
    recover_poses(photos, output, force=True)
    assert (output / "scene.rayloom").read_text() == "mine"
    assert len(load_capture(output).views) == len(list((output / "images").iterdir())) == 10

    before = contents(output)
    with pytest.raises(RayloomError, match="is both a source and in the way"):
        recover_poses(output / "images", output, force=True)
    assert contents(output) == before and len(solved) == 2


@pytest.mark.parametrize(
    "name", ["transforms.json", "sparse_pc.ply", "images/mine.jpg", "images", "rayloom-poses.json"]
)
def test_force_keeps_what_others_wrote(photos, solved, name):
    mine = photos.parent / "out" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(RayloomError, match="was not written by `rayloom poses`"):
        recover_poses(photos, photos.parent / "out", force=True)
    assert contents(photos.parent / "out") == {name: b"mine"} and not solved


def test_a_full_disk_leaves_the_earlier_result(photos, solved, monkeypatch):
    recover_poses(photos, output := photos.parent / "out")
    before = contents(output)

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fail)
    with pytest.raises(RayloomError, match=r"out: cannot be written \(No space left"):
        recover_poses(photos, output, force=True)
    assert contents(output) == before


def test_poses_are_kept_while_the_source_is_unchanged(photos, solved):
    place, dropped = photos.parent / "photos.poses", "1 of 12 images did not fit the others and were dropped: 01.jpg"
    assert kept_capture(photos) is None
    assert posed_capture(photos).notes == (f"poses were recovered, and are kept in {place}", dropped)
    assert posed_capture(photos).notes == (f"poses were recovered earlier, and read from {place}", dropped)
    assert len(kept_capture(photos).views) == 11 and len(solved) == 1
    changes = [
        lambda: save(noise(0), photos / "05.jpg"),
        (photos / "06.jpg").unlink,
        (photos.parent / "photos.poses-3" / "images" / "00.jpg").unlink,
    ]
    for count, change in enumerate(changes, 2):
        change()
        assert kept_capture(photos) is None
        assert posed_capture(photos).views[0].name == "images/00.jpg" and len(solved) == count
    assert len(load_capture(place).views) == 11  # models were trained in that world
    for file in photos.iterdir():
        os.utime(file, (1, 1))
    assert kept_capture(photos).source.name == "photos.poses-4"


def test_a_folder_of_the_users_with_that_name_is_left_alone(photos, solved):
    write_transforms(photos.parent / "photos.poses" / "transforms.json", [on_orbit(0)], ["mine.jpg"])
    assert posed_capture(photos).source.name == "photos.poses-2"
    assert "mine.jpg" in (photos.parent / "photos.poses" / "transforms.json").read_text()


def test_poses_are_kept_in_the_cache_if_not_beside_the_source(photos, solved, monkeypatch):
    (photos.parent / "cache").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != photos.parent)
    capture = posed_capture(photos)
    assert capture.source.parent == photos.parent / "cache" / "poses"
    assert kept_capture(photos).source == capture.source


def test_importing_needs_neither_colmap_nor_ffmpeg():
    code = "import sys, rayloom.api.poses; print({'pycolmap', 'av'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_fixed_number_of_partners_finds_the_neighbours_in_a_shuffled_set():
    random = np.random.default_rng(0)
    wall, order = random.integers(0, 256, (300 * 20 + 100, 128), np.uint8), random.permutation(300)
    likeness = pairs.likeness(lambda index: wall[20 * order[index] :][:100], 300)
    chosen = {tuple(sorted(order[list(pair)])) for pair in pairs.most_alike(likeness, 4, set())}
    assert len(chosen) <= 4 * 300 and chosen >= pairs.in_sequence(300, 1)


POINTS = np.random.default_rng(0).uniform(-0.5, 0.5, (400, 3))
HALF_TURN, STEP_ASIDE = np.diag([-1.0, -1, 1, 1]), np.array([[1.0, 0, 0, 2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def seen(camera, motion=None):
    """A shot of POINTS, in a part of a model that is displaced as a whole."""
    motion = np.eye(4) if motion is None else motion
    rays = (POINTS - camera.position) @ motion[:3, :3].T
    moved = replace(camera, pose=motion @ camera.pose)
    return Placed(moved, rays / np.linalg.norm(rays, axis=1, keepdims=True), POINTS @ motion[:3, :3].T + motion[:3, 3])


def overlap(first, second, matches):
    features = np.tile(np.arange(matches, dtype=np.uint32), (2, 1)).T
    return Overlap(features, second.pose[:3, :3].T @ first.pose[:3, :3], matches // 5)


def overlaps_of(azimuths):
    """Fewer matches with each degree between two shots, and none beyond 40."""
    apart = {
        (a, b): abs((azimuths[a] - azimuths[b] + 180) % 360 - 180) for a, b in pairs.in_sequence(len(azimuths), 99)
    }
    return {
        (a, b): overlap(on_orbit(azimuths[a]), on_orbit(azimuths[b]), 400 - 9 * int(angle))
        for (a, b), angle in apart.items()
        if angle <= 40
    }


@pytest.mark.parametrize("motion", [HALF_TURN, STEP_ASIDE], ids=["turned", "shifted"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_fold_is_found(motion, shuffled):
    azimuths = np.random.default_rng(0).permutation(30) * 10 if shuffled else np.arange(30) * 10
    model = {index: seen(on_orbit(each), motion if each >= 150 else None) for index, each in enumerate(azimuths)}
    neighbours = Neighbourhood(overlaps_of(azimuths), 30)
    assert neighbours.ordered != shuffled
    assert [140, 150] in [sorted(azimuths[list(pair)]) for pair in neighbours.tears(model)]
    assert not neighbours.strays(model)
    assert not neighbours.tears({index: seen(on_orbit(each)) for index, each in enumerate(azimuths)})


def test_a_fold_is_found_behind_dropped_shots():
    model = {
        index: seen(on_orbit(10 * index), HALF_TURN if index > 15 else None)
        for index in {*range(30)} - {*range(13, 18)}
    }
    assert Neighbourhood(overlaps_of(np.arange(30) * 10), 30).tears(model) in ([(14, 15)], [(15, 16)])


@pytest.mark.parametrize("false_matches", [0, 80])
def test_a_walk_to_the_other_side_is_no_fold(false_matches):
    azimuths = [*range(0, 150, 10), *range(320, 140, -10)]
    overlaps, model = overlaps_of(azimuths), {index: seen(on_orbit(each)) for index, each in enumerate(azimuths)}
    if false_matches:  # the subject's back looks like its front, and its features have points on the far side
        overlaps[14, 15] = replace(overlap(on_orbit(0), on_orbit(0), 140), features=np.arange(160).reshape(80, 2))
    assert Neighbourhood(overlaps, len(azimuths)).tears(model) == []
    assert checks.leaps(model) == [(14, 15)]


def test_one_misplaced_shot_is_a_stray():
    model = {index: seen(on_orbit(10 * index), HALF_TURN if index == 7 else None) for index in range(20)}
    assert Neighbourhood(overlaps_of(np.arange(20) * 10), 20).strays(model) == {7}


def test_far_pairs_are_kept_if_they_agree_with_the_neighbours_poses():
    azimuths = np.arange(36) * 10
    true = overlaps_of(azimuths)
    false = {(index, index + 18): overlap(on_orbit(0), on_orbit(0), 100) for index in range(18)}
    pieces = [
        {index: seen(on_orbit(azimuths[index]), motion) for index in part}
        for part, motion in ((range(20), None), (range(20, 35), HALF_TURN))  # each in its own world
    ]
    assert Neighbourhood(true | false, 36).agreeing(pieces) == true.keys() >= {(0, 35)}


@pytest.mark.slow
def test_the_can_with_a_repeating_label_is_unfolded(data, tmp_path):
    folded = load_capture(data / "beer")
    assert np.sum(turns(folded.cameras) > 150) == 3
    report = recover_poses(data / "beer" / "images", tmp_path / "out")
    steps = turns(load_capture(tmp_path / "out").cameras)
    assert report.attempts > 1 and report.images >= 68 and "the first poses jumped between" in report.notes[0]
    assert steps.max() < 30 and steps.sum() > 540
