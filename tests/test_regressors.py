"""The methods of `fit`: their gradients, ACORN's blocks, and their files."""

import itertools
import signal

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rayloom
from rayloom.api.signals import SIGNAL_METHODS, find_signal_method
from rayloom.compute import devices
from rayloom.encodings.hash_grid import HashGrid
from rayloom.scene import model_file
from rayloom.signals.fitting import FitJob
from rayloom.signals.methods.acorn import Acorn
from rayloom.signals.partition import Block, adapted, block_numbers, even_blocks
from rayloom.signals.shape_source import ShapeSource
from rayloom.synthetic.signals import land_map
from rayloom.training.stages import Budget


@pytest.fixture(scope="module")
def ball(tmp_path_factory):
    trimesh.creation.icosphere(2).export(path := tmp_path_factory.mktemp("ball") / "ball.ply")
    return path


@pytest.fixture(scope="module")
def half_plain(tmp_path_factory):
    pixels = np.full((128, 256, 3), 90, np.uint8)
    pixels[:, :64] = land_map(780, 140)[12:, -64:]
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("image") / "a.png")
    return path


@pytest.fixture(scope="module")
def acorn(half_plain):
    return rayloom.fit(half_plain, method="acorn", steps=400, settings={"blocks": 64, "grid": 8}, device="cpu")


@pytest.mark.parametrize("name", SIGNAL_METHODS)
def test_gradients_match_finite_differences(ball, name, monkeypatch):
    monkeypatch.setattr(devices, "compact_float", lambda device: torch.float32)
    method, source = find_signal_method(name), ShapeSource(ball, torch.device("cpu"))
    settings = method.settings(**method.defaults(FitJob(source, Budget(steps=100), 0)))
    generator = torch.Generator().manual_seed(0)
    regressor = method.create(settings, source, generator)
    for table in (each.value for each in regressor.parameters if each.is_table):
        table[1:].normal_(0, 0.3, generator=generator)
    bound = regressor.bind(
        torch.from_numpy(source.solid.surface_points(2000, np.random.default_rng(0))) / 2 + 0.5, training=True
    )

    def loss():
        regressor.after_update()
        bound.forward(2000)
        return sum(float((head.values.double() - 1).square().sum()) for head in bound.heads) / 2

    loss()
    for head in bound.heads:
        head.d_values.copy_(head.values - 1)
    bound.backward()
    regressor.collect([bound])
    for value, gradient, *_ in regressor.parameters:
        step = 3e-3 * gradient / gradient.norm()
        value += step
        higher = loss()
        value -= 2 * step
        lower = loss()
        value += step
        assert (higher - lower) / 6e-3 == pytest.approx(float(gradient.norm()), rel=0.02)


@given(height=st.floats(1e-4, 1), finest=st.integers(2, 3000))
def test_a_flat_grid_has_rows_for_all_of_its_height_and_few_beyond(height, finest):
    grid = HashGrid(2, levels=8, features=2, log2_entries=24, coarsest=2, finest=finest, height=height)
    for scale, side, entries in zip(grid.scales, grid.sides, grid.entries, strict=True):
        last_row = min(int(height * scale + 0.5) + 1, side - 1)
        assert side * (last_row + 1) <= entries <= side * (side * height + 3) + 8


@given(dimensions=st.sampled_from([2, 3]), budget=st.integers(8, 60), seed=st.integers(0, 99), pruning=st.booleans())
def test_acorns_blocks_always_tile_the_domain_within_the_budget(dimensions, budget, seed, pruning):
    random = np.random.default_rng(seed)
    wanted = random.random((16,) * dimensions) < (0.03 if pruning else 2)

    def matters(block):
        return bool(wanted[block.within(4)].any())

    blocks = even_blocks(dimensions, 4, budget, matters)
    for _ in range(3):
        blocks = adapted(blocks, {b: random.random() ** 8 for b in blocks if matters(b)}, 4, budget, matters)
        assert sum(map(matters, blocks)) <= budget and (block_numbers(blocks, dimensions, 4) >= 0).all()
        assert sum(2.0 ** (-dimensions * block.level) for block in blocks) == 1


