"""Assignment of a CSV file's columns to the image, class and box fields."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.io.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

EXPECTED_HEADER = "A CSV file needs a header such as `filename,class,xmin,ymin,xmax,ymax`."

_MAX_HEADER_ROW = 20
_BOX_PREFIX = "(b?box|roi)?"
_CLASS_HEADING_SUFFIX = re.compile(
    r".*(class|label|category|species|(?<!file)(?<!image)(?<!shape)(?<!box)type)(name|id)?"
)
_NON_TEXT_CELL = re.compile(r"[-+\d.,e%]*|true|false|yes|no|nan?|[\[{(].*", re.I | re.S)
# For each field, patterns of its normalized heading in descending priority.
_HEADINGS = {
    "image": (
        "(image|img)(file)?(name|path)|file(name|path)|path",
        "(image|img)?file|image|img",
        "(image|img)id|frame",
        "id|name",
    ),
    "class": (
        "(class|label|category|object)name",
        "class|label|category",
        "name|species|object|type|tag|annotationtag",
        "(class|label|category)(id|index)|classes|labels",
    ),
    "left": ("xmin|minx|left|xtl|upperleftcornerx", "x0", "x1"),
    "top": ("ymin|miny|top|ytl|upperleftcornery", "y0", "y1"),
    "right": ("xmax|maxx|right|xbr|lowerrightcornerx", "x2", "x1"),
    "bottom": ("ymax|maxy|bottom|ybr|lowerrightcornery", "y2", "y1"),
    "cx": ("xcent(er|re)|cent(er|re)x|cx|xc",),
    "cy": ("ycent(er|re)|cent(er|re)y|cy|yc",),
    "x": ("x",),
    "y": ("y",),
    "w": ("b?box(w|width)", "w", "width"),
    "h": ("b?box(h|height)", "h", "height"),
    "bbox": ("b?box|boundingbox",),
    "width": ("(image|img)(w|width)", "width"),
    "height": ("(image|img)(h|height)", "height"),
    "split": ("split|subset", "set"),
    "iscrowd": ("iscrowd|isgroupof",),
    "difficult": ("difficult", "ignore"),
    "score": ("score",),
    "rotation": ("rotation|angle",),
}
# The field combinations that define a box, and the box formats that each allows.
_BOX_COLUMNS = {
    ("left", "top", "right", "bottom"): ("xyxy",),
    ("cx", "cy", "w", "h"): ("cxcywh",),
    ("left", "top", "w", "h"): ("xywh",),
    ("x", "y", "w", "h"): ("xywh", "cxcywh"),
    ("bbox",): (),
}
_OTHER_FIELDS = [field for field in _HEADINGS if not any(field in fields for fields in _BOX_COLUMNS)]
RETINANET_HEADER = ["image", "xmin", "ymin", "xmax", "ymax", "class"]


class TableLayout(NamedTuple):
    """`columns` maps each field to its column index, or to several if their headings have equal priority."""

    delimiter: str
    header: list[str]
    first_row: int
    box_fields: tuple[str, ...]
    columns: dict[str, list[int]]

    @property
    def is_polygon(self) -> bool:
        return len(self.box_fields) > 4

    @property
    def box_orders(self) -> tuple[str, ...]:
        """The conventions that the headings allow, or none if they do not restrict it."""
        return ("xyxy",) if self.is_polygon else _BOX_COLUMNS[self.box_fields]


def find_layout(text: str) -> TableLayout | None:
    for delimiter in ",;\t|":
        lines = io.StringIO(text[: 2**16], newline=None)
        for index, line in enumerate(itertools.islice(lines, _MAX_HEADER_ROW)):
            row = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            header = RETINANET_HEADER if _is_retinanet_row(row) else row
            first_row = index if header is RETINANET_HEADER else index + 1
            for box_fields in _BOX_COLUMNS:
                columns = _assign_columns(header, [*box_fields, *_OTHER_FIELDS])
                if all(field in columns for field in (*box_fields, "image")):
                    return _expand_polygon(TableLayout(delimiter, header, first_row, box_fields, columns))
    return None


def select_class_headings(headings: Sequence[str]) -> list[str]:
    """Return those of `headings` that match the highest-priority pattern for a class."""
    return [headings[index] for index in _assign_columns(headings, ["class"]).get("class", ())]


def resolve_class_column(file: Path, layout: TableLayout, rows: Sequence[Sequence[str]]) -> TableLayout:
    """Return `layout` with the column of class names, where only the values in `rows` identify it.

    Args:
        file: The CSV file, for error messages.
        layout: The assignment by headings alone.
        rows: The rows that have a box, each at least as long as the header.

    Raises:
        InputError: If it is ambiguous which column holds the class.
    """
    assigned = {index for indices in layout.columns.values() for index in indices}
    free_columns = {
        index: [row[index] for row in rows] for index in range(len(layout.header)) if index not in assigned
    }
    named = [i for i, values in free_columns.items() if any(values) and _is_class_heading(layout.header[i])]
    if "class" in layout.columns:
        # Numeric ids yield to a column of names that maps to them one to one, as in YOLOv5's tables.
        class_ids = [row[layout.columns["class"][0]] for row in rows]
        if not all(re.fullmatch(r"\d+(\.0)?", class_id) for class_id in class_ids):
            return layout
        named = [index for index in named if _is_text(free_columns[index])]
        candidates = [index for index in named if _is_bijection(class_ids, free_columns[index])][:1]
        if named and not candidates:
            logger.warning(
                "%s: the column %r does not map one to one to the class ids, so classes are named by id.",
                *(file, layout.header[named[0]]),
            )
    else:
        images = [row[layout.columns["image"][0]] for row in rows]
        candidates = [index for index in named if _is_text(free_columns[index])] or named
        unknown_indices = [i for i, values in free_columns.items() if _is_object_category(images, values)]
        if unknown_indices and not candidates:
            heading = layout.header[unknown_indices[0]]
            raise InputError(
                f"{file}: no column is named like a class, and {heading!r} may be the class or an attribute. "
                "Rename it to `class`, or add a `class` column."
            )
    if len(candidates) > 1:
        headings = format_truncated_list([repr(layout.header[index]) for index in candidates], limit=10)
        raise InputError(f"{file}: the columns {headings} could each be the class. Rename one to `class`.")
    return layout._replace(columns=layout.columns | {"class": candidates}) if candidates else layout


def _is_class_heading(heading: str) -> bool:
    return bool(
        select_class_headings([heading]) or _CLASS_HEADING_SUFFIX.fullmatch(_normalize_heading(heading))
    )


def _is_bijection(keys: Sequence[str], values: Sequence[str]) -> bool:
    return len(set(zip(keys, values, strict=True))) == len(set(keys)) == len(set(values))


def _is_text(values: Sequence[str]) -> bool:
    return not any(map(_NON_TEXT_CELL.fullmatch, values))


def _is_object_category(images: Sequence[str], values: Sequence[str]) -> bool:
    """Whether `values` are text that repeats, unlike object ids, and varies within an image, unlike `source`."""
    varies_within_image = len(set(zip(images, values, strict=True))) > len(set(images))
    return varies_within_image and len(set(values)) < len(values) and _is_text(values)


def _expand_polygon(layout: TableLayout) -> TableLayout:
    """Use every vertex if the box columns are only the first two of `x1, y1, x2, y2, x3, y3, ...`."""
    indices = {
        re.sub("^" + _BOX_PREFIX, "", _normalize_heading(name)): i for i, name in enumerate(layout.header)
    }
    numbers = [name[1:] for name in indices if re.fullmatch(r"x\d+", name) and f"y{name[1:]}" in indices]
    vertices = {axis + number: [indices[axis + number]] for number in numbers for axis in "xy"}
    if len(numbers) < 3 or layout.columns[layout.box_fields[0]] not in vertices.values():
        return layout
    other_columns = {
        field: columns for field, columns in layout.columns.items() if field not in layout.box_fields
    }
    return layout._replace(box_fields=tuple(vertices), columns=other_columns | vertices)


def _normalize_heading(heading: str) -> str:
    return re.sub(r"\(.*\)|[^a-z0-9]", "", heading.lower())


def _is_retinanet_row(row: Sequence[str]) -> bool:
    """Whether `row` is `image,xmin,ymin,xmax,ymax,name`. A numeric class would make the order ambiguous."""
    is_number = [bool(re.fullmatch(r"-?[\d.,]+", cell)) for cell in row[1:6]]
    return is_number == [True] * 4 + [False] and PurePath(row[0]).suffix.lower() in IMAGE_SUFFIXES


def _assign_columns(header: Sequence[str], fields: Sequence[str]) -> dict[str, list[int]]:
    """Assign to each of `fields`, in order, the unassigned columns with its highest-priority heading."""
    unassigned = {index: _normalize_heading(heading) for index, heading in enumerate(header)}
    columns = {}
    for field in fields:
        prefix = "" if field in _OTHER_FIELDS else _BOX_PREFIX
        for pattern in _HEADINGS[field]:
            indices = [
                index for index, name in unassigned.items() if re.fullmatch(f"{prefix}({pattern})", name)
            ]
            if indices:
                columns[field] = indices
                unassigned = {index: name for index, name in unassigned.items() if index not in indices}
                break
    return columns
