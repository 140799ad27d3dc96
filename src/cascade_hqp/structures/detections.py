"""The boxes of one image, in pixel `xyxy` of the upright original.

The public API returns records of tensors. Inside a detector that runs without PyTorch, the columns are NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from cascade_hqp.structures.backends import create_like, get_array_module
from cascade_hqp.structures.box_arrays import compute_box_area
from cascade_hqp.structures.boxes import apply_classwise_nms, to_box_tensor

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Boxes:
    """Tensors with one row for each box."""

    boxes_xyxy: Tensor

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Concatenate at least one record of one type, in order."""
        parts = list(parts)
        record_type = type(parts[0])
        concatenate = get_array_module(parts[0].boxes_xyxy).concatenate
        return record_type(
            *(concatenate([getattr(part, column.name) for part in parts]) for column in fields(record_type))
        )

    def with_boxes(self, boxes_xyxy: Tensor) -> Self:
        return replace(self, boxes_xyxy=boxes_xyxy)

    def clip_to_image(self, width: int, height: int) -> Self:
        limits = create_like(self.boxes_xyxy, [width, height, width, height])
        return self.with_boxes(self.boxes_xyxy.clip(min=0).clip(max=limits))

    def to_tensors(self) -> Self:
        """Return the record with each array as a tensor, in float32 if it holds floats. Tensors are unchanged."""
        import torch

        if isinstance(self.boxes_xyxy, torch.Tensor):
            return self
        tensors = [torch.as_tensor(getattr(self, column.name)) for column in fields(self)]
        return type(self)(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))

    def __len__(self) -> int:
        return len(self.boxes_xyxy)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[index] for column in fields(self)))


@dataclass(frozen=True)
class _ScoredBoxes(_Boxes):
    scores: Tensor

    def sort_by_score(self) -> Self:
        return self[(-self.scores).argsort(stable=True)]


@dataclass(frozen=True)
class Proposals(_ScoredBoxes):
    """Class-agnostic boxes, best first: `boxes_xyxy` is `(N, 4)` and `scores` is `(N,)`."""


@dataclass(frozen=True)
class Detections(_ScoredBoxes):
    """Classified boxes, best first: `boxes_xyxy` is `(N, 4)`; `scores` and `labels` are `(N,)`."""

    labels: Tensor

    def apply_nms(self, iou_threshold: float) -> Self:
        """Return the survivors of non-maximum suppression within each class, best first."""
        return self[apply_classwise_nms(self.boxes_xyxy, self.scores, self.labels, iou_threshold)]


@dataclass(frozen=True)
class OpenVocabularyDetections(Detections):
    """Detections with `(N, classes)` `class_scores`, which are 0 for a class that was not requested."""

    class_scores: Tensor


@dataclass(frozen=True)
class GroundTruth(_Boxes):
    """The labeled objects of one image: `boxes_xyxy` is `(N, 4)` in pixels, and the rest are `(N,)`."""

    labels: Tensor
    iscrowd: Tensor
    difficult: Tensor
    area: Tensor

    @classmethod
    def from_arrays(
        cls, boxes_xyxy: Any, labels: Any, *, iscrowd: Any = None, difficult: Any = None, area: Any = None
    ) -> Self:
        """Build from lists or arrays. By default no object is flagged, and `area` is the box's."""
        import torch

        boxes = to_box_tensor(boxes_xyxy)
        zeros = torch.zeros(len(boxes))
        return cls(
            boxes,
            torch.as_tensor(labels).long(),
            torch.as_tensor(zeros if iscrowd is None else iscrowd).bool(),
            torch.as_tensor(zeros if difficult is None else difficult).bool(),
            torch.as_tensor(compute_box_area(boxes) if area is None else area).float(),
        )

    @property
    def is_evaluated(self) -> Tensor:
        """Flags of the objects that count in recall: neither crowds nor difficult."""
        return ~(self.iscrowd.bool() | self.difficult.bool())
