"""The exported web page, in headless Chromium."""

import io
import logging

import numpy as np
import pytest
from browser import browser  # noqa: F401
from page_client import Page
from PIL import Image

import rayloom
from rayloom.api import bake
from rayloom.cli.main import run
from rayloom.scene.metrics import psnr, to_bytes

TITLE = "</script><b>$title</b> & </title> café 東京"


@pytest.fixture(scope="module")
def path(baked, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "a #1 scene.html"
    rayloom.export(baked("snerg"), path, title=TITLE)
    return path


@pytest.fixture
def page(browser, path):  # noqa: F811
    page = Page(browser, path, has_touch=True)
    yield page
    page.tab.close()
    assert page.requests == page.errors == []


def at_rest(page):
    page.tab.wait_for_timeout(350)
    page.tab.locator("canvas[width='200']").wait_for()
    shot = page.tab.screenshot(style="h1, p { display: none }")
    return np.array(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)


def test_it_draws_what_the_baked_scene_does(page, baked, still_life):
    scene, camera = baked("snerg"), still_life.held_out[0].camera
    assert psnr(page.picture(camera), to_bytes(scene.render(camera).rgb)) > 42
    assert page.psnr(still_life.held_out) > rayloom.evaluate(scene, still_life).psnr - 0.3


def test_it_draws_nested_boxes_and_the_sky(browser, baked_outdoors, landscape, tmp_path):  # noqa: F811
    scene = baked_outdoors("snerg")
    rayloom.export(scene, tmp_path / "garden.html")
    page = Page(browser, tmp_path / "garden.html")
    afar = np.add(scene.space.centre, scene.space.radius * np.array([5, 1, 1]))
    for camera in (
        landscape.held_out[0].camera,
        rayloom.Camera.looking_at(afar, scene.space.centre, width=90, height=60, focal=40),
    ):
        assert psnr(page.picture(camera), to_bytes(scene.render(camera).rgb)) > 38
    assert page.tab.title() == "garden"
    page.tab.close()


def test_its_title_stays_text(page):
    assert page.tab.title() == page.tab.inner_text("h1") == TITLE and page.tab.locator("b").count() == 0


def test_it_turns_when_dragged_zooms_and_goes_back(page):
    first, mouse = at_rest(page), page.tab.mouse
    assert (first < 240).any(2).mean() > 0.1
    mouse.move(100, 80)
    mouse.down()
    mouse.move(150, 80, steps=3)
    mouse.up()
    turned = at_rest(page)
    assert np.abs(turned - first).mean() > 5
    mouse.wheel(0, 400)
    assert (at_rest(page) < 240).mean() < 0.6 * (turned < 240).mean()
    mouse.dblclick(100, 80)
    assert np.abs(at_rest(page) - first).mean() < 0.1


def test_one_finger_turns_it_and_two_zoom(page):
    session = page.tab.context.new_cdp_session(page.tab)

    def swipe(*stops):
        for kind, columns in zip(("touchStart", "touchMove", "touchEnd"), (*stops, ()), strict=True):
            points = [{"x": x, "y": 80, "id": finger} for finger, x in enumerate(columns)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return at_rest(page)

    first, turned = at_rest(page), swipe([60], [120])
    assert np.abs(turned - first).mean() > 5
    assert (swipe([20, 180], [60, 140]) < 240).mean() < 0.6 * (turned < 240).mean()


@pytest.mark.parametrize("form", [None, "nerftree"])
@pytest.mark.slow
def test_other_scenes_are_baked_for_it(form, browser, trained, baked, still_life, tmp_path, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr(bake, "_default_budget", lambda *_: bake.Budget(steps=30))
    scene = baked(form) if form else trained
    scene.save(tmp_path / "a")
    with caplog.at_level(logging.WARNING):
        assert run(["export", str(tmp_path / "a"), "-o", str(tmp_path / "a.html"), "--title", "x"]) == 0
    page = Page(browser, tmp_path / "a.html")
    assert "baking as snerg first" in caplog.text
    assert page.psnr(still_life.held_out) > rayloom.evaluate(scene, still_life).psnr - 2.5
    page.tab.close()
