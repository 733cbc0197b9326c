"""A video's frames as upright sRGB pictures with square pixels.

Frames are known by the number of their packet and never by their time, so a variable frame rate changes nothing.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from rayloom.captures.colours import CURVES, WIDE_GAMUTS, developed
from rayloom.errors import RayloomError

MAX_MINUTES = 30
MAX_SIDE = 8192
MAX_PICTURE_SIDE = 3840  # larger frames are reduced
PREVIEW_SIDE = 512

# Playlists, FFmpeg's scripts and numbered pictures are "formats" too, and would open other files or the network.
_ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf", "protocol_whitelist": "none"}
_AMPLE_FRAMES = 1200  # to choose from; with more, those that are cheapest to decode suffice

# The keys are the code points of ITU-T H.273.
_MATRICES = {1: "BT.709", 4: "BT.601", 5: "BT.601", 6: "BT.601", 9: "BT.2020"}
_UNSPECIFIED, _BT2020, _FULL_RANGE = 2, 9, 2
_HDR = ("HLG", "PQ")


class Place(NamedTuple):
    """The packets to decode for one frame: from its key frame's to its own."""

    start: int
    packet: int


class Colours(NamedTuple):
    """How a frame's numbers stand for light. An empty `curve` or `gamut` is taken as sRGB's, as players do."""

    matrix: str
    full_range: bool
    curve: str
    gamut: str

    def __str__(self) -> str:
        parts = [self.matrix, "full range" if self.full_range else "limited range"]
        parts += filter(None, [self.gamut and f"{self.gamut} primaries", self.curve])
        return ", ".join([*parts, "tone-mapped to sRGB" if self.curve in _HDR else "converted to sRGB"])


@dataclass(frozen=True)
class Video:
    """A file that `open_video` has checked."""

    path: Path
    frames: int
    key_frames: int
    colours: Colours

    def previews(self) -> Iterator[tuple[Place, NDArray[np.uint8]]]:
        """Grey squares of `PREVIEW_SIDE` pixels, in the order of playing. A long video gives only some frames."""
        with _opened(self.path) as (container, stream):
            if self.frames > 2 * _AMPLE_FRAMES:
                stream.codec_context.skip_frame = "NONREF"
            keys_suffice = self.key_frames >= _AMPLE_FRAMES
            packets = (packet for packet in _packets(container, stream) if packet.is_keyframe or not keys_suffice)
            scaler, start = VideoReformatter(), 0
            for frame in _decoded(stream, packets):
                start = _number(frame) if frame.key_frame else start
                grey = scaler.reformat(frame, PREVIEW_SIDE, PREVIEW_SIDE, "gray", interpolation="AREA", threads=1)
                yield Place(start, _number(frame)), np.asarray(grey.to_ndarray(), np.uint8)

    def pictures(self, places: Sequence[Place]) -> Iterator[NDArray[np.uint8]]:
        """(height, width, 3) for each of some previews' places, in order. What lies between them is not decoded."""
        wanted = {place.packet for place in places}
        with _opened(self.path) as (container, stream):
            packets = _packets(container, stream)
            for start, end in _spans(places):
                for frame in _decoded(stream, _between(packets, start, end)):
                    if _number(frame) in wanted:
                        yield _upright(_srgb(frame, float(stream.sample_aspect_ratio or 1)), frame)
                stream.codec_context.flush_buffers()


