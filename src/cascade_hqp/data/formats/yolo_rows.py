"""Parsing the rows of YOLO label files: boxes, polygons and keypoints."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import BoxAnnotation
from cascade_hqp.data.box_formats import MAX_NORMALIZED_COORDINATE
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.yolo_config import YoloConfig
from cascade_hqp.data.parsing import (
    MAX_LABEL_FILE_BYTES,
    peek_file,
    read_lines,
    translate_entry_errors,
)
from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.values import parse_numbers
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh

logger = logging.getLogger(__name__)

_ROW_PATTERN = re.compile(r"(\s*#.*\n)*\s*\d+([.,]0*)?([ \t]+-?[\d.]+(,\d+)?([eE][-+]?\d+)?){4}")
_ROW_START_PATTERN = re.compile(r"\s*-?[\d.]+[ \t]+0?[.,]\d")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d+(?:[eE][-+]?\d+)?(?:\s|$))")
_ROW_ADVICE = "Correct or remove the line. If the file is in another format, export it as COCO JSON."

_Rows = list[tuple[int, list[float]]]  # A label file's numbers, by line.


def starts_like_yolo(text: str) -> bool:
    """Whether `text` starts with a class id and a fraction. The rest of the row may be malformed."""
    return bool(_ROW_START_PATTERN.match(text))


def has_yolo_rows(file: Path) -> bool:
    return bool(_ROW_PATTERN.match(peek_file(file)))


def read_yolo_boxes(
    directory: DatasetDirectory, config: YoloConfig, files: Iterable[Path], box_format: str | None
) -> dict[Path, list[BoxAnnotation]]:
    rows = {file: _read_rows(file) for file in files}
    has_keypoints = config.has_keypoints or _has_keypoints(config, rows.values())
    is_normalized = box_format is None or box_format.endswith("-normalized")
    boxes = {
        file: _read_boxes(file, items, config, has_keypoints, is_normalized) for file, items in rows.items()
    }
    for scores_file in directory.list_files(".scores"):
        file = scores_file.with_suffix(".txt")
        if file in boxes:
            boxes[file] = _attach_scores(boxes[file], scores_file)
    return boxes


def _read_rows(file: Path) -> _Rows:
    rows = []
    for number, line in read_lines(file, MAX_LABEL_FILE_BYTES):
        try:
            if not line.startswith("#"):
                rows.append((number, parse_numbers(_DECIMAL_COMMA.sub(".", line).split())))
        except ValueError as error:
            raise InputError(
                f"{file}:{number}: {error}. A YOLO row is `class_id cx cy w h`. {_ROW_ADVICE}"
            ) from error
    return rows


def _has_keypoints(config: YoloConfig, files: Iterable[_Rows]) -> bool:
    """Whether rows of more than 6 numbers are boxes with keypoints rather than polygons, without `kpt_shape`."""
    rows = [numbers[1:] for rows in files for _, numbers in rows if len(numbers) > 6]
    if len({len(row) for row in rows}) != 1:
        return False
    table = np.array(rows)
    flags = table[:, 6::3]
    count = table.shape[1] - 4
    if count % 3 == 0 and np.isin(flags, (0, 1, 2)).all() and (count % 2 or (flags == 2).any()):
        return True  # Each keypoint has a visibility flag.
    if count % 2:
        return False
    # Keypoints lie inside the box. A polygon read as a box would also contain its second vertex.
    boxes = cxcywh_to_xyxy(table[:, :4])[:, None]
    points = table[:, 2:].reshape(len(table), -1, 2)
    inside = ((points >= boxes[..., :2] - 0.01) & (points <= boxes[..., 2:] + 0.01)).all(axis=2)
    fits = ((boxes > -0.01) & (boxes < 1.01)).all() and (inside | ~points.any(axis=2))[:, 1:].all()
    is_pose = bool(fits and not inside[:, 0].all())
    if is_pose:
        logger.warning("%s has no `kpt_shape`, but its rows look like boxes with keypoints.", config.source)
    return is_pose


def _read_boxes(
    file: Path, rows: _Rows, config: YoloConfig, has_keypoints: bool, is_normalized: bool
) -> list[BoxAnnotation]:
    boxes = []
    for number, (label, *values) in rows:
        try:
            values = values[:4] if len(values) == 5 or has_keypoints else values  # The fifth is a confidence.
            boxes.append(
                BoxAnnotation(
                    _read_box(values, is_normalized), _get_class_name(label, config.names, config.source)
                )
            )
        except ValueError as error:
            hint = "If keypoints follow the box, add `kpt_shape` to data.yaml. " if len(values) > 4 else ""
            raise InputError(f"{file}:{number}: {error}. {hint}{_ROW_ADVICE}") from error
    return boxes


def _attach_scores(boxes: Sequence[BoxAnnotation], scores_file: Path) -> list[BoxAnnotation]:
    """Apply the file in which `convert` stores the score of each row of a model-labelled image."""
    with translate_entry_errors(scores_file, "a score"):
        scores = parse_numbers([line for _, line in read_lines(scores_file, MAX_LABEL_FILE_BYTES)])
    if len(scores) != len(boxes):
        raise InputError(
            f"{scores_file} has {len(scores)} scores for {len(boxes)} boxes. If you have corrected this "
            "image's labels, delete that file, which marks them as model-labelled."
        )
    return [box._replace(score=score) for box, score in zip(boxes, scores, strict=True)]


def _read_box(values: list[float], is_normalized: bool) -> list[float]:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"expected a class and then cx cy w h or x y pairs, got {len(values)} numbers after it"
        )
    if is_normalized and max(map(abs, values)) > MAX_NORMALIZED_COORDINATE:
        message = f"YOLO coordinates are fractions of the image, got {max(values):g}"
        if len(values) == 4 or max(values[:4]) > MAX_NORMALIZED_COORDINATE:
            message += ". If all are pixels, run `cascade-hqp convert` with --box-format cxcywh, xywh or xyxy"
        raise ValueError(message)
    return values if len(values) == 4 else xyxy_to_cxcywh(np.array(enclose_points(values))).tolist()


def _get_class_name(label: float, names: Mapping[int, str] | None, source: Path) -> str:
    if not label.is_integer() or label < 0:
        raise ValueError(f"expected a class id of 0 or more, got {label:g}")
    if names is None:
        return str(int(label))
    if int(label) not in names:
        detail = (
            f"line {label + 1:g} there is blank" if label < max(names) else f"their ids end at {max(names)}"
        )
        raise ValueError(f"the class id {label:g} is not among the {len(names)} names in {source}: {detail}")
    return names[int(label)]
