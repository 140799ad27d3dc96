"""KITTI, VisDrone and DOTA: a text file for each image, with a row for each object in pixel coordinates."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.yolo_rows import starts_like_yolo
from cascade_hqp.data.grouping import build_annotation_sets, read_label_files
from cascade_hqp.data.parsing import MAX_LABEL_FILE_BYTES, peek_file, read_lines
from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.splits import infer_split_from_name
from cascade_hqp.data.values import normalize_class_name, parse_numbers

_NUMBER = r"[-+]?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?"
# With a numeric class, only `truncated`, `occluded` and a coordinate of 3 or more distinguish KITTI from YOLO.
_NUMERIC_KITTI_START = (
    r"\d+\s+-?[01](?:\.\d*)?\s+-?[0-3](?:\.0*)?(?:\s+\S+){1,4}\s+(?:[3-9]|[1-9]\d)(?![\d.]*[eE]-)"
)
_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.I)
_VISDRONE_NAMES = "pedestrian people bicycle car van truck tricycle awning-tricycle bus motor others".split()  # noqa: SIM905
_MAX_ROW_LENGTH = 1000
_IGNORE_REGION_NAME = "DontCare"


class TextFormat(NamedTuple):
    """One row syntax.

    Attributes:
        columns: The fields of a row, for error messages.
        parse_row: Returns the box, in `box_format`, of a match of `row_pattern`.
        class_ids: The format's fixed class ids, if it has any.
    """

    title: str
    columns: str
    row_pattern: re.Pattern[str]
    parse_row: Callable[[re.Match[str]], BoxAnnotation]
    box_format: str = "xyxy"
    class_ids: Mapping[str, int] | None = None


def _parse_coordinates(text: str) -> list[float]:
    return parse_numbers(text.replace(",", ".").split())


def _parse_kitti_row(row: re.Match[str]) -> BoxAnnotation:
    return BoxAnnotation(_parse_coordinates(row["box"]), normalize_class_name(row["name"]))


def _parse_visdrone_row(row: re.Match[str]) -> BoxAnnotation:
    category = int(row["category"])
    is_ignored = category == 0 or float(row["score"]) == 0
    name = _IGNORE_REGION_NAME if is_ignored else _VISDRONE_NAMES[category - 1]
    return BoxAnnotation(parse_numbers(row["box"].split(",")[:4]), name)


def _parse_dota_row(row: re.Match[str]) -> BoxAnnotation:
    xyxy = enclose_points(_parse_coordinates(row["corners"]))
    return BoxAnnotation(
        xyxy, normalize_class_name(row["name"]), difficult=row["difficult"] not in (None, "0")
    )


TEXT_FORMATS = {
    "kitti": TextFormat(
        "KITTI",
        "class truncated occluded alpha left top right bottom, and 7 numbers of the 3D box",
        re.compile(
            rf"(?=\D|{_NUMERIC_KITTI_START})(?P<name>\S+(?: [^\s\d.+-]\S*)*)(?:\s+{_NUMBER}){{3}}"
            rf"(?P<box>(?:\s+{_NUMBER}){{4}})(?:\s+{_NUMBER}){{7,8}}"
        ),
        _parse_kitti_row,
    ),
    "visdrone": TextFormat(
        "VisDrone",
        "left,top,width,height,score,category,truncation,occlusion with a category from 0 to 11",
        re.compile(
            r"(?P<box>(?:-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?\s*,\s*){4})(?P<score>[01](?:\.\d*)?)\s*,\s*"
            r"(?P<category>\d|1[01])(?:\.0*)?(?:\s*,\s*(?:-1|[0-2])(?:\.0*)?){2},?"
        ),
        _parse_visdrone_row,
        "xywh",
        {name: class_id for class_id, name in enumerate(_VISDRONE_NAMES, start=1)},
    ),
    "dota": TextFormat(
        "DOTA",
        "x1 y1 x2 y2 x3 y3 x4 y4 class difficult",
        re.compile(
            rf"(?P<corners>(?:{_NUMBER}\s+){{8}})(?!{_NUMBER}(?:\s|$))(?P<name>\S.*?)(?:\s+(?P<difficult>[0-2]))?"
        ),
        _parse_dota_row,
    ),
}


def find_text_labels(directory: DatasetDirectory) -> dict[str, list[Path]]:
    """Return the label files of each format in `TEXT_FORMATS` that `directory` has.

    The format is detected per directory, so that empty and malformed files are read with their siblings.
    """
    files_by_directory = defaultdict(list)
    for file in directory.list_files(".txt"):
        files_by_directory[file.parent].append(file)
    files_by_format: dict[str, list[Path]] = defaultdict(list)
    for files in files_by_directory.values():
        name = next(filter(None, map(_detect_format, files)), None)
        if name is not None and name in TEXT_FORMATS:
            files_by_format[name] += [
                file
                for file in files
                if directory.image_index.find_by_stem(file.name) or _detect_format(file) == name
            ]
    return files_by_format


def read_text_labels(
    text_format: TextFormat, directory: DatasetDirectory, files: Sequence[Path]
) -> dict[str, AnnotationSet]:
    splits = read_label_files(partial(_read_file, text_format, directory.root), directory, files)
    classes = assign_class_ids(sample for samples in splits.values() for sample in samples)
    if text_format.class_ids:
        classes = {name: class_id for name, class_id in text_format.class_ids.items() if name in classes}
    return build_annotation_sets(directory.root, splits, text_format.box_format, classes=classes)


def _detect_format(file: Path) -> str | None:
    first_line = peek_file(file).lstrip()[:_MAX_ROW_LENGTH].partition("\n")[0].partition("\r")[0].strip()
    if _DOTA_HEADER.match(first_line):
        return "dota"
    for name, text_format in TEXT_FORMATS.items():
        if text_format.row_pattern.fullmatch(first_line):
            return name
    return "yolo" if starts_like_yolo(first_line) else None


def _read_file(text_format: TextFormat, root: Path, file: Path) -> ImageAnnotation:
    sample = ImageAnnotation(_get_image_reference(file), [], split=_get_visdrone_split(file, root))
    for line_number, line in read_lines(file, MAX_LABEL_FILE_BYTES):
        if _DOTA_HEADER.match(line):
            continue
        try:
            row = text_format.row_pattern.fullmatch(line) if len(line) <= _MAX_ROW_LENGTH else None
            if row is None:
                raise ValueError(
                    f"expected a {text_format.title} row ({text_format.columns}), got {line[:80]!r}"
                )
            box = text_format.parse_row(row)
        except ValueError as error:
            raise InputError(f"{file}:{line_number}: {error}. Correct or remove the line.") from error
        if box.name.lower() == _IGNORE_REGION_NAME.lower():
            sample.ignore_regions.append(box.coordinates)
        else:
            sample.boxes.append(box)
    return sample


def _get_image_reference(file: Path) -> str:
    """KITTI's `label_2` annotates `image_2`. `image_3` has the other camera's images under the same names."""
    camera = re.fullmatch(r"label(_\d+)", file.parent.name)
    if camera and file.parent.with_name(f"image{camera[1]}").is_dir():
        return f"../image{camera[1]}/{file.stem}"
    return ""


def _get_visdrone_split(file: Path, root: Path) -> str | None:
    """Return the split of a directory below `root` that is named like `VisDrone2019-DET-val`."""
    names = [name for name in file.parent.parts[len(root.parts) :] if name.lower().startswith("visdrone")]
    return infer_split_from_name(names[-1]) if names else None
