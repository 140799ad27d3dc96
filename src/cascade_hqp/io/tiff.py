"""TIFF files as lazily decoded Pillow images, with one frame for each page or group of channel pages."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from tifffile import COMPRESSION, PHOTOMETRIC

from cascade_hqp.io.tiff_bands import render_bands, render_channels

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_DECODED_BYTES = 4_000_000_000

_BAND_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_CR2_SIGNATURE = b"CR\2\0"
_MAX_GRAYSCALE_CHANNELS = 4
_MAX_BAND_COUNT = 15


class TiffImage(Image.Image):
    """The selected frame of a TIFF file. `size` is upright, and `mode` is final only after `load`."""

    format = "TIFF"

    def __init__(self, tiff: tifffile.TiffFile, stream: IO[bytes], filename: str) -> None:
        super().__init__()
        self.filename = filename
        self._tiff = tiff
        self._stream = stream
        _reject_camera_raw(tiff)
        self._frames = _list_frames(tiff)
        self.n_frames = len(self._frames)
        self.is_animated = self.n_frames > 1
        self.seek(0)

    def tell(self) -> int:
        return self._frame_index

    def seek(self, frame: int) -> None:
        with _translate_parser_errors():
            if frame >= self.n_frames:
                _check_last_page(self._tiff)
                raise EOFError(f"frame must be below {self.n_frames}, got {frame}")
            self._frame_index = frame
            self._page = self._frames[frame][0].keyframe
            self._orientation = int(self._page.tags.valueof(ExifTags.Base.Orientation, 1))
            size = int(self._page.imagewidth), int(self._page.imagelength)
        if min(size) < 1:
            raise ValueError(f"its size is {size[0]} x {size[1]}")
        self._size = size[::-1] if 5 <= self._orientation <= 8 else size
        self._mode = "RGB"
        self._im = None

    def load(self) -> Any:
        if self._im is None:
            with _translate_parser_errors():
                decoded = self._decode_frame()
            self.im = decoded.im
            self._mode = decoded.mode
            self.palette = decoded.palette
            self.info = {"icc_profile": self._page.iccprofile} if self._page.iccprofile else {}
        return super().load()

    def _decode_frame(self) -> Image.Image:
        pages = self._frames[self._frame_index]
        for page in pages:
            _check_page_data(page, self._tiff.filehandle.size, channel_count=len(pages))
        if not _has_plain_bands(self._page):
            return self._decode_with_pillow(pages[0].index)
        bands = [_read_bands(page) for page in pages]
        if len(pages) > 1:
            image = render_channels(np.dstack(bands), self._tiff.imagej_metadata or {})
        else:
            image = render_bands(bands[0], self._page)
        image.getexif()[ExifTags.Base.Orientation] = self._orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def _decode_with_pillow(self, page_index: int) -> Image.Image:
        """Decode a bilevel, palette, CMYK, Lab or YCbCr page, whose color model tifffile does not convert."""
        self._stream.seek(0)
        image = TiffImagePlugin.TiffImageFile(self._stream)
        image.seek(page_index)
        return image.copy()  # Pillow applies the orientation while decoding.


@contextmanager
def open_tiff(stream: IO[bytes], filename: str) -> Iterator[TiffImage]:
    """Yield the first frame of `stream`, undecoded. Files that OME metadata refers to are not opened."""
    with _translate_parser_errors():
        tiff = tifffile.TiffFile(stream, name=filename, _multifile=False)
    with tiff:
        with _translate_parser_errors():
            image = TiffImage(tiff, stream, filename)
        yield image


@contextmanager
def _translate_parser_errors() -> Iterator[None]:
    """Raise `ValueError` for the exceptions that tifffile lets escape on malformed tags."""
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, TypeError) as error:
        raise ValueError(f"damaged TIFF structure: {error!r}") from error


def _reject_camera_raw(tiff: tifffile.TiffFile) -> None:
    """Refuse DNG, NEF, ARW and CR2, whose first page is a preview or an undeveloped sensor mosaic."""
    page = tiff.pages.first
    tiff.filehandle.seek(8)
    is_cr2 = tiff.filehandle.read(len(_CR2_SIGNATURE)) == _CR2_SIGNATURE
    if is_cr2 or page.is_dng or page.photometric in _RAW_PHOTOMETRICS or (page.is_reduced and page.subifds):
        raise ValueError("camera raw files are not read: export it as JPEG or TIFF")


def _list_frames(tiff: tifffile.TiffFile) -> list[Sequence[Any]]:
    """Return the pages of each frame, without overviews, thumbnails and masks."""
    if tiff.is_svs or tiff.is_ndpi:  # Slide scanners do not flag their overviews.
        return [[tiff.pages.first]]
    if tiff.is_imagej or tiff.is_ome or tiff.is_lsm:
        full_series = [series for series in tiff.series if not series.keyframe.is_reduced]
        return [frame for series in full_series for frame in _group_channels(series, tiff.imagej_metadata)]
    all_pages: list[Any] = list(tiff.pages)
    pages = [page for page in all_pages if not (page.keyframe.is_reduced or page.keyframe.is_mask)]
    width = tiff.pages.first.imagewidth
    if tiff.is_shaped and width <= _MAX_BAND_COUNT < len(pages):
        raise ValueError(
            f"its {len(pages)} pages are {width} pixels wide, so they are the rows of a (height, width, bands) "
            'array: save it with photometric="minisblack" and planarconfig="contig"'
        )
    return [[page] for page in pages or [tiff.pages.first]]


def _group_channels(series: Any, imagej_metadata: dict[str, Any] | None) -> list[Sequence[Any]]:
    """Group the pages of a microscopy series that differ only in their index on the channel axis."""
    pages = list(series)
    stack_shape = series.shape[: -len(series.keyframe.shape)]
    if math.prod(stack_shape) > len(pages):  # ImageJ omits the page directories of a stack over 4 GB.
        raise ValueError(
            f"it has {len(pages)} pages for {math.prod(stack_shape)} planes: save it as OME-TIFF"
        )
    channel_axis = series.axes[: len(stack_shape)].find("C")
    indices = np.arange(len(pages))[:, None]
    if channel_axis >= 0 and series.keyframe.samplesperpixel == 1 and math.prod(stack_shape) == len(pages):
        channel_count = stack_shape[channel_axis]
        # tifffile writes a stack with unnamed axes as that many ImageJ channels in "grayscale" mode.
        is_grayscale = (imagej_metadata or {}).get("mode") == "grayscale"
        if not is_grayscale or channel_count <= _MAX_GRAYSCALE_CHANNELS:
            indices = np.moveaxis(indices.reshape(stack_shape), channel_axis, -1).reshape(-1, channel_count)
    # A page is None if it is stored in another file of an OME set.
    frames = ([pages[index] for index in row if pages[index] is not None] for row in indices)
    return [frame for frame in frames if frame]


def _check_last_page(tiff: tifffile.TiffFile) -> None:
    """Raise if the last readable page links to another one, which tifffile only logs."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (next_offset,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    if next_offset >= tiff.filehandle.size:
        raise ValueError(f"the file is truncated after page {len(tiff.pages)}")