def test_acorns_program_merges_plain_siblings_to_pay_for_a_split():
    blocks = [Block(2, cell) for cell in itertools.product(range(4), repeat=2)]
    errors = {block: 0.01 if block.parent.cell == (1, 1) else 1 for block in blocks} | {blocks[0]: 2}
    result = adapted(blocks, errors, 5, 16, lambda block: True)
    assert set(result) - set(blocks) == {Block(1, (1, 1)), *blocks[0].children}


def test_acorn_gives_detail_smaller_blocks(acorn):
    levels = acorn.regressor._rows[:, 0][acorn.regressor.blocks.numbers.view(1024, 1024).long()].float()
    assert levels[:256].mean() > levels[512:].mean() + 1 and acorn.score["psnr"] > 24


def test_acorns_encoder_runs_once_for_each_block_and_not_for_points(acorn, tmp_path, monkeypatch):
    acorn.save(tmp_path / "a")
    rows, encode = [], Acorn._encode
    monkeypatch.setattr(
        Acorn, "_encode", lambda self, weights: (rows.append(len(self._inputs)), encode(self, weights))[1]
    )
    assert torch.allclose(rayloom.load(tmp_path / "a", device="cpu").decode(), acorn.decode(), atol=1e-4)
    assert rows == [len(acorn.regressor.active)] and rows[0] <= 64


def test_acorns_empty_blocks_leave_the_budget(ball, monkeypatch):
    monkeypatch.setattr("rayloom.signals.shape_source._SCORED_POINTS", 2**16)
    scene = rayloom.fit(ball, method="acorn", steps=300, settings={"blocks": 300, "adaptations": 1}, device="cpu")
    assert len(scene.regressor.active) <= 300 < len(scene.regressor.partition) and scene.score["iou"] > 0.9
    assert not scene.regressor.cells[32, 32, 32] and scene.distance([0, 0, 0]) < -0.5


@pytest.mark.parametrize(
    "damage",
    [
        lambda described, tensors: described["signal"].update(kind="sound"),
        lambda described, tensors: described["signal"].update(channels=2),
        lambda described, tensors: described["signal"].update(width=10**12),
        lambda described, tensors: described["settings"].update(grid=9),
        lambda described, tensors: described["settings"].update(blocks=8),
        lambda described, tensors: described.update(method="nglod"),
        lambda described, tensors: tensors["blocks"][:, 0].fill_(40),
        lambda described, tensors: tensors.pop("encoder"),
    ],
)
def test_a_file_that_does_not_fit_together_is_refused(acorn, tmp_path, damage):
    acorn.save(path := tmp_path / "a")
    damage(*(contents := model_file.read(path)))
    model_file.write(path, contents)
    with pytest.raises(rayloom.RayloomError, match=r"is damaged|cannot be opened"):
        rayloom.load(path)


def test_ctrl_c_saves_what_there_is_but_replaces_nothing(half_plain, tmp_path):
    def stop(status):
        if status.task == "training" and status.figures["steps"] > 50:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(rayloom.Interrupted):
        rayloom.fit(half_plain, steps=10**6, settings={"log2_entries": 12}, output=tmp_path / "a", progress=stop)
    saved, before = rayloom.load(tmp_path / "a"), (tmp_path / "a").read_bytes()
    with pytest.raises(rayloom.Interrupted):
        rayloom.fit(half_plain, steps=10**4, output=tmp_path / "a", force=True, progress=stop)
    assert (tmp_path / "a").read_bytes() == before
    assert not saved.history.finished and float(saved.decode()[:, 128:].mean()) == pytest.approx(90 / 255, abs=0.02)
