import dataclasses
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rayloom
from rayloom.api.models import METHODS, find_method
from rayloom.api.signals import SIGNAL_METHODS, find_signal_method
from rayloom.signals.cloud_source import VolumeSettings
from rayloom.signals.shape_source import ShapeSettings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_example_trains_its_own_field():
    command = [sys.executable, str(ROOT / "examples" / "own_field.py"), "200"]
    assert float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]) > 21


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, still_life, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-capture").symlink_to(still_life.source)
    train = rayloom.train
    monkeypatch.setattr(rayloom, "train", lambda capture, seconds, **options: train(capture, steps=20, **options))
    (tmp_path / "example.py").write_text("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert runpy.run_path("example.py").keys() & {"rayloom", "torch"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_is_documented(method):
    text = "".join((ROOT / "docs" / name).read_text() for name in ("training.md", "methods.md"))
    assert [
        each.name for each in dataclasses.fields(find_method(method).settings) if f"`{each.name}`" not in text
    ] == []


def test_every_setting_of_fit_is_documented():
    text = (ROOT / "docs" / "fitting.md").read_text()
    kinds = [ShapeSettings, VolumeSettings, *(find_signal_method(name).settings for name in SIGNAL_METHODS)]
    assert [each.name for kind in kinds for each in dataclasses.fields(kind) if f"`{each.name}`" not in text] == []
