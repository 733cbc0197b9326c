"""The PlenOctree .npz, as the svox package reads it."""

import dataclasses
import os
import warnings

import numpy as np
import pytest
import torch

import rayloom
from rayloom import nn
from rayloom.baked.volume import BakedScene
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.scene.protocols import Samples, Shading


@pytest.fixture(scope="module")
def svox():
    with warnings.catch_warnings(action="ignore"):  # that its CUDA extension is missing
        return __import__("svox") if os.environ.get("RAYLOOM_SVOX_REQUIRED") else pytest.importorskip("svox")


def shaded(scene, points, directions):
    samples, shading = Samples.zeros(len(points), scene.device), Shading.zeros(len(points), 3, scene.device)
    samples.position.copy_(points)
    samples.ray.copy_(torch.arange(len(points)))
    scene.field.shader(Rays(points, directions), samples, shading).shade(torch.tensor([0, len(points)]).int())
    return shading


@pytest.mark.parametrize("form", ["plenoctree", "nerftree"])
def test_its_queries_agree_with_ours_in_the_captures_coordinates(form, svox, baked, tmp_path):
    scene, generator = baked(form), torch.Generator().manual_seed(0)
    space = dataclasses.replace(scene.space, centre=(10.0, -20.0, 5.0), radius=7.0)
    scene = BakedScene(scene.field, scene.field, space, scene.history, scene.device)
    rayloom.export(scene, tmp_path / "tree.npz")
    tree, side = svox.N3Tree.load(tmp_path / "tree.npz"), scene.field.cells.side
    voxels = torch.cat([scene.field.cells.voxels()[::200, 1:], torch.randint(side, (3000, 3), generator=generator)])
    points = (voxels + 0.1 + 0.8 * torch.rand(len(voxels), 3, generator=generator)) * (2 / side) - 1
    directions = torch.nn.functional.normalize(torch.randn(len(points), 3, generator=generator), dim=1)
    ours, theirs = shaded(scene, points, directions), tree(torch.tensor(space.centre) + 7 * points, cuda=False).detach()
    colour = (theirs[:, :27].view(-1, 3, 9) * nn.spherical_harmonics(directions)[:, None, :9]).sum(2).sigmoid()
    assert (
        torch.allclose(theirs[:, 27], ours.density / 7, rtol=2e-3, atol=1e-5)
        and 0.1 < (ours.density > 0).float().mean() < 0.9
    )
    assert (colour - ours.colour)[ours.density > 0].abs().max() < 3e-3
    assert str(tree.data_format) == "SH9" and tree.max_depth == (side - 1).bit_length() - 1


@pytest.mark.filterwarnings("ignore:Using slow volume rendering")
def test_svox_renders_the_same_picture(svox, baked, still_life, tmp_path):
    scene, camera = baked("plenoctree"), still_life.held_out[0].camera.resized(5, 5)
    rayloom.export(scene, tmp_path / "tree.npz")
    renderer, rays = svox.VolumeRenderer(svox.N3Tree.load(tmp_path / "tree.npz"), step_size=1e-6), camera_rays(camera)
    with torch.no_grad():  # without its CUDA extension, svox adds its background rightly only to a single ray
        pairs = zip(rays.origin.split(1), rays.direction.split(1), strict=True)
        theirs = torch.cat([renderer(svox.Rays(origin, way.clone(), way), cuda=False) for origin, way in pairs])
    ours = scene.render(camera).rgb.flatten(0, 1)
    assert (ours < 0.9).any(1).sum() > 5 and (theirs - ours).abs().max() < 0.02


@pytest.mark.slow
def test_an_unbounded_scene_gives_its_inner_box_and_says_so(baked_outdoors, tmp_path, caplog):
    scene = baked_outdoors("plenoctree")
    rayloom.export(scene, tmp_path / "tree.npz")
    leaves = (np.load(tmp_path / "tree.npz")["data"][..., -1] > 0).sum()
    inner = scene.field.cells.voxels()[:, 0] == 0
    assert "holds one box" in caplog.text and 0.99 * inner.sum() < leaves <= inner.sum() < len(inner)
