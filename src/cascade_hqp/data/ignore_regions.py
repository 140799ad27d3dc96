"""The Parquet representation of ignore regions: low-confidence pseudo-labels, neither objects nor background.

In memory they are `objects` with `iscrowd` set and a `score` below 1, which training and metrics ignore. Other
trainers would read those as crowds or as objects, so Parquet stores them in the column `ignore_regions`.
"""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, List

from cascade_hqp.data.schema import transform_column

IGNORE_REGIONS = "ignore_regions"


def get_stored_features(features: Features) -> Features:
    """Return `features`, plus `ignore_regions` with the fields of `objects` if those have scores."""
    objects = features.get("objects")
    if IGNORE_REGIONS in features or not _is_scored(objects):
        return features
    return Features({**features, IGNORE_REGIONS: objects})


def split_ignore_regions(objects: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the cells `objects` and `ignore_regions` for one row's in-memory `objects`."""
    flags = zip(objects["iscrowd"], objects["score"], strict=True)
    is_ignored = [iscrowd and score is not None and score < 1 for iscrowd, score in flags]
    is_object = [not ignored for ignored in is_ignored]
    return {"objects": _select_boxes(objects, is_object), IGNORE_REGIONS: _select_boxes(objects, is_ignored)}


def merge_ignore_regions(dataset: Dataset) -> Dataset:
    """Return `dataset` with each row's `ignore_regions`, if it has that column, appended to its `objects`."""
    objects_feature = dataset.features.get("objects")
    if not _is_scored(objects_feature) or dataset.features.get(IGNORE_REGIONS) != objects_feature:
        return dataset

    def append_regions(objects: pa.StructArray) -> pa.StructArray:
        rows = zip(objects.to_pylist(), dataset.data.column(IGNORE_REGIONS).to_pylist(), strict=True)
        return pa.array([_concatenate_boxes(*cells) for cells in rows], objects.type)

    return transform_column(dataset, "objects", append_regions).remove_columns(IGNORE_REGIONS)


def _is_scored(objects_feature: Any) -> bool:
    return (
        isinstance(objects_feature, dict)
        and {"iscrowd", "score"} <= objects_feature.keys()
        and all(isinstance(feature, List) for feature in objects_feature.values())
    )


def _select_boxes(cell: Mapping[str, Any], mask: list[bool]) -> dict[str, Any]:
    return {key: None if values is None else list(compress(values, mask)) for key, values in cell.items()}


def _concatenate_boxes(objects: dict[str, Any] | None, regions: dict[str, Any] | None) -> Any:
    if objects is None or regions is None:
        return objects
    return {key: None if values is None else values + (regions[key] or []) for key, values in objects.items()}
