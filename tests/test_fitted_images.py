import http.client
import io
import json
import subprocess
import sys
import urllib.parse

import av
import numpy as np
import OpenEXR
import pytest
import torch
from browser import browser  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

import rayloom
from rayloom.captures.colours import extended_srgb, light_of_extended
from rayloom.captures.images import read_image
from rayloom.captures.whole_images import read_whole_image
from rayloom.cli.main import run
from rayloom.scene import metrics
from rayloom.signals.fitting import Batch
from rayloom.signals.image_source import ImageSource
from rayloom.synthetic.signals import land_map

CPU = torch.device("cpu")
WIDTH, HEIGHT = 384, 200


@pytest.fixture(scope="module")
def pixels():
    """A town by the sea."""
    return land_map(1024, HEIGHT)[:, -WIDTH:].copy()


@pytest.fixture(scope="module")
def picture(pixels, tmp_path_factory):
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("image") / "map.png")
    return path


@pytest.fixture(scope="module")
def fitted(picture):
    return rayloom.fit(picture, steps=500, device="cpu", output=picture.with_suffix(".rayloom"))


def psnr(picture, pixels):
    return metrics.psnr(torch.tensor(np.asarray(picture)), torch.tensor(pixels))


def drawn(path):
    """The picture that training is given, upright."""
    source = ImageSource(path, CPU)
    (width, height), seed = source.size, torch.zeros(1, dtype=torch.int32)
    source.draw_evenly(batch := Batch.zeros(source.domain, width * height, seed, 0, width * height))
    x, y = (batch.positions * source.resolution).long().T[[0, 1] if width >= height else [1, 0]]
    return torch.full((height, width, source.domain.channels), torch.nan).index_put_((y, x), batch.targets).numpy()


def test_it_beats_a_bilinear_image_of_as_many_parameters(fitted, pixels):
    share = fitted.regressor.size / pixels.size
    small = Image.fromarray(pixels).resize((round(WIDTH * share**0.5), round(HEIGHT * share**0.5)), Image.LANCZOS)
    baseline = psnr(small.resize((WIDTH, HEIGHT), Image.BILINEAR), pixels)
    assert share <= 0.5 and baseline < 26 and fitted.score["psnr"] > 36
    assert psnr(metrics.to_bytes(fitted.decode()), pixels) == pytest.approx(fitted.score["psnr"], abs=0.01)


def test_quality_rises_with_the_table(picture):
    scores = [
        rayloom.fit(picture, steps=200, settings={"log2_entries": log2}, device="cpu").score["psnr"]
        for log2 in (7, 10, 13)
    ]
    assert scores[0] + 2 < scores[1] < scores[2] - 2


def test_the_frequency_encoding_learns_nothing_itself_and_loses(picture, fitted):
    sines = rayloom.fit(picture, method="frequency", steps=500, device="cpu")
    assert sines.regressor.size == sines.regressor.decoders[0].network.size
    assert 17 < sines.score["psnr"] < fitted.score["psnr"] - 6


@pytest.mark.slow
def test_drawing_by_error_learns_a_small_town_in_a_large_sea_sooner(pixels, tmp_path, monkeypatch):
    Image.fromarray(np.pad(pixels[40:140, 80:180], ((450, 450), (450, 450), (0, 0)))).save(tmp_path / "a.png")
    options = {"steps": 200, "settings": {"batch": 4096}, "device": "cpu"}
    by_error = rayloom.fit(tmp_path / "a.png", **options).score["psnr"]
    monkeypatch.setattr(ImageSource, "draw", ImageSource.draw_evenly)
    assert by_error > rayloom.fit(tmp_path / "a.png", **options).score["psnr"] + 2


def test_a_seed_repeats_exactly(picture):
    first, second, other = (rayloom.fit(picture, steps=20, seed=seed, device="cpu").decode() for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, other)


@given(
    left=st.integers(0, 300),
    top=st.integers(0, 120),
    scale=st.integers(1, 6),
    size=st.tuples(*[st.integers(1, 12)] * 2),
)
def test_a_region_is_the_area_average_of_the_whole(fitted, left, top, scale, size):
    right, bottom = left + scale * size[0], top + scale * size[1]
    part = fitted.decode((left, top, right, bottom))
    assert torch.allclose(part, fitted.decode((0, top, WIDTH, bottom))[:, left:right], atol=1e-4)
    expected = part.view(size[1], scale, size[0], scale, 3).mean((1, 3))
    assert torch.allclose(fitted.decode((left, top, right, bottom), size), expected, atol=1e-4)


def test_enlarging_passes_through_the_pixels_and_stays_between_them(fitted, pixels):
    large = metrics.to_bytes(fitted.decode(size=(3 * WIDTH, 3 * HEIGHT)))
    assert psnr(large[1::3, 1::3], pixels) == pytest.approx(fitted.score["psnr"], abs=0.05)
    assert (
        psnr(large, np.asarray(Image.fromarray(pixels).resize((3 * WIDTH, 3 * HEIGHT), Image.BILINEAR)))
        > fitted.score["psnr"]
    )


