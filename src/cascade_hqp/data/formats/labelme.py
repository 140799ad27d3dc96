"""LabelMe JSON, a file for each image. AnyLabeling and X-AnyLabeling write the same."""

import base64
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cascade_hqp.data import problems
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.grouping import build_annotation_sets, read_label_files
from cascade_hqp.data.parsing import read_json, translate_entry_errors
from cascade_hqp.data.shapes import enclose_ellipse, enclose_points, merge_grouped_boxes
from cascade_hqp.data.values import parse_class_name, parse_flag, parse_numbers, parse_size

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def matches_format(_file: Path, text: str) -> bool:
    return bool(re.search(r'"shapes"\s*:\s*\[', text) and re.search(r'"(imagePath|shape_type)"', text))


def read_labelme(directory: DatasetDirectory, files: Sequence[Path]) -> dict[str, AnnotationSet]:
    splits = read_label_files(_read_file, directory, files)
    return build_annotation_sets(directory.root, splits, "xyxy", possible_formats=["xyxy"])


def _read_file(file: Path) -> ImageAnnotation:
    document = read_json(file)
    with translate_entry_errors(file, "the file"):
        size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
        # LabelMe embeds the image by default, so the image file may be absent.
        content = base64.b64decode(document.get("imageData") or "")
        sample = ImageAnnotation(str(document.get("imagePath") or ""), [], size, content=content)
        shapes = list(document["shapes"])
    parts = []
    for index, shape in enumerate(shapes):
        with translate_entry_errors(file, f"shapes[{index}]"):
            if shape.get("shape_type") in _SHAPES_WITHOUT_AREA:
                sample.problems = [*sample.problems, problems.NOT_A_BOX]
            elif shape.get("label") == "_background_":
                sample.problems = [*sample.problems, problems.BACKGROUND_REGION]
            elif shape.get("label") == "__ignore__":
                box, _ = _read_shape(shape)
                sample.ignore_regions.append(box.coordinates)
            else:
                parts.append(_read_shape(shape))
    sample.boxes = merge_grouped_boxes(parts)
    return sample


def _read_shape(shape: dict[str, Any]) -> tuple[BoxAnnotation, str | None]:
    """Return a shape's box, and its `group_id` if it may be one part of an object."""
    kind = shape.get("shape_type") or "polygon"
    points = parse_numbers([number for point in shape["points"] for number in point])
    if kind == "circle":  # The points are the center and a point on the circle.
        radius = math.dist(points[:2], points[2:])
        corners = enclose_ellipse([*points[:2], radius, radius])
    else:
        corners = enclose_points(points)
    if kind == "mask":  # The second point is inclusive.
        corners[2:] = corners[2] + 1, corners[3] + 1
    flags = {**(shape.get("flags") or {}), **shape}
    box = BoxAnnotation(
        corners,
        parse_class_name(shape["label"]),
        parse_flag(flags.get("iscrowd")),
        parse_flag(flags.get("difficult")),
    )
    is_part = kind in ("polygon", "mask") and shape.get("group_id") is not None
    return box, str(shape["group_id"]) if is_part else None
