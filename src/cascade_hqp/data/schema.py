"""The columns of a detection dataset, and typed access to them.

Only `get_ground_truths` imports PyTorch, so that `inspect` and `convert` start without it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features, Image, List, Value, concatenate_datasets
from datasets.fingerprint import Hasher
from datasets.table import ConcatenationTable, InMemoryTable

from cascade_hqp.structures.box_arrays import GroundTruthArrays
from cascade_hqp.structures.boxes import xywh_to_xyxy

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import GroundTruth

BOXES_FEATURE = List(List(Value("float32"), length=4))
LABEL_PROBLEMS_FEATURE = List(Value("string"))

# Optional columns. Read them with `get_image_ids` and `find_model_labelled_rows`.
# The id in a COCO file with string ids; `image_id` is always an integer.
STRING_ID_COLUMN = "string_image_id"
# Set by `combine` and `teach`, because a row without boxes has no score that shows its source.
MODEL_LABELLED_COLUMN = "is_model_labelled"
# Rows with an equal non-null value must be in one cross-validation fold.
GROUP_COLUMN = "group"

HUMAN_SCORE = 1.0  # The `objects.score` of a box that no model made.

_COCO_PREFIX = "coco:"


def create_class_label(
    names: Sequence[str], ids: Sequence[int] | None = None, *, from_coco: bool = False
) -> ClassLabel:
    """Return the `category` feature.

    A dataset's own class `ids` go in the feature's `id` field, which `datasets` keeps wherever it keeps
    the names: through `select`, `map`, Parquet and the Hub. `from_coco` records that a COCO file declared
    them, which matters only if one is 0: see `get_coco_category_ids`.
    """
    if from_coco and ids and min(ids) < 1:
        return ClassLabel(names=list(names), id=_COCO_PREFIX + ",".join(map(str, ids)))
    is_plain = ids is None or list(ids) == list(range(len(names)))
    return ClassLabel(names=list(names), id=None if is_plain else ",".join(map(str, ids or ())))


def get_label_ids(label: ClassLabel) -> list[int]:
    """Return the ids that `create_class_label` stored, or else the class indices."""
    ids = re.findall(r"-?\d+", label.id or "")
    return [int(id_) for id_ in ids] if len(ids) == len(label.names) else list(range(len(label.names)))


def is_from_coco(dataset: Dataset) -> bool:
    """Return the `from_coco` flag that `create_class_label` stored."""
    return (dataset.features["objects"]["category"].feature.id or "").startswith(_COCO_PREFIX)


def get_coco_category_ids(dataset: Dataset) -> list[int]:
    """Return each class's `category_id` in COCO results.

    The ids of a COCO file are kept, so that results match it. Class indices of other formats are shifted to
    start at 1, as they are when the dataset is converted to COCO.
    """
    ids = get_label_ids(dataset.features["objects"]["category"].feature)
    return ids if is_from_coco(dataset) else shift_to_positive(ids)


def shift_to_positive(ids: Sequence[int]) -> list[int]:
    """Add the smallest offset that makes all `ids` at least 1. CVAT reads the category id 0 as "no label"."""
    offset = max(1 - min(ids, default=1), 0)
    return [id_ + offset for id_ in ids]


def get_image_ids(dataset: Dataset) -> list[int | str]:
    """Return each row's `image_id` in COCO results: a string where its annotation file has one."""
    integer_ids = get_column(dataset, "image_id")
    if STRING_ID_COLUMN not in dataset.column_names:
        return integer_ids
    pairs = zip(get_column(dataset, STRING_ID_COLUMN), integer_ids, strict=True)
    return [integer_id if string_id is None else string_id for string_id, integer_id in pairs]


def find_model_labelled_rows(dataset: Dataset) -> np.ndarray:
    """Return a boolean mask of the rows whose labels a model made, which are not ground truth.

    A row is model-labelled if a box has a score below `HUMAN_SCORE`. So is a row without boxes if the dataset
    has such rows, unless `MODEL_LABELLED_COLUMN` says otherwise.
    """
    if MODEL_LABELLED_COLUMN in dataset.column_names:
        return np.array(get_column(dataset, MODEL_LABELLED_COLUMN), dtype=bool)
    mask = np.zeros(len(dataset), dtype=bool)
    if "score" not in dataset.features["objects"]:
        return mask
    objects, counts = get_object_columns(dataset)
    box_rows = np.repeat(np.arange(len(dataset)), counts)
    mask[box_rows[objects["score"] < HUMAN_SCORE]] = True
    if mask.any() or not len(box_rows):
        mask |= np.array(counts) == 0
    return mask


