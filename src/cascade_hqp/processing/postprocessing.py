"""Conversion of logits and boxes to detections, and the suppression of duplicates, which also takes arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.indexing import gather_rows
from cascade_hqp.structures.backends import get_array_module
from cascade_hqp.structures.box_arrays import compute_box_area
from cascade_hqp.structures.boxes import compute_intersection_area, cxcywh_to_xyxy
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.tiling import Tile

if TYPE_CHECKING:
    from torch import Tensor

TOP_K = 300
CANDIDATES_PER_RESULT = 4
# Two boxes with a higher IoU show one object, unless their classes are in `overlapping_classes`.
SAME_OBJECT_IOU = 0.6
# The upper bound for an object's other classes: below any saved threshold, but still ordered for AP.
CONFLICTING_CLASS_MAX_SCORE = 0.1
_BLOCK_SIZE = 128  # Keeps the pairwise comparison of boxes in the CPU's cache, and skips most later boxes.


def get_score_threshold(outputs: Mapping[str, Tensor]) -> float:
    """Return the `config.score_threshold` that the model copied to its `outputs`."""
    thresholds = outputs.get("score_threshold")
    if thresholds is None:
        raise InputError(
            "`outputs` has no `score_threshold`. Pass the model's whole output, "
            "or threshold=model.config.score_threshold."
        )
    return float(thresholds[0])


def transfer_top_queries(
    outputs: Mapping[str, Tensor], min_score: float, max_count: int | None
) -> dict[str, Tensor]:
    """Return a batch's `logits`, `pred_boxes` and `query_mask` on the host, in one transfer.

    Each row keeps its queries whose best class reaches `min_score`, or the best `max_count` of them, in their order.
    """
    import torch

    logits = outputs["logits"].float()
    scores = logits.amax(-1).sigmoid()
    # The margin covers the difference between the device's sigmoid and the host's.
    is_selected = (scores >= min_score * (1 - 1e-5)) & (outputs["query_mask"] == 1)
    count = max(int(is_selected.sum(1).max()), 1)
    indices = scores.masked_fill(~is_selected, -1).topk(min(count, max_count or count)).indices.sort().values
    rows = torch.cat([logits, outputs["pred_boxes"].float(), is_selected[..., None].float()], dim=-1)
    rows = gather_rows(rows, indices).cpu()
    return {"logits": rows[..., :-5], "pred_boxes": rows[..., -5:-1], "query_mask": rows[..., -1]}


def select_top_candidates(logits: Tensor, boxes: Tensor, tile: Tile, count: int) -> Detections:
    """Return the best `count` query-class pairs whose box is assigned to `tile`, in the pixels of its image.

    Args:
        logits: `(queries, classes)`.
        boxes: `(queries, 4)` `cxcywh`, normalized to the tile.
    """
    class_count = logits.shape[1]
    boxes_xyxy = tile.denormalize_boxes(cxcywh_to_xyxy(boxes.detach().float()).clamp(0, 1))
    if not tile.has_all_boxes:
        is_assigned = tile.is_assigned(boxes_xyxy)
        logits, boxes_xyxy = logits[is_assigned], boxes_xyxy[is_assigned]
    scores = logits.detach().float().sigmoid().flatten()
    scores, pair_indices = scores.topk(min(count, len(scores)))
    return Detections(boxes_xyxy[pair_indices // class_count], scores, pair_indices % class_count)


def suppress_duplicates(
    detections: Detections,
    nms_threshold: float,
    nesting_penalty: float,
    overlapping_classes: Sequence[Sequence[int]] | None = None,
) -> Detections:
    """Apply NMS to `detections`, which are sorted by score, then penalize contained and conflicting boxes.

    Args:
        nesting_penalty: The fraction of its score that a box loses if it contains, or lies inside, a better box of
            its class. SAM also proposes parts and groups of objects, whose IoU is too low for NMS.
        overlapping_classes: The pairs of classes that may share a box. Of any other pair, the worse box falls below
            `CONFLICTING_CLASS_MAX_SCORE`. None lets all classes share boxes.
    """
    if nms_threshold < 1:
        detections = detections.apply_nms(nms_threshold)
    if not len(detections) or (not nesting_penalty and overlapping_classes is None):
        return detections
    containment, has_conflict = _compare_in_blocks(detections, overlapping_classes)
    scores = penalize_scores(detections.scores, containment, has_conflict, nesting_penalty)
    return replace(detections, scores=scores).sort_by_score()


def filter_by_score(
    detections: Detections, threshold: float, overlapping_classes: Sequence[Sequence[int]] | None
) -> Detections:
    """Return the detections that reach `threshold`. Unless that is 0, each object keeps only its best class."""
    if not threshold:
        return detections
    return remove_conflicting_classes(detections[detections.scores >= threshold], overlapping_classes)


def remove_conflicting_classes(
    detections: Detections, overlapping_classes: Sequence[Sequence[int]] | None
) -> Detections:
    """Keep only the best class of each object. `detections` must be sorted by score."""
    if not len(detections) or overlapping_classes is None:
        return detections
    _, has_conflict = _compare_in_blocks(detections, overlapping_classes)
    return detections[~has_conflict]


def build_class_conflict_matrix(
    class_count: int, overlapping_classes: Sequence[Sequence[int]] | None
) -> Tensor:
    """Return `(class_count, class_count)` flags of the pairs of classes that can't share an object."""
    import torch

    return torch.from_numpy(_build_conflict_array(class_count, overlapping_classes))


