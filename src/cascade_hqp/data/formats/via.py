"""VGG Image Annotator (VIA) 1 and 2: JSON exports, project files and CSV exports."""

import csv
import io
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.table_columns import select_class_headings
from cascade_hqp.data.parsing import read_json, read_text, translate_entry_errors
from cascade_hqp.data.shapes import enclose_ellipse, enclose_points
from cascade_hqp.data.values import normalize_class_name, parse_numbers

logger = logging.getLogger(__name__)

# The group is the delimiter, which a spreadsheet may have changed.
_CSV_HEADER = re.compile(r"^(?=.*region.shape.attributes)[^,;\t\n]*([,;\t])", re.M | re.I)
_JSON_KEYS = re.compile(r'"(shape_attributes|file_attributes|_via_img_metadata)"\s*:')


class _Region(NamedTuple):
    """`xyxy` is None for a point or a polyline. `attributes` has the selected values of each attribute."""

    xyxy: list[float] | None
    attributes: dict[str, list[str]]


def matches_format(file: Path, text: str) -> bool:
    return bool((_JSON_KEYS if file.suffix.lower() == ".json" else _CSV_HEADER).search(text))


def read_via(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    read_entries = _read_json_entries if file.suffix.lower() == ".json" else _read_csv_entries
    regions_by_image: dict[str, list[_Region]] = {}
    for image_name, regions in read_entries(file):
        regions_by_image.setdefault(image_name, []).extend(regions)
    all_regions = [region for regions in regions_by_image.values() for region in regions]
    class_attribute = _select_class_attribute(file, all_regions)
    samples = [_build_sample(name, regions, class_attribute) for name, regions in regions_by_image.items()]
    directory.resolve_sample_images(samples, file, split)
    return AnnotationSet(file, samples, assign_class_ids(samples), "xyxy", ["xyxy"])


def _read_json_entries(file: Path) -> Iterator[tuple[str, list[_Region]]]:
    document = read_json(file)
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    with translate_entry_errors(file, "the list of images"):
        for key, entry in _iterate_items(document):
            with translate_entry_errors(file, f"entry {key!r}"):
                regions = [
                    _parse_region(region["shape_attributes"], region.get("region_attributes") or {})
                    for _, region in _iterate_items(entry["regions"])
                ]
                yield entry["filename"].strip(), regions


def _iterate_items(collection: Any) -> Iterator[tuple[object, Any]]:
    """VIA 1 stores regions in an object keyed by index, and VIA 2 in an array."""
    return iter(collection.items()) if isinstance(collection, dict) else enumerate(collection)


def _read_csv_entries(file: Path) -> Iterator[tuple[str, list[_Region]]]:
    text = read_text(file)
    header = _CSV_HEADER.search(text)
    if header is None:
        raise InputError(f"{file} has no VIA header row. Export the annotations again.")
    line_offset = text.count("\n", 0, header.start())
    body = io.StringIO(text[header.start() :], newline=None)
    reader = csv.DictReader(body, delimiter=header[1], restval="", skipinitialspace=True)
    with translate_entry_errors(file, "a row"):
        reader.fieldnames = [re.sub("[^a-z]", "", heading.lower()) for heading in reader.fieldnames or ()]
        for row in reader:
            with translate_entry_errors(f"{file}:{line_offset + reader.line_num}", "this row"):
                shape = json.loads(row["regionshapeattributes"].strip() or "{}")
                attributes = json.loads(row["regionattributes"].strip() or "{}")
                image_name = row["filename"].strip()
                if image_name:
                    yield image_name, [_parse_region(shape, attributes)] if shape else []
                elif shape:
                    raise ValueError("its filename is empty")


def _parse_region(shape: dict[str, Any], attributes: dict[str, Any]) -> _Region:
    selections = {}
    for key, value in attributes.items():
        # A checkbox attribute maps each option to a boolean.
        options = [name for name, is_set in value.items() if is_set] if isinstance(value, dict) else [value]
        names = [normalize_class_name(option) for option in options if option is not None]
        if any(names):
            selections[key] = list(filter(None, names))
    return _Region(_parse_shape(shape), selections)


def _parse_shape(shape: dict[str, Any]) -> list[float] | None:
    def get_numbers(*keys: str) -> list[float]:
        return parse_numbers([shape[key] for key in keys])

    match shape["name"]:
        case "rect":
            x, y, width, height = get_numbers("x", "y", "width", "height")
            return [x, y, x + width, y + height]
        case "circle":
            return enclose_ellipse(get_numbers("cx", "cy", "r", "r"))
        case "ellipse":
            (radians,) = parse_numbers([shape.get("theta") or 0])
            return enclose_ellipse(get_numbers("cx", "cy", "rx", "ry"), math.degrees(radians))
        case "polygon":
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            return enclose_points(parse_numbers([number for point in points for number in point]))
        case "point" | "polyline":
            return None
    raise ValueError(f"the shape {shape['name']!r} is not one of VIA's")


def _select_class_attribute(file: Path, regions: Sequence[_Region]) -> str | None:
    """Return the region attribute that holds the class. VIA leaves the attribute names to the user."""
    keys = list(dict.fromkeys(key for region in regions if region.xyxy for key in region.attributes))
    candidates = select_class_headings(keys) or keys
    if len(candidates) > 1:
        raise InputError(
            f"{file}: the region attributes {problems.format_truncated_list(candidates, limit=10)} "
            "could each be the class. "
            "Rename the one that is to `class_name`."
        )
    if regions and not candidates:
        logger.warning("%s has no region attributes, so every box is an 'object'.", file)
    return candidates[0] if candidates else None


def _build_sample(
    image_name: str, regions: Sequence[_Region], class_attribute: str | None
) -> ImageAnnotation:
    boxes, omissions = [], []
    for xyxy, attributes in regions:
        names = ["object"] if class_attribute is None else attributes.get(class_attribute, [])
        if xyxy and names:
            boxes += [BoxAnnotation(xyxy, name) for name in names]
        else:
            omissions.append(problems.NO_CLASS if xyxy else problems.NOT_A_BOX)
    return ImageAnnotation(image_name, boxes, problems=omissions)
