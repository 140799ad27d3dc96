"""Pairing the classes and file names of a detector's output with a dataset's."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.schema import disable_image_decoding
from cascade_hqp.data.splits import infer_split_from_directory, infer_split_from_name
from cascade_hqp.io.images import compute_pixel_digest
from cascade_hqp.structures.box_arrays import DetectionArrays, compute_iou, convert_to_array

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections

_SAME_BOX_IOU = 0.99


class ClassMapping:
    """A model's classes matched by name to a dataset's.

    Raises:
        InputError: If the model has classes and none of them matches.
    """

    def __init__(
        self,
        model_names: Sequence[str],
        dataset_names: Sequence[str],
        class_map: Mapping[str, str] | None = None,
    ) -> None:
        targets = match_classes(model_names, dataset_names, class_map)
        matched = [target for target in targets if target is not None]
        if model_names and not matched:
            raise InputError(
                f"None of the model's classes ({format_truncated_list(model_names, limit=10)}) is in the dataset "
                f"({format_truncated_list(dataset_names, limit=10)}). Pair them with --class-map "
                "model_name=dataset_name."
            )
        self.matched = frozenset(matched)
        self.only_in_model = list(
            dict.fromkeys(name for name, target in zip(model_names, targets, strict=True) if target is None)
        )
        self._targets = np.array([-1 if target is None else target for target in targets], dtype=np.int64)
        self._has_merged_classes = len(self.matched) < len(matched)

    def remap_labels[Record: (Detections, DetectionArrays)](self, detections: Record) -> Record:
        """Return `detections` with the dataset's labels, without those of classes that it lacks."""
        kept = detections[self.get_kept_indices(detections)]
        labels = self._targets[convert_to_array(kept.labels)]
        if isinstance(kept, DetectionArrays):
            return replace(kept, labels=labels)
        return replace(kept, labels=kept.labels.new_tensor(labels))

    def get_kept_indices(self, detections: Detections | DetectionArrays) -> Any:
        """Return an array of the indices of the detections that `remap_labels` keeps."""
        arrays = DetectionArrays.concatenate([detections])
        labels = self._targets[arrays.labels]
        indices = np.flatnonzero(labels >= 0)
        if not self._has_merged_classes:
            return indices
        # A sigmoid model reports one box as both `car` and `truck`; it must count once.
        indices = indices[np.argsort(-arrays.scores[indices], kind="stable")]
        boxes, labels = arrays.boxes_xyxy[indices], labels[indices]
        is_kept = np.ones(len(indices), dtype=bool)
        for index in range(len(indices)):
            if is_kept[index]:
                later = slice(index + 1, None)
                is_same_box = compute_iou(boxes[index], boxes[later]) > _SAME_BOX_IOU
                is_kept[later] &= ~(is_same_box & (labels[later] == labels[index]))
        return indices[is_kept]


def match_files_to_rows(paths: Sequence[str], splits: Sequence[Dataset]) -> dict[int, int]:
    """Map indices in `paths` to row indices of the concatenated `splits`, by the longest common path suffix.

    An equal base name alone is not a match: see `_DatasetImage.matches_file`.

    Raises:
        InputError: If two files fit equally well.
    """
    files = dict(enumerate(map(_ImageFile, paths)))
    rows = dict(enumerate(_iterate_images(splits)))
    pairs = {}
    for depth in range(max((len(row.parts) for row in rows.values()), default=0), 0, -1):
        file_groups = _group_by_path_suffix(files, depth)
        row_groups = _group_by_path_suffix(rows, depth)
        for path_suffix in file_groups.keys() & row_groups.keys():
            candidate_pairs = [
                (i, j)
                for i in file_groups[path_suffix]
                for j in row_groups[path_suffix]
                if rows[j].matches_file(files[i])
            ]
            file_indices = dict.fromkeys(i for i, _ in candidate_pairs)
            row_indices = dict.fromkeys(j for _, j in candidate_pairs)
            if len(candidate_pairs) > min(len(file_indices), len(row_indices)):
                raise InputError(
                    f"Cannot tell which of {format_truncated_list([paths[i] for i in file_indices])} "
                    "is which of the dataset's "
                    f"{format_truncated_list([rows[j].path for j in row_indices])}. "
                    "Use the images of one split, in the dataset's own directories."
                )
            for i, j in candidate_pairs:
                pairs[i] = j
                del files[i], rows[j]
    return pairs


@dataclass
class _ImageFile:
    """An image path, possibly of another machine."""

    path: str

    @cached_property
    def parts(self) -> tuple[str, ...]:
        return _split_path(self.path)

    @cached_property
    def split(self) -> str | None:
        return infer_split_from_directory(PureWindowsPath(self.path).parent)

    @cached_property
    def digest(self) -> str | None:
        """The `compute_pixel_digest` of the file, or None if it is missing or unreadable."""
        with suppress(InputError, OSError):
            return compute_pixel_digest(self.path) if Path(self.path).is_file() else None
        return None


@dataclass
class _DatasetImage(_ImageFile):
    """A dataset row. `path` is the image's path, or its `file_name` if the image is embedded."""

    file_name: tuple[str, ...]
    dataset: Dataset
    index: int

    @cached_property
    def digest(self) -> str:
        return compute_pixel_digest(self.dataset[self.index]["image"])

    def matches_file(self, file: _ImageFile) -> bool:
        """Whether `file` is this image, judged by its directories, else its pixels, else its split name."""
        if self.parts[-len(file.parts) :] == file.parts:
            return True
        if file.digest:
            return file.digest == self.digest
        split = self.split or infer_split_from_name(str(self.dataset.split))
        in_other_split = split and file.split and split != file.split
        return not in_other_split and file.parts[-len(self.file_name) :] == self.file_name


def _iterate_images(splits: Sequence[Dataset]) -> Iterator[_DatasetImage]:
    for split in splits:
        dataset = disable_image_decoding(split.with_format(None).select_columns(["image", "file_name"]))
        for index, row in enumerate(dataset):
            path = row["file_name"] if row["image"]["bytes"] else row["image"]["path"]
            yield _DatasetImage(path, _split_path(row["file_name"]), dataset, index)


def _split_path(path: str) -> tuple[str, ...]:
    # `PureWindowsPath` splits at both separators. macOS stores names in NFD.
    return PureWindowsPath(unicodedata.normalize("NFC", path)).parts


def _group_by_path_suffix(files: Mapping[int, _ImageFile], depth: int) -> dict[tuple[str, ...], list[int]]:
    groups = defaultdict(list)
    for index, file in files.items():
        groups[file.parts[-depth:]].append(index)
    return groups
