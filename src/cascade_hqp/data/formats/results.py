"""Saved detections: COCO results, a COCO file with scores, the JSON Lines of `detect`, or YOLO text rows."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.box_formats import MAX_NORMALIZED_COORDINATE
from cascade_hqp.data.formats.results_classes import (
    NumberingKind,
    choose_numbering,
    count_overlapping_classes,
)
from cascade_hqp.data.formats.results_images import (
    ImageId,
    match_file_names,
    match_image_ids,
    match_stems,
    normalize_id,
)
from cascade_hqp.data.formats.results_paths import list_text_results
from cascade_hqp.data.parsing import read_json, read_json_lines, read_lines
from cascade_hqp.data.schema import class_names, get_column
from cascade_hqp.data.values import parse_numbers
from cascade_hqp.structures.box_arrays import DetectionArrays
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes, xywh_to_xyxy, xyxy_to_xywh

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections

# The start of `detect`'s JSON Lines, and of a list of `to_coco_results`. Either may be empty.
_GENERATED_RESULTS_PATTERN = re.compile(
    rb'\{"file": .*"detections": |\[\s*\{"image_id": .*"category_name": |(\[\s*\])?\s*$'
)


@dataclass(frozen=True)
class SavedResults:
    """The detections of each image of a dataset, labelled by `names`.

    Attributes:
        has_all_classes: Whether `names` holds all that the detector knows, or only those that it reported.
        numbering_note: How class ids were interpreted, if not as the dataset's ids.
    """

    detections: list[DetectionArrays]
    names: list[str]
    has_all_classes: bool
    numbering_note: str | None


class _DetectionRows:
    """Detections as `(*box, score, label)`, grouped by what identifies their image in the file.

    Attributes:
        by_stem: Text rows, whose boxes are normalized `cxcywh`. All other boxes are pixel `xywh`.
        labels: The label of each class name or class id.
    """

    def __init__(self) -> None:
        self.by_file: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self.by_id: dict[ImageId, list[tuple[float, ...]]] = defaultdict(list)
        self.by_stem: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self.labels: dict[str | int, int] = {}
        self.lists_classes = False
        self.expected_numbering: NumberingKind = "dataset_ids"

    def create_row(self, category: str | int, box: Sequence[float], score: float) -> tuple[float, ...]:
        x, y, width, height = box
        if not math.isfinite(x + y + width + height + score) or min(width, height) < 0:
            raise ValueError("a number is not finite, or the box has a negative size")
        return x, y, width, height, score, self.get_label(category)

    def get_label(self, category: str | int) -> int:
        return self.labels.setdefault(category, len(self.labels))


def to_coco_results(
    image_id: ImageId,
    file_name: str,
    detections: Detections | DetectionArrays,
    names: Sequence[str],
    ids: Sequence[int],
) -> list[dict[str, Any]]:
    """Return one image's COCO results, with the `ids` of the classes.

    `file_name` and `category_name` are included, so the results can be scored against any labels of these images.
    """
    arrays = DetectionArrays.concatenate([detections])
    columns = xyxy_to_xywh(arrays.boxes_xyxy), arrays.scores, arrays.labels
    return [
        {
            "image_id": image_id,
            "category_id": ids[label],
            "bbox": [round(value, 3) for value in box],
            "score": round(score, 8),
            "file_name": file_name,
            "category_name": names[label],
        }
        for box, score, label in zip(*(column.tolist() for column in columns), strict=True)
    ]


def is_generated_results_file(path: Path) -> bool:
    """Whether `path` is a detections file that this package wrote, and therefore not an annotation file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix in (".json", ".jsonl") and bool(_GENERATED_RESULTS_PATTERN.match(file.read(8192)))


def read_results(path: Path, dataset: Dataset) -> SavedResults:
    """Read the file or directory `path`, matching images and classes by name where it has names, else by id.

    Raises:
        WrongSplitError: If the results are for images that `dataset` lacks.
    """
    rows = _DetectionRows()
    if path.is_dir():
        _read_text_rows(path, rows)
    elif path.suffix.lower() == ".jsonl":
        _read_detect_records(path, rows)
    else:
        content = read_json(path)
        if isinstance(content, list):
            _read_coco_results(path, content, rows)
        else:
            _read_coco_file(path, content, rows)
    tables = _group_by_dataset_row(path, rows, dataset)
    names, numbering_note = _resolve_class_names(rows, tables, dataset)
    return SavedResults(list(map(_to_detections, tables)), names, rows.lists_classes, numbering_note)


