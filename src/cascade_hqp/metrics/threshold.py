"""Selection of the score threshold that maximizes F1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cascade_hqp.core.defaults import DEFAULT_THRESHOLD
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import match_detections

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections, GroundTruth


def find_best_f1_threshold(detections: Sequence[Detections], ground_truths: Sequence[GroundTruth]) -> float:
    """Return `find_best_threshold` for one `Detections` and one `GroundTruth` of each image."""
    return find_best_threshold(FlattenedResults.from_images(detections, ground_truths))


def find_best_threshold(results: FlattenedResults) -> float:
    """Return the threshold with the best F1 at IoU 0.5, over all classes together.

    It is the midpoint of the lowest retained score and the next lower one, so rounding does not change
    which detections pass. Without true positives it is `DEFAULT_THRESHOLD`.
    """
    matches = match_detections(results)
    true_positive_counts = (matches.object_indices[matches.ranking] >= 0).cumsum()
    if not true_positive_counts.any():
        return DEFAULT_THRESHOLD
    scores = results.detections.scores[matches.ranking]
    next_scores = np.append(scores[1:], 0)
    f1 = (
        2
        * true_positive_counts
        / (np.arange(1, len(true_positive_counts) + 1) + results.ground_truth.is_evaluated.sum())
    )
    best_index = np.where(scores == next_scores, 0, f1).argmax()  # No threshold separates equal scores.
    return float(scores[best_index] + next_scores[best_index]) / 2
