import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_fields import CAMERA, Formula, scene_of
from scipy.spatial.transform import Rotation

import rayloom
from rayloom import Box, Edit
from rayloom.cli.main import run
from rayloom.geometry.space import Space
from rayloom.volume.occupancy import cell_centres

RED, BLUE = torch.eye(3)[[0, 2]]
HALF = Box((0.75, 0, 0), (1.5, 3, 3))


def ball(centre, radius, colour, density=500.0, space=Space()):  # noqa: B008
    """All in the user's units."""
    middle, size = torch.tensor(space.normalise(np.array(centre, float))).float(), radius / space.radius
    field = Formula(lambda p: density * space.radius * ((p - middle).norm(dim=1) < size), lambda p: colour)
    scene = scene_of(field, space, step=0.005)
    near = (cell_centres(torch.ones(1, 16, 16, 16).nonzero(), 16) - middle).norm(dim=1) < size + 0.11
    scene.sampler.occupancy.assign(near.view(1, 16, 16, 16))
    return scene


def difference(one, other):
    return (one.rgb - other.rgb).abs().mean().item()


@pytest.fixture
def camera(still_life):
    return still_life.held_out[0].camera


def test_an_edit_of_nothing_shows_the_scene(trained, outdoors):
    for scene in (trained, outdoors, *(rayloom.bake(trained, form, steps=0) for form in ("nerftree", "snerg"))):
        camera = scene.history.cameras[5]
        assert difference(Edit(scene).scene().render(camera), scene.render(camera)) < 0.012


def test_cropping_and_deleting_share_the_scene_between_them(trained, camera):
    box = Box((0.3, 0.1, 0), (1, 1.5, 3), Rotation.from_euler("z", 30, degrees=True).as_matrix())
    inside, outside = Edit(trained).crop(box), Edit(trained).delete(box)
    whole = trained.render(camera)
    assert difference(inside.scene().render(camera), trained.render(camera, crop=box)) < 0.003
    assert min(difference(each.scene().render(camera), whole) for each in (inside, outside)) > 0.015
    assert difference(inside.add(outside).scene().render(camera), whole) < 0.003


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-180, 180)] * 3), st.floats(-4, 4), st.tuples(*[st.floats(-1e3, 1e3)] * 3))
def test_moving_the_scene_and_the_camera_together_changes_nothing(trained, turn, log_scale, shift):
    camera, scale, matrix = trained.history.cameras[7], 10**log_scale, Rotation.from_euler("xyz", turn, degrees=True)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = matrix.as_matrix() @ camera.pose[:3, :3], scale * matrix.apply(camera.position) + shift
    moved = Edit(trained).move(shift=shift, turn=turn, scale=scale, about=(0, 0, 0)).scene()
    after, before = moved.render(dataclasses.replace(camera, pose=pose)), trained.render(camera)
    assert difference(after, before) < 0.004 and (after.depth / scale - before.depth).abs().nanmedian() < 0.01


def test_moving_empties_the_box_and_copying_does_not():
    start, box, shift = ball((-0.5, 0, 0), 0.25, RED), Box((-0.5, 0, 0), (0.7,) * 3), (1, 0, 0.1)
    there = ball((0.5, 0, 0.1), 0.375, RED)
    moved, copied = (
        edit(box, shift=shift, scale=1.5).scene().render(CAMERA) for edit in (Edit(start).move, Edit(start).copy)
    )
    assert difference(moved, there.render(CAMERA)) < 0.001
    assert (copied.opacity - (moved.opacity + start.render(CAMERA).opacity)).abs().mean() < 0.001 < moved.opacity.mean()


@pytest.mark.parametrize("order", [1, -1])
def test_where_parts_pass_through_each_other_the_nearer_surface_shows(order):
    balls = [ball((-0.2, 0, 0), 0.5, RED), ball((0.2, -0.1, 0), 0.45, BLUE, space=Space((0.5, 0.2, 0), 2.0))]
    first, second = balls[::order]
    both, (red, blue) = Edit(first).add(second).scene().render(CAMERA), (each.render(CAMERA) for each in balls)
    for near, far, colour in ((red, blue, RED), (blue, red, BLUE)):
        hidden = near.depth < far.depth - 0.03
        assert hidden.sum() > 15 and (both.rgb[hidden] - colour).abs().max() < 0.02
        assert (both.depth - near.depth)[hidden].abs().max() < 0.02


def test_overlapping_fogs_add_their_densities_and_mix_their_colours():
    fogs = ball((0, 0, 0), 0.5, RED, density=1.5), ball((0, 0, 0), 0.5, BLUE, density=0.5)
    mixed = Edit(fogs[0]).add(fogs[1]).scene().render(CAMERA, background=None)
    assert mixed.opacity[20, 24].item() == pytest.approx(1 - np.exp(-2), abs=0.01)
    assert mixed.rgb[20, 24].tolist() == pytest.approx([0.75, 0, 0.25], abs=0.01)


