"""The axis-aligned `xyxy` bounds of the shapes that labelling tools draw."""

import math
from collections.abc import Iterable, Sequence

from cascade_hqp.data.annotations import BoxAnnotation


def enclose_points(numbers: Sequence[float]) -> list[float]:
    """Return the box around the points `x1, y1, x2, y2, ...`."""
    if not numbers or len(numbers) % 2:
        raise ValueError(f"expected pairs of x and y, got {len(numbers)} numbers")
    xs, ys = numbers[::2], numbers[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def enclose_ellipse(numbers: Sequence[float], degrees: float = 0) -> list[float]:
    """Return the bounds of the ellipse `cx, cy, rx, ry`, rotated by `degrees` about its center."""
    x, y, radius_x, radius_y = numbers
    cos, sin = _compute_cos_sin(degrees)
    half_x = math.hypot(radius_x * cos, radius_y * sin)
    half_y = math.hypot(radius_x * sin, radius_y * cos)
    return [x - half_x, y - half_y, x + half_x, y + half_y]


def enclose_rectangle(xywh: Sequence[float], degrees: float) -> list[float]:
    """Return the bounds of a rectangle that is rotated clockwise by `degrees` about its corner `(x, y)`."""
    x, y, width, height = xywh
    cos, sin = _compute_cos_sin(degrees)
    corners = [(x + a * cos - b * sin, y + a * sin + b * cos) for a in (0, width) for b in (0, height)]
    return enclose_points([number for corner in corners for number in corner])


def merge_grouped_boxes(parts: Iterable[tuple[BoxAnnotation, object]]) -> list[BoxAnnotation]:
    """Merge the boxes that share a class and a group id, such as the parts of an occluded object.

    Each item of `parts` is a box and its group id, or None if it has none.
    """
    boxes: dict[object, BoxAnnotation] = {}
    for index, (box, group) in enumerate(parts):
        key = index if group is None else (box.name, group)
        first = boxes.setdefault(key, box)
        if first is not box:
            boxes[key] = first._replace(coordinates=enclose_points([*first.coordinates, *box.coordinates]))
    return list(boxes.values())


def _compute_cos_sin(degrees: float) -> tuple[float, float]:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
