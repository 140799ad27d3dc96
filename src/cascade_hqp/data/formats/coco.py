"""COCO JSON: the official layout, and the exports of CVAT, Roboflow, Label Studio and FiftyOne."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.parsing import PEEK_BYTES, read_json, translate_entry_errors
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.splits import infer_split_from_name
from cascade_hqp.data.values import (
    parse_class_name,
    parse_flag,
    parse_numbers,
    parse_optional_number,
    parse_size,
)
from cascade_hqp.structures.boxes import xyxy_to_xywh

logger = logging.getLogger(__name__)

_SECTIONS = ("images", "annotations", "categories")
_DEFAULT_STEM_PATTERN = re.compile(r"(instances_)?(train|val|valid|test)\d*|_annotations\.coco")
# The official download's annotation files for other tasks.
_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "panoptic_", "stuff_")


def matches_format(file: Path, text: str) -> bool:
    """Whether `file` looks like COCO JSON. Invalid JSON matches, so that reading it raises an error."""
    is_keypoints = file.name.startswith("person_keypoints_") and any(file.parent.glob("instances_*.json"))
    if is_keypoints or file.name.startswith(_OTHER_TASK_PREFIXES) or text.lstrip().startswith("["):
        return False
    if not re.search(r'"(images|annotations)"\s*:\s*\[', text) and not _DEFAULT_STEM_PATTERN.fullmatch(
        file.stem
    ):
        return False
    if file.stat().st_size > 2 * PEEK_BYTES and re.search(r'"(coco_url|bbox|category_id)"', text):
        return True  # Avoids parsing a large file twice.
    try:
        document = read_json(file)
    except InputError:
        return True
    lists = [key for key in _SECTIONS if isinstance(document, dict) and isinstance(document.get(key), list)]
    return len(lists) == 3 or ("annotations" in lists and '"category_id"' in text)


def read_coco(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    document = read_json(file, _drop_segmentation)
    if not isinstance(document, dict) or not all(isinstance(document.get(key), list) for key in _SECTIONS):
        raise InputError(
            f"{file}: COCO annotations need the lists 'images', 'annotations' and 'categories'. "
            "Pass an annotation file, not a file of results or captions. If it is in another tool's "
            "format, export it as COCO JSON."
        )
    cursor = _Cursor(document)
    with translate_entry_errors(file, cursor):
        names = _read_categories(cursor)
        samples = _read_images(cursor, directory, file, split)
        used_ids, unknown_image_ids = _read_annotations(cursor, samples, names)
    if unknown_image_ids:
        listing = format_truncated_list(unknown_image_ids)
        message = (
            f"{file}: {len(unknown_image_ids)} annotations are for image ids that 'images' lacks: {listing}."
        )
        if not used_ids:
            raise InputError(f"{message} Make each 'image_id' the 'id' of an image.")
        logger.warning("%s They are left out.", message)
    # Label Studio declares the stored size of a rotated JPEG, but the browser displays it upright.
    info = document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    return AnnotationSet(
        file,
        list(samples.values()),
        _build_class_ids(file, names, used_ids),
        "xywh",
        is_drawn_upright=is_label_studio,
        from_coco=all(isinstance(category_id, int) for category_id in names),
    )


class _Cursor:
    """Iterates over a document's sections and tracks the entry, since JSON files often have a single line."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.section = ""
        self.index = 0

    def iterate_entries(self, *sections: str) -> Iterator[Any]:
        for section in sections:
            self.section = section
            for self.index, entry in enumerate(self.document.get(section) or ()):  # noqa: B020
                yield entry

    def __str__(self) -> str:
        return f"{self.section}[{self.index}]"


def _read_categories(cursor: _Cursor) -> dict[Any, str]:
    names: dict[Any, str] = {}
    for category in cursor.iterate_entries("categories"):
        name = parse_class_name(category["name"])
        if names.setdefault(_normalize_id(category["id"]), name) != name:
            raise ValueError(f"another category has the id {category['id']}")
    return names


