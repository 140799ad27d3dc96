"""Matching the images of a results file to dataset rows."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.pairing import match_files_to_rows
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.schema import get_column, get_image_ids

logger = logging.getLogger(__name__)

type ImageId = int | str


class WrongSplitError(InputError):
    """The results are for images that the split lacks."""


def match_file_names(path: Path, file_names: Sequence[str], dataset: Dataset) -> dict[str, int]:
    """Return the row of each of `file_names` that is in `dataset`. `path` is the results file."""
    rows = {file_names[index]: row for index, row in match_files_to_rows(file_names, [dataset]).items()}
    _report_unmatched(path, file_names, rows)
    return rows


def match_stems(path: Path, stems: Sequence[str], dataset: Dataset) -> dict[str, int]:
    """Like `match_file_names`, for file names without directory and suffix."""
    rows = _look_up_stems(path, stems, _get_stems(dataset))
    _report_unmatched(path, stems, rows)
    return rows


def match_image_ids(path: Path, image_ids: Sequence[ImageId], dataset: Dataset) -> dict[ImageId, int]:
    """Return the row of each of `image_ids`, which are the dataset's own ids or else its file stems.

    Ultralytics and YOLOv5 write the stem as the id, as an integer if it is numeric.
    """
    rows_by_id = {normalize_id(id_): row for row, id_ in enumerate(get_image_ids(dataset))}
    id_rows = {id_: rows_by_id[id_] for id_ in image_ids if id_ in rows_by_id}
    if len(id_rows) == len(image_ids):
        return id_rows
    stem_rows = _look_up_stems(path, image_ids, [normalize_id(stem) for stem in _get_stems(dataset)])
    if len(stem_rows) == len(image_ids):
        return stem_rows
    closest_rows = max(id_rows, stem_rows, key=len)
    unknown_ids = [id_ for id_ in image_ids if id_ not in closest_rows]
    raise WrongSplitError(
        f"{path}: the image ids {format_truncated_list(unknown_ids)} are not in this split, as ids or as file stems. "
        "Check --split, and score against the annotation file that the ids come from."
    )


def normalize_id(value: object) -> ImageId:
    """Return 7 for 7, 7.0, "7" and "007", and any other string in NFC.

    Raises:
        ValueError: If `value` is neither an integer nor a string.
    """
    if isinstance(value, str):
        return int(value) if value.isdecimal() else unicodedata.normalize("NFC", value)
    if isinstance(value, int | float) and value == int(value):
        return int(value)
    raise ValueError(f"expected an integer or a string as an id, got {value!r:.40}")


def _get_stems(dataset: Dataset) -> list[str]:
    names = get_column(dataset, "file_name")
    return [PureWindowsPath(unicodedata.normalize("NFC", name)).stem for name in names]


def _look_up_stems[Key: ImageId](path: Path, keys: Sequence[Key], stems: Sequence[ImageId]) -> dict[Key, int]:
    rows_by_stem = defaultdict(list)
    for row, stem in enumerate(stems):
        rows_by_stem[stem].append(row)
    ambiguous_keys = [key for key in keys if len(rows_by_stem.get(key, ())) > 1]
    if ambiguous_keys:
        raise InputError(
            f"{path} identifies images by file stem, and several images of this split have the stem "
            f"{format_truncated_list(ambiguous_keys)}. Give the images distinct names and run the detector again."
        )
    return {key: rows_by_stem[key][0] for key in keys if key in rows_by_stem}


def _report_unmatched(path: Path, names: Sequence[str], rows: dict[str, int]) -> None:
    if names and not rows:
        raise WrongSplitError(
            f"{path}: none of its images ({format_truncated_list(names)}) is in this split. Check --split."
        )
    unmatched = [name for name in names if name not in rows]
    if unmatched:
        logger.warning(
            "Not scored: %d images of %s that are not in this split (%s).",
            len(unmatched),
            path,
            format_truncated_list(unmatched),
        )
