"""Rendered frames as a folder of files or as a video."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from rayloom.errors import RayloomError
from rayloom.files import replacing

CHANNELS = ("rgb", "depth", "normal", "epipolar")

_PICTURE_ENDINGS = {"rgb": ".png", "depth": "_depth.png", "normal": "_normal.png", "epipolar": "_epipolar.png"}
_DEPTH_ENDING = "_depth.npy"
_OTHER_MEDIA = (".avi", ".gif", ".jpeg", ".jpg", ".m4v", ".mkv", ".mov", ".png", ".webm")
_SIGNATURE = "Rayloom"
_MAX_FPS = 1000
_BT709, _SRGB_TRANSFER, _LIMITED_RANGE = 1, 13, 1  # FFmpeg's codes

Picture = NDArray[np.uint8]


class Frame(NamedTuple):
    """One rendered view; a channel that was not rendered is None.

    Attributes:
        rgb: (height, width, 3 or 4) sRGB with straight alpha.
        depth: (height, width) as a scene's `Picture` has it.
        normal: (height, width, 3) unit vectors in world space, zero where nothing is hit.
        epipolar: (height, width, 3) sRGB, the middle row as the camera slides sideways.
    """

    rgb: NDArray[np.uint8] | None = None
    depth: NDArray[np.float32] | None = None
    normal: NDArray[np.float32] | None = None
    epipolar: NDArray[np.uint8] | None = None

    def packed(self) -> bytes:
        arrays = {name: np.ascontiguousarray(each) for name, each in self._asdict().items() if each is not None}
        return safetensors.numpy.save(arrays)

    @classmethod
    def unpacked(cls, data: bytes) -> "Frame":
        return cls(**safetensors.numpy.load(data))


def write_frames(frames: Iterable[Frame], output: Path, *, channels: Sequence[str], fps: int = 30) -> int:
    """Writes each frame as it arrives, to `FILE.mp4` or else to a folder, and returns how many there were."""
    if not channels or not set(channels) <= set(CHANNELS):
        raise RayloomError(f"{output}: cannot hold the channels {list(channels)}; choose from {', '.join(CHANNELS)}")
    if output.suffix.lower() in _OTHER_MEDIA and not output.is_dir():
        raise RayloomError(f"{output}: frames are not written as one {output.suffix} file; name a folder or FILE.mp4")
    painted = _painted(frames, channels, output)
    if output.suffix.lower() != ".mp4":
        return _write_folder(painted, output, channels)
    if not 1 <= fps <= _MAX_FPS:
        raise RayloomError(f"{output}: cannot play at {fps} frames a second; choose from 1 to {_MAX_FPS}")
    return _write_video((pictures for _, pictures in painted), output, fps)


class _DepthShading:
    """Near is bright, far is dark, nothing is black. The first depths seen fix the scale, so that it never flickers."""

    def __init__(self) -> None:
        self._middle_and_spread: tuple[float, float] | None = None

    def __call__(self, depth: NDArray[np.float32]) -> Picture:
        hit = np.isfinite(depth) & (depth > 0)
        grey = np.zeros(depth.shape, np.uint8)
        if hit.any():
            log_depth = np.log(depth[hit])
            if self._middle_and_spread is None:
                near, middle, far = np.percentile(log_depth, [5, 50, 95])
                self._middle_and_spread = middle, max((far - near) / 2, 0.05)
            middle, spread = self._middle_and_spread
            # An arctangent never saturates, so later frames may come nearer or go farther than the first.
            grey[hit] = np.rint(140 - 230 / np.pi * np.arctan((log_depth - middle) / spread))
        return np.dstack([grey] * 3)


def painter(channel: str) -> Callable[[Any], Picture]:
    """Makes a viewable picture of that channel of a `Frame`. One painter keeps one scale of depths."""
    painters: dict[str, Callable[[Any], Picture]] = {
        "rgb": np.asarray,
        "epipolar": np.asarray,
        "depth": _DepthShading(),
        "normal": lambda normal: np.rint(127.5 * (np.nan_to_num(normal).clip(-1, 1) + 1)).astype(np.uint8),
    }
    return painters[channel]


def _painted(
    frames: Iterable[Frame], channels: Sequence[str], output: Path
) -> Iterator[tuple[Frame, dict[str, Picture]]]:
    """Each frame with a viewable picture of each channel."""
    painters = {channel: painter(channel) for channel in channels}
    frame = None
    for frame in frames:
        if lacking := [channel for channel in channels if getattr(frame, channel) is None]:
            raise RayloomError(f"{output}: the frames have no {lacking[0]}; leave that channel out")
        yield frame, {channel: painters[channel](getattr(frame, channel)) for channel in channels}
    if frame is None:
        raise RayloomError(f"{output}: there are no frames to write; give at least one camera")


def _write_folder(painted: Iterable[tuple[Frame, dict[str, Picture]]], folder: Path, channels: Sequence[str]) -> int:
    if folder.is_file():
        raise RayloomError(f"{folder}: is a file; name a folder or FILE.mp4")
    count, signature = 0, PngImagePlugin.PngInfo()
    signature.add_text("Software", _SIGNATURE)
    for frame, pictures in painted:
        for channel, picture in pictures.items():
            with replacing(folder / f"{count:05d}{_PICTURE_ENDINGS[channel]}") as temporary:
                Image.fromarray(picture).save(temporary, format="PNG", compress_level=3, pnginfo=signature)
        if "depth" in pictures:
            with replacing(folder / f"{count:05d}{_DEPTH_ENDING}") as temporary, temporary.open("wb") as file:
                np.save(file, np.asarray(frame.depth, np.float32))
        count += 1
    _remove_stale(folder, count, channels)
    return count


def _remove_stale(folder: Path, count: int, channels: Sequence[str]) -> None:
    """Removes what an earlier run left beyond this one's frames and channels, and nobody else's files."""
    for channel, ending in _PICTURE_ENDINGS.items():
        for path in folder.glob("[0-9]" * 5 + ending):
            if (channel not in channels or int(path.name[:5]) >= count) and _is_ours(path):
                try:
                    if channel == "depth":
                        path.with_name(path.name[:5] + _DEPTH_ENDING).unlink(missing_ok=True)
                    path.unlink()
                except OSError as error:
                    raise RayloomError(f"{path}: is left from an earlier run ({error.strerror}); delete it") from error


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(OSError), Image.open(path) as image:
        return image.info.get("Software") == _SIGNATURE
    return False


def _side_by_side(frames: Iterable[dict[str, Picture]], output: Path) -> Iterator[Picture]:
    """Each frame's channels in a row, with the last row or column repeated where yuv420p needs an even size."""
    sizes = set()
    for pictures in frames:
        if any(picture.shape[2] == 4 for picture in pictures.values()):
            raise RayloomError(f"{output}: a video cannot be transparent; choose a background colour or a folder")
        sizes |= {f"{picture.shape[1]}x{picture.shape[0]}" for picture in pictures.values()}
        if len(sizes) > 1:
            raise RayloomError(f"{output}: a video cannot mix the sizes {' and '.join(sorted(sizes))}; name a folder")
        row = np.hstack(list(pictures.values()))
        yield np.pad(row, ((0, row.shape[0] % 2), (0, row.shape[1] % 2), (0, 0)), mode="edge")


def _write_video(frames: Iterable[dict[str, Picture]], output: Path, fps: int) -> int:
    import av

    if output.is_dir():
        raise RayloomError(f"{output}: is a folder; choose another name for the video")
    count = 0
    try:
        with (
            replacing(output) as temporary,
            av.open(str(temporary), "w", format="mp4", options={"movflags": "+faststart"}) as container,
        ):
            stream = container.add_stream("libx264", rate=fps, options={"crf": "18", "preset": "veryfast"})
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            codec.pix_fmt, codec.color_range = "yuv420p", _LIMITED_RANGE
            codec.colorspace, codec.color_primaries, codec.color_trc = _BT709, _BT709, _SRGB_TRANSFER
            for picture in _side_by_side(frames, output):
                if count == 0:
                    codec.height, codec.width = picture.shape[:2]
                rgb = av.VideoFrame.from_ndarray(picture, format="rgb24")
                yuv = rgb.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
                container.mux(stream.encode(yuv))
                count += 1
            container.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise RayloomError(f"{output}: cannot be encoded ({error.strerror}); downscale, or name a folder") from error
    return count
