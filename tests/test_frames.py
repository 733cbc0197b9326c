"""Rendered frames as files and as videos."""

import av
import numpy as np
import pytest
from PIL import Image

from rayloom.errors import RayloomError
from rayloom.exports.frames import Frame, write_frames

CHANNELS = "rgb", "depth", "normal"

COLOUR = (200, 40, 90)


def frame(height=16, width=32, colour=COLOUR, far=4.0):
    """A flat colour; the top row hits nothing, and the right half lies at `far`."""
    depth = np.full((height, width), 2, np.float32)
    depth[:, width // 2 :] = far
    normal = np.full((height, width, 3), (0, 0, -1), np.float32)
    depth[0], normal[0] = np.nan, 0
    return Frame(np.full((height, width, len(colour)), colour, np.uint8), depth, normal)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def picture(path):
    with Image.open(path) as image:
        return np.array(image)


def test_a_folder_gets_every_channel(tmp_path):
    written, folder = frame(colour=(*COLOUR, 70)), tmp_path / "new" / "frames"
    assert write_frames([written], folder, channels=CHANNELS) == 1
    assert listing(folder) == ["00000.png", "00000_depth.npy", "00000_depth.png", "00000_normal.png"]
    np.testing.assert_array_equal(picture(folder / "00000.png"), written.rgb)
    np.testing.assert_array_equal(np.load(folder / "00000_depth.npy"), written.depth, strict=True)
    shade = picture(folder / "00000_depth.png")[..., 0]
    assert shade[5, 0] > shade[5, -1] > shade[0, 0] == 0
    assert picture(folder / "00000_normal.png")[5, 5].tolist() == [128, 128, 0]


def test_one_depth_keeps_one_shade(tmp_path):
    empty = Frame(depth=np.full((4, 4), np.nan, np.float32))
    write_frames([empty, frame(far=4), frame(far=50)], tmp_path, channels=["depth"])
    nothing, first, second = (picture(tmp_path / f"0000{index}_depth.png")[..., 0] for index in range(3))
    assert not nothing.any()
    assert first[5, 0] == second[5, 0] and first[5, -1] > second[5, -1] > 0


def test_only_the_rest_of_an_earlier_run_is_removed(tmp_path):
    write_frames([frame()] * 3, tmp_path, channels=CHANNELS)
    others = ["00001.jpg", "00001_mine.png", "000001.png", "12345.png", "20240131.png", "notes.txt"]
    for name in others:
        (tmp_path / name).touch()
    write_frames([frame()], tmp_path, channels=CHANNELS)
    assert listing(tmp_path) == sorted(["00000.png", "00000_depth.npy", "00000_depth.png", "00000_normal.png", *others])


def test_pictures_of_the_same_names_survive_unless_we_wrote_them(tmp_path):
    write_frames([frame()] * 2, tmp_path, channels=CHANNELS)
    Image.new("RGB", (4, 4)).save(tmp_path / "00001.png")
    write_frames([frame()], tmp_path, channels=["rgb"])
    assert listing(tmp_path) == ["00000.png", "00001.png"]


def test_frames_are_written_as_they_arrive(tmp_path):
    def frames():
        for index in range(3):
            assert len(listing(tmp_path)) == index
            yield frame()

    assert write_frames(frames(), tmp_path, channels=["rgb"]) == 3


@pytest.mark.parametrize(("height", "width", "size"), [(16, 32, (96, 16)), (17, 31, (94, 18))])
def test_a_video_has_its_channels_side_by_side_in_true_colours(tmp_path, height, width, size):
    assert write_frames([frame(height, width)] * 5, tmp_path / "a.MP4", channels=CHANNELS, fps=24) == 5
    with av.open(tmp_path / "a.MP4") as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace, codec.color_range) == ("h264", "yuv420p", 1, 1)
        assert (codec.width, codec.height, stream.average_rate) == (*size, 24)
        decoded = list(container.decode(stream))
    assert [each.time for each in decoded] == pytest.approx(np.arange(5) / 24)
    rgb = decoded[-1].to_ndarray(format="rgb24")
    np.testing.assert_allclose([rgb[10, 8], rgb[10, -12]], [COLOUR, (128, 128, 0)], atol=4)
    assert decoded[-1].to_ndarray()[10, 8] == pytest.approx(
        16 + 219 / 255 * np.dot(COLOUR, [0.2126, 0.7152, 0.0722]), abs=2
    )


@pytest.mark.parametrize(
    ("frames", "options", "cause"),
    [
        ([frame(), frame(width=20)], {}, "mix the sizes 20x16 and 32x16"),
        ([frame(colour=(1, 2, 3, 4))], {}, "transparent"),
        ([frame(2, 20_000)], {}, "cannot be encoded"),
        ([], {}, "no frames"),
        ([Frame()], {}, "have no rgb"),
        ([frame()], {"channels": ["albedo"]}, "choose from rgb"),
        ([frame()], {"fps": 0}, "frames a second"),
    ],
)
def test_a_failed_video_leaves_the_old_one(tmp_path, frames, options, cause):
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(RayloomError, match=cause):
        write_frames(frames, tmp_path / "a.mp4", **({"channels": ["rgb"]} | options))
    assert listing(tmp_path) == ["a.mp4"] and (tmp_path / "a.mp4").read_text() == "old"


@pytest.mark.parametrize(("name", "cause"), [("file", "is a file"), ("dir.mp4", "is a folder"), ("a.gif", "FILE.mp4")])
def test_unusable_outputs(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "dir.mp4").mkdir()
    with pytest.raises(RayloomError, match=cause):
        write_frames([frame()], tmp_path / name, channels=["rgb"])
