"""Conversion of `AnnotationSet`s to the dataset schema, with real image sizes and validated `xywh` boxes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, Value
from datasets.fingerprint import Hasher
from datasets.table import InMemoryTable

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, ImageAnnotation
from cascade_hqp.data.box_formats import enclose_rotated_boxes, infer_box_format, to_pixel_xyxy
from cascade_hqp.data.problems import format_truncated_list, read_headers
from cascade_hqp.data.repair import count_upright_evidence, get_annotated_size, reconcile_sizes, repair_boxes
from cascade_hqp.data.schema import (
    GROUP_COLUMN,
    HUMAN_SCORE,
    LABEL_PROBLEMS_FEATURE,
    MODEL_LABELLED_COLUMN,
    STRING_ID_COLUMN,
    create_detection_features,
)
from cascade_hqp.io.file_names import is_utf8_file_name
from cascade_hqp.io.images import ImageHeader

# For each optional column, the attribute of `ImageAnnotation` that it holds, and its type.
_OPTIONAL_COLUMNS = {
    STRING_ID_COLUMN: ("string_id", "string"),
    MODEL_LABELLED_COLUMN: ("is_model_labelled", "bool"),
    GROUP_COLUMN: ("group", "string"),
}


def build_datasets(
    annotation_sets: Mapping[str, AnnotationSet], box_format: str | None
) -> dict[str, Dataset]:
    """Return a dataset for each split, whose `image` column refers to the image files."""
    annotation_sets = {
        split: annotation_set
        for split, annotation_set in annotation_sets.items()
        if annotation_set.annotations
    }
    paths = {
        split: [str(sample.image) for sample in split_set.annotations]
        for split, split_set in annotation_sets.items()
    }
    _check_file_names(paths)
    images = {
        split: [{"bytes": sample.content, "path": str(sample.image)} for sample in split_set.annotations]
        for split, split_set in annotation_sets.items()
    }
    headers = {split: read_headers(split_items, len(split_items)) for split, split_items in images.items()}
    splits = {}
    tables = build_label_tables(annotation_sets, headers, _build_file_names(paths), box_format)
    for split, (table, features) in tables.items():
        cells = pa.array(images[split], features["image"].pa_type)
        rows = InMemoryTable(table.add_column(0, "image", cells))
        # Include the images' ctimes, so that a modified image invalidates caches keyed by the fingerprint.
        samples = annotation_sets[split].annotations
        change_times = np.array([sample.image.stat().st_ctime_ns for sample in samples if not sample.content])
        fingerprint = Hasher.hash([rows.table, features, change_times])
        splits[split] = Dataset(rows, DatasetInfo(features=features), fingerprint=fingerprint)
    return splits


def build_label_tables(
    annotation_sets: Mapping[str, AnnotationSet],
    headers: Mapping[str, Sequence[ImageHeader]],
    file_names: Mapping[str, Sequence[str]],
    box_format: str | None,
) -> dict[str, tuple[pa.Table, Features]]:
    """Return each split's table without the `image` column, and its features including `image`."""
    declared = {
        split: _DeclaredBoxes(split_set.annotations, headers[split])
        for split, split_set in annotation_sets.items()
    }
    box_formats = {
        split: _select_box_format(split, split_set, declared, box_format)
        for split, split_set in annotation_sets.items()
    }
    corners = {split: declared[split].compute_corners(box_formats[split]) for split in annotation_sets}
    # One tool labelled all splits, so the evidence of whether it applied EXIF rotation is pooled.
    upright_evidence = sum(
        count_upright_evidence(split_set.annotations, headers[split], corners[split])
        for split, split_set in annotation_sets.items()
    )
    optional_features = _select_optional_features(annotation_sets.values())
    tables = {}
    first_id = 0
    for split, annotation_set in annotation_sets.items():
        prefer_upright = upright_evidence > 0 or (upright_evidence == 0 and annotation_set.is_drawn_upright)
        objects, problems = declared[split].build_columns(
            corners[split], box_formats[split], annotation_set.classes, prefer_upright=prefer_upright
        )
        classes = annotation_set.classes
        is_scored = "score" in objects.type.names
        features = create_detection_features(
            list(classes),
            ids=list(classes.values()),
            with_scores=is_scored,
            from_coco=annotation_set.from_coco,
        )
        features["label_problems"] = LABEL_PROBLEMS_FEATURE
        columns = {
            "image_id": _assign_image_ids(annotation_set.annotations, first_id),
            "file_name": file_names[split],
            "width": [header.width for header in headers[split]],
            "height": [header.height for header in headers[split]],
            "objects": objects,
            "label_problems": problems,
        }
        for column, feature in optional_features.items():
            features[column] = feature
            columns[column] = [_get_optional_cell(sample, column) for sample in annotation_set.annotations]
        schema = Features({key: features[key] for key in columns}).arrow_schema
        tables[split] = pa.table(columns, schema), features
        first_id += len(annotation_set.annotations)
    return tables


