"""Merge the detections of several views into one list."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision import ops

from cascade_hqp.detector.cqtr.zoom import MIN_EDGE_MARGIN
from cascade_hqp.structures.boxes import apply_classwise_nms
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.views import Size, View, compute_edge_margins

ViewDetections = tuple[View, Detections]

RESOLVED_PIXELS = 64  # A view's reliability is 0.5 for an object of this size in input pixels.
LARGE_BOX_FRACTION = 0.4  # A window's reliability is halved for an object that spans this fraction of it.
_EPSILON = 1e-30


def merge_with_nms(views: Sequence[ViewDetections], image_size: Size, *, iou_threshold: float) -> Detections:
    """Return the detections that class-wise NMS keeps, by descending score."""
    candidates, _, _ = _concatenate_views(views, image_size)
    return candidates.apply_nms(iou_threshold)


def fuse_boxes(
    views: Sequence[ViewDetections],
    image_size: Size,
    *,
    iou_threshold: float,
    power: float,
    weights: Sequence[float] | None = None,
) -> Detections:
    """Return the weighted box fusion of the views' detections, by descending score.

    A score is the power mean over the views, weighted by their reliability for the box. A view that contains
    the box but has no detection contributes 0, and a view that does not contain it has no weight.
    `weights` multiply the views' reliabilities.
    """
    candidates, view_indices, reliabilities = _concatenate_views(views, image_size)
    if not len(candidates):
        return candidates
    view_weights = torch.tensor(weights or [1.0] * len(views))
    reliabilities = reliabilities * view_weights[view_indices]
    votes = candidates.scores**power
    clusters = candidates[
        apply_classwise_nms(candidates.boxes_xyxy, votes * reliabilities, candidates.labels, iou_threshold)
    ]
    overlaps = ops.box_iou(clusters.boxes_xyxy, candidates.boxes_xyxy)
    cluster_indices = overlaps.masked_fill_(clusters.labels[:, None] != candidates.labels, -1).argmax(0)

    box_weights = (votes * reliabilities).double().clamp(min=_EPSILON)
    cluster_weights = box_weights.new_zeros(len(clusters)).index_add(0, cluster_indices, box_weights)
    normalized_weights = (box_weights / cluster_weights[cluster_indices]).float()[:, None]
    boxes = torch.zeros(len(clusters), 4).index_add(
        0, cluster_indices, normalized_weights * candidates.boxes_xyxy
    )

    # Each view contributes its maximum score per cluster, regardless of its number of duplicates.
    max_votes = torch.zeros(len(clusters) * len(views))
    max_votes.scatter_reduce_(0, cluster_indices * len(views) + view_indices, votes, "amax")
    view_scores = max_votes.view(-1, len(views))
    vote_weights = (
        torch.stack([compute_view_reliability(view, boxes, image_size) for view, _ in views], dim=1)
        * view_weights
    )
    scores = ((view_scores * vote_weights).sum(1) / vote_weights.sum(1).clamp(min=_EPSILON)) ** (1 / power)
    return Detections(boxes, scores, clusters.labels).sort_by_score()


def compute_view_reliability(view: View, boxes_xyxy: Tensor, image_size: Size) -> Tensor:
    """Return the reliability of `view` for each box, from 0 to 1.

    It grows with the box's size in input pixels. A window must also contain the whole box and some context.
    """
    normalized_area = ops.box_area(view.normalize_boxes(boxes_xyxy))
    pixel_area = normalized_area * view.size[0] * view.size[1]
    resolution_weight = pixel_area / (pixel_area + RESOLVED_PIXELS**2)
    if view.window_size == image_size:
        return resolution_weight
    edge_margins = compute_edge_margins(boxes_xyxy, torch.tensor([view.window]), image_size)[0]
    return (
        resolution_weight
        * (edge_margins / MIN_EDGE_MARGIN).clamp(0, 1)
        / (1 + (normalized_area / LARGE_BOX_FRACTION**2) ** 2)
    )


def _concatenate_views(
    views: Sequence[ViewDetections], image_size: Size
) -> tuple[Detections, Tensor, Tensor]:
    """Return the detections with positive reliability, with their view indices and reliabilities."""
    view_detections = [detections for _, detections in views]
    candidates = Detections.concatenate(view_detections)
    view_indices = torch.repeat_interleave(torch.tensor([len(detections) for detections in view_detections]))
    reliabilities = torch.cat(
        [compute_view_reliability(view, detections.boxes_xyxy, image_size) for view, detections in views]
    )
    is_usable = reliabilities > 0
    return candidates[is_usable], view_indices[is_usable], reliabilities[is_usable]
