"""Headless Chromium with WebGL2 in software. A test module takes the fixture with `from browser import browser`."""

import os
import shutil

import pytest
from page_client import CHROMIUM_FLAGS

_running = []  # each module's import is a fixture of its own, and Playwright can be started only once


@pytest.fixture(scope="session")
def browser():
    if _running:
        yield _running[0]
        return
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("RAYLOOM_BROWSER_REQUIRED") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS) as launched,
    ):
        _running.append(launched)
        yield launched
        _running.clear()
