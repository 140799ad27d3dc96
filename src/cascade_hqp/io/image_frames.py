"""The frames of image files: TIFF pages, and GIF, WebP, APNG and AVIF animations."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from PIL import Image, ImageSequence

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import check_pixel_count, load_image, open_image

# The further images in a JPEG (MPO) or HEIF file are previews, depth maps and gain maps.
_SEQUENCE_FORMATS = ("AVIF", "GIF", "PNG", "TIFF", "WEBP")
_PAGE_SECONDS = Fraction(1)
_DEFAULT_FRAME_SECONDS = Fraction(1, 10)


def is_frame_sequence(path: Path) -> bool:
    """Whether `path` is an image file with more than one page or animation frame."""
    try:
        with open_image(path) as image:
            return image.format in _SEQUENCE_FORMATS and getattr(image, "is_animated", False)
    except InputError:  # The caller that decodes the file reports the error.
        return False


def read_image_frames(path: Path, stride: int) -> Iterator[tuple[int, Fraction, Fraction, Image.Image]]:
    """Yield the index, start time, duration (both in seconds) and RGB image of every `stride`-th frame."""
    start_seconds = Fraction(0)
    with open_image(path) as image:
        for index, frame in enumerate(ImageSequence.Iterator(image)):
            check_pixel_count(frame, path)
            duration = _read_duration(frame)
            if index % stride == 0:
                frame.load()  # A decoding error is raised here, where `open_image` names `path`.
                yield index, start_seconds, duration, load_image(frame)
            start_seconds += duration


def _read_duration(frame: Image.Image) -> Fraction:
    if frame.format == "TIFF":
        return _PAGE_SECONDS
    frame.load()  # WebP and AVIF set `duration` while decoding.
    return Fraction(frame.info.get("duration") or 0) / 1000 or _DEFAULT_FRAME_SECONDS