def _select_optional_features(annotation_sets: Iterable[AnnotationSet]) -> dict[str, Value]:
    """Return the optional columns that any image of any split has a value for."""
    samples = [sample for annotation_set in annotation_sets for sample in annotation_set.annotations]
    return {
        column: Value(dtype)
        for column, (attribute, dtype) in _OPTIONAL_COLUMNS.items()
        if any(getattr(sample, attribute) is not None for sample in samples)
    }


def _get_optional_cell(sample: ImageAnnotation, column: str) -> object:
    if column == MODEL_LABELLED_COLUMN and sample.is_model_labelled is None:
        return any(box.score < HUMAN_SCORE for box in sample.boxes)
    attribute, _ = _OPTIONAL_COLUMNS[column]
    return getattr(sample, attribute)


class _DeclaredBoxes:
    """All boxes of a split as flat arrays. `rows` holds each box's image index."""

    def __init__(self, samples: Sequence[ImageAnnotation], headers: Sequence[ImageHeader]) -> None:
        self.samples = samples
        self.headers = headers
        self.boxes = [box for sample in samples for box in sample.boxes]
        self.rows = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
        self.coordinates = np.array([box.coordinates for box in self.boxes], dtype=float).reshape(-1, 4)
        self.areas = np.array([box.area for box in self.boxes], dtype=float)
        self.sizes = np.array(list(map(get_annotated_size, samples, headers)))[self.rows]
        self.upright_sizes = np.array([header[:2] for header in headers])[self.rows]

    def compute_corners(self, box_format: str) -> np.ndarray:
        """Return `(N, 4)` axis-aligned pixel `xyxy` boxes."""
        xyxy = to_pixel_xyxy(self.coordinates, self.sizes, box_format)
        return enclose_rotated_boxes(xyxy, np.array([box.rotation for box in self.boxes], dtype=float))

    def build_columns(
        self, xyxy: np.ndarray, box_format: str, names: Iterable[str], *, prefer_upright: bool
    ) -> tuple[pa.StructArray, list[list[str]]]:
        """Return the `objects` and `label_problems` columns, given the result of `compute_corners`."""
        problems = reconcile_sizes(self.samples, self.headers, xyxy, prefer_upright=prefer_upright)
        for sample, split_items in zip(self.samples, problems, strict=True):
            split_items.extend(sample.problems)
        xyxy, keep, problem_masks = repair_boxes(xyxy, self.upright_sizes)
        for problem, affected in problem_masks.items():
            for row in self.rows[affected]:
                problems[row].append(problem)

        box_sizes = xyxy[:, 2:] - xyxy[:, :2]
        class_indices = {name: index for index, name in enumerate(names)}
        # Keep the declared area: COCO's size ranges use the mask's area.
        has_area = np.isfinite(self.areas) & (self.areas > 0) & (not box_format.endswith("normalized"))
        values: dict[str, np.ndarray] = {
            "bbox": np.hstack([xyxy[:, :2], box_sizes]).astype(np.float32),
            "category": np.array([class_indices[box.name] for box in self.boxes], dtype=np.int64),
            "area": np.where(has_area, self.areas, box_sizes.prod(axis=1)).astype(np.float32),
            "iscrowd": np.array([box.iscrowd for box in self.boxes], dtype=bool),
            "difficult": np.array([box.difficult for box in self.boxes], dtype=bool),
        }
        scores = np.array([box.score for box in self.boxes], dtype=np.float32)
        if np.isfinite(scores).any():
            values["score"] = np.where(np.isfinite(scores), scores, np.float32(HUMAN_SCORE))
        offsets = pa.array(np.searchsorted(self.rows[keep], np.arange(len(self.samples) + 1)), pa.int32())
        lists = [pa.ListArray.from_arrays(offsets, _to_arrow(flat[keep])) for flat in values.values()]
        return pa.StructArray.from_arrays(lists, list(values)), problems


