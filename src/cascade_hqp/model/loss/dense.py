"""The box-supervised losses of the class and instance maps."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import FeatureMap, is_inside_image
from cascade_hqp.model.network.maps import CORE_FRACTION
from cascade_hqp.model.network.pooling import compute_cell_coverage, rescale_about_center
from cascade_hqp.model.network.queries import Anchors
from cascade_hqp.structures.boxes import compute_box_iou, compute_intersection_area, cxcywh_to_xyxy

_MIN_CONTAINMENT = 0.7
_MIN_ASSIGNMENT_IOU = 0.1


def compute_class_map_loss(features: FeatureMap, logits: Tensor, targets: Targets) -> Tensor:
    """Return the summed loss of `(batch, classes, cells)` logits.

    Cells outside a class's boxes are negatives. A box's core, and the maximum of each of its rows and columns, are
    positives.
    """
    logits = logits.float()
    is_in_image = is_inside_image(features.compute_cell_centers())[:, None]
    by_row, by_column = compute_cell_coverage(features, targets.boxes)
    box_masks = _compute_outer_product(by_row, by_column) * targets.valid[..., None]
    class_indices = targets.classes[..., None].expand_as(box_masks)
    background = (1 - torch.zeros_like(logits).scatter_add(1, class_indices, box_masks)).clamp(min=0)
    background_loss = _compute_weighted_mean(F.softplus(logits) * background, is_in_image).sum()

    logits = logits.gather(1, class_indices)
    masked_logits = (logits + (box_masks + 1e-9).log()).unflatten(2, features.values.shape[2:])
    projection_loss = _compute_weighted_mean(
        F.softplus(-masked_logits.amax(3)), by_row
    ) + _compute_weighted_mean(F.softplus(-masked_logits.amax(2)), by_column)
    core_loss = _compute_weighted_mean(
        F.softplus(-logits), _compute_box_masks(features, targets.boxes, CORE_FRACTION)
    )
    box_sizes = targets.boxes[..., 2:].prod(-1).sqrt()
    return 20 * background_loss + 4 * ((projection_loss + core_loss) * box_sizes * targets.valid).sum()


def compute_instance_map_loss(
    features: FeatureMap, logits: Tensor, anchors: Anchors, targets: Targets
) -> Tensor:
    """Return the summed loss of `(batch, queries, cells)` logits: an anchor's target is the box that contains it."""
    pairs = cxcywh_to_xyxy(anchors.boxes)[:, :, None], cxcywh_to_xyxy(targets.boxes)[:, None]
    iou = compute_box_iou(*pairs)
    anchor_areas = anchors.boxes[..., 2:].prod(-1, keepdim=True)
    is_inside = compute_intersection_area(*pairs) > _MIN_CONTAINMENT * anchor_areas
    best_iou, assigned_indices = (iou * is_inside * targets.valid[:, None]).max(-1)
    image_indices, query_indices = (anchors.valid & (best_iou > _MIN_ASSIGNMENT_IOU)).nonzero().T
    object_indices = image_indices, assigned_indices[image_indices, query_indices]

    box_masks = _compute_box_masks(features, targets.boxes, 1)
    context_masks = _compute_box_masks(features, targets.boxes, 2.5)
    weights = (context_masks + 0.05) * is_inside_image(features.compute_cell_centers())[:, None]
    cross_entropy = F.binary_cross_entropy_with_logits(
        logits[image_indices, query_indices].float(), box_masks[object_indices], reduction="none"
    )
    return (
        _compute_weighted_mean(cross_entropy, weights[object_indices])
        * best_iou[image_indices, query_indices]
    ).sum()


def _compute_box_masks(features: FeatureMap, boxes: Tensor, scale: float) -> Tensor:
    """Return the `(batch, boxes, cells)` coverage of each cell by the boxes, rescaled by `scale`."""
    return _compute_outer_product(*compute_cell_coverage(features, rescale_about_center(boxes, scale)))


def _compute_outer_product(by_row: Tensor, by_column: Tensor) -> Tensor:
    return (by_row[..., None] * by_column[..., None, :]).flatten(2)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / weights.sum(-1).clamp(min=1e-6)
