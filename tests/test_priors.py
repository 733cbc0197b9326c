"""Scenes from one picture: folders of captures, lfn's prior and pixelNeRF."""

import dataclasses
import functools
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from capture_files import write_srn
from family_tables import mean_picture_psnr
from PIL import Image
from references import slope_along
from scipy.spatial.transform import Rotation

import rayloom
from rayloom.captures.transforms_writer import write_transforms
from rayloom.cli.main import run
from rayloom.fields.light_prior import weights_of
from rayloom.geometry.rays import camera_rays
from rayloom.scene.protocols import Samples, Shading
from rayloom.volume.tracer_gradient import SampleGradients

TRAINING = {
    "lfn": {"steps": 500, "settings": {"batch": 2**12, "width": 64}},
    "pixelnerf": {"steps": 500, "settings": {"batch": 2**15}},
}
each_method = pytest.mark.parametrize("method", TRAINING)


@pytest.fixture(scope="module")
def prior_by(chairs):
    return functools.cache(lambda method: rayloom.train(chairs, method=method, device="cpu", **TRAINING[method]))


@pytest.fixture(scope="module")
def chair(chairs):
    return rayloom.load_capture(chairs.source / "test/00000")


def only(capture, *views):
    return dataclasses.replace(capture, views=views)


def picture(prior, capture, camera, **options):
    return rayloom.reconstruct(prior, capture, **options).render(camera).rgb


def over_white(view):
    image = Image.open(view.image)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def moved(capture, motion):
    cameras = (dataclasses.replace(camera, pose=motion @ camera.pose) for camera in capture.cameras)
    return only(capture, *(dataclasses.replace(v, camera=c) for v, c in zip(capture.views, cameras, strict=True)))


@each_method
def test_one_picture_of_a_new_chair_beats_the_familys_mean_picture(method, prior_by, chairs):
    scores = rayloom.evaluate(prior_by(method), chairs)
    assert scores.views == 5 * 11 and scores.psnr > mean_picture_psnr("chairs", chairs, members=30) + 1


def test_fitting_a_light_field_changes_only_its_code(prior_by, chair):
    prior = prior_by("lfn")
    before = {name: tensor.clone() for name, tensor in prior.tensors().items()}
    scene = rayloom.reconstruct(prior, chair, inputs=[0])
    torch.testing.assert_close(prior.tensors(), before, atol=0, rtol=0)
    change = (scene.weights - before["weights"]).double()
    hidden = torch.linalg.lstsq(before["second"].T.double(), change[:, None]).solution[:, 0]
    assert (hidden @ before["second"].double() - change).norm() < 1e-3 * change.norm() and hidden.min() > -1e-3
    assert (scene.weights - weights_of(before, before["codes"].mean(0)[None])[0]).norm() > 0.05 * change.norm()


def test_the_order_of_pixelnerfs_inputs_does_not_matter_and_a_second_helps(prior_by, chairs, chair):
    prior, camera = prior_by("pixelnerf"), chair.cameras[5]
    one, other = (picture(prior, chair, camera, inputs=inputs) for inputs in ([0, 1, 2], [2, 0, 1]))
    assert (one - other).abs().max() < 1e-3
    assert rayloom.evaluate(prior, chairs, inputs=[0, 1]).psnr > rayloom.evaluate(prior, chairs).psnr + 0.3


def test_one_rigid_motion_of_all_cameras_leaves_pixelnerfs_picture(prior_by, chair):
    motion, prior = np.eye(4), prior_by("pixelnerf")
    motion[:3] = np.column_stack([Rotation.from_rotvec((0.7, -1.9, 0.4)).as_matrix(), (5e5, -30, 2)])
    one, other = (picture(prior, each, each.cameras[3], inputs=[0, 1]) for each in (chair, moved(chair, motion)))
    assert (one - other).abs().mean() < 0.004 < 0.1 * (1 - one).mean()


def test_a_new_picture_changes_pixelnerfs_scene_and_no_weight(prior_by, chairs):
    prior = prior_by("pixelnerf")
    scenes = [rayloom.reconstruct(prior, chairs.source / f"test/0000{number}", inputs=[0]) for number in (0, 1)]
    assert all(torch.equal(a, b) for s in scenes for a, b in zip(s.field.weights, prior.field.weights, strict=True))
    one, other = (scene.render(chairs.held_out[1].camera).rgb for scene in scenes)
    assert (one - other).abs().mean() > 0.01 and scenes[0].history.steps == 0


