"""Crowds and difficult objects, which are neither trained on nor scored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import HUMAN_SCORE, class_names, get_object_columns, transform_column

CROWD_HINT = (
    "Mask tools such as CVAT mark every object as a crowd (`iscrowd`). To treat them as objects, add "
    "--crowds-as-objects, or pass `crowds_as_objects=True` to `load_detection_dataset`."
)


def require_objects(dataset: Dataset, name: str) -> None:
    """Raise `InputError` unless `dataset` has an object that is neither crowd nor difficult."""
    objects, _ = get_object_columns(dataset)
    crowds, difficult = objects["iscrowd"], objects["difficult"]
    if not len(crowds):
        raise InputError(f"{name} has no objects. Label some, or add images that have boxes.")
    if (crowds | difficult).all():
        kinds = [kind for kind, flags in (("crowds", crowds), ("difficult", difficult)) if flags.any()]
        if (crowds & difficult).all():
            raise InputError(f"{name} has only ignore regions. Label some objects.")
        if find_low_confidence_boxes(objects).all():
            raise InputError(
                f"{name} has only doubtful regions, which are ignored. Label it with a lower threshold."
            )
        raise InputError(
            f"{name} has only objects that are marked as {' or '.join(kinds)}, which are ignored. "
            + (CROWD_HINT if crowds.any() else "Set `difficult` to 0 for those that count.")
        )


def find_crowd_only_classes(dataset: Dataset) -> list[str]:
    """Return the classes that have objects, all of which are crowds."""
    objects, _ = get_object_columns(dataset)
    categories = objects["category"]
    crowds = objects["iscrowd"]
    names = class_names(dataset)
    is_crowd_object = crowds & ~find_ignore_regions(objects)
    return [names[index] for index in np.setdiff1d(categories[is_crowd_object], categories[~crowds])]


def clear_crowd_flags(dataset: Dataset) -> Dataset:
    """Return `dataset` with `iscrowd` cleared, except on ignore regions."""

    def clear_flags(objects: pa.StructArray) -> pa.StructArray:
        fields = {field.name: objects.field(field.name) for field in objects.type}
        flags = fields["iscrowd"]
        columns = {
            key: np.array(fields[key].values) for key in ("iscrowd", "difficult", "score") if key in fields
        }
        fields["iscrowd"] = pa.ListArray.from_arrays(flags.offsets, find_ignore_regions(columns))
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))

    return transform_column(dataset, "objects", clear_flags)


def find_ignore_regions(objects: Mapping[str, Any]) -> np.ndarray:
    """Return a mask of the crowds that are not objects: those that are also difficult, or low-confidence."""
    is_declared = np.logical_and(objects["iscrowd"], objects.get("difficult", False))
    return is_declared | find_low_confidence_boxes(objects)


def find_low_confidence_boxes(objects: Mapping[str, Any]) -> np.ndarray:
    """Return a mask of the pseudo-labels that are ignore regions: crowds with a score below `HUMAN_SCORE`."""
    scores = np.asarray(objects.get("score", HUMAN_SCORE), dtype=float)
    return np.asarray(objects["iscrowd"], dtype=bool) & (scores < HUMAN_SCORE)
