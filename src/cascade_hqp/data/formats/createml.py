"""Create ML JSON: one file for a split, as Apple and Roboflow write it, or one for each image, as LabelImg does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.grouping import build_annotation_sets, read_annotation_files, read_label_files
from cascade_hqp.data.parsing import read_json, translate_entry_errors
from cascade_hqp.data.values import parse_class_name, parse_numbers

_IMAGE_KEY = re.compile(r'"(image|imagefilename)"\s*:\s*"', re.I)
_COORDINATES_KEY = re.compile(r'"coordinates"\s*:\s*\{')
_EMPTY_ENTRY = re.compile(r'\s*\[\s*\{[^{]*"annotations?"\s*:\s*\[\s*\]')


def matches_format(_file: Path, text: str) -> bool:
    has_annotations = _COORDINATES_KEY.search(text) or _EMPTY_ENTRY.match(text)
    return text.lstrip().startswith("[") and bool(has_annotations and _IMAGE_KEY.search(text))


def read_createml(directory: DatasetDirectory, files: Sequence[Path]) -> dict[str, AnnotationSet]:
    # The name of a per-image file, such as `train_station.json`, does not declare a split.
    per_image_count = sum(bool(directory.image_index.find_by_stem(file.name)) for file in files)
    if len(files) == 1 or 2 * per_image_count <= len(files):
        return read_annotation_files(_read_split_file, directory, files)
    splits = read_label_files(_read_image_file, directory, files)
    return build_annotation_sets(directory.root, splits, "cxcywh")


def _read_split_file(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    samples = _read_samples(file)
    directory.resolve_sample_images(samples, file, split)
    return AnnotationSet(file, samples, assign_class_ids(samples), "cxcywh")


def _read_image_file(file: Path) -> ImageAnnotation:
    samples = _read_samples(file)
    if len(samples) != 1:
        raise InputError(
            f"{file} lists {len(samples)} images, but the other Create ML files list one each. "
            "Pass this file alone, or remove it."
        )
    return samples[0]


def _read_samples(file: Path) -> list[ImageAnnotation]:
    samples = []
    for index, entry in enumerate(read_json(file)):
        with translate_entry_errors(file, f"entry {index}"):
            fields = {key.lower(): value for key, value in entry.items()}
            image_name = fields.get("imagefilename") or fields["image"]
            annotations = fields["annotation"] if "annotation" in fields else fields["annotations"]
            samples.append(ImageAnnotation(image_name.strip(), list(map(_parse_box, annotations or ()))))
    return samples


def _parse_box(annotation: dict[str, Any]) -> BoxAnnotation:
    cxcywh = parse_numbers([annotation["coordinates"][key] for key in ("x", "y", "width", "height")])
    return BoxAnnotation(cxcywh, parse_class_name(annotation["label"]))