def test_pixelnerfs_gradients_match_finite_differences(prior_by, chair):
    field = rayloom.reconstruct(prior_by("pixelnerf"), chair, inputs=[0, 1]).field
    torch.manual_seed(0)
    count, rays = 500, camera_rays(chair.cameras[2], "cpu")
    samples = Samples.zeros(count, "cpu")
    samples.position.uniform_(-0.5, 0.5)
    shading, gradients = Shading.zeros(count, 3, "cpu"), SampleGradients.zeros(count, 3, "cpu")
    shader, slopes = field.shader(rays, samples, shading), (0.01 * torch.randn(count), torch.randn(count, 3))

    def loss(tensor, values):
        tensor.copy_(values)
        field.after_update()
        shader.evaluate(count, *shading)
        return sum((a.double() * b).sum() for a, b in zip(shading, slopes, strict=True))

    shader.evaluate(count, *shading)
    gradients.span[1], gradients.sample[:] = count, torch.arange(count)
    for buffer, values in zip(gradients.shading, slopes, strict=True):
        buffer.copy_(values)
    shader.backward(gradients)
    field.collect([(shader, gradients)])
    for tensor, gradient in ((field.sights.features, field.d_features), *(each[:2] for each in field.parameters)):
        start, size = tensor.clone(), float(gradient.norm())
        found = slope_along(functools.partial(loss, tensor), start, gradient / size, 0.01)
        loss(tensor, start)
        assert found == pytest.approx(size, rel=0.05)


@each_method
def test_the_commands_go_from_a_prior_to_frames(method, prior_by, chairs, chair, tmp_path, capsys):
    prior_by(method).save(prior := tmp_path / "prior")
    scene, options = tmp_path / "scene", ["--device", "cpu", "--json"]
    for line in (
        ["reconstruct", prior, chair.source, "-o", scene, "--inputs", "0,1"],
        ["eval", scene, chair.source],
        ["eval", prior, chair.source, "--inputs", "0,1"],
        ["render", scene, "--orbit", "--frames", "2", "-o", tmp_path / "frames", "--channels", "rgb,depth"],
    ):
        assert run([*map(str, line), *options]) == 0
    made, own, direct, rendered = map(json.loads, capsys.readouterr().out.splitlines())
    assert made["images"] == rendered["frames"] == 2 and own["views"] == 10
    assert own["psnr"] == pytest.approx(direct["psnr"], abs=0.01)
    assert rayloom.info(prior)["trained_captures"] == 100 and rayloom.info(chairs.source)["captures"] == 105


@each_method
@pytest.mark.parametrize("form", ["on white", "a JPEG", "on green", "larger", "masked"])
def test_a_picture_as_people_save_it_gives_the_same_scene(method, form, prior_by, chair, tmp_path):
    view, camera = chair.views[0], chair.cameras[0]
    image = Image.open(view.image)
    if form == "larger":
        image, camera = image.resize((128, 128), Image.Resampling.NEAREST), camera.resized(128, 128)
    else:
        if form == "masked":
            (tmp_path / "masks").mkdir()
            image.getchannel("A").point(lambda value: 255 * (value > 127)).save(tmp_path / "masks/a.png")
        behind = Image.new("RGBA", image.size, {"on green": "lime", "masked": "grey"}.get(form, "white"))
        image = Image.alpha_composite(behind, image).convert("RGB")
    (tmp_path / "images").mkdir()
    image.save(tmp_path / "images/a.png", "JPEG" if form == "a JPEG" else "PNG", quality=90)
    write_transforms(tmp_path / "transforms.json", [camera], ["images/a.png"])
    clean, saved = (picture(prior_by(method), each, chair.cameras[3]) for each in (only(chair, view), tmp_path))
    assert (clean - saved).abs().mean() < (0.002 if form == "larger" else 0.25 * (1 - clean).mean())


@each_method
@pytest.mark.slow
def test_it_learns_from_srns_layout_and_resumes(method, chairs, tmp_path):
    def stop(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    for split, source, count in (("chairs_train/chairs_2.0_train", "train", 6), ("chairs_val", "test", 2)):
        for number in range(count):
            member, home = rayloom.load_capture(chairs.source / f"{source}/{number:05d}"), tmp_path / f"srn/{split}"
            (home / f"{number}/rgb").mkdir(parents=True)
            for view in member.views:
                over_white(view).save(home / f"{number}/rgb/{view.image.name}")
            write_srn(home / str(number), member.cameras, [view.image.name for view in member.views])
    (tmp_path / "srn/.DS_Store").write_bytes(b"\0")
    family = rayloom.load_capture(tmp_path / "srn")
    assert (family.members, len(family.training), len(family.held_out)) == (8, 48, 24)
    options = {"method": method, "device": "cpu", **TRAINING[method], "steps": 250}
    whole = rayloom.train(family, **options)
    assert rayloom.evaluate(whole, family).psnr > 13 and whole.render(family.cameras[0]).rgb[0, 0].min() > 0.9
    options["steps"] = 20
    whole = rayloom.train(family, **options)
    with pytest.raises(rayloom.Interrupted):
        rayloom.train(family, output=tmp_path / "a", progress=stop, **options)
    resumed = rayloom.train(family, output=tmp_path / "a", resume=True, device="cpu")
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), atol=0, rtol=0)


