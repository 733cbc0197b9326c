from dataclasses import replace

import numpy as np
import pytest

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.synthetic import landscape, wire
from rayloom.synthetic.lighting import Lighting
from rayloom.synthetic.materials import MOTTLE, Material
from rayloom.synthetic.scenes import SCENES, photograph, write_capture
from rayloom.synthetic.shapes import box, ring, rod, sphere
from rayloom.synthetic.tracer import World, trace, trace_pixels

CHALK = Material(("#c08040",))
OVERHEAD = Camera.looking_at((0, 0, 4), (0, 0, 0), up=(0, 1, 0), width=65, height=49, focal=80)


def picture(shapes, camera=OVERHEAD, **lighting):
    return trace(World.of(shapes, Lighting(**lighting)), camera)


def slopes(camera):
    """(height, width, 3) world steps per unit of depth."""
    v, u = np.mgrid[: camera.height, : camera.width] + 0.5
    local = np.stack([(u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy, np.ones_like(u)], axis=-1)
    return local @ camera.pose[:3, :3].T


def is_red(rgba):
    red, green, blue, alpha = np.moveaxis(rgba.astype(int), -1, 0)
    return (red > 2 * np.maximum(green, blue)) & (alpha > 0)


def test_a_spheres_depth_solves_its_quadratic():
    centre, steps = np.array([0.4, -0.2, 0.3]), slopes(OVERHEAD)
    offset = OVERHEAD.position - centre
    a, b, c = (steps**2).sum(-1), steps @ offset, offset @ offset - 0.7**2
    with np.errstate(invalid="ignore"):
        expected = (-b - np.sqrt(b * b - a * c)) / a
    assert 0.1 < np.isfinite(expected).mean() < 0.9
    np.testing.assert_allclose(picture([sphere(centre, 0.7, CHALK)])[1], expected, atol=1e-4)


@pytest.mark.parametrize("form", ["box", "ring", "rod"])
def test_depth_is_where_small_steps_first_enter_the_solid(form):
    axis = np.array([0.5, 0.3, 0.6])
    shape, contains = {
        "box": (box((0, 0, 0), (1.6, 1, 0.6), CHALK, axis), lambda x, y, z: (x < 0.8) & (y < 0.5) & (z < 0.3)),
        "ring": (
            ring((0, 0, 0), 1, 0.6, 0.6, CHALK, axis),
            lambda x, y, z: (abs(np.hypot(x, y) - 0.8) < 0.2) & (z < 0.3),
        ),
        "rod": (rod(-axis, axis, 0.4, CHALK), lambda x, y, z: (np.hypot(x, y) < 0.4) & (z < np.linalg.norm(axis))),
    }[form]
    camera, depths = OVERHEAD.resized(32, 24), np.arange(2.8, 5.2, 0.002)
    points = camera.position + depths[:, None, None, None] * slopes(camera)
    inside = contains(*np.moveaxis(np.abs(points @ shape.axes.T), -1, 0))
    expected = np.where(inside.any(axis=0), depths[inside.argmax(axis=0)], np.nan)
    assert np.isfinite(expected).sum() > 50
    np.testing.assert_allclose(picture([shape], camera)[1], expected, atol=0.0025)


def test_the_nearest_of_many_shapes_wins():
    random = np.random.default_rng(0)
    shapes = [rod(*random.uniform(-1, 1, (2, 3)), 0.05, CHALK) for _ in range(40)]
    np.testing.assert_array_equal(picture(shapes)[1], np.fmin.reduce([picture([shape])[1] for shape in shapes]))


def test_alpha_is_the_covered_area_and_leaves_colour_alone():
    rgba, _ = picture([rod((0, 0, -0.001), (0, 0, 0), 0.8, CHALK)])
    alpha = rgba[..., 3] / 255
    assert alpha.sum() == pytest.approx(np.pi * 16**2, rel=0.003)
    assert ((alpha > 0) & (alpha < 1)).sum() > 80
    rgba, _ = picture([box((0, 0, -0.5), (1.02, 1.02, 1), CHALK)])
    assert 0 < rgba[24, 22, 3] < 255
    np.testing.assert_allclose(rgba[24, 22, :3], rgba[24, 32, :3], atol=40)
    assert not rgba[0, 0].any()


def test_a_wire_thinner_than_a_pixel_keeps_its_area():
    rgba, _ = picture([rod((-1, -0.6, 0), (1, 0.6, 0), 0.005, CHALK)])
    assert rgba[..., 3].sum() / 255 == pytest.approx(np.hypot(40, 24) * 0.2, rel=0.08)


@pytest.mark.parametrize("gloss", [0.0, 1.0])
def test_only_gloss_depends_on_the_view(gloss):
    floor = [box((0, 0, -0.5), (4, 4, 1), replace(CHALK, gloss=gloss))]
    cameras = [Camera.looking_at((x, 0, 3), (0, 0, 0), width=1, height=1, focal=100) for x in (-3, 3)]
    mirrored, away = (picture(floor, camera, towards_sun=(1, 0, 1))[0][0, 0].astype(int) for camera in cameras)
    assert (mirrored - away).max() > 50 if gloss else np.array_equal(mirrored, away)


def test_shadows_are_dark_with_soft_edges():
    floor, awning = box((0, 0, -0.5), (9, 9, 1), CHALK), box((5, 0, 5), (2, 9, 0.01), CHALK)
    lit, shaded = (picture(each, towards_sun=(1, 0, 1))[0][24, :, 0] for each in ([floor], [floor, awning]))
    assert shaded[32] < 0.7 * lit[32]
    assert len(np.unique(shaded)) > 8
    assert (shaded <= lit).all()


def test_a_pattern_finer_than_a_pixel_fades_to_its_middle_colour():
    floor = [box((0, 0, -0.5), (9, 9, 1), Material(("#000000", "#808080", "#ffffff"), MOTTLE, f)) for f in (3, 300)]
    coarse, fine = (picture([each])[0][..., 1] for each in floor)
    assert coarse.std() > 20
    assert fine.std() < 1


@pytest.mark.parametrize("name", SCENES)
def test_scenes_are_repeatable_and_tested_between_training_views(name):
    first, again = (photograph(name, SCENES[name].cameras(5, 48)[2]) for _ in range(2))
    np.testing.assert_equal(first, again)
    assert (first[0].dtype, first[1].dtype) == (np.uint8, np.float32)
    training = np.array([camera.position for camera in SCENES[name].cameras(40, 48)])
    held_out = np.array([camera.position for camera in SCENES[name].cameras(8, 48, held_out=True)])
    assert training[:, 2].min() < held_out[:, 2].min() < held_out[:, 2].max() < training[:, 2].max()
    nearest = np.linalg.norm(held_out[:, None] - training, axis=-1).min(axis=1)
    assert 0.02 < nearest.min() < nearest.max() < 1.5


def test_the_still_life_fills_its_frame_without_leaving_it():
    for camera in SCENES["still-life"].cameras(20, 64):
        alpha = photograph("still-life", camera)[0][..., 3]
        assert alpha.mean() > 0.25 * 255
        assert not alpha[[0, -1]].any() and not alpha[:, [0, -1]].any()


def test_the_wire_scene_is_nearly_empty_and_only_its_wire_is_red():
    for camera in SCENES["wire"].cameras(12, 200):
        rgba, _ = photograph("wire", camera)
        assert (rgba[..., 3] == 0).mean() > 0.95
        assert is_red(rgba).sum() > 30
        assert not is_red(picture(wire.shapes()[:2], camera)[0]).any()
    capsules = np.array([shape.capsule() for shape in wire.shapes()])
    lengths, radii = np.linalg.norm(capsules[:, 3:6], axis=1), capsules[:, 6]
    assert (np.pi * radii**2 * (lengths + 4 / 3 * radii)).sum() < 0.05 * np.prod(np.ptp(wire.ENDS, axis=0))


def test_the_wire_is_half_a_pixel_wide_at_200():
    camera = SCENES["wire"].camera(-49.4, 0, 200)  # square to the wire
    rgba, _ = photograph("wire", camera)
    slope = 0.45 / np.hypot(0.7, 0.6)
    assert rgba[:, 80:120, 3].sum() / 255 / (40 * np.hypot(1, slope)) == pytest.approx(0.5, rel=0.05)


def test_the_landscape_is_opaque_and_reaches_from_its_subject_to_the_sky():
    rgba, depth = map(
        np.stack, zip(*(photograph("landscape", c) for c in SCENES["landscape"].cameras(8, 64)), strict=True)
    )
    assert (rgba[..., 3] == 255).all()
    assert np.nanmin(depth) < 3 and np.nanmax(depth) > 150
    for distance in (landscape.TREE_DISTANCE, landscape.TOWER_DISTANCE, landscape.HILL_DISTANCE):
        assert ((depth > 0.8 * distance) & (depth < 1.4 * distance)).mean() > 0.01
    assert np.isnan(depth).mean() > 0.1
    assert rgba[np.isnan(depth), 0].std() > 15


def test_the_sky_depends_on_direction_alone():
    cameras = [Camera.looking_at((x, 0, 20), (x + 1, 0, 21), width=32, height=32, focal=40) for x in (0, 50)]
    np.testing.assert_array_equal(*(photograph("landscape", camera)[0] for camera in cameras))


def test_a_written_capture_holds_the_photographs(tmp_path):
    capture = write_capture("still-life", tmp_path, size=32, views=3, test_views=2)
    assert (len(capture.training), len(capture.held_out), capture.notes) == (3, 2, ())
    for view in capture.views:
        np.testing.assert_allclose(view.read(), photograph("still-life", view.camera)[0], atol=1)
    assert not write_capture("wire", tmp_path, size=8, views=1, test_views=0).held_out


def test_mistakes_name_their_remedy(tmp_path):
    with pytest.raises(RayloomError, match="choose one of still-life, wire, landscape"):
        photograph("teapot", OVERHEAD)
    with pytest.raises(RayloomError, match="at least one view"):
        write_capture("wire", tmp_path, size=8, views=0, test_views=1)


def test_the_tracer_compiles_for_cuda_in_single_precision():
    pytest.importorskip("numba_cuda")
    photograph("wire", OVERHEAD)
    ptx = trace_pixels.ptx(next(iter(trace_pixels.word_counts)), 80)
    assert ".entry" in ptx and ".f64" not in ptx
