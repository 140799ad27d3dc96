"""Naming, choosing and combining splits."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, List, Value, concatenate_datasets

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import category_ids, merge_classes, reindex_classes
from cascade_hqp.data.schema import (
    GROUP_COLUMN,
    HUMAN_SCORE,
    MODEL_LABELLED_COLUMN,
    STRING_ID_COLUMN,
    append_column,
    class_names,
    find_model_labelled_rows,
    transform_column,
)

logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
EVALUATION_SPLITS = SPLITS[::-1]  # In order of preference.
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 1000

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "minival", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_DIRECTORY_WORDS = "(?:(?:ann|annot|annotation|data|image|img|label|obj|set|split|xml)s?)*"
_SPLIT_DIRECTORY = re.compile(f"{_DIRECTORY_WORDS}({'|'.join(_SPLIT_WORDS)}){_DIRECTORY_WORDS}")


def infer_split_from_name(name: str) -> str | None:
    """Return the split that a file name such as `instances_val2017` mentions."""
    return next((_SPLIT_WORDS[word] for word in reversed(_split_words(name)) if word in _SPLIT_WORDS), None)


def infer_split_from_directory(directory: PurePath) -> str | None:
    """Return the split of the innermost directory named after one: `val2017` is, and `test_tubes` is not."""
    for part in reversed(directory.parts):
        match = _SPLIT_DIRECTORY.fullmatch("".join(_split_words(part)))
        if match:
            return _SPLIT_WORDS[match[1]]
    return None


def select_split(
    splits: Mapping[str, Dataset], name: str | None, *, preferred_splits: Sequence[str]
) -> Dataset:
    """Return the split called `name`; without one, the first of `preferred_splits` that exists, or else any."""
    for requested in [*preferred_splits, *splits] if name is None else [name]:
        for spelling in (requested, _SPLIT_WORDS.get(requested.lower(), requested)):
            if spelling in splits:
                return splits[spelling]
    raise InputError(f"The dataset has no split '{name}'. Choose one of: {', '.join(splits)}.")


def training_splits(splits: Mapping[str, Dataset], seed: int = 0) -> tuple[Dataset, Dataset]:
    """Return `(train, validation)`, holding out a seeded tenth where there is only one of the two."""
    if "train" in splits and "validation" in splits:
        return splits["train"], splits["validation"]
    name = next((name for name in ("train", "validation") if name in splits), None)
    if name is None:
        raise InputError(
            f"The dataset has only the split '{', '.join(splits)}', which is never trained on. "
            "To train on it, rename its list, directory or annotation file to 'train'."
        )
    dataset = splits[name]
    if len(dataset) < 2:
        raise InputError("Training needs at least two images, one of them for validation. Add more.")
    count = min(max(round(len(dataset) * HELD_OUT_FRACTION), 1), MAX_HELD_OUT)
    logger.warning(
        "No separate validation split: holding out %d of the %d %s images (seed %d).",
        *(count, len(dataset), name, seed),
    )
    order = np.random.default_rng(seed).permutation(len(dataset))
    train_indices = np.sort(order[count:])
    validation_indices = np.sort(order[:count])
    train = dataset.select(train_indices, keep_in_memory=True)
    return train, dataset.select(validation_indices, keep_in_memory=True)


def combine(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate datasets, matching classes by name and keeping the columns that all of them have.

    The first dataset's class order, spellings and ids are kept. If a later dataset repeats image ids or file
    names, its ids are shifted and its file names are prefixed with its position. If any dataset is
    model-labelled, the boxes of the others get `HUMAN_SCORE`, and `MODEL_LABELLED_COLUMN` marks the rows.
    """
    if len(datasets) == 1:
        return datasets[0]
    names = merge_classes(class_names(dataset) for dataset in datasets)
    ids = category_ids(reindex_classes(datasets[0], names))
    parts = [reindex_classes(dataset, names, ids) for dataset in datasets]
    if any("score" in part.features["objects"] for part in parts):
        parts = [_add_label_sources(part) for part in parts]
    parts = _select_shared_columns(parts)
    combined = parts[0]
    for position, part in enumerate(parts[1:], start=2):
        combined = concatenate_datasets([combined, _make_identifiers_unique(part, combined, position)])
    return combined


def _add_label_sources(dataset: Dataset) -> Dataset:
    """Return `dataset` with `MODEL_LABELLED_COLUMN` and `objects.score`."""
    if MODEL_LABELLED_COLUMN not in dataset.column_names:
        flags = Dataset(pa.table({MODEL_LABELLED_COLUMN: find_model_labelled_rows(dataset)}))
        dataset = append_column(dataset, MODEL_LABELLED_COLUMN, flags)
    if "score" in dataset.features["objects"]:
        return dataset
    feature = {**dataset.features["objects"], "score": List(Value("float32"))}
    return transform_column(dataset, "objects", _add_human_scores, feature)


def _add_human_scores(objects: pa.StructArray) -> pa.StructArray:
    fields = {field.name: objects.field(field.name) for field in objects.type}
    categories = fields["category"]
    scores = np.full(len(categories.values), HUMAN_SCORE, dtype=np.float32)
    fields["score"] = pa.ListArray.from_arrays(categories.offsets, scores)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _select_shared_columns(parts: list[Dataset]) -> list[Dataset]:
    # String ids identify an image only within its own annotation file.
    parts = [
        part.remove_columns([key for key in part.column_names if key == STRING_ID_COLUMN]) for part in parts
    ]
    first = parts[0].features
    fields = [key for key in first["objects"] if all(key in part.features["objects"] for part in parts)]
    objects = {key: first["objects"][key] for key in fields}
    # Concatenation fills a missing column with nulls, which only `label_problems` and `GROUP_COLUMN` allow.
    keep = {"image", "objects", "label_problems", GROUP_COLUMN}
    keep |= {key for key in first if all(part.features.get(key) == first[key] for part in parts)}
    dropped_columns = sorted({column for part in parts for column in part.column_names} - keep)
    if dropped_columns:
        logger.warning(
            "Leaving out the columns that only some of the datasets have: %s.", ", ".join(dropped_columns)
        )

    def select_columns(part: Dataset) -> Dataset:
        part = part.remove_columns([column for column in part.column_names if column not in keep])
        if part.features["objects"] != objects or list(part.features["objects"]) != fields:
            part = transform_column(
                part, "objects", lambda o: pc.make_struct(*map(o.field, fields), field_names=fields), objects
            )
        return part.cast_column("image", first["image"])

    return [select_columns(part) for part in parts]


def _make_identifiers_unique(part: Dataset, earlier: Dataset, position: int) -> Dataset:
    ids, earlier_ids = part["image_id"][:], earlier["image_id"][:]
    if not set(earlier_ids).isdisjoint(ids):
        shift = max(earlier_ids) + 1 - min(ids)
        part = transform_column(part, "image_id", lambda column: pc.add(column, shift))
    while not set(earlier["file_name"][:]).isdisjoint(part["file_name"][:]):
        part = transform_column(
            part, "file_name", lambda column: pc.binary_join_element_wise(str(position), column, "/")
        )
    return part


@lru_cache(maxsize=2**16)
def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
