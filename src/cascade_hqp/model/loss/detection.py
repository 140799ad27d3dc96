"""The class and box losses of the decoder's queries (Eq. 2 and 11)."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.loss.matching import match_queries
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.queries import Anchors, QueryPredictions
from cascade_hqp.structures.boxes import compute_box_iou, compute_iou_and_giou, cxcywh_to_xyxy

_TEACHER_WEIGHT = 0.1
_TEACHER_IOU = 0.5


def compute_class_loss(config: CascadeHqpConfig, logits: Tensor, quality: Tensor, positive: Tensor) -> Tensor:
    """Return Eq. 2 for each logit. `quality` is 0 for negatives; where it is 1 this is the focal loss."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    if config.iou_aware_loss:
        # Eq. 2 down-weights positives near their target, which slows learning to rank boxes by IoU.
        return torch.where(positive, 1.0, logits.sigmoid() ** config.focal_gamma) * cross_entropy
    balance = torch.where(positive, config.focal_alpha, 1 - config.focal_alpha)
    return balance * (quality - logits.sigmoid()).abs() ** config.focal_gamma * cross_entropy


def compute_matched_losses(
    config: CascadeHqpConfig, predictions: QueryPredictions, targets: Targets, teacher: Anchors | None = None
) -> dict[str, Tensor]:
    """Match each layer's queries to the objects, and return the weighted sums over all layers.

    Args:
        teacher: SAM's boxes. An unmatched query regresses to the one that its anchor overlaps most.
    """
    totals: dict[str, Tensor] = defaultdict(lambda: predictions.boxes.new_zeros(()))
    teacher_targets = None if teacher is None else _match_teacher_boxes(predictions.anchors[:, 0], teacher)
    layers = predictions.logits, predictions.boxes, predictions.anchors
    for logits, boxes, anchors in zip(*(values.unbind(1) for values in layers), strict=True):
        assigned = targets.gather_by_index(
            match_queries(config, logits, boxes, anchors, predictions.valid, targets)
        )
        class_mask = predictions.valid
        if config.iou_aware_loss:
            class_mask = class_mask & (assigned.valid | ~targets.is_in_crowd(cxcywh_to_xyxy(boxes)))
        class_loss, l1_loss, giou_loss = _compute_layer_losses(config, logits, boxes, class_mask, assigned)
        totals["class"] += config.class_loss_weight * class_loss
        totals["bbox"] += config.bbox_loss_weight * l1_loss
        totals["giou"] += config.giou_loss_weight * giou_loss
        if teacher_targets is not None:
            giou = compute_iou_and_giou(cxcywh_to_xyxy(boxes), cxcywh_to_xyxy(teacher_targets.boxes))[1]
            is_distilled = teacher_targets.valid & predictions.valid & ~assigned.valid
            totals["giou"] += _TEACHER_WEIGHT * config.giou_loss_weight * ((1 - giou) * is_distilled).sum()
    return dict(totals)


def compute_denoising_loss(
    config: CascadeHqpConfig, predictions: QueryPredictions, targets: Targets
) -> Tensor:
    """Return the weighted loss of the denoising queries over all layers, for one group on average."""
    group_count = predictions.valid.shape[1] // targets.valid.shape[1]
    assigned = targets.repeat(group_count)
    weights = config.denoising_class_loss_weight, config.bbox_loss_weight, config.giou_loss_weight
    losses = []
    for logits, boxes in zip(predictions.logits.unbind(1), predictions.boxes.unbind(1), strict=True):
        layer_losses = _compute_layer_losses(config, logits, boxes, assigned.valid, assigned)
        losses += [weight * loss for weight, loss in zip(weights, layer_losses, strict=True)]
    return torch.stack(losses).sum() / group_count


def _compute_layer_losses(
    config: CascadeHqpConfig, logits: Tensor, boxes: Tensor, class_mask: Tensor, assigned: Targets
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed class, L1 and GIoU losses. Masks multiply, so every weight stays in the graph."""
    iou, giou = compute_iou_and_giou(cxcywh_to_xyxy(boxes), cxcywh_to_xyxy(assigned.boxes))
    positive = F.one_hot(assigned.classes, logits.shape[-1]).bool() & assigned.valid[..., None]
    weights = assigned.valid.float()
    quality = weights * iou.detach().square() if config.stable_matching else weights
    if config.iou_aware_loss:
        weights = quality * assigned.weights
        class_mask = class_mask * torch.where(assigned.valid, assigned.weights, 1.0)
    elif config.stable_matching:
        quality = quality / quality.amax(1, keepdim=True).clamp(min=1e-8)
    class_losses = compute_class_loss(config, logits, positive * quality[..., None], positive).sum(-1)
    l1_distance = (boxes - assigned.boxes).abs().sum(-1)
    return (class_losses * class_mask).sum(), (l1_distance * weights).sum(), ((1 - giou) * weights).sum()


@torch.no_grad()
def _match_teacher_boxes(boxes: Tensor, teacher: Anchors) -> Anchors:
    """Return the `teacher` box with the highest IoU for each of `boxes`, valid from `_TEACHER_IOU`."""
    iou = compute_box_iou(cxcywh_to_xyxy(boxes)[:, :, None], cxcywh_to_xyxy(teacher.boxes)[:, None])
    best_iou, best_indices = (iou * teacher.valid[:, None]).max(-1)
    return Anchors(teacher.gather_by_index(best_indices).boxes, best_iou >= _TEACHER_IOU)
