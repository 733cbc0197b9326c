import functools
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import rayloom
from rayloom.synthetic.scenes import write_capture

gc.set_threshold(50_000)  # the compilers' objects are many, and live long
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real captures."""
    if "RAYLOOM_DATA" not in os.environ:
        pytest.skip("RAYLOOM_DATA is not set")
    return Path(os.environ["RAYLOOM_DATA"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.manual_seed(0)
    return torch.empty(0, device=request.param).device


def _generated(name, factory, **options):
    return write_capture(name, factory.mktemp(name), **options)


@pytest.fixture(scope="session")
def still_life(tmp_path_factory):
    return _generated("still-life", tmp_path_factory, size=96, views=48, test_views=4)


@pytest.fixture(scope="session")
def wire(tmp_path_factory):
    return _generated("wire", tmp_path_factory, size=400, views=40, test_views=6)


@pytest.fixture(scope="session")
def landscape(tmp_path_factory):
    return _generated("landscape", tmp_path_factory, size=96, views=64, test_views=4)


@pytest.fixture(scope="session")
def forward_facing(tmp_path_factory):
    def ahead(camera):
        aside = np.array([camera.position[0], 0, camera.position[1]]) / 8
        return rayloom.Camera.looking_at(
            np.add(aside, (0, -4, 1.5)), np.add(aside, (0, 4, 0.3)), width=96, height=72, focal=100
        )

    return _generated("landscape", tmp_path_factory, size=96, views=20, test_views=3, through=ahead)


@pytest.fixture(scope="session")
def juggler(tmp_path_factory):
    return _generated("juggler", tmp_path_factory, size=64, views=120, test_views=6)


@pytest.fixture(scope="session")
def chairs(tmp_path_factory):
    return rayloom.generate("chairs", tmp_path_factory.mktemp("chairs"), size=32, views=8, count=100)


@pytest.fixture(scope="session")
def octopus(tmp_path_factory):
    return rayloom.generate("octopus", tmp_path_factory.mktemp("octopus"), size=64, views=10, count=9)


@pytest.fixture(scope="session")
def trained(still_life):
    return rayloom.train(still_life, steps=1000, device="cpu")


@pytest.fixture(scope="session")
def trained_by(still_life):
    """A function from a method's name to the still life as that learns it."""
    return functools.cache(lambda method: rayloom.train(still_life, method=method, steps=800, device="cpu"))


@pytest.fixture(scope="session")
def outdoors(landscape):
    return rayloom.train(landscape, steps=1000, device="cpu")


@pytest.fixture(scope="session")
def baked(trained, still_life):
    """A function from a form's name to the still life in that form."""
    return functools.cache(lambda form: rayloom.bake(trained, form, capture=still_life, steps=40))


@pytest.fixture(scope="session")
def baked_outdoors(outdoors, landscape):
    return functools.cache(
        lambda form: rayloom.bake(outdoors, form, capture=landscape, steps=40, settings={"resolution": 128})
    )


@pytest.fixture(scope="session")
def model(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "still life.rayloom"
    trained.save(path)
    return path
