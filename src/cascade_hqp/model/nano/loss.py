"""Task-aligned assignment (TOOD, Feng et al. 2021) and the nano model's loss.

Every shape follows from the inputs' shapes, so a training step never waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.indexing import gather_rows
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.nano.network import STRIDES, DensePredictions
from cascade_hqp.structures.boxes import compute_box_iou, compute_iou_and_giou

_POSITIVES_PER_OBJECT = 10
_SCORE_EXPONENT, _IOU_EXPONENT = 0.5, 6.0
# Candidates are the 5 x 5 cells around an object's center on each level, not all anchors.
_CANDIDATE_RADIUS = 2
# A smaller box may contain no cell center, so it is enlarged to this size for choosing candidates.
_MIN_CANDIDATE_SIZE = 16.0


@dataclass(frozen=True)
class AnchorAssignment:
    """For each of `(batch, objects, positives)`, an anchor's index and its target score, which is 0 if unused."""

    anchor_indices: Tensor
    target_scores: Tensor


def compute_losses(
    predictions: DensePredictions,
    targets: Targets,
    target_boxes_xyxy: Tensor,
    class_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the classification loss and the GIoU loss.

    Args:
        target_boxes_xyxy: `(batch, objects, 4)`, the boxes of `targets` in input pixels.
        class_mask: `(batch, classes)`, 0 for a class that may be present in an image without a label.
    """
    logits = predictions.logits
    assignment = assign_anchors(predictions, targets, target_boxes_xyxy)
    pair_indices = assignment.anchor_indices * logits.shape[2] + targets.classes[..., None]
    soft_targets = logits.new_zeros(len(logits), logits.shape[1] * logits.shape[2])
    soft_targets.scatter_add_(1, pair_indices.flatten(1), assignment.target_scores.flatten(1))
    soft_targets = soft_targets.view(logits.shape)

    is_supervised = ~_find_ignored_anchors(predictions, targets, target_boxes_xyxy)[..., None]
    if class_mask is not None:
        is_supervised = is_supervised & (class_mask[:, None] == 1)
    class_losses = F.binary_cross_entropy_with_logits(logits, soft_targets, reduction="none")
    class_loss = (class_losses * (is_supervised | (soft_targets > 0))).sum()

    boxes_xyxy = _gather_anchors(predictions.boxes_xyxy, assignment.anchor_indices)
    _, giou = compute_iou_and_giou(boxes_xyxy, target_boxes_xyxy[:, :, None])
    giou_loss = ((1 - giou) * assignment.target_scores).sum()
    normalizer = assignment.target_scores.sum().clamp(min=1)
    return class_loss / normalizer, giou_loss / normalizer


@torch.no_grad()
def assign_anchors(
    predictions: DensePredictions, targets: Targets, target_boxes_xyxy: Tensor
) -> AnchorAssignment:
    """Give each object the anchors that predict it best, with target scores that peak at their best IoU."""
    candidates, is_valid = _select_candidates(predictions.grid_shapes, target_boxes_xyxy)
    is_valid = is_valid & targets.valid[..., None]
    iou = compute_box_iou(_gather_anchors(predictions.boxes_xyxy, candidates), target_boxes_xyxy[:, :, None])
    image_indices = torch.arange(len(candidates), device=candidates.device)[:, None, None]
    scores = predictions.logits[image_indices, candidates, targets.classes[..., None]].sigmoid()
    alignment = (scores**_SCORE_EXPONENT * iou**_IOU_EXPONENT).clamp(min=1e-30) * is_valid
    alignment, ranks = alignment.topk(_POSITIVES_PER_OBJECT)
    anchor_indices = candidates.gather(2, ranks)
    iou = iou.gather(2, ranks) * (alignment > 0)

    # An anchor that several objects choose goes to the one that it overlaps most.
    best_iou = iou.new_zeros(predictions.logits.shape[:2])
    best_iou.scatter_reduce_(1, anchor_indices.flatten(1), iou.flatten(1), "amax")
    is_assigned = iou >= best_iou.gather(1, anchor_indices.flatten(1)).view_as(iou)
    alignment, iou = alignment * is_assigned, iou * is_assigned
    target_scores = alignment / alignment.amax(2, keepdim=True).clamp(min=1e-30) * iou.amax(2, keepdim=True)
    return AnchorAssignment(anchor_indices, target_scores * targets.weights[..., None])


def _select_candidates(grid_shapes: Sequence[tuple[int, int]], boxes_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(batch, objects, candidates)` anchor indices, and whether each anchor lies inside its box."""
    centers = (boxes_xyxy[..., :2, None] + boxes_xyxy[..., 2:, None]) / 2
    half_sizes = (boxes_xyxy[..., 2:, None] - boxes_xyxy[..., :2, None]).clamp(min=_MIN_CANDIDATE_SIZE) / 2
    steps = torch.arange(-_CANDIDATE_RADIUS, _CANDIDATE_RADIUS + 1, device=boxes_xyxy.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)
    indices, flags, first_index = [], [], 0
    for (row_count, column_count), stride in zip(grid_shapes, STRIDES, strict=True):
        cells = (centers / stride).long() + offsets  # (batch, objects, 2, candidates)
        columns, rows = cells.unbind(2)
        is_in_box = (((cells + 0.5) * stride - centers).abs() < half_sizes).all(2)
        is_valid = is_in_box & (cells >= 0).all(2) & (columns < column_count) & (rows < row_count)
        indices.append((first_index + rows * column_count + columns) * is_valid)
        flags.append(is_valid)
        first_index += row_count * column_count
    return torch.cat(indices, dim=2), torch.cat(flags, dim=2)


def _find_ignored_anchors(predictions: DensePredictions, targets: Targets, boxes_xyxy: Tensor) -> Tensor:
    """Return `(batch, anchors)` flags of the anchors whose center lies in an ignore region."""
    flags = []
    for (row_count, column_count), stride in zip(predictions.grid_shapes, STRIDES, strict=True):
        xs = (torch.arange(column_count, device=boxes_xyxy.device) + 0.5) * stride
        ys = (torch.arange(row_count, device=boxes_xyxy.device) + 0.5) * stride
        left, top, right, bottom = boxes_xyxy[..., None].unbind(2)
        in_columns = (xs > left) & (xs < right) & targets.crowd[..., None]
        in_rows = (ys > top) & (ys < bottom)
        # The product counts the regions over each cell without a (objects, anchors) tensor.
        flags.append((in_rows.float().mT @ in_columns.float()).flatten(1) > 0)
    return torch.cat(flags, dim=1)


def _gather_anchors(values: Tensor, anchor_indices: Tensor) -> Tensor:
    """Index `(batch, anchors, channels)` values with `(batch, objects, count)` anchor indices."""
    return gather_rows(values, anchor_indices.flatten(1)).unflatten(1, anchor_indices.shape[1:])
