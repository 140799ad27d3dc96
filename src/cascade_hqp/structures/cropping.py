"""Cropping of an image that may have been downscaled on loading, by windows in its original pixels."""

import math

from PIL import Image


def scale_window(
    image: Image.Image, window: tuple[int, int, int, int], original_size: tuple[int, int]
) -> tuple[float, float, float, float]:
    """Convert `window` from the pixels of `original_size` to those of `image`, without rounding."""
    x_scale = image.width / original_size[0]
    y_scale = image.height / original_size[1]
    left, top, right, bottom = window
    return (
        left * x_scale,
        top * y_scale,
        min(right * x_scale, image.width),
        min(bottom * y_scale, image.height),
    )


def crop_window(
    image: Image.Image, window: tuple[int, int, int, int], original_size: tuple[int, int]
) -> Image.Image:
    """Return every pixel of `image` that `window` intersects, or `image` itself if that is all of them."""
    left, top, right, bottom = scale_window(image, window, original_size)
    bounds = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    return image if bounds == (0, 0, *image.size) else image.crop(bounds)