def _check_page_data(page: Any, file_size: int, *, channel_count: int) -> None:
    layout = page.keyframe
    byte_count = max(layout.nbytes * channel_count, math.prod(layout.chunks))
    if byte_count > MAX_DECODED_BYTES:
        raise ValueError(
            f"its bands decode to {byte_count / 1e9:.1f} GB, over the limit of {MAX_DECODED_BYTES / 1e9:.0f} GB"
        )
    if layout.imagedepth > 1:
        raise ValueError(f"ImageDepth is {layout.imagedepth}: save the volume with one page for each slice")
    # Some codecs pad a truncated segment silently. Reading uncompressed data checks its length.
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    if layout.compression != COMPRESSION.NONE and any(start + size > file_size for start, size in segments):
        raise ValueError("the file is truncated")


def _has_plain_bands(page: Any) -> bool:
    """Whether tifffile decodes `page` to gray, RGB or spectral bands of 8 bits or more."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return bool(page.compression == COMPRESSION.JPEG)
    is_packed = page.bitspersample in (1, 2, 4)
    return page.photometric in _BAND_PHOTOMETRICS and not is_packed and page.compression != COMPRESSION.OJPEG


def _read_bands(page: Any) -> np.ndarray:
    """Return `(height, width, bands)` samples, from interleaved or planar storage."""
    plane_count, _, height, width, sample_count = page.keyframe.shaped
    samples = page.asarray(maxworkers=1).reshape(plane_count, height, width, sample_count)
    return np.moveaxis(samples, 0, -1).reshape(height, width, -1)
