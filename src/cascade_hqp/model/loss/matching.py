"""The assignment of queries to ground-truth objects."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.structures.boxes import compute_box_iou, compute_iou_and_giou, cxcywh_to_xyxy


def compute_class_cost(config: CascadeHqpConfig, probability: Tensor, giou: Tensor) -> Tensor:
    """Return the focal matching cost; with stable matching, of the position-modulated probability (Eq. 3)."""
    if config.stable_matching:
        probability = probability * ((giou + 1) / 2).clamp(min=0).sqrt()
    alpha, gamma = config.focal_alpha, config.focal_gamma
    positive_cost = alpha * (1 - probability) ** gamma * -(probability + 1e-8).log()
    negative_cost = (1 - alpha) * probability**gamma * -(1 - probability + 1e-8).log()
    return positive_cost - negative_cost


@torch.no_grad()
def match_queries(
    config: CascadeHqpConfig, logits: Tensor, boxes: Tensor, anchors: Tensor, valid: Tensor, targets: Targets
) -> Tensor:
    """Return `(batch, queries)` target indices, -1 for none.

    Every object gets one query by Hungarian matching, as far as there are queries.
    With `extra_match_iou`, any other query whose first anchor overlaps an object that much is matched too.
    Using the predicted box instead would make distant queries memorize the training objects.
    """
    target_xyxy = cxcywh_to_xyxy(targets.boxes)[:, None]
    _, giou = compute_iou_and_giou(cxcywh_to_xyxy(boxes)[:, :, None], target_xyxy)
    probability = logits.sigmoid().gather(2, targets.classes[:, None].expand_as(giou))
    cost = (
        config.class_cost * compute_class_cost(config, probability, giou)
        + config.bbox_cost * (boxes[:, :, None] - targets.boxes[:, None]).abs().sum(-1)
        - config.giou_cost * giou
    )
    matches = torch.full_like(valid, -1, dtype=torch.long)
    if config.extra_match_iou is not None:
        iou = compute_box_iou(cxcywh_to_xyxy(anchors)[:, :, None], target_xyxy)
        best_iou, best_indices = (iou * targets.valid[:, None]).max(-1)
        matches = torch.where(valid & (best_iou >= config.extra_match_iou), best_indices, matches)
    matches = matches.cpu()
    # A float16 overflow must reach the gradient scaler instead of stopping the solver.
    cost = cost.nan_to_num().cpu()
    for image_index, (is_query, is_object) in enumerate(zip(valid.cpu(), targets.valid.cpu(), strict=True)):
        query_indices = is_query.nonzero()[:, 0]
        object_indices = is_object.nonzero()[:, 0]
        rows, columns = linear_sum_assignment(cost[image_index, query_indices][:, object_indices])
        matches[image_index, query_indices[rows]] = object_indices[columns]
    return matches.to(boxes.device)
