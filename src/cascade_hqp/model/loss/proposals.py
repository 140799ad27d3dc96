"""The loss of the proposal head, supervised by labels and by SAM's boxes."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import is_inside_image
from cascade_hqp.model.network.proposal_head import LEVEL_RATIO, MIN_BOX_SIZE, DenseBoxes
from cascade_hqp.model.network.queries import Anchors
from cascade_hqp.structures.boxes import compute_iou_and_giou, cxcywh_to_xyxy

_SAM_WEIGHT = 2.0  # An image's SAM boxes together count as this many objects.
_MAX_LEVEL_DISTANCE = 0.65  # Above 0.5, so that a box between two levels is assigned to both.


def compute_proposal_loss(dense: DenseBoxes, targets: Targets, sam: Anchors | None) -> Tensor:
    """Return the summed loss. Labels supervise objectness and boxes, and `sam` the boxes of the other cells."""
    target_boxes, weights = _assign_target_boxes(dense, targets.boxes, targets.valid)
    iou, giou = compute_iou_and_giou(dense.boxes_xyxy, target_boxes)
    is_positive = weights > 0
    cross_entropy = F.binary_cross_entropy_with_logits(
        dense.logits, iou.detach() * is_positive, reduction="none"
    )
    is_in_crowd = targets.is_in_crowd(dense.boxes_xyxy.flatten(1, 2)).view_as(iou)
    is_supervised = is_inside_image(dense.centers)[..., None] & ~is_in_crowd
    negative_weights = 0.1 * dense.logits.sigmoid().square() * is_supervised
    objectness_loss = cross_entropy * torch.where(is_positive, 2 * weights, negative_weights)
    loss = (objectness_loss + 4 * (1 - giou) * weights).sum()
    if sam is None:
        return loss
    sam_boxes, sam_weights = _assign_target_boxes(dense, sam.boxes, sam.valid)
    sam_weights = sam_weights * ~is_positive
    sam_weights = sam_weights / sam_weights.sum((1, 2), keepdim=True).clamp(min=1)
    _, sam_giou = compute_iou_and_giou(dense.boxes_xyxy, sam_boxes)
    return loss + 4 * _SAM_WEIGHT * ((1 - sam_giou) * sam_weights).sum()


def _assign_target_boxes(dense: DenseBoxes, boxes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    box_indices, weights = assign_cells(dense.centers, dense.valid_size, dense.logits.shape[2], boxes, valid)
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None]
    return cxcywh_to_xyxy(boxes)[image_indices, box_indices], weights


@torch.no_grad()
def assign_cells(
    cell_centers: Tensor, valid_size: Tensor, level_count: int, boxes: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Assign each cell and level to the nearest box whose central half contains it. A box's weights sum to 1.

    Returns:
        `(batch, cells, levels)` indices into `boxes`, and weights.
    """
    centers, sizes = (boxes * valid_size.repeat(1, 2)[:, None]).chunk(2, dim=-1)  # In cells.
    cells = cell_centers * valid_size[:, None]
    radius = (sizes / 4).clamp(min=0.75)  # A box smaller than a cell still gets its nearest ones.
    x_distance, y_distance = (
        (cells[:, :, None, axis] - centers[:, None, :, axis]).abs() / radius[:, None, :, axis]
        for axis in (0, 1)
    )
    distance = torch.maximum(x_distance, y_distance) + 2 * ~is_inside_image(cell_centers)[..., None]

    level = ((sizes.prod(-1).sqrt() / MIN_BOX_SIZE).log() / math.log(LEVEL_RATIO)).clamp(0, level_count - 1)
    nearest = []
    for level_index in range(level_count):
        is_on_level = valid & ((level - level_index).abs() < _MAX_LEVEL_DISTANCE)
        nearest.append((distance + 2 * ~is_on_level[:, None]).min(-1))
    is_assigned = torch.stack([minimum.values <= 1 for minimum in nearest], dim=2).float()
    box_indices = torch.stack([minimum.indices for minimum in nearest], dim=2)
    cell_counts = torch.zeros_like(level).scatter_add(1, box_indices.flatten(1), is_assigned.flatten(1))
    cell_counts = cell_counts.gather(1, box_indices.flatten(1))
    return box_indices, is_assigned / cell_counts.clamp(min=1).view_as(is_assigned)