@pytest.mark.slow
def test_rooms_are_learned_from_inside(tmp_path):
    rooms = rayloom.generate("rooms", tmp_path, size=16, views=8, count=60)
    prior = rayloom.train(rooms, method="lfn", device="cpu", **TRAINING["lfn"])
    assert rayloom.evaluate(prior, rooms).psnr > mean_picture_psnr("rooms", rooms, members=30) + 2


def test_a_family_without_a_split_holds_out_whole_members(chairs):
    family = rayloom.load_capture(chairs.source / "train").holding_out(20)
    assert {view.member for view in family.held_out} == {f"{number:05d}" for number in range(0, 100, 20)}
    assert len(family.held_out) == 5 * 8


def test_previews_do_not_hide_a_family_and_skipped_folders_are_counted(chairs, tmp_path):
    shutil.copytree(chairs.source / "test", tmp_path / "train")
    for number in range(5):
        shutil.copy(chairs.views[0].image, tmp_path / f"{number}.png")
    (tmp_path / "train/00001/transforms.json").unlink()
    (tmp_path / "test_set").mkdir()
    (tmp_path / "train/00002").rename(tmp_path / "test_set/00002")
    family = rayloom.load_capture(tmp_path)
    assert (family.members, len(family.held_out)) == (4, 12) and "such as train/00001" in family.notes[0]


def test_small_jpegs_on_white_show_objects(chairs, tmp_path):
    shutil.copytree(chairs.source / "test", tmp_path, dirs_exist_ok=True)
    for view in rayloom.load_capture(tmp_path).views:
        over_white(view).save(view.image, "JPEG", quality=90)
    assert rayloom.info(tmp_path)["space"]["kind"] == "object"


def test_members_in_worlds_of_their_own_are_refused(chairs, tmp_path):
    shutil.copytree(chairs.source / "test", tmp_path, dirs_exist_ok=True)
    member = rayloom.load_capture(tmp_path / "00003")
    cameras = [
        dataclasses.replace(each, pose=each.pose * [1, 1, 1, 10] / [[1], [1], [1], [10]]) for each in member.cameras
    ]
    write_transforms(tmp_path / "00003/transforms.json", cameras, [f"images/{v.image.name}" for v in member.views])
    with pytest.raises(rayloom.RayloomError, match="00003: has another origin or unit"):
        rayloom.train(tmp_path, method="lfn", steps=1)


def test_mistakes_are_named(prior_by, chairs, chair, tmp_path):
    light, pixel, far = prior_by("lfn"), prior_by("pixelnerf"), np.eye(4)
    far[0, 3] = 50
    one, view = rayloom.reconstruct(pixel, chair, inputs=[0]), chair.views[0]
    away = dataclasses.replace(view, camera=dataclasses.replace(view.camera, pose=view.camera.pose * [1, -1, -1, 1]))
    for cause, work in {
        "is a folder of 105 captures; give one of them, or learn": lambda: rayloom.train(chairs),
        "is one capture": lambda: rayloom.train(chair, method="pixelnerf"),
        "is no prior; train": lambda: rayloom.reconstruct(one, chair),
        "is no prior, so": lambda: rayloom.evaluate(one, chair, inputs=[0]),
        "has no view 12": lambda: rayloom.reconstruct(light, chair, inputs=[12]),
        "give one of them": lambda: rayloom.reconstruct(light, chairs),
        "optimises nothing": lambda: rayloom.reconstruct(pixel, chair, steps=5),
        "the family's coordinates": lambda: rayloom.reconstruct(light, moved(chair, far)),
        "does not stand or look": lambda: rayloom.reconstruct(light, only(chair, away)),
        "show many things": lambda: rayloom.bake(pixel, capture=chairs),
        "has no cameras": lambda: rayloom.reconstruct(light, chair.source / "images"),
        "trained on all of it": lambda: rayloom.evaluate(light, chairs.source / "train/00007"),
        "already exists": lambda: rayloom.generate("chairs", chairs.source),
        "no generated capture": lambda: rayloom.generate("tables", tmp_path),
    }.items():
        with pytest.raises(rayloom.RayloomError, match=cause):
            work()
