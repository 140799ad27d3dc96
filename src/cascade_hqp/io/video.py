"""Video decoding and encoding with PyAV."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.format import Flags
from av.video.reformatter import ColorRange
from PIL import Image, ImageOps

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.atomic import write_atomically
from cascade_hqp.io.color import tone_map_hdr
from cascade_hqp.io.image_frames import is_frame_sequence, read_image_frames
from cascade_hqp.io.images import load_image

_TIME_BASE = Fraction(1, 90_000)
_DEFAULT_FRAME_RATE = Fraction(25)
_BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M, the matrix with which RGB frames are converted.
# FFmpeg also presents still images, text and playlists as video.
_NOT_VIDEO_FORMATS = ("_pipe", "image2", "ico", "tty", "bin", "concat", "dash", "hls")
# Only these and AVI declare their duration in a header. For the rest, FFmpeg estimates it.
_FORMATS_WITH_LENGTH = ("flv", "matroska", "mov")
_MAX_PIXEL_ASPECT = 8


@dataclass(frozen=True)
class FrameTimestamp:
    """A frame's `index` from 0, its time from the first frame, and the `rate` of the frames that are read."""

    index: int
    seconds: float
    rate: Fraction


def read_frames(path: Path, stride: int = 1) -> Iterator[tuple[FrameTimestamp, Image.Image]]:
    """Yield every `stride`-th frame as a player shows it: upright sRGB with square pixels.

    `path` may also be an animated image or a multi-page TIFF, whose pages are one second apart.

    Raises:
        InputError: If the file is not a video, or after the last good frame of a damaged or incomplete one.
    """
    if is_frame_sequence(path):
        for index, seconds, duration, image in read_image_frames(path, stride):
            yield FrameTimestamp(index, float(seconds), 1 / (duration * stride)), image
    else:
        yield from _read_video_frames(path, stride)


def _read_video_frames(path: Path, stride: int) -> Iterator[tuple[FrameTimestamp, Image.Image]]:
    try:
        with _open_container(path) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no video track. Replace or remove it.")
            rate = _get_frame_rate(container)
            pixel_aspect = _to_fraction(container.streams.video[0].sample_aspect_ratio)
            start = None
            for index, frame in enumerate(_decode_frames(path, container, rate)):
                seconds = float(index / rate) if frame.time is None else frame.time
                start = seconds if start is None else start
                if index % stride == 0:
                    image = _render_frame(frame, pixel_aspect)
                    yield FrameTimestamp(index, seconds - start, rate / stride), image
    except av.FFmpegError as error:
        raise InputError(
            f"{path}: cannot read this video ({error.strerror}). Replace or remove it."
        ) from error


def read_video_tags(path: Path) -> dict[str, str] | None:
    """Return a video's metadata, or `None` if FFmpeg does not take the file for a video."""
    try:
        with _open_container(path) as container:
            is_video = container.streams.video and not container.format.name.endswith(_NOT_VIDEO_FORMATS)
            return dict(container.metadata) if is_video else None
    except av.FFmpegError:
        return None


@contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], rate: Fraction, comment: str = ""
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield `write(image, seconds)`, which streams H.264 to `path`. Ctrl-C keeps the frames so far."""
    interrupt = None
    with write_atomically(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream("libx264", rate.limit_denominator(1001), {"preset": "veryfast"})
        # Players require 4:2:0 chroma subsampling, which requires an even width and height.
        encoder = stream.codec_context
        encoder.width, encoder.height = (length + length % 2 for length in size)
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = _TIME_BASE
        encoder.colorspace, encoder.color_range = _BT601, ColorRange.MPEG
        last_tick = -1

        def write_frame(image: Image.Image, seconds: float) -> None:
            nonlocal last_tick
            if image.size != size:  # TIFF pages may differ in size.
                image = ImageOps.pad(image, size)
            frame = av.VideoFrame.from_image(image)
            frame.pts = last_tick = max(round(seconds / _TIME_BASE), last_tick + 1)
            frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))

        try:
            yield write_frame
        except KeyboardInterrupt as error:
            if last_tick < 0:
                raise
            interrupt = error
        container.mux(stream.encode())
    if interrupt:
        raise interrupt


def _open_container(path: Path) -> InputContainer:
    # FFmpeg reads the start of a relative name such as `12:30.mp4` as a protocol.
    return av.open(str(path.absolute()), "r")


def _get_frame_rate(container: InputContainer) -> Fraction:
    stream = container.streams.video[0]
    # A bare H.264 or HEVC stream has no timestamps, and FFmpeg gives it an average rate of 25.
    is_bare = container.format.flags & Flags.no_timestamps.value
    return (
        _to_fraction((None if is_bare else stream.average_rate) or stream.guessed_rate) or _DEFAULT_FRAME_RATE
    )


def _to_fraction(rational: Any) -> Fraction | None:
    """Convert one of FFmpeg's rationals, which are zero where unknown."""
    return Fraction(rational.numerator, rational.denominator) if rational else None


def _decode_frames(path: Path, container: InputContainer, rate: Fraction) -> Iterator[av.VideoFrame]:
    """Yield every frame that can be decoded, and then raise if any are damaged or missing."""
    stream = container.streams.video[0]
    frame_count = 0
    damaged_count = 0
    end = 0.0
    for packet in container.demux():  # All streams, because the audio may be longer than the video.
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        try:
            decoded = stream.decode(packet)
        except av.InvalidDataError:
            damaged_count += frame_count > 0  # A recording may start between two key frames.
            continue
        frame_count += len(decoded)
        damaged_count += sum(frame.is_corrupt for frame in decoded)
        yield from decoded
    if not frame_count:
        raise InputError(f"{path} has no frames. Replace or remove it.")
    declared_seconds = _get_declared_duration(container, rate)
    if end < declared_seconds - 2.5 / rate:
        raise InputError(
            f"{path} is cut short: it ends after {end:.1f} of {declared_seconds:.1f} s. Copy it again."
        )
    if damaged_count:
        raise InputError(
            f"{path} is damaged or cut short: {damaged_count:,} of its frames are bad. Copy it again."
        )


def _get_declared_duration(container: InputContainer, rate: Fraction) -> float:
    if container.format.name == "avi":  # FFmpeg scales its duration to the file's size.
        stream = container.streams.video[0]
        return float(stream.frames * (stream.time_base or 1 / rate))
    has_length = container.format.name.startswith(_FORMATS_WITH_LENGTH)
    return (container.duration or 0) / av.time_base if has_length else 0


def _render_frame(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Image.Image:
    is_deep_grey = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
    image = load_image(frame.to_ndarray(format="gray16le")) if is_deep_grey else frame.to_image()
    image = tone_map_hdr(image, frame.color_trc, frame.color_primaries)
    if pixel_aspect and pixel_aspect != 1 and max(pixel_aspect, 1 / pixel_aspect) <= _MAX_PIXEL_ASPECT:
        image = image.resize((max(1, round(image.width * pixel_aspect)), image.height))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    # The display matrix maps (x, y) to (ax + cy, bx + dy). Phones use it for rotation and mirroring.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if a * d < b * c:
        image, a, b = ImageOps.mirror(image), -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)