def _build_conflict_array(
    class_count: int, overlapping_classes: Sequence[Sequence[int]] | None
) -> np.ndarray:
    if overlapping_classes is None:
        return np.zeros((class_count, class_count), dtype=bool)
    conflicts = ~np.eye(class_count, dtype=bool)
    for first, second in overlapping_classes:
        if max(first, second) < class_count:
            conflicts[first, second] = conflicts[second, first] = False
    return conflicts


def compare_with_higher_scores(
    detections: Detections, start: int, class_conflicts: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare each box from index `start` on with the boxes before it.

    Returns:
        Its highest intersection over the smaller area with a box of its class, and whether a box of a conflicting
        class shows the same object.
    """
    boxes, labels = detections.boxes_xyxy, detections.labels
    array_module = get_array_module(boxes)
    areas = compute_box_area(boxes)
    intersection = array_module.tril(compute_intersection_area(boxes[start:, None], boxes), start - 1)
    containment = intersection / array_module.minimum(areas[start:, None], areas).clip(min=1e-12)
    is_same_class = labels[start:, None] == labels
    is_same_object = intersection > SAME_OBJECT_IOU * (areas[start:, None] + areas - intersection)
    is_conflict = is_same_object & class_conflicts[labels[start:]][:, labels]
    return array_module.amax(containment * is_same_class, 1), is_conflict.any(1)


def penalize_scores(
    scores: Tensor, containment: Tensor, has_conflict: Tensor, nesting_penalty: float
) -> Tensor:
    """Lower `scores` according to the results of `compare_with_higher_scores`."""
    array_module = get_array_module(scores)
    scores = scores * (1 - nesting_penalty * containment**2)
    # tanh barely changes low scores, and the linear term keeps high scores ordered where tanh saturates.
    squashed = 0.98 * array_module.tanh(scores / CONFLICTING_CLASS_MAX_SCORE) + 0.01 * scores
    return array_module.where(has_conflict, CONFLICTING_CLASS_MAX_SCORE * squashed, scores)


def _compare_in_blocks(
    detections: Detections, overlapping_classes: Sequence[Sequence[int]] | None
) -> tuple[Tensor, Tensor]:
    class_count = int(detections.labels.max()) + 1
    array_module = get_array_module(detections.labels)
    conflict_array = _build_conflict_array(class_count, overlapping_classes)
    class_conflicts = array_module.asarray(conflict_array, device=detections.labels.device)
    blocks = [
        compare_with_higher_scores(detections[: start + _BLOCK_SIZE], start, class_conflicts)
        for start in range(0, len(detections), _BLOCK_SIZE)
    ]
    containment, has_conflict = zip(*blocks, strict=True)
    return array_module.concatenate(containment), array_module.concatenate(has_conflict)
