"""Writing a dataset as PASCAL VOC XML."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from datasets import Dataset

from cascade_hqp.data.formats.voc import CLASS_LIST_NAME
from cascade_hqp.data.values import normalize_class_name
from cascade_hqp.data.writers.formatting import (
    format_score,
    get_class_names,
    get_split_name,
    is_low_confidence,
    list_objects,
    write_text,
)
from cascade_hqp.data.writers.images import copy_images
from cascade_hqp.io.output_names import UniqueNameAllocator


def write_voc(splits: Mapping[str, Dataset], output_directory: Path) -> None:
    names = [normalize_class_name(name) for name in get_class_names(splits)]
    write_text(output_directory / CLASS_LIST_NAME, "".join(f"{name}\n" for name in names))
    _write_label_map(names, output_directory)
    unique_stems = UniqueNameAllocator()
    for split, dataset in splits.items():
        stems = []
        for row, image in copy_images(dataset, output_directory / "JPEGImages", unique_stems):
            write_text(
                output_directory / "Annotations" / f"{image.stem}.xml", _format_voc_xml(row, image, names)
            )
            stems.append(f"{image.stem}\n")
        write_text(output_directory / "ImageSets" / "Main" / f"{get_split_name(split)}.txt", "".join(stems))


def _write_label_map(names: Sequence[str], output_directory: Path) -> None:
    """Declare the classes to Datumaro, which otherwise accepts only the 20 of PASCAL VOC."""
    if any(":" in name or name.startswith("#") for name in names):  # labelmap.txt has no escapes.
        write_text(output_directory / "dataset_meta.json", json.dumps({"labels": names}))
    else:
        write_text(output_directory / "labelmap.txt", "".join(f"{name}:::\n" for name in names))


def _format_voc_xml(row: Mapping[str, Any], image: Path, names: list[str]) -> str:
    root = ElementTree.Element("annotation")
    _add_children(root, folder="JPEGImages", filename=image.name)
    _add_children(ElementTree.SubElement(root, "size"), width=row["width"], height=row["height"], depth=3)
    for entry in list_objects(row):
        element = ElementTree.SubElement(root, "ignore_region" if is_low_confidence(entry) else "object")
        _add_children(element, name=names[entry["category"]], pose="Unspecified", truncated=0)
        _add_children(element, difficult=int(entry["difficult"]))
        if entry["iscrowd"]:
            _add_children(element, iscrowd=1)
        if "score" in entry:
            _add_children(element, score=format_score(entry["score"]))
        x, y, width, height = entry["bbox"]
        xmin, xmax = _round_interval(x, x + width, row["width"])
        ymin, ymax = _round_interval(y, y + height, row["height"])
        _add_children(ElementTree.SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _add_children(parent: ElementTree.Element, **children: object) -> None:
    for tag, text in children.items():
        ElementTree.SubElement(parent, tag).text = str(text)


def _round_interval(start: float, end: float, limit: int) -> tuple[int, int]:
    """Round to integers, which many VOC readers require, keeping at least one pixel inside `[0, limit]`."""
    rounded_start = min(round(start), limit - 1)
    return rounded_start, max(round(end), rounded_start + 1)
