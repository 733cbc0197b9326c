import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from rayloom.captures import video
from rayloom.captures.poses import frame_choice
from rayloom.captures.poses.shots import from_video
from rayloom.captures.video import open_video
from rayloom.errors import RayloomError
from rayloom.progress import silent

LUMA = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}  # red's and blue's share, by H.273's code
SRGB_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
PATCHES = np.array([[190, 60, 50], [60, 170, 80], [50, 70, 180], [118, 118, 118], [20, 20, 20], [180, 140, 110]])


def write(path, frames, *, codec="libx264", pixels="yuv420p", times=None, prepare=None, options=None, **muxing):
    frames = [av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each for each in frames]
    with av.open(path, "w", container_options=muxing) as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = frames[0].width, frames[0].height, pixels
        if prepare:
            prepare(stream)
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def first_picture(path):
    opened = open_video(path)
    return next(opened.pictures([next(opened.previews())[0]]))


def texture(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))


def pan(offsets, side=128):
    wall = texture(4 * (max(offsets) // 4) + side + 4, side)
    return [np.ascontiguousarray(wall[:, offset : offset + side]) for offset in offsets]


def patch_video(path, signal, *, matrix, stated=None, full=False, bits=8, curve=2, primaries=2, height=32):
    """Stripes of (stripes, 3) R'G'B', encoded here so that FFmpeg's conversion is not checked against itself."""
    red, blue = LUMA[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    yuv = np.stack([luma, (signal[:, 2] - luma) / (2 - 2 * blue), (signal[:, 0] - luma) / (2 - 2 * red)], 1)
    unit = 2 ** (bits - 8)
    codes = (
        yuv * (2**bits - 1) + [0, 128 * unit, 128 * unit] if full else (yuv * [219, 224, 224] + [16, 128, 128]) * unit
    )
    frame = av.VideoFrame(64 * len(signal), height, pixels := "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, levels in zip(frame.planes, np.rint(codes.T), strict=True):
        rows = np.zeros((plane.height, plane.line_size // (1 + (bits > 8))), np.uint8 if bits == 8 else "<u2")
        rows[:, : plane.width] = np.repeat(levels, plane.width // len(signal))
        plane.update(rows.tobytes())

    def tag(target):
        target.colorspace, target.color_range = stated or matrix, 2 if full else 1
        target.color_trc, target.color_primaries = curve, primaries

    tag(frame)
    return write(path, [frame], pixels=pixels, prepare=lambda stream: tag(stream.codec_context), options={"qp": "0"})


def stripes(path):
    return first_picture(path)[16, 32::64].astype(int)


def linear(srgb):
    return ((srgb / 255 + 0.055) / 1.055) ** 2.4


def hlg(light):
    """The signal for BT.2020 light in nits."""
    scene = light / 1000 * (light @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (1 / 1.2 - 1)
    return np.where(
        scene < 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log((12 * scene - 0.284669).clip(1e-9)) + 0.559911
    )


def pq(light):
    power = (light / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "name"), [(1, "BT.709"), (6, "BT.601"), (9, "BT.2020")])
def test_matrices_and_ranges(tmp_path, matrix, name, full, bits):
    path = patch_video(tmp_path / "a.mp4", PATCHES / 255, matrix=matrix, full=full, bits=bits)
    assert np.abs(stripes(path) - PATCHES).max() <= 2
    assert str(open_video(path).colours) == f"{name}, {'full' if full else 'limited'} range, converted to sRGB"


@pytest.mark.parametrize(("matrix", "repeats", "height"), [(6, 1, 32), (1, 4, 720)])
def test_an_unstated_matrix_follows_from_the_size(tmp_path, matrix, repeats, height):
    patches = np.tile(PATCHES, (repeats, 1))
    path = patch_video(tmp_path / "a.mp4", patches / 255, matrix=matrix, stated=2, height=height)
    assert np.abs(stripes(path) - patches).max() <= 2


@pytest.mark.parametrize(("encode", "curve", "name"), [(hlg, 18, "HLG"), (pq, 16, "PQ")])
def test_hdr_keeps_midtones_and_compresses_highlights(tmp_path, encode, curve, name):
    nits = np.concatenate([203 * linear(PATCHES) @ SRGB_TO_BT2020.T, np.outer([203, 400, 1000], [1, 1, 1])])
    path = patch_video(tmp_path / "a.mov", encode(nits), matrix=9, bits=10, curve=curve, primaries=9)
    seen = stripes(path)
    assert np.abs(seen[:-3] - PATCHES).max() <= 3
    assert np.abs(seen[-3:] - [[231], [245], [251]]).max() <= 1
    assert str(open_video(path).colours) == f"BT.2020, limited range, BT.2020 primaries, {name}, tone-mapped to sRGB"


def test_wide_primaries_become_srgb(tmp_path):
    signal = 1.055 * (linear(PATCHES) @ SRGB_TO_BT2020.T) ** (1 / 2.4) - 0.055
    path = patch_video(tmp_path / "a.mp4", signal, matrix=9, bits=10, curve=1, primaries=9)
    assert np.abs(stripes(path) - PATCHES).max() <= 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_the_display_matrix_is_applied(tmp_path, quarters, mirrored):
    stored = texture(64, 32)[..., [0, 0, 0]].copy()
    path = write(
        tmp_path / "a.mp4",
        [stored],
        options={"qp": "0"},
        prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored),  # anticlockwise
    )
    shown = np.rot90(stored, quarters)[:, :: -1 if mirrored else 1]
    assert np.abs(first_picture(path).astype(int) - shown).max() <= 3


@pytest.mark.parametrize(("aspect", "shape"), [(Fraction(3, 2), (96, 32)), (Fraction(1, 2), (64, 64))])
def test_pixels_become_square_before_turning(tmp_path, aspect, shape):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = aspect
        stream.set_display_rotation(90)

    assert first_picture(write(tmp_path / "a.mp4", [texture(64, 32)], prepare=prepare)).shape == (*shape, 3)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}),
        ("a.mov", "libx265", {"x265-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:log-level=none"}),
        ("a.mts", "libx264", {"g": "12"}),
        ("a.avi", "mpeg4", {"g": "12", "bf": "2"}),
        ("a.webm", "libvpx-vp9", {"g": "12"}),
    ],
)
@pytest.mark.parametrize("ample", [1200, 20, 4], ids=["every frame", "reference frames", "key frames"])
def test_pictures_are_the_previews_that_were_chosen(tmp_path, monkeypatch, name, codec, options, ample):
    monkeypatch.setattr(video, "_AMPLE_FRAMES", ample)
    frames = pan(range(0, 240, 4), 64)
    uneven = np.cumsum(np.random.default_rng(0).integers(1, 4, len(frames))).tolist()
    opened = open_video(write(tmp_path / name, frames, codec=codec, options=options, times=uneven))
    greys = np.stack(frames) @ [0.299, 0.587, 0.114]

    def number(picture):
        grey = np.asarray(Image.fromarray(picture).convert("L").resize((64, 64)))
        return int(np.abs(greys - grey).mean(axis=(1, 2)).argmin())

    places, numbers = zip(*((place, number(preview)) for place, preview in opened.previews()), strict=True)
    assert list(numbers) == (list(range(60)) if ample == 1200 else sorted(set(numbers)))
    assert ample != 4 or len(numbers) == opened.key_frames
    for some in (slice(None), slice(1, None, 2), slice(2, None, 11), slice(-1, None)):
        assert [number(picture) for picture in opened.pictures(places[some])] == list(numbers[some])


def chosen_numbers(path, folder):
    shots, _ = from_video(path, folder, silent)
    return np.array([int(shot.file.stem) for shot in shots])


def test_frames_are_spread_by_motion_and_a_trembling_pause_gives_no_duplicates(tmp_path):
    offsets = np.array([*range(0, 60), *(60 + np.arange(120) % 2), *range(62, 240, 3)])
    chosen = offsets[chosen_numbers(write(tmp_path / "a.mp4", pan(offsets.tolist())), tmp_path)]
    assert 40 <= len(chosen) <= 50
    assert np.diff(chosen).min() >= 2 and np.diff(chosen).max() <= 9


def test_blurred_and_black_frames_are_passed_over(tmp_path):
    frames = pan(range(200))
    for number in set(range(200)) - set(range(1, 200, 2)):
        frames[number] = np.asarray(Image.fromarray(frames[number]).filter(ImageFilter.BoxBlur((2, 0))))
    chosen = chosen_numbers(write(tmp_path / "a.mp4", [*frames, *[0 * frames[0]] * 20]), tmp_path)
    assert len(chosen) >= 40 and chosen.max() < 200
    assert np.mean(chosen % 2) > 0.95


@pytest.mark.parametrize(("motion", "count"), [(0.2, 20), (2, 50), (5, 100), (15, 150), (30, 200), (500, 300)])
def test_the_number_of_frames_follows_the_motion_within_bounds(motion, count):
    chosen = frame_choice.choose(np.linspace(0, motion, 9000), np.random.default_rng(0).uniform(1, 2, 9000))
    assert len(chosen) == pytest.approx(count, abs=1) and len(chosen) <= 300


def test_a_still_camera_is_refused(tmp_path):
    with pytest.raises(RayloomError, match=r"a\.mp4: shows no moving camera"):
        from_video(write(tmp_path / "a.mp4", pan([0, 1] * 15)), tmp_path, silent)


@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_truncated_video_is_refused(tmp_path, name, muxing):
    path = write(tmp_path / name, pan(range(0, 400, 8)), codec="mpeg4", **muxing)
    assert open_video(path).frames == 50
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(RayloomError, match=rf"{name}: .*is truncated"):
        open_video(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mp4", ""),
        ("a.mp4", "a shopping list\n" * 100),
        ("a.mp4", "ffconcat version 1.0\nfile real.mts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.mts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_other_files_and_playlists_are_refused_in_silence(tmp_path, monkeypatch, capfd, name, text):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "real.mts", pan(range(5)))
    (tmp_path / name).write_text(text)
    with pytest.raises(RayloomError, match="is not a video"):
        open_video(tmp_path / name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["concat:other.mp4", "vidéo %03d.MP4", "-"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.move(write(tmp_path / "a.mp4", pan(range(7))), name)
    write(tmp_path / "other.mp4", pan(range(3)))
    assert open_video((tmp_path / name).relative_to(tmp_path)).frames == 7


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write(
        tmp_path / "a.avi", pan(range(7)), codec="mpeg4", prepare=lambda stream: stream.metadata.update(title="cafe")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert b"caf\xe9" in path.read_bytes() and open_video(path).frames == 7


def test_limits(tmp_path):
    with pytest.raises(RayloomError, match="longer than 30 minutes"):
        open_video(write(tmp_path / "a.mkv", pan(range(2)), times=[0, 25 * 60 * 31]))
    with pytest.raises(RayloomError, match="more than 8192 pixels a side"):
        open_video(write(tmp_path / "b.mkv", [texture(8200, 16)], codec="ffv1"))
    assert first_picture(write(tmp_path / "c.mkv", [texture(7680, 16)], codec="ffv1")).shape == (8, 3840, 3)
