import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import rayloom
from rayloom.captures.volumes import read_density
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.scene import metrics
from rayloom.signals.cloud_source import VolumeSettings, VolumeSource
from rayloom.signals.fitting import Batch
from rayloom.signals.path_tracing import Lighting, Medium, block_maxima, path_traced
from rayloom.synthetic.signals import cloud

CPU = torch.device("cpu")
SUN, GROUND, HORIZON, ZENITH = np.array([[0.3, 0.26, 0.2], [0.1, 0.09, 0.08], [0.3, 0.34, 0.42], [0.12, 0.22, 0.45]])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("cloud") / "cloud.npy", cloud(48)[:, 4:44, 3:38])
    source = VolumeSource(path, CPU)
    source.prepare(VolumeSettings(), 0)
    return source


@pytest.fixture(scope="module")
def cache(source):
    return rayloom.fit(source.path, steps=300, device="cpu")


def along_x(y, z):
    return Rays(torch.tensor([[-3.0, y, z]]), torch.tensor([[1.0, 0, 0]]))


def over_white(pixels):
    return metrics.to_bytes(pixels.colour + pixels.transmittance[:, None])[None]


@given(y=st.floats(-0.8, 0.8), z=st.floats(-0.7, 0.7))
def test_delta_tracking_follows_beers_law(source, y, z):
    x = np.linspace(-1, 1, 2001)
    places = 24 * np.array([x, y + 0 * x, z + 0 * x]) + np.array(source.density.shape)[:, None] / 2 - 0.5
    depth = 3 * ndimage.map_coordinates(source.density.numpy(), places, order=1, mode="nearest").mean()
    medium = Medium.of(source.density, Lighting(thickness=3, albedo=0))
    assert float(path_traced(medium, along_x(y, z), 4000, 0).transmittance) == pytest.approx(np.exp(-depth), abs=0.03)


def test_a_thin_volume_scatters_the_sun_and_the_mean_of_the_sky():
    pixels = path_traced(
        Medium.of(torch.ones(8, 8, 8), Lighting(thickness=0.02, albedo=0.5)), along_x(0, 0), 400_000, 0
    )
    expected = 0.5 * (SUN + GROUND / 2 + (HORIZON + ZENITH) / 4)
    assert (pixels.colour[0] / (1 - pixels.transmittance)).numpy() == pytest.approx(expected, rel=0.02)


def _plain_radiance(point, extinction, albedo, sun, paths, random):
    """In a uniform cube, with no roulette, and with the sun's transmittance in closed form."""

    def to_wall(points, ways):
        return ((np.sign(ways) - points) / ways).min(1)

    points, total = np.tile(point, (paths, 1)), np.zeros(3)
    for bounce in range(1, 80):
        ways = random.standard_normal(points.shape)
        ways /= np.linalg.norm(ways, axis=1, keepdims=True)
        flights = random.exponential(1 / extinction, len(points))
        up = ways[gone := flights > to_wall(points, ways), 2:]
        sky = np.where(up > 0, HORIZON + up * (ZENITH - HORIZON), GROUND).sum(0)
        total += albedo**bounce * (sky + SUN * np.exp(-extinction * to_wall(points, sun)).sum())
        points = (points + flights[:, None] * ways)[~gone]
    return total / paths


def test_every_vertex_of_a_path_gets_unbiased_multiple_scattering(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((8, 8, 8)))
    source = VolumeSource(tmp_path / "a.npy", CPU)
    source.prepare(VolumeSettings(thickness=6, albedo=0.8), 0)
    source.draw(batch := Batch.zeros(source.domain, 2**20, torch.ones(1, dtype=torch.int32), 0, 2**20))
    expected = _plain_radiance([0.0, 0, 0], 3, 0.8, source.medium.sun, 40_000, np.random.default_rng(0))
    central = (batch.positions - 0.5).norm(dim=1) < 0.1
    for vertex in range(4):
        assert batch.targets[vertex::4][central[vertex::4], :3].nanmean(0).numpy() == pytest.approx(expected, rel=0.12)
    assert batch.targets[central, :3].nanmean(0).numpy() == pytest.approx(expected, rel=0.06)