def test_an_object_is_placed_upright_in_surroundings_that_keep_their_look(trained, outdoors):
    at, lying = np.array([0.0, 0, 2]), Edit(trained).move(turn=(80, 10, 0), shift=(50, 0, 0), scale=9)
    camera = rayloom.Camera.looking_at((0, -3, 2.6), at, width=96, height=96, focal=200)
    placed, before = Edit(outdoors).place(lying, at=at, size=0.6).scene(), outdoors.render(camera)
    rows, columns = ((placed.render(camera).rgb - before.rgb).abs().amax(2) > 0.1).nonzero().T
    assert columns.max() - columns.min() == pytest.approx(40, abs=6) and 46 < rows.max() < 55 and rows.min() < 35
    assert placed.space.sky and np.allclose(placed.parts[1].motion.turn[2], (0, 0, 1), atol=0.05)
    with pytest.raises(rayloom.RayloomError, match="only an object can be placed"):
        Edit(trained).place(outdoors, at=at, size=1)
    with pytest.raises(rayloom.RayloomError, match="beyond the scene"):
        Edit(outdoors).place(trained, at=1000 * at, size=1).scene()
    with pytest.raises(rayloom.RayloomError, match="is no scene"):
        Edit(outdoors).add("a.rayloom")


RECIPE = """\
scene = 'models\\still life.rayloom'

[[step]]
do = "delete"
box = { centre = [0.75, 0, 0], size = [1.5, 3, 3] }

[[step]]
do = "add"
scene = "models/still life.rayloom"
box = { centre = [0, 0, 0], size = [1, 1, 3], turn = [0, 0, 20] }
shift = [0.6, 0, 0.2]
scale = 0.5
"""


@pytest.fixture
def recipe(model, tmp_path):
    (tmp_path / "models").symlink_to(model.parent)
    (tmp_path / "recipe.toml").write_text(RECIPE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "recipe.toml"


def test_a_recipe_gives_a_scene_like_any_other(recipe, trained, still_life, camera, tmp_path, capsys):
    output = tmp_path / "edited.rayloom"
    assert run(["edit", str(recipe), "-o", str(output), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"scenes": 1, "parts": 2}.items()
    (tmp_path / "models").unlink()
    scene, turn = rayloom.load(output, device="cpu"), Rotation.from_euler("z", 20, degrees=True).as_matrix()
    piece = Edit(trained).crop(Box((0, 0, 0), (1, 1, 3), turn)).move(shift=(0.6, 0, 0.2), scale=0.5, about=(0, 0, 0))
    picture = scene.render(camera)
    assert difference(picture, Edit(trained).delete(HALF).add(piece).scene().render(camera)) < 1e-4
    assert rayloom.info(output)["method"] == "edit" and str(tmp_path).encode() not in output.read_bytes()
    baked = rayloom.bake(scene, "nerftree", steps=0)
    assert difference(baked.render(camera), picture) < 0.01 < difference(trained.render(camera), picture)
    assert np.quantile(rayloom.extract_mesh(Edit(scene).delete(HALF).scene(), resolution=32).vertices[:, 0], 0.99) < 0.1
    with pytest.raises(rayloom.RayloomError, match="photographs would undo"):
        rayloom.bake(baked, capture=still_life)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"delete"', '"erase"', "step 1: it needs a key do"),
        ("centre = [0.75", "center = [0.75", "step 1: a box has no key 'center'; choose from centre"),
        ("[0.75, 0, 0]", "[75, 0, 0]", "step 1: nothing lies in the box"),
        ("[1.5, 3, 3]", "[30, 30, 30]", "nothing would be left"),
        ("[1.5, 3, 3]", "[1.5, 0, 3]", "three positive sizes"),
        ("[0.6, 0, 0.2]", "[0.6, nan, 0]", "step 2: shift cannot be"),
        ("[0.6, 0, 0.2]", "[1e40, 0, 0]", "step 2: shift cannot be"),
        ("[0.6, 0, 0.2]", "'left'", "give three numbers"),
        ("0.5\n", "-1\n", "give a positive number"),
        ('"models/still', '"gone/still', "gone"),
        ("scale =", "time = 0.5\nscale =", "does not move"),
        ("scale = 0.5", "scale = 0,5", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_recipe_gets_one_line(recipe, tmp_path, capsys, old, new, cause):
    recipe.write_text(RECIPE.replace(old, new))
    assert run(["edit", str(recipe), "-o", str(tmp_path / "a")]) == 2 and not (tmp_path / "a").exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "recipe.toml" in line


def test_an_edit_never_replaces_one_of_its_scenes(recipe, model):
    with pytest.raises(rayloom.RayloomError, match="one of its own scenes"):
        rayloom.edit(recipe, output=model, force=True)


def test_pieces_cannot_double_without_end():
    edit = Edit(ball((0, 0, 0), 0.1, RED))
    with pytest.raises(rayloom.RayloomError, match="at most 256 pieces"):
        for _ in range(9):
            edit = edit.copy(shift=(0.01, 0, 0), about=(0, 0, 0))
