"""NumPy counterparts of `structures.detections` and of `structures.boxes`, for scoring without PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

_MIN_AREA = 1e-12
_NMS_BLOCK_SIZE = 32
_DTYPES: dict[str, type[np.generic]] = {"labels": np.int64, "iscrowd": np.bool_, "difficult": np.bool_}


@dataclass(frozen=True)
class _BoxArrays:
    """Arrays with one row for each box. `boxes_xyxy` is `(N, 4)` in pixels."""

    boxes_xyxy: np.ndarray

    @classmethod
    def concatenate(cls, records: Iterable[Any]) -> Self:
        """Concatenate at least one record. The fields may be arrays or tensors."""
        records = list(records)
        columns = []
        for field in fields(cls):
            parts = [convert_to_array(getattr(record, field.name)) for record in records]
            columns.append(np.concatenate(parts).astype(_DTYPES.get(field.name, np.float64)))
        return cls(*columns)

    def __len__(self) -> int:
        return len(self.boxes_xyxy)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def split(self, counts: Iterable[int]) -> list[Self]:
        """Return consecutive parts of `counts` boxes each."""
        ends = np.cumsum([0, *counts])
        return [self[start:end] for start, end in pairwise(ends)]


@dataclass(frozen=True)
class DetectionArrays(_BoxArrays):
    """The fields of `Detections`."""

    scores: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class GroundTruthArrays(_BoxArrays):
    """The fields of `GroundTruth`."""

    labels: np.ndarray
    iscrowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray

    @property
    def is_evaluated(self) -> np.ndarray:
        """Flags of the objects that count in recall: neither crowds nor difficult."""
        return ~(self.iscrowd | self.difficult)


def convert_to_array(values: Any) -> np.ndarray:
    """Return an array as it is, and a tensor on any device as an array, in float64 if it holds floats."""
    if isinstance(values, np.ndarray):
        return values
    tensor = values.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def compute_iou(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the IoU of boxes that broadcast against each other, or 0 where neither has an area."""
    intersection = compute_intersection_area(first_xyxy, second_xyxy)
    union = compute_box_area(first_xyxy) + compute_box_area(second_xyxy) - intersection
    return intersection / np.maximum(union, _MIN_AREA)


def compute_containment(boxes_xyxy: np.ndarray, regions_xyxy: np.ndarray) -> np.ndarray:
    """Return the fraction of each box's area that lies inside its region."""
    return compute_intersection_area(boxes_xyxy, regions_xyxy) / np.maximum(
        compute_box_area(boxes_xyxy), _MIN_AREA
    )


def compute_box_area(boxes_xyxy: Any) -> Any:
    """Return the area of each box of an array or tensor."""
    return (boxes_xyxy[..., 2] - boxes_xyxy[..., 0]) * (boxes_xyxy[..., 3] - boxes_xyxy[..., 1])


def compute_intersection_area(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the intersection area of boxes that broadcast against each other."""
    # Contiguous coordinates broadcast several times faster than strided ones.
    first = [first_xyxy[..., axis].copy() for axis in range(4)]
    second = [second_xyxy[..., axis].copy() for axis in range(4)]
    left = np.maximum(first[0], second[0])
    top = np.maximum(first[1], second[1])
    width = np.maximum(np.minimum(first[2], second[2]), left) - left
    height = np.maximum(np.minimum(first[3], second[3]), top) - top
    return width * height


def apply_classwise_nms(
    boxes_xyxy: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou_threshold: float
) -> np.ndarray:
    """Return the indices that survive greedy NMS within each class, best first."""
    pending = np.argsort(-scores, kind="stable")
    kept_indices = []
    while len(pending):
        # Comparing a block of boxes at once amortizes NumPy's overhead per call.
        block = pending[:_NMS_BLOCK_SIZE]
        suppresses = compute_iou(boxes_xyxy[block, None], boxes_xyxy[pending]) > iou_threshold
        suppresses &= labels[block, None] == labels[pending]
        is_suppressed = np.zeros(len(pending), dtype=bool)
        for row, index in enumerate(block):
            if not is_suppressed[row]:
                kept_indices.append(index)
                is_suppressed |= suppresses[row]
        is_suppressed[: len(block)] = True
        pending = pending[~is_suppressed]
    return np.array(kept_indices, dtype=np.int64)