def _read_images(
    cursor: _Cursor, directory: DatasetDirectory, file: Path, split: str | None
) -> dict[Any, ImageAnnotation]:
    samples = {}
    for image in cursor.iterate_entries("images"):
        image_id = _normalize_id(image["id"])
        if image_id in samples:
            raise ValueError(f"another image has the id {image_id}")
        name = (image.get("file_name") or image.get("coco_url") or image["file_name"]).strip()
        size = parse_size(image.get("width"), image.get("height"))
        declared_split = str(image.get("split"))
        string_id = image["id"] if isinstance(image["id"], str) else None
        samples[image_id] = ImageAnnotation(
            name, [], size, image_id, infer_split_from_name(declared_split), string_id=string_id
        )
    directory.resolve_sample_images(list(samples.values()), file, split)
    return samples


def _read_annotations(
    cursor: _Cursor, samples: dict[Any, ImageAnnotation], names: dict[Any, str]
) -> tuple[set[Any], list[Any]]:
    """Add each box to its sample. Return the category ids in use, and the image ids that don't exist."""
    used_ids = set()
    unknown_image_ids = []
    # `convert` writes low-confidence pseudo-labels to `ignore_regions`, which other tools skip.
    for annotation in cursor.iterate_entries("annotations", "ignore_regions"):
        sample = samples.get(_normalize_id(annotation["image_id"]))
        category = _normalize_id(annotation["category_id"])
        if sample is None:
            unknown_image_ids.append(annotation["image_id"])
            continue
        if category not in names:
            raise ValueError(f"'categories' has no id {category}")
        bbox = annotation["bbox"]
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(f"'bbox' must be [x, y, width, height], got {str(bbox)[:80]}")
        used_ids.add(category)
        attributes = annotation.get("attributes")  # CVAT stores `difficult` and `rotation` here.
        extras = annotation | attributes if isinstance(attributes, dict) else annotation
        crowd = parse_flag(annotation.get("iscrowd"))
        difficult = parse_flag(extras.get("difficult")) or parse_flag(extras.get("ignore"))
        area = parse_optional_number(annotation.get("area"))
        score = parse_optional_number(annotation.get("score"))
        (rotation,) = parse_numbers([extras.get("rotation") or 0])
        sample.boxes.append(
            BoxAnnotation(parse_numbers(bbox), names[category], crowd, difficult, area, score, rotation)
        )
    return used_ids, unknown_image_ids


def _build_class_ids(file: Path, names: dict[Any, str], used_ids: set[Any]) -> dict[str, int]:
    """Return each name's id, in order of id. Roboflow repeats a class's name in an unused parent."""
    ids: dict[str, Any] = {}
    for id_ in sorted(names, key=lambda id_: id_ not in used_ids):
        if ids.setdefault(names[id_], id_) != id_ and id_ in used_ids:
            logger.warning("%s: several categories are named '%s'. They become one class.", file, names[id_])
    if all(isinstance(id_, int) for id_ in ids.values()):
        return dict(sorted(ids.items(), key=lambda item: item[1]))
    return {name: index for index, name in enumerate(dict.fromkeys(names.values()))}


def _normalize_id(value: Any) -> Any:
    """Return the integer 7 for 7, 7.0 and "7", and any other id unchanged."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _drop_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    """A JSON `object_hook` that drops `segmentation` to save memory, and derives a missing `bbox` from it."""
    mask = entry.pop("segmentation", None)
    bbox = entry.get("bbox")
    if mask and (not bbox or (isinstance(bbox, list) and not all(bbox[2:]))):
        if isinstance(mask, dict):
            entry["bbox"] = hotcoco.mask.to_bbox(mask).tolist()
        elif isinstance(mask, list):
            rings = (ring if isinstance(ring, list) else [ring] for ring in mask)
            points = parse_numbers([number for ring in rings for number in ring])
            if points:
                entry["bbox"] = xyxy_to_xywh(np.array(enclose_points(points))).tolist()
    return entry