def create_detection_features(
    names: Sequence[str],
    *,
    with_scores: bool = False,
    ids: Sequence[int] | None = None,
    from_coco: bool = False,
) -> Features:
    """Return the schema. `bbox` is pixel `xywh` of the upright image; `with_scores` marks model-made labels."""
    objects = {
        "bbox": BOXES_FEATURE,
        "category": List(create_class_label(names, ids, from_coco=from_coco)),
        "area": List(Value("float32")),
        "iscrowd": List(Value("bool")),
        "difficult": List(Value("bool")),
    }
    if with_scores:
        objects["score"] = List(Value("float32"))
    return Features(
        image=Image(),
        image_id=Value("int64"),
        file_name=Value("string"),
        width=Value("int32"),
        height=Value("int32"),
        objects=objects,
    )


def class_names(dataset: Dataset) -> list[str]:
    """Return the names that `objects["category"]` indexes."""
    return list(dataset.features["objects"]["category"].feature.names)


def disable_image_decoding(dataset: Dataset) -> Dataset:
    """Return a view whose `image` cells are left for `cascade_hqp.io.images` to open."""
    return dataset.cast_column("image", Image(decode=False))


def iterate_undecoded_rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yield plain rows with undecoded images, whatever format `dataset` has."""
    return iter(disable_image_decoding(dataset.with_format(None)))


def get_column(dataset: Dataset, name: str) -> list[Any]:
    """Return a column such as `file_name` as a list, without opening any image."""
    return _get_arrow_column(dataset, name).to_pylist()


def get_object_columns(dataset: Dataset) -> tuple[dict[str, np.ndarray], list[int]]:
    """Return each field of `objects` concatenated over all images, and each image's object count."""
    objects = _get_arrow_column(dataset, "objects")
    columns = {
        key: np.array(pc.list_flatten(pc.struct_field(objects, key), recursive=True))
        for key in ("bbox", "category", "iscrowd", "difficult", "area", "score")
        if key in dataset.features["objects"]
    }
    counts = pc.list_value_length(pc.struct_field(objects, "category")).to_pylist()
    return columns | {"bbox": columns["bbox"].reshape(-1, 4)}, counts


def _get_arrow_column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    return dataset.select_columns([name]).with_format("arrow")[:][name]


def transform_column(
    dataset: Dataset, name: str, transform: Callable[[pa.Array], pa.Array], feature: Any = None
) -> Dataset:
    """Apply a row-wise Arrow `transform` to one column. Unlike `map`, this never rewrites the images."""
    return _replace_column(dataset, name, transform(dataset.data.column(name).combine_chunks()), feature)


def append_column(dataset: Dataset, name: str, values: Dataset) -> Dataset:
    """Add the column `name` of `values`, row for row. Unlike `add_column`, this never rewrites the images."""
    if dataset._indices is None:
        return concatenate_datasets([dataset, values], axis=1)
    # A selection keeps its whole table. Rows outside the selection get nulls.
    row_indices = np.full(len(dataset.data), -1)
    row_indices[dataset._indices.column(0).to_numpy()] = np.arange(len(dataset))
    column = values.data.column(name).take(pa.array(row_indices, mask=row_indices < 0))
    return _replace_column(dataset, name, column, values.features[name])


def _replace_column(dataset: Dataset, name: str, column: pa.Array, feature: Any) -> Dataset:
    info = dataset.info.copy()
    if feature is not None:
        info.features[name] = feature
    others = dataset.data.drop([name]) if name in dataset.column_names else dataset.data
    replacement = InMemoryTable(pa.table({name: column}))
    table = ConcatenationTable.from_tables([others, replacement], axis=1)
    fingerprint = Hasher.hash([dataset._fingerprint, info.features, replacement.table])
    return Dataset(table, info, dataset.split, dataset._indices, fingerprint)


def get_ground_truth_arrays(dataset: Dataset) -> list[GroundTruthArrays]:
    """Return the ground truth of each image, without decoding images."""
    columns, counts = get_object_columns(dataset)
    others = (columns[key] for key in ("category", "iscrowd", "difficult", "area"))
    return GroundTruthArrays(xywh_to_xyxy(columns["bbox"]), *others).split(counts)


def get_ground_truths(dataset: Dataset) -> list[GroundTruth]:
    """Return `get_ground_truth_arrays` as tensors."""
    import torch

    from cascade_hqp.structures.detections import GroundTruth

    return [
        GroundTruth(*map(torch.tensor, vars(ground_truth).values()))
        for ground_truth in get_ground_truth_arrays(dataset)
    ]


def get_image_sizes(dataset: Dataset) -> list[tuple[int, int]]:
    """Return the width and the height of each row's image, without decoding it."""
    return list(zip(get_column(dataset, "width"), get_column(dataset, "height"), strict=True))
