"""The small models in models/, which earlier code stored."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models.make import picture_of
from PIL import Image

import rayloom
from rayloom.api.models import BAKED_NAMES, METHODS
from rayloom.api.signals import SIGNAL_METHODS
from rayloom.scene import model_file

FOLDER = Path(__file__).parent / "models"
MODELS = sorted(FOLDER.glob("*.rayloom"))


def test_there_is_one_of_each_kind():
    kinds = {model_file.read(path).description["method"] for path in MODELS}
    assert kinds == {*METHODS, *BAKED_NAMES, *SIGNAL_METHODS, "edit"}


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_it_opens_and_shows_what_it_did(path, device):
    wanted = np.asarray(Image.open(path.with_suffix(".png"))).astype(int)
    assert np.abs(picture_of(rayloom.load(path, device=device)) - wanted).mean() < 1 < 0.2 * wanted.std()


def test_a_model_is_known_whatever_it_is_called(tmp_path):
    assert rayloom.info(shutil.copy(FOLDER / "ngp.rayloom", tmp_path / "a.ply"))["method"] == "ngp"


def test_a_reconstruction_can_be_edited():
    scene = rayloom.load(FOLDER / "pixelnerf.rayloom", device="cpu")
    assert np.abs(picture_of(rayloom.Edit(scene).scene()).astype(int) - picture_of(scene)).mean() < 10


OPEN_EACH = """
import resource, sys, time
import rayloom
rayloom.load(sys.argv[1], device="cpu")
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[2:]:
    try:
        rayloom.load(path, device="cpu")
    except rayloom.RayloomError as error:
        assert "\\n" not in str(error) and path in str(error), error
    else:
        print(path)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 500_000, path
"""


def greedy_forms(contents):
    """Its description with the largest settings that are allowed, with the largest space, and with nonsense."""
    description = contents.description
    method, settings = description["method"], description["settings"]
    if "signal" in description:
        kind = rayloom.api.signals.find_signal_method(method).settings
    else:
        models = rayloom.api.models
        kind = (models.find_form(BAKED_NAMES[method]) if method in BAKED_NAMES else models.find_method(method)).settings
    highest = {each.name: each.metadata["range"][1] for each in dataclasses.fields(kind) if each.name in settings}
    for name, value in highest.items():
        yield description | {"settings": settings | {name: value}}
        yield description | {"settings": settings | {name: value}, "space": description["space"] | {"boxes": 8}}
    yield description | {"settings": settings | highest}
    yield description | {"settings": []}
    yield description | {"space": description["space"] | {"sky": 100_000}}


def test_no_settings_make_a_small_file_take_much_memory(tmp_path):
    paths = []
    for path in (each for each in MODELS if each.stem != "edit"):
        contents = model_file.read(path)
        for number, description in enumerate(greedy_forms(contents)):
            paths.append(tmp_path / f"{path.stem}-{number}")
            model_file.write(paths[-1], contents._replace(description=description))
    done = subprocess.run([sys.executable, "-c", OPEN_EACH, MODELS[0], *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) < len(paths) / 2
