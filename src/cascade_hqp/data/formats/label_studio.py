"""Label Studio's JSON and JSON-MIN exports. Its COCO, VOC and YOLO exports are read as those formats."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from cascade_hqp.data import problems
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.label_studio_shapes import (
    compute_bitmask_bounds,
    compute_brush_bounds,
    sample_vector_outline,
)
from cascade_hqp.data.parsing import read_json, translate_entry_errors
from cascade_hqp.data.path_hints import normalize_path
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.shapes import enclose_ellipse, enclose_points, enclose_rectangle
from cascade_hqp.data.values import parse_class_name, parse_numbers, parse_size
from cascade_hqp.io.images import IMAGE_SUFFIXES, read_header

logger = logging.getLogger(__name__)

_GEOMETRY_KEYS = (
    *("x", "y", "width", "height", "radiusX", "radiusY", "rotation"),
    *("points", "vertices", "shape", "rle", "imageDataURL"),
)

_Entry = dict[str, Any]


def matches_format(_file: Path, text: str) -> bool:
    def has_keys(*keys: str) -> bool:
        return all(re.search(rf'"({key})"\s*:', text) for key in keys)

    is_minimal = (
        text.lstrip().startswith("[")
        and not has_keys("data")
        and has_keys("original_width|annotation_id|rectanglelabels")
    )
    return is_minimal or has_keys("annotations|completions|completed_by", "result", "data")


def read_label_studio(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    """Read the tasks that have `annotations`. Their `predictions` are not labels."""
    document = read_json(file)
    annotations: dict[str, list[_Entry]] = defaultdict(list)
    ids = {}
    for index, task in enumerate(document if isinstance(document, list) else [document]):
        with translate_entry_errors(file, f"task {index}"):
            name, task_annotations = _read_task(task)
            annotations[name] += task_annotations
            ids[name] = task.get("id")
    skipped = [name for name, task_annotations in annotations.items() if not task_annotations]
    if skipped:
        logger.warning(
            "%s: leaving out %d tasks that were skipped or never annotated: %s.",
            *(file, len(skipped), format_truncated_list(skipped)),
        )
    names = [name for name, task_annotations in annotations.items() if task_annotations]
    samples = []
    for name, image in zip(names, directory.require_images(names, file, split), strict=True):
        with translate_entry_errors(file, f"the task of '{name}'"):
            samples.append(_read_sample(image, annotations[name]))
        samples[-1].image_id = ids[name]
    return AnnotationSet(file, samples, assign_class_ids(samples), "xyxy-normalized", ["xyxy-normalized"])


def _read_task(task: _Entry) -> tuple[str, list[_Entry]]:
    """Return the name of a task's image, and its annotations in the form of the full export."""
    if isinstance(task.get("task"), dict):  # A cloud storage export: one annotation that contains its task.
        task = {**task["task"], "annotations": [task]}
    if isinstance(task.get("data"), dict):
        data, annotations = task["data"], task.get("annotations") or task.get("completions") or []
    else:
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [
            {**entry, "value": entry} for entries in lists for entry in entries if isinstance(entry, dict)
        ]
        data = task
        annotations = [{**task, "result": regions}] if regions or task.get("annotation_id") else []
    texts = [value for value in data.values() if isinstance(value, str)]
    images = [text for text in texts if PurePath(normalize_path(text)).suffix.lower() in IMAGE_SUFFIXES]
    name = data["image"] if isinstance(data.get("image"), str) or not images else images[0]
    completed = [
        entry for entry in annotations if not entry.get("was_cancelled") and not entry.get("skipped")
    ]
    return name, completed


def _read_sample(image: Path, annotations: Sequence[_Entry]) -> ImageAnnotation:
    chosen = max(
        reversed(annotations),
        key=lambda entry: (bool(entry.get("ground_truth")), str(entry.get("updated_at") or "")),
    )
    # A shape and its labels may be separate results, which repeat the geometry and share an id.
    regions: dict[object, _Entry] = defaultdict(dict)
    declared_size = None
    omissions = [problems.MULTIPLE_ANNOTATIONS] if len(annotations) > 1 else []
    for result in chosen["result"]:
        value = result.get("value") or {}
        declared_size = (
            parse_size(result.get("original_width"), result.get("original_height")) or declared_size
        )
        geometry = [value[key] for key in _GEOMETRY_KEYS if key in value]
        if geometry or _get_label_names(value) or result.get("id") in regions:
            region = regions[result.get("id") or repr(geometry)]
            region.update(value, names=[*region.get("names", ()), *_get_label_names(value)])
    boxes = []
    for region in regions.values():
        corners = _compute_bounds(region, *(declared_size or read_header(image)[:2]))
        if corners is None or not region["names"]:
            omissions.append(problems.NO_CLASS if corners else problems.NOT_A_BOX)
        else:
            boxes += [BoxAnnotation(corners, name) for name in dict.fromkeys(region["names"])]
    return ImageAnnotation(image, boxes, declared_size, problems=omissions)


def _get_label_names(value: _Entry) -> list[str]:
    return [
        parse_class_name(name) for key, names in value.items() if key.endswith("labels") for name in names
    ]


def _compute_bounds(region: _Entry, width: float, height: float) -> list[float] | None:
    """Return a region's normalized `xyxy`. Percentages are converted to pixels before rotation is applied."""

    def convert_to_pixels(percentages: Sequence[Any]) -> list[float]:
        return [n * (width, height)[i % 2] / 100 for i, n in enumerate(parse_numbers(percentages))]

    (degrees,) = parse_numbers([region.get("rotation") or 0])
    vertices = region.get("vertices") or region.get("shape")
    if "imageDataURL" in region:
        return compute_bitmask_bounds(region["imageDataURL"])
    if "rle" in region:
        box = compute_brush_bounds(bytes(region["rle"]), int(width))
    elif vertices and region.get("closed"):  # An open vector is a line.
        box = enclose_points(convert_to_pixels(sample_vector_outline(vertices)))
    elif "points" in region:
        box = enclose_points(convert_to_pixels([number for point in region["points"] for number in point]))
    elif "radiusX" in region:
        box = enclose_ellipse(
            convert_to_pixels([region[key] for key in ("x", "y", "radiusX", "radiusY")]), degrees
        )
    elif "height" in region:  # A keypoint has only a width.
        box = enclose_rectangle(
            convert_to_pixels([region[key] for key in ("x", "y", "width", "height")]), degrees
        )
    else:
        return None
    return [number / (width, height)[i % 2] for i, number in enumerate(box)]
