"""Box formats and overlaps.

Outside the model boxes are pixel `xyxy`; inside it, `cxcywh` normalized to the unpadded image;
in stored datasets, pixel `xywh`. Every function takes any leading dimensions.

The conversions take arrays and tensors alike. PyTorch is imported only where a tensor needs it, because
that takes seconds and reading a dataset needs none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_hqp.structures import box_arrays

if TYPE_CHECKING:
    from torch import Tensor


def to_box_tensor(boxes: Any) -> Tensor:
    """Return a list, array or tensor of boxes, even an empty one, as an `(N, 4)` float32 tensor."""
    import torch

    return torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)


def xywh_to_xyxy[Boxes: (np.ndarray, Tensor)](boxes: Boxes) -> Boxes:
    corner, size = boxes[..., :2], boxes[..., 2:]
    return _concatenate_pairs(corner, corner + size)


def xyxy_to_xywh[Boxes: (np.ndarray, Tensor)](boxes: Boxes) -> Boxes:
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return _concatenate_pairs(top_left, bottom_right - top_left)


def cxcywh_to_xyxy[Boxes: (np.ndarray, Tensor)](boxes: Boxes) -> Boxes:
    center, half_size = boxes[..., :2], boxes[..., 2:] / 2
    return _concatenate_pairs(center - half_size, center + half_size)


def xyxy_to_cxcywh[Boxes: (np.ndarray, Tensor)](boxes: Boxes) -> Boxes:
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return _concatenate_pairs((top_left + bottom_right) / 2, bottom_right - top_left)


def scale_boxes[Boxes: (np.ndarray, Tensor)](boxes: Boxes, x: float, y: float) -> Boxes:
    """Multiply horizontal coordinates by `x` and vertical ones by `y`, in any of the formats."""
    if isinstance(boxes, np.ndarray):
        return boxes * np.array([x, y, x, y])
    return boxes * boxes.new_tensor([x, y, x, y])


def compute_intersection_area[Boxes: (np.ndarray, Tensor)](first_xyxy: Boxes, second_xyxy: Boxes) -> Boxes:
    """Return the area of the intersection of boxes that broadcast against each other."""
    if isinstance(first_xyxy, np.ndarray):
        return box_arrays.compute_intersection_area(first_xyxy, second_xyxy)
    return _compute_intersection(_split_coordinates(first_xyxy), _split_coordinates(second_xyxy))


def compute_box_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the IoU of boxes that broadcast against each other.

    Unlike torchvision's function it pairs boxes element by element and gives 0, not NaN, without area.
    """
    return _compute_iou_and_union(_split_coordinates(first_xyxy), _split_coordinates(second_xyxy))[0]


def compute_iou_and_giou(first_xyxy: Tensor, second_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Return `compute_box_iou` and the generalised IoU."""
    first = _split_coordinates(first_xyxy)
    second = _split_coordinates(second_xyxy)
    iou, union = _compute_iou_and_union(first, second)
    enclosing_width = first[2].maximum(second[2]) - first[0].minimum(second[0])
    enclosing_height = first[3].maximum(second[3]) - first[1].minimum(second[1])
    enclosing_area = enclosing_width * enclosing_height
    return iou, iou - (enclosing_area - union) / enclosing_area.clamp(min=1e-12)


def apply_classwise_nms[Values: (np.ndarray, Tensor)](
    boxes_xyxy: Values, scores: Values, labels: Values, iou_threshold: float
) -> Values:
    """Return the indices that survive NMS within each class, best first."""
    if isinstance(boxes_xyxy, np.ndarray):
        return box_arrays.apply_classwise_nms(boxes_xyxy, scores, labels, iou_threshold)
    from torchvision import ops

    # torchvision separates classes by shifting their boxes apart, which takes float64 to resolve.
    # Apple's GPUs have no float64, so this runs on the CPU.
    kept_indices = ops.batched_nms(
        boxes_xyxy.cpu().double(), scores.cpu().double(), labels.cpu(), iou_threshold
    )
    return kept_indices.to(boxes_xyxy.device)


def _concatenate_pairs[Boxes: (np.ndarray, Tensor)](first: Boxes, second: Boxes) -> Boxes:
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second], axis=-1)
    import torch

    return torch.cat([first, second], dim=-1)


def _split_coordinates(boxes: Tensor) -> list[Tensor]:
    """Return four contiguous tensors, which broadcast several times faster than a last axis of size 2."""
    return [coordinate.contiguous() for coordinate in boxes.unbind(-1)]


def _compute_iou_and_union(first: list[Tensor], second: list[Tensor]) -> tuple[Tensor, Tensor]:
    intersection = _compute_intersection(first, second)
    first_area = (first[2] - first[0]) * (first[3] - first[1])
    second_area = (second[2] - second[0]) * (second[3] - second[1])
    union = first_area + second_area - intersection
    return intersection / union.clamp(min=1e-12), union


def _compute_intersection(first: list[Tensor], second: list[Tensor]) -> Tensor:
    width = first[2].minimum(second[2]) - first[0].maximum(second[0])
    height = first[3].minimum(second[3]) - first[1].maximum(second[1])
    return width.clamp(min=0) * height.clamp(min=0)
