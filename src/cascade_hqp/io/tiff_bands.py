"""Which bands of a decoded TIFF are color, which is transparency, and which samples hold no data."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from cascade_hqp.io.bit_depth import convert_pixels_to_uint8, scale_alpha

_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113
_BAND_NAME_PATTERN = re.compile(r'sample="(\d+)"[^>]*>\s*(red|green|blue)\s*<', re.IGNORECASE)
# ImageJ's default channel colors: red, green, blue, gray, cyan, magenta, yellow.
_CHANNEL_COLORS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]])


def render_bands(bands: np.ndarray, page: Any) -> Image.Image:
    """Convert the `(height, width, bands)` samples of `page` to an image. A lone band keeps its bit depth."""
    alpha_index = _find_alpha_band(bands, page)
    color = bands[..., _select_color_bands(page, band_count=alpha_index or bands.shape[2])]
    alpha = scale_alpha(bands[..., alpha_index]) if alpha_index else None
    if color.dtype != np.uint8:
        color = _mask_missing_samples(color, page, alpha)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        white_level = 2**page.bitspersample - 1 if bands.dtype.kind == "u" else 1
        color = white_level - color
    if color.shape[2] == 1 and alpha is None:
        return Image.fromarray(color[..., 0])
    if color.dtype != np.uint8:
        color = convert_pixels_to_uint8(color)
    if alpha is None:
        return Image.fromarray(color)
    pixels = np.dstack([np.broadcast_to(color, (*alpha.shape, 3)), alpha])
    mode = "RGBa" if EXTRASAMPLE.ASSOCALPHA in page.extrasamples else "RGBA"
    return Image.frombytes(mode, alpha.shape[::-1], pixels.tobytes()).convert("RGBA")


def render_channels(channels: np.ndarray, imagej_metadata: Mapping[str, Any]) -> Image.Image:
    """Blend `(height, width, channels)` microscopy channels additively, as ImageJ shows a composite."""
    if channels.dtype != np.uint8:
        channels = convert_pixels_to_uint8(channels)
    colors = _CHANNEL_COLORS
    if imagej_metadata.get("mode") == "composite" and "LUTs" in imagej_metadata:
        colors = np.reshape(imagej_metadata["LUTs"], (-1, 3, 256))[..., -1] / 255
    channel_count = min(channels.shape[2], len(colors))
    blended = channels[..., :channel_count] @ colors[:channel_count].astype(np.float32)
    return Image.fromarray(blended.round().clip(0, 255).astype(np.uint8))


def _select_color_bands(page: Any, *, band_count: int) -> list[int]:
    """Return the bands that GDAL's metadata names red, green and blue, else the first three or the first."""
    gdal_metadata = page.tags.valueof(_GDAL_METADATA_TAG, "")
    indices = {name.lower(): int(index) for index, name in _BAND_NAME_PATTERN.findall(gdal_metadata)}
    if len(indices) == 3 and max(indices.values()) < band_count:
        return [indices["red"], indices["green"], indices["blue"]]
    return [0, 1, 2] if band_count >= 3 else [0]


def _find_alpha_band(bands: np.ndarray, page: Any) -> int | None:
    """Return the index of the transparency band. GDAL also flags a near-infrared fourth band as alpha."""
    first_extra_index = bands.shape[2] - len(page.extrasamples)
    for index, extra_sample in enumerate(page.extrasamples, first_extra_index):
        if extra_sample == EXTRASAMPLE.ASSOCALPHA:
            return index
        if extra_sample == EXTRASAMPLE.UNASSALPHA and _is_transparency(bands[..., index], page):
            return index
    return None


def _is_transparency(band: np.ndarray, page: Any) -> bool:
    alpha = scale_alpha(band)
    opaque_count = np.count_nonzero(alpha == 255)
    if page.is_geotiff or page.is_gdal:  # A map's mask is opaque wherever it has data, except at its edges.
        return bool(2 * opaque_count >= np.count_nonzero(alpha))
    return bool(opaque_count or band.min() == 0 or band.min() == band.max())


def _mask_missing_samples(color: np.ndarray, page: Any, alpha: np.ndarray | None) -> np.ndarray:
    """Replace no-data and transparent samples with NaN, which excludes them from the contrast range."""
    is_missing = np.zeros(color.shape, bool)
    with np.errstate(over="ignore", invalid="ignore"):  # The no-data value may be the float64 minimum.
        no_data_text = page.tags.valueof(_GDAL_NODATA_TAG)
        if no_data_text:
            no_data = float(no_data_text.replace(",", "."))
            # The tag is decimal text, which may be rounded to seven digits.
            is_missing |= np.isclose(color, no_data, rtol=1e-6, atol=0)
        if alpha is not None:
            is_missing |= alpha[..., None] == 0
        if color.dtype in (np.uint16, np.int32) and not is_missing.any():
            return color
        values = (np.abs(color) if color.dtype.kind == "c" else color).astype(np.float32)
    values[is_missing] = np.nan
    return values
