import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from rayloom import RayloomError
from rayloom.geometry.rays import camera_rays
from rayloom.synthetic.scenes import photograph
from rayloom.training.bounds import Bounds
from rayloom.training.photos import Photos

CPU = torch.device("cpu")


def surface_points(name, cameras):
    points = []
    for camera in cameras:
        rays, depth = camera_rays(camera), torch.tensor(photograph(name, camera)[1]).flatten()
        distance = depth / (rays.direction @ torch.tensor(camera.forward).float())
        points.append((rays.origin + distance[:, None] * rays.direction)[depth.isfinite()])
    return torch.cat(points).double().numpy()


def assert_holds_tightly(views, points):
    bounds = Bounds(Photos(views, CPU))
    space = bounds.space()
    cells, inside = bounds.possible_cells(space, 64)[0], space.normalise(points)
    assert space.bounded and np.abs(inside).max() < 1 and np.ptp(inside, axis=0).max() > 1
    assert cells[*((inside + 1) * 32).astype(int).T].all()
    assert cells.float().mean() < 0.5


@pytest.mark.parametrize(("name", "fixture"), [("still-life", "still_life"), ("wire", "wire")])
def test_silhouettes_give_a_tight_box_that_loses_no_surface(name, fixture, request):
    capture = request.getfixturevalue(fixture)
    assert_holds_tightly(capture.training, surface_points(name, capture.cameras[::5]))


def test_one_wrong_silhouette_carves_nothing_away(still_life, tmp_path):
    first, *others = still_life.training
    pixels = first.read().copy()
    pixels[:48] = 0
    Image.fromarray(pixels).save(tmp_path / "cut.png")
    views = [dataclasses.replace(first, image=tmp_path / "cut.png"), *others]
    assert_holds_tightly(views, surface_points("still-life", still_life.cameras[::5]))


def test_opaque_photographs_get_nested_boxes_and_a_sky(landscape):
    space = Bounds(Photos(landscape.training, CPU)).space()
    assert space.sky and space.radius * 2 ** (space.boxes - 1) > 50 and 1 < space.radius < 3.6


def test_wholly_transparent_photographs_are_refused(still_life, tmp_path):
    Image.new("RGBA", (96, 96)).save(tmp_path / "clear.png")
    views = [dataclasses.replace(view, image=tmp_path / "clear.png") for view in still_life.training]
    with pytest.raises(RayloomError, match="transparent"):
        Bounds(Photos(views, CPU))


def test_too_many_pixels_are_refused_before_any_is_read(still_life):
    views = [dataclasses.replace(view, camera=view.camera.resized(9000, 9000)) for view in still_life.training]
    with pytest.raises(RayloomError, match="--downscale"):
        Photos(views, CPU)


@pytest.mark.parametrize("margin", [(0, 0, 0, 0), (0, 0, 0, 255)])
def test_a_margin_left_by_undistortion_is_no_backdrop(landscape, tmp_path, margin):
    views = [
        dataclasses.replace(view, image=tmp_path / f"{index}.png") for index, view in enumerate(landscape.training)
    ]
    for view, framed in zip(landscape.training, views, strict=True):
        pixels = np.full((96, 96, 4), margin, np.uint8)
        pixels[3:-3, 3:-3] = view.read()[3:-3, 3:-3]
        Image.fromarray(pixels).save(framed.image)
    assert Bounds(Photos(views, CPU)).space().boxes > 1
