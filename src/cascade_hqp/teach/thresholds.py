"""Chooses the score threshold at which correcting the suggestions takes the fewest actions."""

from collections.abc import Container, Sequence

import numpy as np
from scipy.special import softmax

from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.teach.suggestions import filter_suggestions, get_score

_FACTORS = np.geomspace(0.4, 2.5, 41)
_PRIOR_LOG_DEVIATION = 0.3
_ACCEPTED_IOU = 0.5
_ADJUSTED_IOU = 0.1


def find_threshold_factor(
    images: Sequence[ImageRecord],
    detections: Sequence[Sequence[BoxLabel]],
    score_threshold: float,
    nesting_classes: Container[int],
) -> float:
    """Return by how much to multiply `score_threshold`, given the held-out `detections` of confirmed `images`.

    The minimum alone is noisy with few images, so this is the mean of the factors, weighted by the actions that each
    saves and by a prior around 1.
    """
    thresholds = _FACTORS * score_threshold
    saved_actions = np.zeros(len(thresholds))
    for image, labels in zip(images, detections, strict=True):
        candidates = [label for label in labels if get_score(label) >= thresholds[0]]
        suggestions = filter_suggestions(ImageRecord(name=image.name), candidates, nesting_classes)
        for suggestion, saving in zip(suggestions, compute_savings(suggestions, image.boxes), strict=True):
            saved_actions += saving * (thresholds <= get_score(suggestion))
    box_count = sum(len(image.boxes) for image in images)
    temperature = max(0.25 * box_count**0.5, 1.0)
    log_factors = np.log(_FACTORS)
    weights = softmax(saved_actions / temperature - (log_factors / _PRIOR_LOG_DEVIATION) ** 2 / 2)
    return float(np.exp(weights @ log_factors))


def compute_savings(suggestions: Sequence[BoxLabel], boxes: Sequence[BoxLabel]) -> list[int]:
    """Return the actions that each suggestion saves, compared with showing only those before it.

    A right one saves drawing a box: 1. Relabelling or adjusting one costs as much as drawing: 0. Any other must be
    deleted: -1.
    """
    costs = {box.id: 1 for box in boxes}
    unmatched_ids = set(costs)
    savings = []
    for suggestion in suggestions:
        matches = []
        for box in boxes:
            iou, is_same_class = suggestion.compute_iou(box), suggestion.category == box.category
            if is_same_class and iou >= _ACCEPTED_IOU and costs[box.id]:
                matches.append((0, -iou, box.id))
            elif box.id in unmatched_ids and iou >= (_ADJUSTED_IOU if is_same_class else _ACCEPTED_IOU):
                matches.append((1, -iou, box.id))
        if not matches:
            savings.append(-1)
            continue
        cost, _, box_id = min(matches)
        # A right suggestion for a box that already has a poor one leaves that one to be deleted.
        savings.append(1 - cost if box_id in unmatched_ids else 0)
        costs[box_id] = cost
        unmatched_ids.discard(box_id)
    return savings