def open_video(path: Path) -> Video:
    """Checks that a video is whole and within the limits, decoding only its first frame."""
    with _opened(path) as (container, stream):
        if max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise RayloomError(f"{path}: has more than {MAX_SIDE} pixels a side; export it at 4K")
        stated = (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg scales its duration to the bytes that are left, but not its ticks
            stated = float(stream.frames * (stream.time_base or 0))
        frames, key_frames, end, cut_short = 0, 0, 0.0, False
        for packet in container.demux():  # of every stream, since the sound may outlast the pictures
            end = max(end, float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * (packet.time_base or 0)))
            if packet.size and packet.stream_index == stream.index:
                frames, key_frames, cut_short = frames + 1, key_frames + packet.is_keyframe, packet.is_corrupt
        if cut_short or end < 0.95 * stated - 0.1:
            raise RayloomError(f"{path}: is truncated; copy it again")
        if (stated or end) > 60 * MAX_MINUTES:
            raise RayloomError(f"{path}: is longer than {MAX_MINUTES} minutes; cut it to the part that shows the scene")
    with _opened(path) as (container, stream):
        first = next(_decoded(stream, _packets(container, stream)), None)
        if first is None:
            raise RayloomError(f"{path}: has no frame that can be decoded; copy it again, or export it as MP4")
        return Video(path, frames, key_frames, _colours(first))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Opens a video, and reports what goes wrong with it inside the block too."""
    problem = (
        "is not a video, or is truncated; give a whole MP4, MOV, MKV, WebM or AVI file, or a folder of photographs"
    )
    try:
        # An open file, because FFmpeg reads a protocol into a name such as "take:1.mp4".
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_ONLY_THIS_FILE) as container,
        ):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise RayloomError(f"{path}: has no pictures that can be decoded; export it as an H.264 or HEVC video")
            stream.codec_context.thread_type, stream.codec_context.copy_opaque = "AUTO", True
            problem = "is truncated or damaged; copy it again"
            yield container, stream
    except PermissionError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the file") from error
    except (av.FFmpegError, OSError) as error:
        raise RayloomError(f"{path}: {problem}") from error


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    for number, packet in enumerate(container.demux(stream)):
        if packet.size:
            packet.opaque = [number]  # the decoder hands it on; PyAV tells these apart by identity
            yield packet


def _number(item: av.Packet | av.VideoFrame) -> int:
    return cast(list[int], item.opaque)[0]


def _decoded(stream: av.VideoStream, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    with suppress(GeneratorExit):  # PyAV prints a traceback if a frame is freed while that is being raised
        for packet in itertools.chain(packets, [None]):
            frames = stream.codec_context.decode(packet)
            yield from frames


def _spans(places: Sequence[Place]) -> list[tuple[int, int]]:
    """The places' runs of packets, joined where they overlap."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(places):
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans


def _between(packets: Iterator[av.Packet], start: int, end: int) -> Iterator[av.Packet]:
    for packet in packets:
        if _number(packet) >= start:
            yield packet
        if _number(packet) >= end:
            return


def _upright(rgb: NDArray[np.uint8], frame: av.VideoFrame) -> NDArray[np.uint8]:
    """Applies the display matrix, which shows the stored point (x, y) at (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return rgb
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        rgb, a, d = rgb.swapaxes(0, 1), c, b
    return np.ascontiguousarray(rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _colours(frame: av.VideoFrame) -> Colours:
    curve = CURVES.get(frame.color_trc, "")
    primaries = _BT2020 if curve in _HDR and frame.color_primaries == _UNSPECIFIED else frame.color_primaries
    gamut = WIDE_GAMUTS.get(primaries, "")
    if frame.format.is_rgb:
        return Colours("RGB", True, curve, gamut)
    high_definition = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    customary = "BT.2020" if gamut == "BT.2020" else "BT.709" if high_definition else "BT.601"
    return Colours(_MATRICES.get(frame.colorspace, customary), frame.color_range == _FULL_RANGE, curve, gamut)


def _srgb(frame: av.VideoFrame, pixel_aspect: float) -> NDArray[np.uint8]:
    colours = _colours(frame)
    width, height = frame.width * max(pixel_aspect, 1), frame.height / min(pixel_aspect, 1)
    scale = min(1, MAX_PICTURE_SIDE / max(width, height))
    plain = not colours.curve and not colours.gamut
    signal = frame.reformat(
        max(1, round(width * scale)),
        max(1, round(height * scale)),
        "rgb24" if plain else "rgb48le",
        src_colorspace={"BT.709": "ITU709", "BT.2020": "BT2020"}.get(colours.matrix, "ITU601"),
        src_color_range="JPEG" if colours.full_range else "MPEG",
        dst_color_range="JPEG",
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    ).to_ndarray()
    if plain:
        return np.asarray(signal, np.uint8)
    bands = np.array_split(
        np.asarray(signal, np.uint16), len(signal) // 16 + 1
    )  # small enough to stay in the processor's cache
    return np.concatenate([developed(band, colours.curve, colours.gamut) for band in bands])
