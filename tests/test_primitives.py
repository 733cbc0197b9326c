"""The marcher of volumetric primitives, against a plain loop over the boxes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_fields import CAMERA
from primitive_loop import march_by_loop, random_boxes
from references import slope_along

from rayloom import nn
from rayloom.geometry.rays import camera_rays
from rayloom.volume.box_cells import BoxCells, frames_of


def check_against_the_loop(count, side, size, density, seed, device):
    boxes, rays = random_boxes(count, side, size, density, seed, device), camera_rays(CAMERA, device)
    seen = nn.march_primitives(*rays[:2], *boxes, step=0.04, jitter=0.3)
    colour, opacity = march_by_loop(*rays[:2], *boxes, step=0.04, jitter=0.3)
    assert (seen.colour - colour).abs().max() < 2e-3 and (seen.opacity - opacity).abs().max() < 2e-3
    return opacity


def test_accelerated_marching_equals_a_loop_over_all_boxes(device):
    opacity = check_against_the_loop(130, 4, 0.15, 4, 0, device)
    assert min((opacity == 0).sum(), (opacity == 1).sum(), ((opacity > 0.1) & (opacity < 0.9)).sum()) > 10


@given(st.integers(1, 12), st.integers(2, 5), st.floats(0.02, 0.6), st.floats(0.1, 100), st.integers(0, 99))
def test_it_does_so_for_any_boxes(count, side, size, density, seed):
    check_against_the_loop(count, side, size, density, seed, "cpu")


def test_a_cell_lists_few_of_the_boxes(device):
    cells = BoxCells.of(frames_of(*random_boxes(512, 2, 0.06, 1, 0, device)[:3]))
    assert cells.ends[-1] >= 512 and cells.ends.diff().max() < 20


def through_a_slab(thickness, aside=0.0, device="cpu"):
    voxels = torch.tensor([9.0, 0, -9, 0], device=device).expand(1, 2, 2, 2, 4)
    box = torch.zeros(1, 3), torch.eye(3)[None], torch.tensor([[1, 1, thickness / 2]])
    ray = torch.tensor([[aside, 0, -3.0]]), torch.tensor([[0, 0, 1.0]])
    return nn.march_primitives(*(each.to(device) for each in (*ray, *box)), voxels, step=0.005)


def test_opacity_grows_linearly_with_thickness_and_then_stops_at_one(device):
    filled = float(torch.exp(-8 * torch.linspace(-1, 1, 10001) ** 8).mean())
    for thickness in (0.2, 0.4, 0.8, 1.2, 1.6, 3):
        seen, wanted = through_a_slab(thickness, device=device), min(filled * thickness, 1)
        assert float(seen.opacity) == pytest.approx(wanted, abs=2e-3)
        assert seen.colour[0].tolist() == pytest.approx([wanted, wanted / 2, 0], abs=3e-3)
        assert bool(seen.distance.isnan()) == (wanted < 0.5)


def test_the_window_fades_towards_a_boxs_faces():
    middle = through_a_slab(0.5).opacity
    for aside in (0.5, 0.8, 0.95):
        wanted = torch.tensor(-8 * aside**8).exp()
        assert float(through_a_slab(0.5, aside).opacity / middle) == pytest.approx(float(wanted), rel=1e-2)


@pytest.mark.parametrize("density", [0.5, 6], ids=["clear", "saturating"])
def test_gradients_reach_the_poses_and_the_voxels(density, device):
    boxes = [each.requires_grad_() for each in random_boxes(6, 3, 0.4, density, 1, device)]
    rays = camera_rays(CAMERA, device)[:2]
    slopes = torch.randn(len(rays[0]), 3, device=device), torch.randn(len(rays[0]), device=device)

    def loss(march, *boxes):
        seen = march(*rays, *boxes, step=0.05, jitter=0.5)
        return sum((a.double() * b).sum() for a, b in zip(seen, slopes, strict=False))

    found, plain = (torch.autograd.grad(loss(march, *boxes), boxes) for march in (nn.march_primitives, march_by_loop))
    for at, (gradient, wanted) in enumerate(zip(found, plain, strict=True)):
        assert (gradient - wanted).norm() < 0.01 * wanted.norm()

        def moved(value, at=at):
            return loss(nn.march_primitives, *boxes[:at], value, *boxes[at + 1 :])

        size = float(gradient.norm())
        assert slope_along(moved, boxes[at], gradient / size, 1e-3) == pytest.approx(size, rel=0.05)


def test_wrong_shapes_are_named():
    *poses, voxels = random_boxes(3, 2, 0.1, 1, 0, "cpu")
    with pytest.raises(ValueError, match="cannot have the shapes"):
        nn.march_primitives(torch.zeros(1, 3), torch.ones(1, 3), *poses, voxels[:2], step=0.1)
