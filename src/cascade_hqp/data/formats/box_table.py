"""CSV with a row for each box, as from TensorFlow, Roboflow, RetinaNet, VoTT, Open Images or Kaggle."""

import csv
import io
import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.box_formats import BOX_FORMATS, MAX_NORMALIZED_COORDINATE
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.table_columns import (
    EXPECTED_HEADER,
    RETINANET_HEADER,
    TableLayout,
    find_layout,
    resolve_class_column,
)
from cascade_hqp.data.parsing import read_text, translate_entry_errors
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.splits import infer_split_from_name
from cascade_hqp.data.values import parse_class_name, parse_flag, parse_numbers, parse_size

logger = logging.getLogger(__name__)

_THOUSANDS_POINT = re.compile(r"^([1-9]\d?)\.(?=\d{3}(,|$))")
_DECIMAL_COMMA = re.compile(r"\b0,\d|\d,(\d{1,2}|\d{4,})\b")


def matches_format(_file: Path, text: str) -> bool:
    """Whether `text` is a box table. The output of `detect --format csv` is read only if passed explicitly."""
    return not text.startswith("file,frame,seconds,") and find_layout(text) is not None


def read_box_table(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    text = read_text(file)
    layout = find_layout(text)
    if layout is None:
        raise InputError(
            f"{file}: it is not clear which columns hold the image and the box. {EXPECTED_HEADER}"
        )
    rows = dict(_iterate_rows(file, text, layout))
    box_rows = [row for row in rows.values() if _has_box(row, layout)]
    layout = resolve_class_column(file, layout, box_rows)
    if "class" not in layout.columns:
        logger.warning(
            "%s has no column named class or label, only %s, so every box is an 'object'.",
            *(file, format_truncated_list(layout.header, limit=20)),
        )
    # 1,234 is a decimal only if another cell is unambiguous. Otherwise the comma may group thousands.
    box_cells = (row[layout.columns[field][0]] for row in box_rows for field in layout.box_fields)
    has_decimal_commas = any("," in cell and _DECIMAL_COMMA.search(cell) for cell in box_cells)
    samples: dict[tuple[str, str | None], ImageAnnotation] = {}
    for line, row in rows.items():
        with translate_entry_errors(f"{file}:{line}", "this row"):
            cells = _get_cells(row, layout)
            image_name = cells["image"]
            row_split = infer_split_from_name(cells.get("split", ""))
            size = parse_size(cells.get("width"), cells.get("height"))
            new_sample = ImageAnnotation(image_name, [], size, image_name, row_split)
            sample = samples.setdefault((image_name, row_split), new_sample)
            # A row without a box declares an image without objects.
            if _has_box(row, layout):
                sample.boxes.append(_read_box(cells, layout, has_decimal_commas=has_decimal_commas))
    resolved = _resolve_images(directory, file, split, list(samples.values()), layout)
    _resolve_class_names(directory, resolved)
    boxes = [box for sample in resolved for box in sample.boxes]
    rotations = [abs(box.rotation) for box in boxes if box.rotation]
    if (
        rotations
        and max(rotations) <= 2 * math.pi
        and not all(rotation.is_integer() for rotation in rotations)
    ):
        raise InputError(f"{file}: the rotations look like radians. Give them in degrees.")
    return AnnotationSet(file, resolved, assign_class_ids(resolved), *_get_box_formats(layout, boxes))


def _iterate_rows(file: Path, text: str, layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline=None)
    # RetinaNet's rows for empty images may precede `layout.first_row`.
    skipped = 0 if layout.header is RETINANET_HEADER else layout.first_row
    reader = csv.reader(
        itertools.islice(lines, skipped, None), delimiter=layout.delimiter, skipinitialspace=True
    )
    with translate_entry_errors(file, "a row"):
        for raw in reader:
            row = [cell.strip() for cell in raw]
            is_comment = row and row[0].startswith("#") and not any(row[1:])
            if any(row) and row != layout.header and not is_comment:
                yield skipped + reader.line_num, row + [""] * (len(layout.header) - len(row))


def _has_box(row: Sequence[str], layout: TableLayout) -> bool:
    cells = (row[layout.columns[field][0]] for field in layout.box_fields)
    return any(cell.strip("[]").lower() not in ("", "nan", "na") for cell in cells)


def _get_cells(row: Sequence[str], layout: TableLayout) -> dict[str, str]:
    if layout.header is not RETINANET_HEADER and any(row[len(layout.header) :]):
        raise ValueError(f"it has more cells than the header's {len(layout.header)}")
    cells = {}
    for field, columns in layout.columns.items():
        values = [row[column] for column in columns]
        if field != "image" and len(set(values)) > 1:
            headings = " and ".join(f"'{layout.header[column]}'" for column in columns)
            raise ValueError(f"the columns {headings} could both be the {field}, so rename one")
        cells[field] = max(values, key=len)  # Prefer a path to a bare file name.
    if not cells["image"]:
        raise ValueError("it names no image")
    return cells


def _read_box(cells: Mapping[str, str], layout: TableLayout, *, has_decimal_commas: bool) -> BoxAnnotation:
    def parse_cells(texts: Sequence[str]) -> list[float]:
        if has_decimal_commas:
            texts = [_THOUSANDS_POINT.sub(r"\1", text).replace(",", ".") for text in texts]
        return parse_numbers(texts)

    if layout.box_fields == ("bbox",):
        box = parse_numbers(re.findall(r"[^\s,;()\[\]]+", cells["bbox"]))
        if len(box) != 4:
            raise ValueError(f"its box has {len(box)} numbers, not 4")
    elif layout.is_polygon:
        vertex_cells = [cells[field] for field in layout.box_fields]
        while len(vertex_cells) > 6 and not any(vertex_cells[-2:]):  # A polygon with fewer vertices.
            del vertex_cells[-2:]
        box = enclose_points(parse_cells(vertex_cells))
    else:
        box = parse_cells([cells[field] for field in layout.box_fields])
    return BoxAnnotation(
        box,
        parse_class_name(cells.get("class", "object")),
        parse_flag(cells.get("iscrowd")),
        parse_flag(cells.get("difficult")),
        score=parse_cells([cells["score"]])[0] if cells.get("score") else math.nan,
        rotation=parse_cells([cells["rotation"]])[0] if cells.get("rotation") else 0,
    )


def _resolve_images(
    directory: DatasetDirectory,
    file: Path,
    split: str | None,
    samples: Sequence[ImageAnnotation],
    layout: TableLayout,
) -> list[ImageAnnotation]:
    by_split = defaultdict(list)
    for sample in samples:
        by_split[sample.split or split].append(sample)
    # An Open Images file lists millions of images, of which users download a subset.
    is_open_images = "IsGroupOf" in layout.header
    for split_name, split_samples in by_split.items():
        names = _restore_leading_zeros(directory, [sample.image for sample in split_samples])
        resolved = directory.find_images(names, file, split_name) if is_open_images else []
        paths = resolved if any(resolved) else directory.require_images(names, file, split_name)
        for sample, path in zip(split_samples, paths, strict=True):
            sample.image = path
    missing_ids = [sample.image_id for sample in samples if sample.image is None]
    if missing_ids:
        logger.warning(
            "%s: leaving out %d images that are not here: %s.",
            file,
            len(missing_ids),
            format_truncated_list(missing_ids),
        )
    return [sample for sample in samples if sample.image]


def _restore_leading_zeros(directory: DatasetDirectory, names: Sequence[str]) -> list[str]:
    """Map numeric ids to zero-padded file stems: a spreadsheet saves `000001` as `1`, and pandas as `1.0`."""
    numeric_names = {name for name in names if re.fullmatch(r"\d+(\.0)?", name)}
    if not numeric_names:
        return list(names)
    stems_by_number = defaultdict(set)
    for image in directory.image_index.files:
        stems_by_number[image.stem.lstrip("0")].add(image.stem)
    replacements = {}
    for name in numeric_names:
        stems = stems_by_number[name.removesuffix(".0").lstrip("0")]
        if len(stems) == 1 and not stems_by_number[name.lstrip("0")] & {name}:
            (replacements[name],) = stems
    return [replacements.get(name, name) for name in names]


def _resolve_class_names(directory: DatasetDirectory, samples: Sequence[ImageAnnotation]) -> None:
    """Replace ids such as `/m/01yrx` with the names in a file such as `class-descriptions.csv`."""
    used = {box.name for sample in samples for box in sample.boxes}
    if not all(re.fullmatch(r"/\w/\w+|\d+", name) for name in used):
        return
    for file in directory.list_files(".csv"):
        if "class" not in file.name.lower():
            continue
        with translate_entry_errors(file, "a row"):
            names = {row[0]: row[1] for row in csv.reader(read_text(file).splitlines()) if len(row) == 2}
            if used <= names.keys():
                for sample in samples:
                    sample.boxes = [
                        box._replace(name=parse_class_name(names[box.name])) for box in sample.boxes
                    ]
                return


def _get_box_formats(layout: TableLayout, boxes: Sequence[BoxAnnotation]) -> tuple[str | None, Sequence[str]]:
    """Return `(default_format, possible_formats)`. Only the values show whether boxes are normalized."""
    orders = layout.box_orders
    is_normalized = all(
        abs(number) <= MAX_NORMALIZED_COORDINATE for box in boxes for number in box.coordinates
    )
    formats = [f"{order}-normalized" if is_normalized else order for order in orders]
    if len(formats) == 1:
        return formats[0], BOX_FORMATS
    # Pixel x and y are nearly always the top-left corner. Normalized, they are as often the center.
    return (formats[0] if formats and not is_normalized else None), formats or BOX_FORMATS
