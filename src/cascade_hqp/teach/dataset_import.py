"""Copies a labelled dataset into a project."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import NO_LABEL_FILE
from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.io.images import IMAGE_SUFFIXES, check_image, read_header
from cascade_hqp.teach.image_files import Content
from cascade_hqp.teach.label_sources import LabelSource
from cascade_hqp.teach.store import Store, UnlabeledImage
from cascade_hqp.teach.suggestions import round_model_score

if TYPE_CHECKING:
    from datasets import DatasetDict

Row = Mapping[str, Any]

_PROBED_ROW_COUNT = 8

logger = logging.getLogger(__name__)


class DatasetImport:
    """An import that runs in the background and resumes in a later run.

    Attributes:
        remaining_count: The number of rows that are not yet copied.
    """

    def __init__(self, dataset: DatasetDict, label_sources: Mapping[Path, LabelSource]) -> None:
        from cascade_hqp.data.schema import class_names  # Imports `datasets`, which is slow.

        self.remaining_count = sum(map(len, dataset.values()))
        self._dataset = dataset
        self._label_sources = label_sources
        self._class_names = class_names(next(iter(dataset.values())))
        self._class_ids: list[int] = []

    def list_unlabeled_images(self) -> list[UnlabeledImage]:
        """Return the images without a label file, which are not known to be background."""
        return [
            UnlabeledImage(row["file_name"], Path(row["image"]["path"]), split)
            for split, row in self._iterate_rows(only_with_problems=True)
            if _is_unlabeled(row)
        ]

    def declare_classes(self, store: Store) -> None:
        from cascade_hqp.data.classes import category_ids

        preferred_ids = category_ids(next(iter(self._dataset.values())))
        self._class_ids = store.declare_classes(
            self._class_names, preferred_ids, match_former_names=self._is_resumed(store)
        )

    def copy_rows(self, store: Store, stop_event: threading.Event) -> bool:
        """Store each image that the project lacks, and return whether any row was left to copy."""
        if not self.remaining_count:
            return False
        self.remaining_count = sum(map(len, self._dataset.values()))
        matched_ids: set[str] = set()
        conflicting_names = []
        for split, row in self._iterate_rows():
            if stop_event.is_set():
                break
            if not _is_unlabeled(row):
                image = self._convert_row(row, split)
                if not _copy_image(store, image, row, matched_ids):
                    conflicting_names.append(image.name)
            self.remaining_count -= 1
        if conflicting_names:
            logger.warning(
                "The project already has other labels for %d of the dataset's images, such as %s, and keeps them.",
                len(conflicting_names),
                conflicting_names[0],
            )
        return True

    def _iterate_rows(self, *, only_with_problems: bool = False) -> Iterator[tuple[str, Row]]:
        from cascade_hqp.data.schema import get_column, iterate_undecoded_rows

        for split, rows in self._dataset.items():
            if only_with_problems:
                problems = get_column(rows, "label_problems") if "label_problems" in rows.column_names else []
                rows = rows.select([index for index, cell in enumerate(problems) if cell])
            for row in iterate_undecoded_rows(rows):
                yield split if "train" in self._dataset else "train", row

    def _is_resumed(self, store: Store) -> bool:
        """Return whether an earlier run has imported one of the dataset's first rows."""
        labeled_rows = (row for _, row in self._iterate_rows() if not _is_unlabeled(row))
        for row in islice(labeled_rows, _PROBED_ROW_COUNT):
            with suppress(OSError):  # `copy_rows` reports an unreadable file.
                for image_id in store.find_ids(_get_content(row)):
                    if _is_imported_from(store.images[image_id], row):
                        return True
        return False

    def _convert_row(self, row: Row, split: str) -> ImageRecord:
        objects = row["objects"]
        labels = _convert_objects(objects, self._class_ids)
        path = row["image"]["path"]
        source = self._label_sources.get(Path(path).resolve()) if path and self._label_sources else None
        # Among a model's boxes, a person's have the score 1.
        scores = [None if score == 1 else score for score in objects.get("score") or [1] * len(labels)]
        is_confirmed = objects.get("score") is None or set(scores) == {None}
        if source is not None:
            is_confirmed = source.confirmed and not any(scores)
        boxes, predicted = [], []
        for index, (label, score) in enumerate(zip(labels, scores, strict=True)):
            if score is None:
                boxes.append(label)
            else:
                predicted.append(
                    label.model_copy(update={"id": f"p{index}", "score": round_model_score(score)})
                )
        return ImageRecord(
            name=row["file_name"],
            split=split,
            image_id=row["image_id"],
            boxes=tuple(boxes),
            predicted=None if is_confirmed else tuple(predicted),
            predicted_threshold=source.score_threshold if source else None,
            confirmed=is_confirmed,
        )


def _is_unlabeled(row: Row) -> bool:
    return NO_LABEL_FILE in (row.get("label_problems") or ()) and not row["image"]["bytes"]


def _is_imported_from(stored: ImageRecord, row: Row) -> bool:
    """Return whether `stored`, which has the content of `row`, came from a dataset under its id or name."""
    return stored.image_id is not None and (
        stored.image_id == row["image_id"] or stored.name == row["file_name"]
    )


def _get_content(row: Row) -> Content:
    return row["image"]["bytes"] or Path(row["image"]["path"])


def _convert_objects(objects: Row, class_ids: Sequence[int]) -> list[BoxLabel]:
    return [
        BoxLabel(
            id=f"b{index}",
            xyxy=(round(x, 2), round(y, 2), round(x + width, 2), round(y + height, 2)),
            category=class_ids[objects["category"][index]],
            iscrowd=objects["iscrowd"][index],
            difficult=objects["difficult"][index],
        )
        for index, (x, y, width, height) in enumerate(objects["bbox"])
    ]


def _copy_image(store: Store, image: ImageRecord, row: Row, matched_ids: set[str]) -> bool:
    """Import `image` and add its id to `matched_ids`. Return false if the project keeps unrelated labels."""
    content = _get_content(row)
    try:
        check_image(row["image"])
        if Path(image.name).suffix.lower() not in IMAGE_SUFFIXES:
            image = image.model_copy(update={"name": image.name + read_header(content).suffix})
    except InputError as error:
        store.add_unreadable_image(image, str(error))
        return True
    image_id = store.import_image(image, content, matched_ids)
    matched_ids.add(image_id)
    stored = store.images[image_id]
    is_correction = bool(stored.edited) and _is_imported_from(stored, row)
    return is_correction or [box.xyxy for box in stored.boxes] == [box.xyxy for box in image.boxes]