def _select_box_format(
    split: str, annotation_set: AnnotationSet, declared: Mapping[str, _DeclaredBoxes], box_format: str | None
) -> str:
    if len(annotation_set.possible_formats) == 1:
        return annotation_set.possible_formats[0]
    # Without `default_format`, infer from all splits together: a small split may be ambiguous.
    evidence = [declared[split]] if annotation_set.default_format else list(declared.values())
    return box_format or _infer_shared_format(evidence, annotation_set)


def _infer_shared_format(evidence: Sequence[_DeclaredBoxes], annotation_set: AnnotationSet) -> str:
    coordinates = np.concatenate([split_set.coordinates for split_set in evidence])
    # The EXIF orientation of the boxes is not yet known, so accept either.
    sizes = np.concatenate([np.maximum(split_set.sizes, split_set.upright_sizes) for split_set in evidence])
    areas = np.concatenate([split_set.areas for split_set in evidence])
    return infer_box_format(
        coordinates,
        sizes,
        areas,
        default_format=annotation_set.default_format,
        possible_formats=annotation_set.possible_formats,
        source=annotation_set.source,
    )


def _check_file_names(paths: Mapping[str, Sequence[str]]) -> None:
    invalid_paths = [
        ascii(path) for path in chain.from_iterable(paths.values()) if not is_utf8_file_name(path)
    ]
    if invalid_paths:
        raise InputError(
            f"These file names are not UTF-8: {format_truncated_list(invalid_paths)}. Rename the files."
        )


def _build_file_names(paths: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return paths relative to each split's common directory, or to that of all splits if names would collide."""
    names = {split: _get_relative_names(split_items) for split, split_items in paths.items()}
    all_paths = [path for split_items in paths.values() for path in split_items]
    if len({name for split_items in names.values() for name in split_items}) >= len(set(all_paths)):
        return names
    qualified_names = iter(_get_relative_names(all_paths))
    return {split: [next(qualified_names) for _ in split_items] for split, split_items in paths.items()}


def _get_relative_names(paths: Sequence[str]) -> list[str]:
    common = Path(os.path.commonpath({path.rpartition(os.sep)[0] + os.sep for path in paths}))
    return [path.removeprefix(str(common)).lstrip(os.sep).replace(os.sep, "/") for path in paths]


def _assign_image_ids(samples: Sequence[ImageAnnotation], first_id: int) -> list[int]:
    """Return the declared ids if they are distinct integers, and otherwise consecutive ids from `first_id`."""
    texts = [str(sample.image_id) for sample in samples]
    declared_ids = [int(text) for text in texts if text.isdecimal() and len(text) < 19]
    if len(set(declared_ids)) == len(samples):
        return declared_ids
    return list(range(first_id, first_id + len(samples)))


def _to_arrow(flat: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(flat.ravel(), 4) if flat.ndim == 2 else pa.array(flat)