@given(shape=st.tuples(*[st.integers(1, 9)] * 3), block=st.integers(1, 5))
def test_no_interpolated_density_exceeds_its_blocks_ceiling(shape, block):
    density = torch.rand(shape) ** 8
    points = np.random.default_rng(0).random((300, 3)) * shape
    values = ndimage.map_coordinates(density.numpy(), points.T - 0.5, order=1, mode="nearest")
    assert (values <= block_maxima(density, block).numpy()[*(points // block).astype(int).T] + 1e-6).all()


def test_the_cache_converges_to_the_mean_of_its_noisy_targets(source, cache):
    rays = camera_rays(cache.history.cameras[5].resized(32, 32), CPU, cache.space)
    converged = over_white(source.path_traced(rays, 1024, 1))
    cached, noisy = (
        metrics.psnr(over_white(each), converged) for each in (cache.trace(rays), source.path_traced(rays, 4))
    )
    assert cached > 38 and noisy < 28 and cache.score["psnr"] == pytest.approx(cached, abs=4)


def test_the_sunny_side_is_brighter(cache):
    towards = np.array([np.cos(np.radians(-140)), np.sin(np.radians(-140)), 0])
    lit, shaded = (
        cache.render(
            rayloom.Camera.looking_at(cache.space.centre + 99 * way, cache.space.centre, width=8, height=8, focal=50)
        )
        for way in (towards, -towards)
    )
    assert lit.opacity.min() > 0.9 and lit.rgb.mean() > shaded.rgb.mean() + 0.1


@pytest.mark.parametrize(("method", "floor"), [("frequency", 22), ("nglod", 33), ("acorn", 24)])
@pytest.mark.slow
def test_the_rivals_learn_it_too_and_their_files_open(source, cache, tmp_path, method, floor):
    scene = rayloom.fit(source.path, method=method, steps=200, device="cpu", output=tmp_path / "a")
    camera, loaded = scene.history.cameras[0].downscaled(25), rayloom.load(tmp_path / "a", device="cpu")
    assert floor < scene.score["psnr"] < cache.score["psnr"] + 1 and loaded.score == scene.score
    assert torch.allclose(loaded.render(camera).rgb, scene.render(camera).rgb, atol=1e-4)


def test_it_is_a_field_that_can_be_edited_and_baked(cache, tmp_path):
    camera = cache.history.cameras[0].downscaled(16)
    rayloom.Edit(cache).crop(rayloom.Box(cache.space.centre, [99] * 3)).scene().save(tmp_path / "a")
    others = rayloom.load(tmp_path / "a", device="cpu"), rayloom.bake(cache, steps=0, settings={"resolution": 64})
    own = metrics.to_bytes(cache.render(camera).rgb)
    assert min(metrics.psnr(metrics.to_bytes(each.render(camera).rgb), own) for each in others) > 29


@pytest.mark.parametrize(
    "change",
    [
        lambda grid: grid.astype(np.uint8),
        lambda grid: np.asfortranarray(grid.astype(">f8") * 1e-9),
        lambda grid: (grid * 100.0).astype(np.float16)[None, ..., None],
        lambda grid: np.where(grid == 0, -1000, grid).astype(np.int16),
        lambda grid: np.where(grid == 0, np.nan, grid),
    ],
)
def test_a_grid_as_people_save_it(tmp_path, change):
    grid = np.random.default_rng(0).integers(0, 5, (5, 6, 7))
    np.save(tmp_path / "a.npy", change(grid))
    assert read_density(tmp_path / "a.npy") == pytest.approx(grid / 4)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((64, 64, 3)), "Save a picture as PNG"),
        (np.ones((8, 8)), "in the shape"),
        (np.ones((8, 8, 8), complex), "real numbers"),
        (np.zeros((8, 8, 8)), "above zero"),
        (np.full((8, 8, 8), np.inf), "finite"),
        (np.array({"density": 1}), "not a NumPy array of numbers"),
    ],
)
def test_other_arrays_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(rayloom.RayloomError, match=cause):
        rayloom.fit(tmp_path / "a.npy")
