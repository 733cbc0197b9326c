"""HEIF and OpenEXR files, written here."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import ExifTags, Image
from test_images import linear_profile

from rayloom.captures import images
from rayloom.captures.colours import CHROMATICITIES
from rayloom.captures.images import read_header, read_image
from rayloom.errors import RayloomError

OpenEXR = pytest.importorskip("OpenEXR")
pytest.importorskip("pi_heif")


def box(name, *parts):
    content = b"".join(parts)
    return struct.pack(">I4s", 8 + len(content), name) + content


def write_heif(path, rgb, *, bits=8, primaries=1, curve=13, icc=None, quarter_turns=0, tag=1):
    """One lossless HEVC frame of `rgb`, from 0 to 1, in the smallest container that describes it."""
    (height, width), top = rgb.shape[:2], 2**bits - 1
    luma = rgb @ [0.299, 0.587, 0.114]
    planes = np.stack([luma, (rgb[..., 2] - luma) / 1.772, (rgb[..., 0] - luma) / 1.402]) * top
    planes[1:] += 2 ** (bits - 1)
    frame = av.VideoFrame(width, height, "yuv444p" if bits == 8 else "yuv444p10le")
    frame.pts = 0
    for plane, values in zip(frame.planes, np.rint(planes).clip(0, top), strict=True):
        plane.update(values.astype(np.uint8 if bits == 8 else "<u2").tobytes())
    with av.open(video := io.BytesIO(), "w", "mp4") as container:
        settings = (
            f"lossless=1:bframes=0:log-level=none:range=full:colormatrix=6:colorprim={primaries}:transfer={curve}"
        )
        stream = container.add_stream("libx265", options={"x265-params": settings})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, frame.format.name
        container.mux(stream.encode(frame) + stream.encode())
    with av.open(io.BytesIO(video.getvalue())) as container:
        configuration, coded = container.streams[0].codec_context.extradata, bytes(next(container.demux()))

    exif, plain = Image.Exif(), bytes(4)
    exif[ExifTags.Base.Orientation] = tag
    items = {b"hvc1": coded, b"Exif": struct.pack(">I", 6) + exif.tobytes()}
    colour = b"prof" + icc if icc else b"nclx" + struct.pack(">3HB", primaries, curve, 6, 0x80)
    properties = [box(b"hvcC", configuration), box(b"ispe", plain, struct.pack(">2I", width, height))]
    properties += [box(b"colr", colour), box(b"irot", bytes([quarter_turns]))]
    start = box(b"ftyp", b"heic", plain, b"mif1heic")
    first = len(start) + 8
    places = struct.pack(">3H2I3H2I", 1, 0, 1, first, len(coded), 2, 0, 1, first + len(coded), len(items[b"Exif"]))
    entries = [box(b"infe", struct.pack(">B3x2H4sx", 2, item, 0, kind)) for item, kind in enumerate(items, 1)]
    meta = [
        box(b"hdlr", plain, plain, b"pict", bytes(13)),
        box(b"pitm", plain, b"\0\1"),
        box(b"iloc", plain, b"\x44\0\0\2", places),
        box(b"iinf", plain, b"\0\2", *entries),
        box(b"iref", plain, box(b"cdsc", struct.pack(">3H", 2, 1, 1))),
        box(b"iprp", box(b"ipco", *properties), box(b"ipma", plain, struct.pack(">IH5B", 1, 1, 4, 0x81, 2, 3, 0x84))),
    ]
    path.write_bytes(start + box(b"mdat", *items.values()) + box(b"meta", plain, *meta))
    return path


@pytest.mark.parametrize(("quarter_turns", "tag"), [(0, 1), (1, 8), (2, 3), (3, 6)])
@pytest.mark.parametrize("bits", [8, 10])
def test_a_heif_is_turned_exactly_once(tmp_path, quarter_turns, tag, bits):
    rgb = np.random.default_rng(0).random((64, 128, 3))
    path = write_heif(tmp_path / "a.HEIC", rgb, bits=bits, quarter_turns=quarter_turns, tag=tag)
    header, upright = read_header(path), np.rot90(255 * rgb, quarter_turns)
    assert header.upright_size == upright.shape[1::-1]
    pixels = read_image(path, header.upright_size, header.orientation)
    np.testing.assert_allclose(pixels[..., :3], upright, atol=2 if bits == 8 else 1)
    assert (pixels[..., 3] == 255).all()


@pytest.mark.parametrize(
    ("options", "signal", "name", "expected"),
    [
        ({"primaries": 12}, (0.9175, 0.2003, 0.1386), "Display P3", (255, 0, 0)),
        ({"primaries": 12, "bits": 10}, (0.7, 0.5, 0.3), "Display P3", (187, 125, 66)),
        ({"curve": 8, "bits": 10}, (0.2158,) * 3, "linear", (128,) * 3),
        ({"primaries": 9, "curve": 18, "bits": 10}, (0.38,) * 3, "BT.2020 HLG", (100,) * 3),  # a grey card: 26 nits
        ({"primaries": 9, "curve": 16, "bits": 10}, (0.38,) * 3, "BT.2020 PQ", (100,) * 3),
        ({"icc": linear_profile(b"RGB ", b"Straight")}, (0.5, 0.5, 0.2158), "Straight", (188, 188, 128)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_heifs_colours(tmp_path, options, signal, name, expected):
    path = write_heif(tmp_path / "a.heic", np.full((64, 64, 3), signal), **options)
    assert read_header(path).colour_space == name
    np.testing.assert_allclose(read_image(path, (5, 5))[2, 2, :3], expected, atol=3)


def write_exr(path, values, dtype=np.float32, **header):
    channels = {name: np.full((4, 6), value, dtype) for name, value in values.items()}
    OpenEXR.File({"type": OpenEXR.scanlineimage} | header, channels).write(str(path))
    return path


GREY = 0.2158  # 128 in sRGB
LAYERS = {f"View.{layer}.{name}": value for layer, value in (("Combined", GREY), ("AO", 1)) for name in "RGB"}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"R": GREY, "G": 0.001, "B": 7}, (128, 3, 255, 255)),
        ({"R": GREY / 4, "G": 0.25, "B": 0, "A": 0.25}, (128, 255, 0, 64)),
        ({"R": 0, "G": 0, "B": 0, "A": 0}, (0, 0, 0, 0)),
        ({"R": np.nan, "G": np.inf, "B": -np.inf, "A": np.inf}, (0, 255, 0, 255)),
        ({"Y": GREY, "Z": 5}, (128, 128, 128, 255)),
        ({"Y": GREY / 2, "A": 0.5}, (128, 128, 128, 128)),
        (LAYERS, (128, 128, 128, 255)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_exrs_colours(tmp_path, values, expected, dtype):
    path = write_exr(tmp_path / "a.exr", values, dtype)
    assert read_header(path) == ((6, 4), 1, "linear")
    np.testing.assert_array_equal(read_image(path, (6, 4))[1, 1], expected)


def test_an_exrs_primaries_are_converted(tmp_path):
    red = {"R": 0.6131, "G": 0.0702, "B": 0.0206}  # sRGB's, in ACEScg
    path = write_exr(tmp_path / "a.exr", red, chromaticities=CHROMATICITIES["ACEScg"])
    assert read_header(path).colour_space == "linear ACEScg"
    np.testing.assert_allclose(read_image(path, (6, 4))[0, 0], (255, 0, 0, 255), atol=1)


def window(*corners):
    return tuple(np.array(corner, np.int32) for corner in corners)


def test_an_exr_shows_its_display_window(tmp_path):
    windows = {"dataWindow": window((-1, 3), (4, 6)), "displayWindow": window((1, 1), (8, 8))}
    path, expected = write_exr(tmp_path / "a.exr", {"Y": 1, "A": 1}, **windows), np.zeros((8, 8, 4))
    expected[2:6, :4] = 255
    assert read_header(path).size == (8, 8)
    np.testing.assert_array_equal(read_image(path, (8, 8)), expected)


def test_exrs_that_cannot_be_honoured_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 23)
    refused = {
        "no single layer": write_exr(tmp_path / "depth.exr", {"Z": 1}),
        "chroma": write_exr(tmp_path / "chroma.exr", {"Y": 1, "RY": 0, "BY": 0}),
        "megapixels": write_exr(tmp_path / "hidden.exr", {"Y": 1}, displayWindow=window((0, 0), (1, 1))),
        "chromaticities|damaged": write_exr(tmp_path / "flat.exr", {"Y": 1}, chromaticities=(0.0,) * 8),
    }
    for cause, path in refused.items():
        with pytest.raises(RayloomError, match=f"{path.name}: .*({cause})"):
            read_header(path)


@pytest.mark.parametrize("kept", [0.02, 0.5, 0.97])
def test_a_truncated_file_is_one_line_that_names_it(tmp_path, kept):
    for path in (write_exr(tmp_path / "cut.exr", LAYERS), write_heif(tmp_path / "cut.heic", np.zeros((64, 64, 3)))):
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
        with pytest.raises(RayloomError, match=rf"^.*{path.name}: is truncated.*$"):
            read_image(path, (4, 4))


def test_a_real_exr(data):
    pixels = read_image(data / "albert.exr", (256, 256))
    assert (pixels[..., 3] == 255).all() and 60 < pixels[..., :3].mean() < 180 and pixels[..., 0].std() > 30
