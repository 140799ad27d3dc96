"""Inference of the class numbering of a results file that has no class names.

pycocotools expects the annotation file's ids, YOLOv5 and text rows hold class indices from 0, and Ultralytics'
JSON holds indices from 1. The used ids exclude most numberings; overlap with the ground truth selects one.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from datasets import Dataset

from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.schema import get_ground_truth_arrays
from cascade_hqp.structures.box_arrays import compute_iou
from cascade_hqp.structures.boxes import xywh_to_xyxy

type NumberingKind = Literal["dataset_ids", "indices_from_0", "indices_from_1"]

# The ids of COCO's 80 classes, which Ultralytics and YOLOv5 write for that dataset.
_COCO_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_MIN_IOU = 0.5
# Fewer objects than this can agree with a shift because the detector confused two classes.
_MIN_EVIDENCE = 5


@dataclass(frozen=True)
class ClassNumbering:
    """`labels` maps each `category_id` to an index into the dataset's classes."""

    description: str
    labels: Mapping[int, int]

    def count_agreements(self, pairs: Counter[tuple[int, int]]) -> int:
        """Return how many `(category_id, true label)` pairs it makes correct."""
        return sum(count for (id_, label), count in pairs.items() if self.labels.get(id_) == label)


def choose_numbering(
    dataset: Dataset, used_ids: Collection[int], pairs: Counter[tuple[int, int]], expected_kind: NumberingKind
) -> tuple[ClassNumbering, str | None]:
    """Return the numbering of `used_ids`, and a note if it differs from the dataset's or is uncertain.

    Args:
        pairs: The result of `count_overlapping_classes`.
        expected_kind: The numbering that the file's form suggests.
    """
    numberings = _list_numberings(dataset)
    dataset_numbering = numberings["dataset_ids"]
    candidates = [numberings[expected_kind], *numberings.values()]
    complete = [item for item in candidates if all(id_ in item.labels for id_ in used_ids)]
    chosen = (complete or candidates)[0]
    if dataset_numbering.count_agreements(pairs) > chosen.count_agreements(pairs):
        chosen = dataset_numbering  # The detector has extra classes, or `expected_kind` is wrong.

    best = max([*complete, *candidates], key=lambda item: item.count_agreements(pairs))
    agreements = best.count_agreements(pairs)
    if agreements > max(2 * chosen.count_agreements(pairs), pairs.total() / 2):
        if agreements < _MIN_EVIDENCE:
            return chosen, (
                f"The class ids may be shifted: they were read as {chosen.description}, but the boxes fit "
                f"better as {best.description}. If so, correct the ids or add `category_name` to each result."
            )
        chosen = best
    if all(chosen.labels.get(id_) == dataset_numbering.labels.get(id_) for id_ in used_ids):
        return chosen, None
    return chosen, f"The class ids are shifted from the dataset's, so they were read as {chosen.description}."


def count_overlapping_classes(
    dataset: Dataset, tables: Sequence[np.ndarray], categories: Sequence[str | int]
) -> Counter[tuple[int, int]]:
    """Count `(category_id, true label)` for each object and the highest-scoring detection that overlaps it.

    Args:
        tables: For each row of `dataset`, `(N, 6)` of x, y, width, height, score and label, highest score first.
        categories: The class id or name of each label. Detections with a name are not counted.
    """
    pairs: Counter[tuple[int, int]] = Counter()
    for table, ground_truth in zip(tables, get_ground_truth_arrays(dataset), strict=True):
        if len(table):
            overlaps = compute_iou(xywh_to_xyxy(table[:, None, :4]), ground_truth.boxes_xyxy) >= _MIN_IOU
            is_detected = overlaps.any(axis=0)
            labels = table[overlaps.argmax(axis=0), 5].astype(int)[is_detected].tolist()
            true_labels = ground_truth.labels[is_detected].tolist()
            for label, true_label in zip(labels, true_labels, strict=True):
                category = categories[label]
                if isinstance(category, int):
                    pairs[category, true_label] += 1
    return pairs


def _list_numberings(dataset: Dataset) -> dict[str, ClassNumbering]:
    ids = category_ids(dataset)
    indices = range(len(ids))
    id_lists = {
        "dataset_ids": ("the dataset's ids", ids),
        "indices_from_0": ("class indices from 0, as YOLOv5 writes them", indices),
        "indices_from_1": ("class indices from 1, as Ultralytics writes them", [i + 1 for i in indices]),
        "ids_minus_1": ("the dataset's ids minus 1", [id_ - 1 for id_ in ids]),
        "ids_plus_1": ("the dataset's ids plus 1", [id_ + 1 for id_ in ids]),
    }
    if len(ids) == len(_COCO_IDS):
        id_lists["coco_ids"] = ("COCO's ids from 1 to 90", _COCO_IDS)
    return {
        kind: ClassNumbering(description, dict(zip(values, indices, strict=True)))
        for kind, (description, values) in id_lists.items()
    }
