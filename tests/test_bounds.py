import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from rayloom import Camera, Capture, RayloomError
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.synthetic.scenes import photograph
from rayloom.training.bounds import Bounds
from rayloom.training.photos import Photos
from rayloom.training.placement import find_space
from rayloom.volume.occupancy import cell_centres

CPU = torch.device("cpu")


def space_of(views):
    return find_space(Capture(views[0].image.parent, "test", tuple(views)), Bounds(Photos(views, CPU)))


def surface_points(name, cameras):
    points = []
    for camera in cameras:
        rays, depth = camera_rays(camera), torch.tensor(photograph(name, camera)[1]).flatten()
        distance = depth / (rays.direction @ torch.tensor(camera.forward).float())
        points.append((rays.origin + distance[:, None] * rays.direction)[depth.isfinite()])
    return torch.cat(points).double().numpy()


def assert_holds_tightly(views, points):
    bounds = Bounds(Photos(views, CPU))
    space = bounds.object_space()
    cells, inside = bounds.possible_cells(space, 64)[0], space.normalise(points)
    assert space.bounded and np.abs(inside).max() < 1 and np.ptp(inside, axis=0).max() > 1
    assert cells[*((inside + 1) * 32).astype(int).T].all()
    assert cells.float().mean() < 0.5


@pytest.mark.parametrize(("name", "fixture"), [("still-life", "still_life"), ("wire", "wire")])
def test_silhouettes_give_a_tight_box_that_loses_no_surface(name, fixture, request):
    capture = request.getfixturevalue(fixture)
    assert_holds_tightly(capture.training, surface_points(name, capture.cameras[::5]))


def changed(views, folder, change):
    """The views with `change` applied to their pixels; it may crop them evenly."""
    for index, view in enumerate(views):
        pixels = change(view.read().copy())
        Image.fromarray(pixels).save(folder / f"{index}.png")
        side = len(pixels)
        camera = dataclasses.replace(view.camera, width=side, height=side, cx=side / 2, cy=side / 2)
        yield dataclasses.replace(view, image=folder / f"{index}.png", camera=camera)


@pytest.mark.parametrize("rows_lost", [48, 96])
def test_one_wrong_silhouette_carves_nothing_away(still_life, tmp_path, rows_lost):
    cut = changed(
        still_life.training[:1], tmp_path, lambda pixels: pixels * (np.arange(96) >= rows_lost)[:, None, None]
    )
    assert_holds_tightly([*cut, *still_life.training[1::3]], surface_points("still-life", still_life.cameras[::5]))


def test_one_wrong_pose_leaves_the_box_tight(still_life):
    first, *others = still_life.training
    askew = Camera.looking_at(first.camera.position, (0.7, 0.7, 0), width=96, height=96, focal=first.camera.fx)
    views = [dataclasses.replace(first, camera=askew), *others]
    assert_holds_tightly(views, surface_points("still-life", still_life.cameras[::5]))


@pytest.mark.parametrize("margin", [12, 32])
def test_a_cropped_object_gets_no_sky(still_life, tmp_path, margin):
    views = list(changed(still_life.training, tmp_path, lambda pixels: pixels[margin:-margin, margin:-margin]))
    space = space_of(views)
    assert not space.sky and (space.boxes == 1 or margin > 12)


def test_opaque_photographs_get_nested_boxes_and_a_sky(landscape):
    space = space_of(landscape.training)
    assert space.sky and space.radius * 2 ** (space.boxes - 1) > 50 and 1 < space.radius < 3.6


def test_wholly_transparent_photographs_are_refused(still_life, tmp_path):
    Image.new("RGBA", (96, 96)).save(tmp_path / "clear.png")
    views = [dataclasses.replace(view, image=tmp_path / "clear.png") for view in still_life.training]
    with pytest.raises(RayloomError, match="transparent"):
        Bounds(Photos(views, CPU))


@pytest.mark.parametrize("margin", [(0, 0, 0, 0), (0, 0, 0, 255)])
def test_a_margin_left_by_undistortion_is_no_backdrop(landscape, tmp_path, margin):
    def frame(pixels):
        pixels[:3] = pixels[-3:] = pixels[:, :3] = pixels[:, -3:] = margin
        return pixels

    assert space_of(list(changed(landscape.training, tmp_path, frame))).boxes > 1


def test_a_masked_sky_does_not_cut_off_the_ground(landscape, tmp_path):
    skies = iter([np.isnan(photograph("landscape", view.camera)[1]) for view in landscape.training])
    views = list(changed(landscape.training, tmp_path, lambda pixels: pixels * ~next(skies)[..., None]))
    space = space_of(views)
    assert space.boxes > 1 and not space.sky


@pytest.mark.parametrize("count", [3, 4, 5])
def test_a_few_views_are_enough_to_close_in_an_object(still_life, count):
    space = space_of(still_life.training[10 : 10 + count])
    points = surface_points("still-life", still_life.cameras[::5])
    assert space.bounded and space.radius < 2.5 and np.abs(space.normalise(points)).max() < 1


def test_the_possible_cells_are_those_that_a_camera_sees_and_none_beside_its_lens(landscape):
    view = landscape.training[0]
    space, side = Space(tuple(view.camera.position), radius=1.0, boxes=2, sky=True), 32
    possible = Bounds(Photos([view], CPU)).possible_cells(space, side)[0]
    centres = cell_centres(torch.ones(1, side, side, side).nonzero(), side).double().numpy()
    local = centres @ view.camera.pose[:3, :3]
    slope, edge = np.abs(local[:, :2]).max(1) / local[:, 2], view.camera.cx / view.camera.fx
    far, possible = np.linalg.norm(local, axis=1) > 0.3, possible.flatten().numpy()
    assert possible[far & (slope > 0) & (slope < edge)].all()
    assert not possible[far & ((slope < 0) | (slope > edge + 0.8))].any()
