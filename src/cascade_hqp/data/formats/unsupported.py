"""The error for a directory that has no annotations in a supported format."""

import re
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.table_columns import EXPECTED_HEADER
from cascade_hqp.data.parsing import peek_file
from cascade_hqp.data.problems import format_truncated_list

FORMATS = (
    "COCO JSON, VOC XML, YOLO, CVAT XML, LabelMe, Label Studio JSON, Create ML, VIA, KITTI, VisDrone, DOTA, "
    "CSV with a row for each box, Parquet or metadata.jsonl"
)

_ANNOTATION_SUFFIXES = (
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".geojson", ".odgt", ".xml", ".txt", ".parquet"),
    *(".xlsx", ".xls", ".ods", ".mat", ".tfrecord", ".record"),
    *(".pkl", ".npy", ".h5", ".shp", ".gpkg", ".idl"),
)
_DOCUMENTATION = re.compile(r"readme|licen[sc]e", re.I)
_COORDINATE_ROW = re.compile(r"(?<![\w.])(-?\d+(\.\d+)?[ \t,;()-]+){3}-?\d+")


class NoLabelsError(InputError):
    """A directory has no annotations, as opposed to invalid ones."""


def build_unsupported_error(directory: DatasetDirectory) -> InputError:
    """Return an error that names the files that may be annotations, and how to make them readable.

    It is a `NoLabelsError`, which lets callers use the images alone, unless text files of coordinates
    are named after the images.
    """
    files = [
        file for file in directory.list_files(*_ANNOTATION_SUFFIXES) if not _DOCUMENTATION.match(file.name)
    ]
    message = f"{directory.root} has no {FORMATS}.{directory.archive_hint}"
    coordinate_files = (file for file in files if _is_coordinate_file(directory, file))
    example = next(coordinate_files, None)
    if example:
        first_line = peek_file(example).strip().splitlines()[0][:80]
        return InputError(
            f"{message} {example} starts with {first_line!r}, which is a row of none of them. {_get_advice(example)}"
        )
    if files:
        names = [file.relative_to(directory.root) for file in files]
        return NoLabelsError(
            f"{message} These files are in no supported format: "
            f"{format_truncated_list(names, limit=5)}. {_get_advice(files[0])}"
        )
    return NoLabelsError(
        f"{message} Pass the directory that holds the annotations. "
        "To label plain images, use `cascade-hqp teach` or `cascade-hqp label`."
    )


def _is_coordinate_file(directory: DatasetDirectory, file: Path) -> bool:
    is_per_image = file.suffix.lower() == ".txt" and directory.image_index.find_by_stem(file.name)
    return bool(is_per_image and _COORDINATE_ROW.search(peek_file(file)))


def _get_advice(file: Path) -> str:
    if file.suffix.lower() in (".csv", ".tsv") and "annotation_id" in peek_file(file):
        return "In Label Studio, export the project as JSON instead."
    return f"Export the annotations as COCO JSON, or convert them to CSV. {EXPECTED_HEADER}"
