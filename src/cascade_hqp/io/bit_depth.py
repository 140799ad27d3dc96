"""Conversion of 16-bit, 32-bit and floating-point pixels to uint8."""

import imagecodecs
import numpy as np
from PIL import Image

_FULL_SCALES = (1, 255, 65535)
# Data of 14 bits or fewer in a 16-bit file spans at most a quarter of the scale.
_NARROW_RANGE_FRACTION = 0.25
# Common no-data values of GIS tools.
_NO_DATA = np.array([-9999, -32767, -32768])
_MAX_MAGNITUDE = 1e30  # Larger values are fill values, such as the float32 minimum rounded to any precision.


def convert_image_to_uint8(image: Image.Image) -> Image.Image:
    """Return `image` itself if it has 8 bits a channel, and otherwise its `convert_pixels_to_uint8`."""
    if _is_deep_color_png(image):
        converted = Image.fromarray(_decode_deep_color_png(image))
    else:
        image.load()  # A TIFF's mode is final only after decoding.
        if image.mode != "F" and not image.mode.startswith("I"):
            return image
        converted = Image.fromarray(convert_pixels_to_uint8(np.asarray(image)))
    if "icc_profile" in image.info:
        converted.info["icc_profile"] = image.info["icc_profile"]
    return converted


def scale_alpha(alpha: np.ndarray) -> np.ndarray:
    """Scale an alpha band to uint8, from the range of its integer type or from `[0, 1]`."""
    if alpha.dtype == np.uint8:
        return alpha
    opaque_level = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    if alpha.max() == 255:  # gdalwarp writes 255 for opaque into signed and floating-point bands too.
        opaque_level = 255
    return (np.nan_to_num(alpha).clip(0, opaque_level) * (255 / opaque_level)).round().astype(np.uint8)


def convert_pixels_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale `(H, W)` or `(H, W, C)` values to uint8. NaN, infinite and no-data values become black.

    An image that spans little of its scale, as thermal and scientific images do, is stretched over its own
    range, since it would otherwise be a uniform gray.
    """
    values = pixels.astype(np.float32)
    has_data = (np.abs(values) < _MAX_MAGNITUDE) & ~np.isin(values, _NO_DATA)
    if not has_data.any():
        return np.zeros(values.shape, np.uint8)
    if not has_data.all():  # Filling with the median leaves the range unchanged.
        values[~has_data] = np.quantile(values[has_data], 0.5, method="lower")
    low, high = _compute_robust_range(values)
    scale = next((scale for scale in _FULL_SCALES if low >= 0 and high <= scale), None)
    if scale and (
        low == high or high - low > _NARROW_RANGE_FRACTION * scale or _has_8_bit_levels(values, scale)
    ):
        low, high = 0, scale
    return (has_data * (values.clip(low, high) - low) * (255 / (high - low or 1))).round().astype(np.uint8)


def _compute_robust_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum that all pixels of some 2 x 2 block reach.

    This excludes dead and hot pixels. Percentiles would also exclude small objects.
    """
    if min(values.shape[:2]) > 1:
        above, below = values[:-1], values[1:]
        lows, highs = np.minimum(above, below), np.maximum(above, below)
        low = np.maximum(highs[:, :-1], highs[:, 1:]).min()
        high = np.minimum(lows[:, :-1], lows[:, 1:]).max()
        if low < high:
            return float(low), float(high)
    return float(values.min()), float(values.max())


def _has_8_bit_levels(values: np.ndarray, scale: int) -> bool:
    """Whether `values` are 8-bit levels multiplied up to `scale`, which must convert back exactly."""
    levels = values * (255 / scale)
    return scale != 255 and bool(np.abs(levels - levels.round()).max() < 1e-3)


def _is_deep_color_png(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    if image.format != "PNG" or not tiles or getattr(image, "is_animated", False):
        return False
    return tiles[0].args in ("RGB;16B", "RGBA;16B")


def _decode_deep_color_png(image: Image.Image) -> np.ndarray:
    """Decode with libpng, because Pillow keeps only the high byte of 16-bit color."""
    stream = image.fp  # type: ignore[attr-defined]
    stream.seek(0)
    samples = imagecodecs.png_decode(stream.read())
    color = convert_pixels_to_uint8(samples[..., :3])
    return np.dstack([color, scale_alpha(samples[..., 3])]) if samples.shape[2] == 4 else color