def test_a_sparse_reduction_leaves_no_moire(tmp_path):
    """Four evenly spaced samples in 32 pixels would meet only black stripes, or only white ones."""
    Image.fromarray(np.tile(np.uint8([0, 255]).repeat(4), (64, 64))).save(tmp_path / "a.png")
    scene = rayloom.fit(tmp_path / "a.png", steps=200, settings={"log2_entries": 15}, device="cpu")
    assert scene.score["psnr"] > 25 and (next(scene.strips(None, (16, 2), samples=1)) - 0.5).abs().max() < 0.3


def test_as_a_scene_it_is_a_flat_picture(fitted):
    camera = fitted.history.cameras[0]
    shown = fitted.render(camera, normals=True)
    assert (shown.rgb - fitted.decode()).abs().max() < 0.01 and (shown.normal[..., 2] == -1).all()
    assert shown.depth.numpy() == pytest.approx(-camera.position[2], rel=1e-4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_turned_upright(pixels, tmp_path, orientation, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    for name in ("a.png", f"a.{suffix}"):
        Image.fromarray(pixels[:9, 60:74]).save(tmp_path / name, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert np.array_equal((255 * drawn(tmp_path / f"a.{suffix}")).round(), upright)


@pytest.mark.parametrize(
    ("mode", "suffix", "channels"),
    [
        *(("RGB", suffix, 3) for suffix in ("png", "jpg", "webp", "bmp", "tif")),
        *(
            ("L", "png", 1),
            ("1", "png", 1),
            ("I;16", "png", 1),
            ("P", "png", 3),
            ("RGBA", "png", 3),
            ("CMYK", "jpg", 3),
        ),
    ],
)
def test_every_kind_of_file_gives_what_a_capture_would(pixels, tmp_path, monkeypatch, mode, suffix, channels):
    monkeypatch.setattr("rayloom.captures.whole_images._STRIP_PIXELS", 7 * WIDTH)
    image = (
        Image.fromarray(pixels[..., 0] * np.uint16(257)) if mode == "I;16" else Image.fromarray(pixels).convert(mode)
    )
    image.save(path := tmp_path / f"a.{suffix}")
    whole = read_whole_image(path)
    assert whole.channels == channels and np.array_equal(whole.pixels, read_image(path, (WIDTH, HEIGHT)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_a_large_image_is_held_once_and_may_pass_pillows_limit(tmp_path):
    Image.new("RGB", (6000, 6000), "teal").save(path := tmp_path / "large.jpg")
    script = """
import pathlib, re, sys, PIL.Image
from rayloom.captures.whole_images import read_whole_image
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
PIL.Image.MAX_IMAGE_PIXELS, before = 10**6, peak()
read_whole_image(pathlib.Path(sys.argv[1]))
print((peak() - before) / 6000**2, PIL.Image.MAX_IMAGE_PIXELS)
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert 3.5 < float(done.stdout.split()[0]) < 5.5 and done.stdout.split()[1] == str(10**6)


@given(st.floats(0, 1e6))
def test_the_extended_curve_has_an_inverse(light):
    assert float(light_of_extended(torch.tensor(extended_srgb(np.array(light))))) == pytest.approx(light, 1e-5, 1e-7)


def test_hdr_keeps_its_highlights(pixels, tmp_path):
    light = (pixels / 255) ** 2.2 * np.geomspace(0.1, 3000, WIDTH)[:, None]
    OpenEXR.File({}, {"RGB": light.astype(np.float32)}).write(str(tmp_path / "a.exr"))
    scene = rayloom.fit(tmp_path / "a.exr", steps=500, device="cpu")
    rayloom.export(scene, tmp_path / "b.exr")
    result = OpenEXR.File(str(tmp_path / "b.exr")).channels()["RGB"].pixels
    assert light.max() > 1000 and np.median(np.abs(result / light - 1)[light > 10]) < 0.05
    assert scene.decode().max() == 1 and scene.score["psnr"] > 29

    with av.open(str(tmp_path / "a.hdr"), "w", format="image2pipe") as file:
        stream = file.add_stream("hdr", width=WIDTH, height=HEIGHT, pix_fmt="gbrpf32le")
        file.mux(stream.encode(av.VideoFrame.from_ndarray(light.astype(np.float32), "gbrpf32le")) + stream.encode())
    assert np.abs(drawn(tmp_path / "a.hdr") - drawn(tmp_path / "a.exr")).mean() < 0.01


def test_alpha_is_kept_and_hidden_colours_do_not_bleed(tmp_path):
    rgba = np.tile(np.array([[255, 0, 0, 255], [0, 255, 0, 0]], np.uint8).repeat(5, 0), (100, 6, 1))
    Image.fromarray(rgba).save(tmp_path / "a.png")
    scene = rayloom.fit(tmp_path / "a.png", steps=500, device="cpu")
    assert scene.decode(size=(1, 1))[0, 0].tolist() == pytest.approx([1, 0, 0, 0.5], abs=0.02)
    rayloom.export(scene, tmp_path / "b.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "b.png"), int) - rgba)[..., 3].mean() < 2
    rayloom.render_image(scene, tmp_path / "frames", background="blue")
    assert Image.open(tmp_path / "frames" / "00000.png").getpixel((7, 50)) == pytest.approx((0, 0, 255), abs=4)


def test_the_commands(fitted, picture, pixels, tmp_path, capsys):
    def result(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    model = picture.with_suffix(".rayloom")
    assert result("fit", picture, "-o", tmp_path / "a", "--steps", 100)["psnr"] > 22
    assert result("render", model, "-o", tmp_path / "whole")["frames"] == 1
    assert psnr(Image.open(tmp_path / "whole" / "00000.png"), pixels) == pytest.approx(fitted.score["psnr"], abs=0.05)
    result("render", model, "-o", tmp_path / "part", "--region", 10, 20, 110, 70, "--downscale", 2)
    result("export", model, "-o", tmp_path / "a.jpg", "--size", 77, 33)
    assert [Image.open(tmp_path / name).size for name in ("part/00000.png", "a.jpg")] == [(50, 25), (77, 33)]
    facts = result("info", model)
    assert facts["signal"]["width"] == WIDTH and facts["parameters"] == fitted.regressor.size


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit missing.png -o a", "missing.png: cannot be read"),
        ("fit notes.txt -o a", "is no image, mesh or volume"),
        ("fit cut.png -o a", "is truncated or damaged"),
        ("fit cut.hdr -o a", "no readable Radiance"),
        ("fit map.png -o map.png --force", "is the input itself"),
        ("fit map.png -o model", "already exists"),
        ("fit map.png -o a --method nglod", "fits only a mesh or a volume"),
        ("fit map.png -o a --method ngp", "choose from hash"),
        ("fit map.png -o a --set albedo=1", "no setting 'albedo'"),
        ("render model -o a --orbit", "--orbit does not apply"),
        ("render model -o a --region 0 0 385 10", "leaves the 384x200 image"),
        ("render model -o a --size 0 5", "is empty"),
        ("render model -o a --detail 2", "only a model of the method nglod"),
        ("render model -o a.png", "use export"),
        ("export model -o a.ply", "choose from .png"),
        ("bake model -o a", "a fitted image has no field"),
    ],
)
def test_mistakes_get_one_line(fitted, picture, tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    fitted.save("model")
    for name, end in (("map.png", None), ("cut.png", 999), ("cut.hdr", 999)):
        (tmp_path / name).write_bytes(picture.read_bytes()[:end])
    assert run(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and not list(tmp_path.glob("a*"))


@pytest.fixture
def viewer(fitted):
    with rayloom.view(fitted, port=0, block=False, title="</title><b>$map") as served:
        yield served


def test_the_viewer_serves_tiles_to_its_own_page_alone(viewer, fitted):
    def get(path, **headers):
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(viewer.url).netloc)
        connection.request("GET", path, headers=headers)
        return connection.getresponse()

    tile = np.asarray(Image.open(io.BytesIO(get("/tile/0/1/0").read())))
    assert viewer.url.startswith("http://127.0.0.1:") and psnr(metrics.to_bytes(fitted.decode())[:, 256:], tile) > 60
    assert [get(f"/tile/{name}").status for name in ("0/2/0", "2/0/0", "-4/0/0", "x")] == [404] * 4
    assert get("/", Host="example.invalid").status == get("/", Origin="http://example.invalid").status == 403


def test_the_page_pans_and_zooms(viewer, fitted, browser):  # noqa: F811
    def shown():
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        page.wait_for_selector("body[aria-busy=false]")
        return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[:140]  # above the caption

    with browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}) as page:
        page.goto(viewer.url)
        assert page.title() == "</title><b>$map" and psnr(metrics.to_bytes(fitted.decode())[:140], shown()) > 60
        page.mouse.move(96, 50)
        page.mouse.wheel(0, -300)
        page.wait_for_selector("text=200% at 144, 75")
        page.mouse.down()
        page.mouse.move(56, 30)
        page.mouse.up()
        assert psnr(metrics.to_bytes(fitted.decode((68, 35, 260, 105), (WIDTH, 140))), shown()) > 60


@pytest.mark.slow
def test_a_real_photograph(data):
    scene = rayloom.fit(data / "albert.exr", steps=1000, device="cpu")
    assert scene.regressor.size <= 1024**2 / 2 and scene.score["psnr"] > 36
