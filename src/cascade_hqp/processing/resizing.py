"""The model's input size for an image, and the resampling of a view to that size."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import WORKING_SIZE, ImageSource, LoadedImage, load_image, load_reduced_image
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.cropping import crop_window, scale_window
from cascade_hqp.structures.views import View

MIN_INPUT_SIZE = 32  # Every backbone needs at least one whole feature cell.
MAX_ASPECT_RATIO = 16
_PADDING_COLOR = (124, 116, 104)  # The ImageNet mean, which is 0 after normalization.


def compute_resized_shape(
    width: int,
    height: int,
    size: Mapping[str, int],
    *,
    keep_aspect_ratio: bool = False,
    size_multiple: int = 1,
) -> tuple[int, int]:
    """Return the model's input `(height, width)` for an image, both rounded to `size_multiple`."""
    if "max_height" in size and "max_width" in size:
        return _fit_within(width, height, size["max_width"], size["max_height"], size_multiple)
    if "height" in size and "width" in size:
        lengths = [float(size["height"]), float(size["width"])]
        if keep_aspect_ratio:
            mean_length = math.sqrt(math.prod(lengths))
            elongation = math.sqrt(min(max(width / height, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))
            lengths = [mean_length / elongation, mean_length * elongation]
    elif "shortest_edge" in size:
        scale = min(
            size["shortest_edge"] / min(width, height),
            size.get("longest_edge", math.inf) / max(width, height),
        )
        lengths = [max(height * scale, MIN_INPUT_SIZE), max(width * scale, MIN_INPUT_SIZE)]
    else:
        raise InputError(
            "size needs `height` and `width`, `max_height` and `max_width`, or `shortest_edge`, "
            f"not {dict(size)}."
        )
    input_height, input_width = (max(round(length / size_multiple), 1) * size_multiple for length in lengths)
    return input_height, input_width


def _fit_within(
    width: int, height: int, max_width: int, max_height: int, size_multiple: int
) -> tuple[int, int]:
    """Return a `(height, width)` that rounding never takes past the maximum, which is usually also `pad_size`."""
    scale = min(max_height / height, max_width / width)

    def round_length(length: int, max_length: int) -> int:
        patch_count = round(max(length * scale, MIN_INPUT_SIZE) / size_multiple)
        return max(min(patch_count, max_length // size_multiple), 1) * size_multiple

    return round_length(height, max_height), round_length(width, max_width)


def render_view(image: LoadedImage, view: View) -> Image.Image:
    """Return `view` at `view.size`, resampled once. Parts of the window outside the image are padded."""
    original_size = image.width, image.height
    left, top, right, bottom = view.window
    clipped_window = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
    # Without cropping first, pixels outside the window would blend into its edges.
    crop = crop_window(image.image, clipped_window, original_size)
    x0, y0, x1, y1 = scale_window(image.image, clipped_window, original_size)
    crop_x, crop_y = math.floor(x0), math.floor(y0)
    source_box = x0 - crop_x, y0 - crop_y, x1 - crop_x, y1 - crop_y

    normalized_box = replace(view, horizontal_flip=False).normalize_boxes(
        np.array(clipped_window, dtype=float)
    )
    left, top, right, bottom = scale_boxes(normalized_box, *view.size).round().astype(int).tolist()
    target_size = max(right - left, 1), max(bottom - top, 1)
    rendered = crop.resize(target_size, Image.Resampling.BILINEAR, source_box, reducing_gap=2)
    if rendered.size != view.size:
        canvas = Image.new("RGB", view.size, _PADDING_COLOR)
        canvas.paste(rendered, (left, top))
        rendered = canvas
    return rendered.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.horizontal_flip else rendered


def load_for_input_size(source: ImageSource, input_size: int | None, zoom: float) -> LoadedImage:
    """Open an image for a model: at full size if `zoom` tiles it, and otherwise downscaled on loading.

    Args:
        input_size: The long side of the model's input, if nothing but the model reads the image's pixels.
    """
    if zoom <= 1 or isinstance(source, LoadedImage):
        return load_reduced_image(source, min(input_size or WORKING_SIZE, WORKING_SIZE))
    image = load_image(source)
    return LoadedImage(image, *image.size)
