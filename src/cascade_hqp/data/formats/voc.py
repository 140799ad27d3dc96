"""PASCAL VOC XML: the devkit layout, XML beside the images, or XML in any other directory."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.grouping import build_annotation_sets, read_label_files
from cascade_hqp.data.parsing import read_lines, read_xml
from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.values import (
    normalize_class_name,
    parse_flag,
    parse_numbers,
    parse_optional_number,
    parse_size,
)
from cascade_hqp.structures.boxes import cxcywh_to_xyxy

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
CLASS_LIST_NAME = "labels.txt"


def matches_format(_file: Path, text: str) -> bool:
    # An empty file matches, so that reading it raises an error instead of dropping its image.
    return not text.strip() or bool(re.search(r"<annotation[\s>/]", text))


def read_voc(directory: DatasetDirectory, files: Sequence[Path]) -> dict[str, AnnotationSet]:
    splits = read_label_files(_read_file, directory, files)
    names = sorted({box.name for samples in splits.values() for sample in samples for box in sample.boxes})
    class_list = directory.root / CLASS_LIST_NAME
    if class_list.is_file():
        declared = list(dict.fromkeys(normalize_class_name(line) for _, line in read_lines(class_list)))
        names = declared if set(names) <= set(declared) else names
    classes = {name: index for index, name in enumerate(names)}
    return build_annotation_sets(directory.root, splits, "xyxy", classes=classes)


def _read_file(file: Path) -> ImageAnnotation:
    root = read_xml(file)
    if root.tag != "annotation":
        raise InputError(
            f"{file} is neither VOC nor CVAT XML: it starts with <{root.tag}>. Export the annotations as COCO JSON."
        )
    boxes = []
    # `convert` writes low-confidence pseudo-labels as <ignore_region>, which other tools skip.
    for number, element in enumerate(root.findall("object") + root.findall("ignore_region"), start=1):
        if parse_flag(element.findtext("deleted")):  # LabelMe 3 keeps deleted objects in its XML.
            continue
        try:
            boxes.append(_read_object(element))
        except ValueError as error:
            raise InputError(
                f"{file}{_format_object_line(file, number)}: <object> number {number} is wrong: {error}. "
                "Give it a name and xmin, ymin, xmax and ymax, or remove it."
            ) from error
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    return ImageAnnotation((root.findtext("filename") or "").strip(), boxes, size)


def _read_object(element: Element) -> BoxAnnotation:
    # `find` searches only direct children, which excludes the boxes of <part> elements.
    name = normalize_class_name(element.findtext("name") or "")
    box, rotated_box, polygon = map(element.find, ("bndbox", "robndbox", "polygon"))
    if box is None:
        box = element.find("segm/box")  # The bounds of a mask in LabelMe 3 XML.
    if not name or (box is None and rotated_box is None and polygon is None):
        raise ValueError("it needs a <name> and a <bndbox>")
    corners, degrees = [], 0.0
    if rotated_box is not None:  # roLabelImg's rotated box.
        *numbers, radians = parse_numbers(list(map(rotated_box.findtext, ("cx", "cy", "w", "h", "angle"))))
        corners, degrees = cxcywh_to_xyxy(np.array(numbers)).tolist(), math.degrees(radians)
    elif box is not None:
        corners = parse_numbers(list(map(box.findtext, CORNER_TAGS)))
        for attribute in element.iterfind("attributes/attribute"):
            if attribute.findtext("name") == "rotation":  # Written by CVAT.
                (degrees,) = parse_numbers([attribute.findtext("value")])
    if polygon is not None and (not corners or corners[0] == corners[2] or corners[1] == corners[3]):
        texts = [child.text for child in polygon.iter() if re.fullmatch(r"[xy]\d*", child.tag)]
        corners, degrees = enclose_points(parse_numbers(texts)), 0.0
    crowd = parse_flag(element.findtext("iscrowd"))
    difficult = parse_flag(element.findtext("difficult"))
    return BoxAnnotation(
        corners,
        name,
        crowd,
        difficult,
        score=parse_optional_number(element.findtext("score")),
        rotation=degrees,
    )


def _format_object_line(file: Path, number: int) -> str:
    pieces = file.read_bytes().split(b"<object>")
    line = sum(piece.count(b"\n") for piece in pieces[:number]) + 1
    return f":{line}" if number < len(pieces) else ""
