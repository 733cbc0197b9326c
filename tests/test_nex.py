import json

import numpy as np
import pytest
import torch
from plain_fields import CPU, samples_of, traced
from references import nearest_photograph_psnr, slope_along

import rayloom
from rayloom.cli.main import run
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator
from rayloom.geometry import frustum
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.methods import nex
from rayloom.scene.protocols import Shading
from rayloom.scene.scene import History
from rayloom.synthetic.scenes import photograph
from rayloom.volume.tracer_gradient import SampleGradients

SETTINGS = nex.Settings(groups=3, group_planes=2, texels=24, layers=2, width=16, frequencies=2, variation=0.0)
CAMERAS = [
    Camera.looking_at((x, -0.1 * x, z), (0.3 * z, 5, 0), width=20, height=16, focal=25)
    for x, z in ((-0.4, 0.1), (0.5, 0.3), (0.0, -0.4))
]


def random_scene(*, sky=True):
    torch.manual_seed(0)
    space, design = Space(boxes=4, sky=sky), SETTINGS.design()
    stored, weights = frustum.around(CAMERAS, space, np.array([[0, 2, 0], [0, 9, 0.0]])), design.initial_weights(None)
    next(block for block in design.network().blocks if block.rows == 2).of(weights).abs_().mul_(4)  # so planes show
    tensors = {"frustum": stored, "weights": weights, "base": torch.randn(SETTINGS.base_shape(stored))}
    return nex.METHOD.restore(History("nex", vars(SETTINGS), CAMERAS, finished=True), space, tensors, CPU)


def homography(planes, plane, camera):
    """From the camera's pixels to the reference camera's slopes, as the textbooks have it."""
    axes, disparity = np.array(planes[1:4], float), planes.nearest - plane * planes.spacing
    rotation, shift = camera.pose[:3, :3].T @ axes.T, camera.pose[:3, :3].T @ (planes.origin - camera.position)
    lens = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    return np.linalg.inv(lens @ (rotation + np.outer(shift, [0, 0, disparity])))


def warped_places(planes, camera):
    """(planes, pixels, 2), from 0 to 1."""
    pixels = np.stack([*np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)], -1).reshape(-1, 2)
    seen = np.stack(
        [
            np.pad(pixels, ((0, 0), (0, 1)), constant_values=1) @ homography(planes, plane, camera).T
            for plane in range(planes.planes)
        ]
    )
    return torch.from_numpy((seen[..., :2] / seen[..., 2:] - planes.low) / planes.extent).float()


def test_homographies_equal_the_intersections_of_rays_and_planes():
    scene, camera = random_scene(), CAMERAS[1]
    tracer = traced(scene.sampler, camera_rays(camera))
    count = len(samples_of(tracer).ray)
    found = tracer.shader.texels.place[:count][samples_of(tracer).ray.argsort(stable=True)].view(-1, 6, 2)
    torch.testing.assert_close(found.transpose(0, 1), warped_places(scene.field.frustum, camera), atol=1e-4, rtol=0)


def test_without_coefficients_it_is_an_ordinary_multiplane_image():
    scene, camera = random_scene(), CAMERAS[0]
    shiny, field = scene.render(camera).rgb, scene.field
    assert 0 <= shiny.min() < shiny.max() <= 1
    network = field.design.network()
    for block in network.blocks:
        if block.target in [output.value for output in network.outputs[1:4]]:
            block.of(field.weights).zero_()
    field.after_update()
    opacities, bases, _ = zip(*map(field.textures, range(3)), strict=True)
    layers = torch.cat([torch.stack(bases).repeat_interleave(2, 0).mT, torch.cat(opacities)[:, None]], 1)
    places = 2 * warped_places(field.frustum, camera)[:, None] - 1
    warped = torch.nn.functional.grid_sample(layers.view(6, 4, *field.base.shape[1:3]), places, align_corners=True)
    painted = torch.zeros(3, 1, 320)
    for layer in warped.flip(0):
        painted = painted.lerp(layer[:3], layer[3])
    plain = scene.render(camera).rgb
    assert (plain.view(-1, 3) - painted[:, 0].T).abs().mean() < 0.012 < 0.5 * (plain - shiny).abs().mean()
    assert 0.1 < torch.cat(opacities)[:-1].mean() < 0.9


