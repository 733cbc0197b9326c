"""Volumetric primitives on a video from several cameras."""

import dataclasses
import shutil
import signal

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import rayloom
from rayloom.captures.screening import screened
from rayloom.captures.tracks import read_tracks
from rayloom.cli.main import run
from rayloom.geometry.stage import Stage
from rayloom.scene.metrics import to_bytes

SMALL = {"method": "mvp", "device": "cpu", "settings": {"primitives": 256, "batch": 2**11}}
EYE = torch.tensor([0, -3.0, 1])


@pytest.fixture(scope="module")
def learned(octopus):
    return rayloom.train(octopus, steps=400, **SMALL)


@pytest.fixture(scope="module")
def still_score(octopus):
    frozen = rayloom.train(octopus, steps=200, **SMALL | {"settings": SMALL["settings"] | {"code": 0}})
    return rayloom.evaluate(frozen, octopus).psnr


def test_it_beats_a_model_that_ignores_the_code(learned, octopus, still_score):
    assert rayloom.evaluate(learned, octopus).psnr > max(still_score + 5, 28)


@pytest.mark.slow
def test_it_follows_the_subject_from_a_point_cloud(octopus, still_score):
    scene = rayloom.train(octopus, steps=600, surface=octopus.source / "points.ply", **SMALL)
    assert not scene.history.settings["tracked"] and rayloom.evaluate(scene, octopus).psnr > still_score + 3
    assert (scene.at(0).primitives(EYE).centres - scene.at(0.5).primitives(EYE).centres).norm(dim=1).mean() > 0.03


def test_a_rigs_next_camera_is_no_fold(octopus):
    assert screened(octopus).notes == ()


def test_the_code_moves_the_boxes_and_the_view_changes_only_their_colours(learned):
    first, later, behind = (learned.at(time).primitives(eye) for time, eye in ((0, EYE), (0.5, EYE), (0, -EYE)))
    assert (first.centres - later.centres).norm(dim=1).max() > 0.2 and (first.axes - later.axes).abs().max() > 0.5
    assert torch.equal(first.centres, behind.centres) and torch.equal(first.voxels[..., 3], behind.voxels[..., 3])
    assert not torch.equal(first.voxels, behind.voxels)


def test_blended_codes_move_the_subject_and_do_not_cross_fade(learned, octopus):
    blend, camera = learned.blend(0, 0.25), octopus.held_out[0].camera.resized(192, 192)
    first, middle, last = (blend.at(share).render(camera).opacity for share in (0, 0.5, 1))
    assert torch.equal(last, learned.at(0.25).render(camera).opacity)

    def ghostly(opacity):
        return int(((opacity > 0.3) & (opacity < 0.7)).sum())

    assert ghostly(middle) < 0.35 * ghostly((first + last) / 2)
    assert ((middle > 0.8) & (first + last < 0.2)).sum() > 100


def test_the_command_plays_and_blends(learned, octopus, trained, tmp_path):
    learned.save(tmp_path / "a")
    line = ["render", str(tmp_path / "a"), "--orbit", "--frames", "3", "--device", "cpu", "-o"]
    for name, options, scene in (
        ("played", [], learned),
        ("blended", ["--blend", "1", "0.25"], learned.blend(1, 0.25)),
    ):
        assert run([*line, str(tmp_path / name), *options]) == 0
        wanted = to_bytes(scene.at(0.5).render(rayloom.orbit(scene, 3)[1]).rgb).numpy().astype(int)
        assert np.abs(np.asarray(Image.open(tmp_path / name / "00001.png")) - wanted).max() <= 1
    assert run([*line, str(tmp_path / "wrong"), "--blend", "0", "2"]) == 2
    with pytest.raises(rayloom.RayloomError, match="no codes to blend"):
        trained.blend(0, 1)


def test_the_viewer_blends_and_plays(learned):
    stage = Stage(learned.space, learned.history.viewpoints)
    camera = stage.camera(stage.viewpoint(stage.best_camera()), 96, 64)

    def shows(scene):
        wanted = to_bytes(scene.render(camera).rgb).numpy().astype(int)
        return client.frames[-1].shape == wanted.shape and np.abs((client.frames[-1] - wanted).mean(2)).mean() < 2.5

    served = rayloom.view(learned, port=0, block=False)
    with served, pytest.importorskip("viewer_client").Client(served.url, (96, 64)) as client:
        halfway = learned.blend(0, 1).at(0.5)
        assert client.sharp_frame().any() and shows(learned.at(0)) and not shows(halfway)
        client.set("Blend", 0.5)
        client.wait_for(lambda: shows(halfway))
        seen = len(client.frames)
        client.set("Play")
        client.wait_for(lambda: len(client.frames) > seen + 5 and not shows(halfway))


def test_resuming_ends_where_one_run_would(octopus, tmp_path):
    def stop(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(rayloom.Interrupted):
        rayloom.train(octopus, steps=40, output=tmp_path / "a", progress=stop, **SMALL)
    resumed = rayloom.train(octopus, output=tmp_path / "a", resume=True, device="cpu")
    torch.testing.assert_close(resumed.tensors(), rayloom.train(octopus, steps=40, **SMALL).tensors(), atol=0, rtol=0)


def test_tracked_meshes_may_be_saved_in_other_ways(octopus, tmp_path):
    files = sorted((octopus.source / "meshes").iterdir())[:2]
    for number, file in enumerate(files):
        trimesh.load(file, process=False, maintain_order=True).export(tmp_path / f"{number}.ply")
        (tmp_path / f"{number}.obj").write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for suffix in ("ply", "obj"):
        assert read_tracks(sorted(tmp_path.glob(f"*.{suffix}"))) == pytest.approx(read_tracks(files), abs=1e-5)


def test_meshes_that_are_not_tracked_and_scenes_with_surroundings_are_refused(octopus, landscape, tmp_path):
    def refused(cause, capture=octopus, **options):
        with pytest.raises(rayloom.RayloomError, match=cause):
            rayloom.train(capture, steps=1, **SMALL, **options)

    meshes = shutil.copytree(octopus.source / "meshes", tmp_path / "meshes")
    trimesh.creation.icosphere().export(meshes / "00004.obj")
    refused("00004.obj: has other vertices", surface=meshes)
    (meshes / "00004.obj").unlink()
    refused("has 8 meshes for 9 moments", surface=meshes)
    trimesh.creation.icosphere().apply_translation((50, 0, 0)).export(tmp_path / "far.obj")
    refused("too little of the surface", surface=tmp_path / "far.obj")
    cloud = trimesh.load(octopus.source / "points.ply").vertices
    np.savetxt(tmp_path / "y up.xyz", cloud[:, [0, 2, 1]] * [1, 1, -1])
    refused("lies beside the subject", surface=tmp_path / "y up.xyz")
    views = (dataclasses.replace(view, camera=dataclasses.replace(view.camera, time=None)) for view in octopus.views)
    timeless = dataclasses.replace(octopus, views=tuple(views))
    for options in ({}, {"surface": octopus.source / "points.ply"}):
        refused("frames have no times", timeless, **options)
    refused("nothing around it", dataclasses.replace(landscape, views=landscape.views[:8]))
