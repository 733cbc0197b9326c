"""Decoding, colour, orientation and area averaging of image files."""

import struct
import subprocess
import sys

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from rayloom.captures import images, resizing
from rayloom.captures.images import read_header, read_image
from rayloom.captures.resizing import coarsest
from rayloom.errors import RayloomError


def noise(height, width, channels=4, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), dtype=np.uint8)


def linear_profile(space, name=b""):
    """A small ICC profile with a gamma of 1: grey, or sRGB's primaries."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {b"wtpt": white, b"kTRC": curve}
    if space == b"RGB ":
        tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve, b"rXYZ": xyz(0.4361, 0.2225, 0.0139)}
        tags |= {b"gXYZ": xyz(0.3851, 0.7169, 0.0971), b"bXYZ": xyz(0.1431, 0.0606, 0.7141)}
    if name:
        tags[b"desc"] = b"desc" + struct.pack(">4xI", len(name) + 1) + name + bytes(80)
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(content))
        body += content
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    return (header + white[8:]).ljust(128, b"\0") + table + body


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_lossless_files_come_back_exactly(tmp_path, suffix):
    pixels, path = noise(6, 9), tmp_path / f"a.{suffix}"
    Image.fromarray(pixels).save(path, lossless=True, exact=True)
    np.testing.assert_array_equal(read_image(path, (9, 6)), pixels)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "expected"),
    [
        ("1", 1, "png", {}, (255, 255, 255, 255)),
        ("L", 90, "jpg", {}, (90, 90, 90, 255)),
        ("LA", (90, 40), "png", {}, (90, 90, 90, 40)),
        ("P", (10, 20, 30), "png", {}, (10, 20, 30, 255)),
        ("P", (10, 20, 30), "png", {"transparency": b"\x50"}, (10, 20, 30, 80)),
        ("RGB", (10, 20, 30), "png", {"transparency": (10, 20, 30)}, (10, 20, 30, 0)),
        ("RGB", (10, 20, 30), "bmp", {}, (10, 20, 30, 255)),
        ("I;16", 100 * 257, "png", {}, (100, 100, 100, 255)),
        ("I;16", 100 * 257, "png", {"transparency": 100 * 257}, (100, 100, 100, 0)),
        ("I;16B", 100 * 257, "tiff", {}, (100, 100, 100, 255)),
        ("CMYK", (255, 0, 55, 0), "jpg", {}, (0, 255, 200, 255)),
        ("CMYK", (255, 0, 55, 0), "tiff", {}, (0, 255, 200, 255)),
        ("RGBA", (128, 128, 0, 70), "png", {"icc_profile": linear_profile(b"RGB ")}, (188, 188, 0, 70)),
        ("P", (128, 128, 0), "png", {"icc_profile": linear_profile(b"RGB ")}, (188, 188, 0, 255)),
        ("L", 128, "jpg", {"icc_profile": linear_profile(b"GRAY")}, (188, 188, 188, 255)),
        ("I;16", 128 * 257, "png", {"icc_profile": linear_profile(b"GRAY")}, (188, 188, 188, 255)),
        ("RGB", (128, 9, 0), "png", {"icc_profile": linear_profile(b"GRAY")}, (128, 9, 0, 255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_colours(tmp_path, mode, colour, suffix, options, expected):
    path = tmp_path / f"a.{suffix}"
    Image.new(mode, (8, 8), colour).save(path, **options)
    np.testing.assert_allclose(read_image(path, (8, 8))[3, 3], expected, atol=1)


def test_an_srgb_profile_changes_nothing(tmp_path):
    pixels, profile = noise(20, 20), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (20, 20)), pixels)


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_are_turned_only_on_request(tmp_path, suffix, orientation):
    pixels, path = noise(4, 7), tmp_path / f"a.{suffix}"
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(image)
    image.save(path, exif=image.getexif(), lossless=True, exact=True)
    header = read_header(path)
    assert (header.size, header.upright_size, header.orientation) == ((7, 4), upright.size, orientation)
    np.testing.assert_array_equal(read_image(path, (7, 4)), pixels)
    np.testing.assert_array_equal(read_image(path, upright.size, orientation), np.asarray(upright))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 13), min_size=4, max_size=4), st.booleans())
def test_resizing_is_the_area_mean_of_premultiplied_colour(tmp_path_factory, sides, opaque):
    height, width, rows, columns = sides
    pixels, path = noise(height, width), tmp_path_factory.getbasetemp() / "resized.png"
    pixels[..., 3] = 255 if opaque else pixels[..., 3] // 64 * 3
    Image.fromarray(pixels).save(path)
    premultiplied = pixels.astype(float)
    premultiplied[..., :3] *= premultiplied[..., 3:]
    mean = premultiplied.repeat(rows, 0).repeat(columns, 1).reshape(rows, height, columns, width, 4).mean((1, 3))
    result, covered = read_image(path, (columns, rows)), mean[..., 3] > 0
    np.testing.assert_allclose(result[..., 3], mean[..., 3], atol=0.501)
    np.testing.assert_allclose(result[covered][:, :3], mean[covered][:, :3] / mean[covered][:, 3:], atol=0.501)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff", "bmp"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.9])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_a_truncated_image_is_one_line_that_names_it(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(noise(40, 40, 3)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(RayloomError, match=rf"^.*cut\.{suffix}: is (truncated|not a readable).*$"):
        read_image(path, (40, 40))


def test_images_that_cannot_be_honoured_are_refused(tmp_path, monkeypatch):
    Image.new("F", (4, 4)).save(tmp_path / "float.tiff")
    Image.new("RGB", (4, 4)).save(tmp_path / "profile.png", icc_profile=b"no profile")
    Image.new("RGB", (5, 5)).save(tmp_path / "large.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 24)
    causes = {"float.tiff": "32-bit", "profile.png": "colour profile", "large.png": "megapixels", "a.HDR": "HDR im"}
    for name, cause in (causes | {"gone.png": "cannot be read"}).items():
        with pytest.raises(RayloomError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name, (4, 4))


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    Image.fromarray(noise(40, 40)).save(tmp_path / "heavy.png")
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    with pytest.raises(RayloomError, match=r"heavy\.png: is larger than"):
        read_header(tmp_path / "heavy.png")


def test_the_header_names_the_colour_space(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profiles = [(None, "sRGB"), (srgb, "sRGB"), (linear_profile(b"RGB ", b"Straight\n light"), "Straight light")]
    for profile, name in [*profiles, (linear_profile(b"RGB "), "an unnamed ICC profile")]:
        Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg", icc_profile=profile)
        assert read_header(tmp_path / "a.jpg").colour_space == name


@pytest.mark.parametrize("channels", [3, 4])
def test_sixteen_bit_colour(tmp_path, channels):
    pixels, form = noise(6, 10, channels).astype(np.uint16) * 257, "rgb48" if channels == 3 else "rgba64"
    for codec, order in (("png", "be"), ("tiff", "le")):
        encoder = av.CodecContext.create(codec, "w")
        encoder.width, encoder.height, encoder.pix_fmt = 10, 6, form + order
        packets = encoder.encode(av.VideoFrame.from_ndarray(pixels, form + order)) + encoder.encode()
        (tmp_path / "deep").write_bytes(bytes(packets[0]))
        np.testing.assert_array_equal(read_image(tmp_path / "deep", (10, 6))[..., :channels], pixels // 257)


def waves(height, width):
    """Detail down to a few pixels, so that a shift by a fraction of one shows."""
    y, x = np.mgrid[:height, :width]
    grey = 128 + 50 * np.sin(x / 9) + 40 * np.sin(y / 7) + 15 * np.sin(x + 0.8 * y)
    return np.dstack([grey + 20 * np.sin(y / 40), grey, grey - 10]).astype(np.uint8)


@pytest.mark.parametrize(
    ("whole", "size", "block"),
    [
        ((640, 480), (320, 240), 2),
        ((640, 480), (80, 60), 8),
        ((640, 480), (253, 190), 1),
        ((643, 477), (71, 53), 2),
        ((643, 477), (37, 27), 4),
        ((643, 477), (17, 13), 8),
        ((64, 48), (100, 75), 1),
    ],
)
@pytest.mark.parametrize("orientation", [1, 7])
def test_a_reduced_jpeg_is_the_area_mean_to_about_a_level(tmp_path, whole, size, block, orientation):
    Image.fromarray(waves(*whole[::-1])).save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as decoded:
        decoded.save(tmp_path / "a.png")
    assert coarsest(whole, size) == block
    size = size[::-1] if orientation > 4 else size
    got, exact = (read_image(tmp_path / name, size, orientation).astype(int) for name in ("a.jpg", "a.png"))
    assert np.sqrt(((got - exact) ** 2).mean()) < 1.1 and np.abs(got - exact).max() <= 3


def test_a_reduced_jpeg_keeps_its_profile(tmp_path):
    Image.new("RGB", (32, 32), (128, 128, 0)).save(tmp_path / "a.jpg", icc_profile=linear_profile(b"RGB "))
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg", (8, 8))[3, 3], (188, 188, 0, 255), atol=1)


@pytest.mark.parametrize("size", [(32, 16), (8, 4)])
def test_a_phones_jpeg_with_a_second_picture_gives_the_first(tmp_path, size):
    first, exif = Image.new("RGB", (32, 16), (200, 40, 90)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("L", (8, 4))], exif=exif)
    assert read_header(tmp_path / "a.jpg") == ((32, 16), 6, "sRGB")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg", size)[2, 2], (200, 40, 90, 255), atol=2)


def test_strips_join_without_a_seam(tmp_path, monkeypatch):
    pixels = noise(50, 30)
    pixels[:25, :, 3] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    at_once = read_image(tmp_path / "a.png", (13, 21))
    monkeypatch.setattr(resizing, "_STRIP_PIXELS", 200)
    np.testing.assert_allclose(read_image(tmp_path / "a.png", (13, 21)), at_once, atol=1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (30, 50)), pixels)


def test_common_formats_need_no_rare_library(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    (tmp_path / "a.exr").write_bytes(b"v/1\x01")
    code = """
import sys, pathlib
sys.modules["pi_heif"] = sys.modules["OpenEXR"] = None
from rayloom.captures.images import read_header
for name in sys.argv[1:]:
    print(read_header(pathlib.Path(name)).size)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "a.jpg", tmp_path / "a.exr"], capture_output=True)
    assert done.stdout.strip() == b"(4, 4)" and b"a.exr: needs the package OpenEXR" in done.stderr