def test_gradients_match_finite_differences():
    scene = random_scene()
    tracer, field = traced(scene.sampler, camera_rays(CAMERAS[0]), training=True), scene.field
    count = len(samples_of(tracer).ray)
    rows, slopes = torch.arange(count, dtype=torch.int32), Shading(0.01 * torch.randn(count), torch.randn(count, 3))
    found = SampleGradients(rows.new_tensor([0, count]), rows.flip(0), Shading._make(each.flip(0) for each in slopes))
    tracer.shader.backward(found)
    field.collect([(tracer.shader, found)])
    for values, gradient, *_ in field.parameters:
        start, move = values.clone(), gradient.float() / gradient.float().norm()

        def loss(moved, values=values):
            values.copy_(moved)
            field.after_update()
            tracer.shader.shade(found.span)  # tracing again could place the rays in another order
            return sum((a[:count].double() * b).sum() for a, b in zip(tracer.batch.shading, slopes, strict=True))

        spacing = 2e-3 if values is field.weights else 1.0  # the base colours are halves
        assert slope_along(loss, start, move, spacing) == pytest.approx(float((gradient * move).sum()), rel=0.03)
        loss(start)


@pytest.fixture(scope="module")
def planes(forward_facing):
    return rayloom.train(forward_facing, method="nex", steps=600, device="cpu")


def test_it_learns_a_forward_facing_scene_with_its_depth(planes, forward_facing):
    assert rayloom.evaluate(planes, forward_facing).psnr > nearest_photograph_psnr(forward_facing) + 3 > 24
    camera = forward_facing.held_out[0].camera
    picture, depth = planes.render(camera, normals=True), photograph("landscape", camera)[1]
    assert np.median(np.abs(picture.depth.numpy() / depth - 1)[depth < 6]) < 0.15
    assert (picture.normal.norm(dim=2) - 1).abs().max() < 1e-3


def test_the_textures_match_the_networks_and_call_none(planes, forward_facing, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rayloom.baked.textures._TEXELS_AT_ONCE", 5000)
    planes.save(tmp_path / "a")
    assert run(["bake", str(tmp_path / "a"), "-o", str(tmp_path / "b"), "--as", "nex", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["planes"] == planes.field.frustum.planes
    camera, box = forward_facing.held_out[0].camera, rayloom.Box((0, 0, 1), (4, 4, 4))
    wanted, score = [planes.render(camera, crop=crop) for crop in (None, box)], rayloom.evaluate(planes, forward_facing)
    monkeypatch.delattr(VectorUnitEvaluator, "forward")
    baked = rayloom.load(tmp_path / "b", device="cpu")
    for crop, picture in zip((None, box), wanted, strict=True):
        found = baked.render(camera, crop=crop)
        assert (found.rgb - picture.rgb).abs().mean() < 0.008 and (
            found.depth / picture.depth - 1
        ).abs().nanmedian() < 0.01
    assert rayloom.evaluate(baked, forward_facing).psnr > score.psnr - 0.5 and wanted[1].opacity.mean() < 0.9


def test_a_view_from_behind_sees_nothing():
    scene, away = random_scene(), Camera.looking_at((0, 0, 0), (0, -1, 0), width=8, height=8, focal=8)
    assert [float(each.render(away).opacity.max()) for each in (scene, rayloom.bake(scene, "nex"))] == [0, 0]


def test_other_captures_and_other_scenes_are_refused(still_life, trained, tmp_path):
    with pytest.raises(rayloom.RayloomError, match="needs a forward-facing capture, but these cameras turn"):
        rayloom.train(still_life, method="nex")
    along_a_street = [Camera.looking_at((x, 0, 0), (x, 1, 0), width=8, height=8, focal=8) for x in range(0, 40, 2)]
    for cameras, cause in ((along_a_street, "move over more"), ([each.panoramic() for each in CAMERAS], "too far")):
        with pytest.raises(rayloom.RayloomError, match=cause):
            frustum.around(cameras, Space(boxes=4), np.array([[0, 2.0, 0]]))
    with pytest.raises(rayloom.RayloomError, match="trained with --method nex"):
        rayloom.bake(trained, "nex")
    with pytest.raises(rayloom.RayloomError, match="bake it with --as nex"):
        rayloom.bake(random_scene())
    with pytest.raises(rayloom.RayloomError, match="not tuned"):
        rayloom.bake(random_scene(), "nex", seconds=1)
    with pytest.raises(rayloom.RayloomError, match="no field to bake for this format"):
        rayloom.export(random_scene(), tmp_path / "a.html")
