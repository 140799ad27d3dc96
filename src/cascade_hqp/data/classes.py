"""Matching, merging and reindexing of classes by name."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from datasets import Dataset, List

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import (
    class_names,
    create_class_label,
    get_label_ids,
    get_object_columns,
    is_from_coco,
    transform_column,
)

logger = logging.getLogger(__name__)

# VOC's names for COCO's classes, beyond those that differ only in spacing.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def match_classes(
    model_names: Sequence[str], dataset_names: Sequence[str], class_map: Mapping[str, str] | None = None
) -> list[int | None]:
    """Return the dataset's index for each of the model's classes, or None where it has no such class.

    Exact names match first, then names that differ in case or spacing, then VOC and COCO synonyms.
    `class_map` maps model names to dataset names and overrides all three.

    Raises:
        InputError: If `class_map` names a class that doesn't exist.
    """
    matches: dict[int, int] = {}
    normalizers: list[Callable[[str], str]] = [str, _normalize_spelling, _resolve_synonym]
    for normalize in normalizers:
        matched_indices = set(matches.values())
        unmatched_indices = {
            normalize(name): i
            for i, name in reversed(list(enumerate(dataset_names)))
            if i not in matched_indices
        }
        for index, name in enumerate(model_names):
            if index not in matches and normalize(name) in unmatched_indices:
                matches[index] = unmatched_indices[normalize(name)]
    for model_name, dataset_name in (class_map or {}).items():
        index = _find_class_index(model_name, model_names, "model")
        matches[index] = _find_class_index(dataset_name, dataset_names, "dataset")
    return [matches.get(index) for index in range(len(model_names))]


def merge_classes(name_lists: Iterable[Sequence[str]]) -> list[str]:
    """Return every class once, in order of appearance and under its first spelling."""
    merged: list[str] = []
    for names in name_lists:
        matches = match_classes(names, merged)
        merged += [name for name, match in zip(names, matches, strict=True) if match is None]
    return merged


def find_similar_names(names: Sequence[str]) -> list[list[str]]:
    """Return the groups of names that differ only in case or spacing."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_normalize_spelling(name), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def unify_classes(splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Reindex all splits to one class list, in the first split's order."""
    names = merge_classes(class_names(dataset) for dataset in splits.values())
    return {split: reindex_classes(dataset, names) for split, dataset in splits.items()}


def category_ids(dataset: Dataset) -> list[int]:
    """Return the dataset's own id for each class, such as COCO's 1 to 90."""
    return get_label_ids(dataset.features["objects"]["category"].feature)


def reindex_classes(dataset: Dataset, names: Sequence[str], ids: Sequence[int] | None = None) -> Dataset:
    """Reindex `category` to `names`, dropping the objects of other classes.

    Classes keep their own ids unless `ids` is given, and new classes get unused ones.
    """
    old_names = class_names(dataset)
    matches = match_classes(old_names, names)
    if ids is None:
        ids = _preserve_ids(category_ids(dataset), matches, len(names))
    if old_names == list(names) and category_ids(dataset) == list(ids):
        return dataset
    used = set(get_object_columns(dataset)[0]["category"].tolist()) if None in matches else set()
    unmatched = [old_names[label] for label in sorted(used) if matches[label] is None]
    if unmatched:
        logger.warning("Leaving out the objects of these classes: %s.", ", ".join(unmatched))
    lookup = np.array([-1 if match is None else match for match in matches], dtype=np.int64)
    label = create_class_label(names, ids, from_coco=is_from_coco(dataset))
    feature = {**dataset.features["objects"], "category": List(label)}
    return transform_column(dataset, "objects", lambda objects: _reindex_objects(objects, lookup), feature)


def _reindex_objects(objects: pa.StructArray, lookup: np.ndarray) -> pa.StructArray:
    old = objects.field("category")
    categories = lookup[old.flatten().to_numpy()]
    keep = categories >= 0
    ends = old.value_lengths().to_numpy().cumsum()
    offsets = pa.array(np.append(0, keep.cumsum())[np.append(0, ends)], pa.int32())
    values = {field.name: objects.field(field.name).flatten() for field in objects.type}
    values["category"] = pa.array(categories)
    lists = [pa.ListArray.from_arrays(offsets, flat.filter(keep)) for flat in values.values()]
    return pa.StructArray.from_arrays(lists, list(values))


def _preserve_ids(old_ids: Sequence[int], matches: Sequence[int | None], count: int) -> list[int]:
    known = {match: id_ for match, id_ in zip(matches, old_ids, strict=True) if match is not None}
    if list(old_ids) == list(range(len(old_ids))) and all(old == new for new, old in known.items()):
        return list(range(count))
    first_unused = max(old_ids, default=-1) + 1
    unused = iter(range(first_unused, first_unused + count))
    return [known[index] if index in known else next(unused) for index in range(count)]


def _find_class_index(name: str, names: Sequence[str], source: str) -> int:
    (index,) = match_classes([name], names)
    if index is None:
        raise InputError(
            f"The class map names '{name}', which the {source} doesn't have. "
            f"Write model_class=dataset_class; the {source}'s classes are: {', '.join(names)}."
        )
    return index


def _resolve_synonym(name: str) -> str:
    return _SYNONYMS.get(_normalize_spelling(name), _normalize_spelling(name))


def _normalize_spelling(name: str) -> str:
    return re.sub(r"(?<=\S)[\s_-]+(?=\S)", "", unicodedata.normalize("NFKC", name).casefold().strip())