def _read_text_rows(directory: Path, rows: _DetectionRows) -> None:
    rows.expected_numbering = "indices_from_0"
    for file in list_text_results(directory):
        image_rows = rows.by_stem[unicodedata.normalize("NFC", file.stem)]
        for line_number, line in read_lines(file):
            try:
                class_index, *box, score = _parse_text_row(line)
                image_rows.append(rows.create_row(int(class_index), box, score))
            except ValueError as error:
                raise InputError(
                    f"{file}:{line_number}: {error}. Each row needs `class x_center y_center width height "
                    "confidence`, as Ultralytics writes with save_conf=True and YOLOv5 with --save-conf."
                ) from error


def _parse_text_row(line: str) -> list[float]:
    numbers = parse_numbers(line.split())
    if len(numbers) != 6:
        raise ValueError(f"expected 6 numbers, got {len(numbers)}")
    if not numbers[0].is_integer() or max(numbers[1:5]) > MAX_NORMALIZED_COORDINATE:
        raise ValueError("expected an integer class and a box in fractions of the image")
    return numbers


def _read_detect_records(path: Path, rows: _DetectionRows) -> None:
    for line, record in read_json_lines(path):
        with _translate_result_errors(f"{path}:{line}"):
            if "frame" in record:
                continue
            image_rows = rows.by_file[str(record["file"])]
            for detection in record["detections"]:
                x0, y0, x1, y1 = detection["box_xyxy"]
                xywh = x0, y0, x1 - x0, y1 - y0
                image_rows.append(rows.create_row(str(detection["label"]), xywh, detection["score"]))


def _read_coco_results(path: Path, results: list[Any], rows: _DetectionRows) -> None:
    for number, result in enumerate(results, 1):
        with _translate_result_errors(f"{path}, result {number}"):
            name = result.get("category_name")
            row = rows.create_row(
                str(name) if name else int(result["category_id"]), result["bbox"], result["score"]
            )
            if "file_name" in result:
                rows.by_file[str(result["file_name"])].append(row)
                # Only Ultralytics writes file names without class names.
                rows.expected_numbering = "indices_from_1"
            else:
                rows.by_id[normalize_id(result["image_id"])].append(row)


def _read_coco_file(path: Path, content: Any, rows: _DetectionRows) -> None:
    with _translate_result_errors(path):
        images = {image["id"]: rows.by_file[str(image["file_name"])] for image in content["images"]}
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        rows.lists_classes = True
        for name in names.values():
            rows.get_label(name)
        for entry in content["annotations"]:
            images[entry["image_id"]].append(
                rows.create_row(names[entry["category_id"]], entry["bbox"], entry["score"])
            )


def _group_by_dataset_row(path: Path, rows: _DetectionRows, dataset: Dataset) -> list[np.ndarray]:
    """Return for each row of `dataset` an `(N, 6)` table of pixel `xywh`, score and label, highest score first."""
    groups: list[list[Any]] = [[] for _ in range(len(dataset))]
    for file_name, index in match_file_names(path, list(rows.by_file), dataset).items():
        groups[index] += rows.by_file[file_name]
    for image_id, index in match_image_ids(path, list(rows.by_id), dataset).items():
        groups[index] += rows.by_id[image_id]
    sizes = list(zip(get_column(dataset, "width"), get_column(dataset, "height"), strict=True))
    for stem, index in match_stems(path, list(rows.by_stem), dataset).items():
        table = np.array(rows.by_stem[stem]).reshape(-1, 6)
        table[:, :4] = scale_boxes(xyxy_to_xywh(cxcywh_to_xyxy(table[:, :4])), *sizes[index])
        groups[index] += table.tolist()
    tables = [np.array(group, dtype=np.float64).reshape(-1, 6) for group in groups]
    return [table[np.argsort(-table[:, 4], kind="stable")] for table in tables]


def _resolve_class_names(
    rows: _DetectionRows, tables: list[np.ndarray], dataset: Dataset
) -> tuple[list[str], str | None]:
    """Return the class name of each label, and the note of `choose_numbering`."""
    categories = list(rows.labels)
    used_ids = [category for category in categories if isinstance(category, int)]
    if not used_ids:
        return list(map(str, categories)), None
    pairs = count_overlapping_classes(dataset, tables, categories)
    numbering, note = choose_numbering(dataset, used_ids, pairs, rows.expected_numbering)
    dataset_names = class_names(dataset)
    names_by_id = {id_: dataset_names[label] for id_, label in numbering.labels.items()}
    names = [names_by_id.get(item, f"id {item}") if isinstance(item, int) else item for item in categories]
    return names, note


def _to_detections(table: np.ndarray) -> DetectionArrays:
    return DetectionArrays(xywh_to_xyxy(table[:, :4]), table[:, 4], table[:, 5].astype(np.int64))


@contextmanager
def _translate_result_errors(location: object) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{location}: cannot read these detections ({cause}). Give a .json file of COCO results "
            "(image_id, category_id, bbox, score), a .jsonl file from `cascade-hqp detect`, or a directory "
            "of YOLO text rows with confidences."
        ) from error
