"""Boxes, their labels and their masks, drawn on an image."""

import colorsys
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import distribution
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from cascade_hqp.io.images import ImageSource, LoadedImage, load_image
from cascade_hqp.structures.box_arrays import DetectionArrays
from cascade_hqp.structures.boxes import scale_boxes

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections
    from cascade_hqp.structures.masks import Masks

logger = logging.getLogger(__name__)

Color = tuple[int, int, int]

_MAX_NAME_LENGTH = 40
_GOLDEN_RATIO = 0.618034
_MASK_OPACITY = 110
# Fonts for the scripts that DejaVu lacks, as Linux, macOS and Windows ship them.
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf")


def draw_detections(
    image: ImageSource,
    detections: "Detections | DetectionArrays",
    names: Sequence[str],
    *,
    colors: Sequence[Color] | None = None,
    masks: "Masks | None" = None,
) -> Image.Image:
    """Return an upright copy of `image` with every detection drawn; apply a threshold first.

    Args:
        image: Any image source. A reduced `LoadedImage` is drawn on at its reduced size.
        detections: In pixels of the original image. A NaN score is not written.
        names: The names that `detections.labels` index. One that no font can write gets its label in front.
        colors: One for each detection. By default each class has its own.
        masks: One for each detection.
    """
    canvas = load_image(image)
    width, height = (image.width, image.height) if isinstance(image, LoadedImage) else canvas.size
    scale = canvas.width / width, canvas.height / height
    arrays = DetectionArrays.concatenate([detections])
    boxes = scale_boxes(arrays.boxes_xyxy, *scale).tolist()
    labels = arrays.labels.tolist()
    colors = colors or [get_class_color(label) for label in labels]
    # Draw in ascending score order, so that higher scores are on top.
    rows = list(zip(boxes, labels, arrays.scores.tolist(), colors, strict=True))[::-1]

    if masks is not None:
        for index in reversed(range(len(masks))):
            _draw_mask(canvas, masks, index, colors[index], scale)
    drawer = ImageDraw.Draw(canvas)
    long_side = max(canvas.size)
    for box, _, _, color in rows:
        drawer.rectangle(box, outline=color, width=max(2, long_side // 400))
    for box, label, score, color in rows:
        name, font = _select_text_and_font(truncate_class_name(names[label]), label)
        text = name if math.isnan(score) else f"{name} {score:.2f}"
        _draw_label(drawer, text, box[:2], color, _load_font(font, max(13, long_side // 60)), canvas.width)
    return canvas


def get_class_color(label: int) -> Color:
    """Return a light color, far in hue from those of nearby labels."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * _GOLDEN_RATIO) % 1, 0.62, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def truncate_class_name(name: str) -> str:
    """Return a class's name on one line. A long one keeps both ends, since either may distinguish it."""
    name = " ".join(name.split())
    half_length = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half_length]}…{name[-half_length:]}"


def _draw_mask(
    canvas: Image.Image, masks: "Masks", index: int, color: Color, scale: tuple[float, float]
) -> None:
    pixels, window = masks.crop(index)
    left, top, right, bottom = (round(edge * factor) for edge, factor in zip(window, scale * 2, strict=True))
    if left < right and top < bottom:
        opacity = Image.fromarray(pixels.astype("uint8") * _MASK_OPACITY).resize((right - left, bottom - top))
        canvas.paste(color, (left, top, right, bottom), opacity)


def _draw_label(
    drawer: ImageDraw.ImageDraw,
    text: str,
    corner: Sequence[float],
    color: Color,
    font: ImageFont.FreeTypeFont,
    canvas_width: int,
) -> None:
    margin = font.size / 5
    width = font.getlength(text) + 2 * margin
    height = sum(font.getmetrics())
    left = max(0, min(corner[0], canvas_width - width))
    top = max(0, corner[1] - height)
    drawer.rectangle((left, top, left + width, top + height), fill=color)
    drawer.text((left + margin, top), text, fill="black", font=font)


@lru_cache(maxsize=4096)
def _select_text_and_font(name: str, label: int) -> tuple[str, str]:
    """Return the text to draw for a class, and a font that has all its characters."""
    for path in _iterate_font_paths():
        if all(_has_glyph(path, character) for character in name):
            return name, path
    path = next(_iterate_font_paths())
    renderable = "".join(character for character in name if _has_glyph(path, character))
    text = " ".join([f"#{label}", *renderable.split()])
    logger.warning("No font here can write '%s', so it is drawn as '%s'.", name, text)
    return text, path


def _iterate_font_paths() -> Iterator[str]:
    # Pillow's own font has little beyond ASCII. Locating Matplotlib's does not import Matplotlib.
    yield str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))
    for name in _SYSTEM_FONTS:
        with suppress(OSError):  # Pillow searches the system's font directories.
            yield str(ImageFont.truetype(name).path)


def _has_glyph(path: str, character: str) -> bool:
    """Compare with U+FFFF, a noncharacter that every font renders as its missing glyph."""
    font = _load_font(path, 16)
    return bytes(font.getmask(character)) != bytes(font.getmask("\uffff"))


@lru_cache(maxsize=32)
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
