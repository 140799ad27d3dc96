"""Detection errors at one score threshold, by box, by class and by cause."""

from dataclasses import dataclass, replace

import numpy as np

from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import MATCH_IOU, match_detections


@dataclass(frozen=True)
class ErrorAnalysis:
    """The errors of a `FlattenedResults` at IoU 0.5.

    Attributes:
        true_positives: `(detections,)` mask of those at or above the threshold that match an object.
        false_positives: `(detections,)` mask of those at or above the threshold, unmatched and not ignored.
        false_negatives: `(objects,)` mask of the evaluated objects without a true positive.
        confusion: `(classes + 1, classes + 1)` counts, true class by predicted class. The last is background.
        miss_causes: The false negative count for each cause, taking the first that applies: `wrong_class`,
            `low_score`, `no_proposal` (`None` without SAM) and `no_box`.
    """

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray
    confusion: np.ndarray
    miss_causes: dict[str, int | None]


def analyze_errors(
    results: FlattenedResults, class_count: int, threshold: float, proposal_overlaps: np.ndarray | None = None
) -> ErrorAnalysis:
    """Classify the detections with a score of `threshold` or more.

    Args:
        proposal_overlaps: Each evaluated object's best IoU with SAM's proposals and the model's boxes,
            concatenated over the images.
    """
    matches = match_detections(results)
    is_above_threshold = results.detections.scores >= threshold
    true_positives = is_above_threshold & (matches.object_indices >= 0)
    false_positives = (
        is_above_threshold & ~true_positives & _indices_to_mask(matches.ranking, len(is_above_threshold))
    )
    false_negatives = results.ground_truth.is_evaluated & ~_indices_to_mask(
        matches.object_indices[true_positives], len(results.ground_truth)
    )

    confused_indices = _match_across_classes(results, false_positives, false_negatives)
    is_confused = _indices_to_mask(confused_indices[confused_indices >= 0], len(false_negatives))
    # Index -1, for no object, selects the appended background class.
    true_labels = np.append(results.ground_truth.labels, class_count)
    is_counted = true_positives | false_positives
    undetected_labels = results.ground_truth.labels[false_negatives & ~is_confused]
    rows = np.concatenate(
        [true_labels[np.maximum(matches.object_indices, confused_indices)[is_counted]], undetected_labels]
    )
    columns = np.concatenate(
        [results.detections.labels[is_counted], np.full_like(undetected_labels, class_count)]
    )
    matrix_size = class_count + 1
    confusion = np.bincount(rows * matrix_size + columns, minlength=matrix_size * matrix_size).reshape(
        matrix_size, matrix_size
    )

    lacks_proposal = None
    if proposal_overlaps is not None:
        lacks_proposal = np.zeros_like(false_negatives)
        lacks_proposal[results.ground_truth.is_evaluated] = proposal_overlaps < MATCH_IOU
    cause_masks = {
        "wrong_class": is_confused,
        "low_score": _indices_to_mask(
            matches.object_indices[matches.object_indices >= 0], len(false_negatives)
        ),
        "no_proposal": lacks_proposal,
        "no_box": false_negatives,
    }
    return ErrorAnalysis(
        true_positives,
        false_positives,
        false_negatives,
        confusion,
        _count_first_causes(false_negatives, cause_masks),
    )


def _match_across_classes(
    results: FlattenedResults, false_positives: np.ndarray, false_negatives: np.ndarray
) -> np.ndarray:
    """Return the index of the false negative of another class that each detection matches, or -1."""
    detections = results.detections[false_positives]
    ground_truth = results.ground_truth[false_negatives]
    unmatched = FlattenedResults(
        replace(detections, labels=np.zeros_like(detections.labels)),
        results.detection_image_indices[false_positives],
        replace(ground_truth, labels=np.zeros_like(ground_truth.labels)),
        results.ground_truth_image_indices[false_negatives],
        results.image_count,
    )
    object_indices = match_detections(unmatched).object_indices
    # A duplicate detection may also overlap an adjacent false negative of the same class.
    is_other_class = np.append(ground_truth.labels, -1)[object_indices] != detections.labels
    confused_indices = np.full(len(false_positives), -1)
    confused_indices[false_positives] = np.where(
        is_other_class, np.append(np.flatnonzero(false_negatives), -1)[object_indices], -1
    )
    return confused_indices


def _count_first_causes(
    false_negatives: np.ndarray, cause_masks: dict[str, np.ndarray | None]
) -> dict[str, int | None]:
    counts: dict[str, int | None] = dict.fromkeys(cause_masks)
    for cause, mask in cause_masks.items():
        if mask is not None:
            counts[cause] = int((false_negatives & mask).sum())
            false_negatives = false_negatives & ~mask
    return counts


def _indices_to_mask(indices: np.ndarray, length: int) -> np.ndarray:
    return np.bincount(indices, minlength=length) > 0
