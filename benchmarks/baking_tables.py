"""Baked scenes beside their fields, and their web pages."""

import shutil
import time
from collections.abc import Iterator

from bench import Bench, Row
from engine_tables import frame_milliseconds
from page_client import CHROMIUM_FLAGS, Page

import rayloom
from rayloom.api.models import FORMS, METHODS


def baking(bench: Bench) -> Iterator[Row]:
    """Baked forms"""
    baked = bench.scratch / "baked.rayloom"
    for capture in bench.captures:
        bench.train(capture, *(("--seconds", bench.options.seconds[0]) if bench.options.seconds else ()))
        field = bench.command("eval", bench.model, capture)["psnr"]
        for form in bench.options.form or [form for form in FORMS if form not in METHODS]:
            line = ("bake", bench.model, "-o", baked, "--force", "--as", form)
            for tuning in (("--capture", capture), ()):
                bench.command(*line, *tuning, "--steps", 21, "--set", "resolution=64")  # compiles
                result = bench.command(*line, *tuning)
                yield {
                    "Capture": capture.name,
                    "Field": f"{field:.2f}",
                    "Form": form,
                    "Tuned against": "photographs" if tuning else "the field",
                    "PSNR": f"{bench.command('eval', baked, capture)['psnr']:.2f}",
                    "Frame": f"{frame_milliseconds(bench, baked, capture):.{2 if bench.gpu else 0}f} ms",
                    "Baking": f"{result['wall']:.1f} s",
                    "Peak memory": f"{result['gigabytes']:.1f} GB",
                    "Resolution": str(result["resolution"]),
                    "File": f"{result['megabytes']:.0f} MB",
                }


def pages(bench: Bench) -> Iterator[Row]:
    """Web pages in headless Chromium"""
    from playwright.sync_api import sync_playwright  # the other tables run without it

    baked, path = bench.scratch / "baked.rayloom", bench.scratch / "page.html"
    for capture in bench.captures:
        bench.train(capture)
        bench.command("bake", bench.model, "-o", baked, "--force", "--capture", capture)
        bench.command("export", baked, "-o", path, "--force")
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
            began = time.perf_counter()
            page, opened = Page(browser, path), time.perf_counter()
            score = page.psnr(rayloom.load_capture(capture).holding_out(8).held_out)
        yield {
            "Capture": capture.name,
            "Size": f"{path.stat().st_size / 1e6:.1f} MB",
            "Opens in": f"{opened - began:.1f} s",
            "PSNR, baked": f"{bench.command('eval', baked, capture)['psnr']:.2f}",
            "PSNR, page": f"{score:.2f}",
            "Requests": str(len(page.requests)),
        }
