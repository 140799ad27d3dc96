"""PASCAL VOC 2007 average precision: the mean of the best precision at 11 levels of recall."""

from dataclasses import replace

import numpy as np

from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import match_detections


def compute_voc07_ap(results: FlattenedResults, class_count: int) -> np.ndarray:
    """Return `(classes,)` AP at IoU 0.5, NaN for a class without objects."""
    matches = match_detections(_make_corners_inclusive(results))
    labels = results.detections.labels[matches.ranking]
    is_true_positive = matches.object_indices[matches.ranking] >= 0
    class_ends = np.bincount(labels, minlength=class_count).cumsum()
    by_class = np.split(is_true_positive[labels.argsort(kind="stable")], class_ends[:-1])
    object_counts = np.bincount(
        results.ground_truth.labels[results.ground_truth.is_evaluated], minlength=class_count
    )
    return np.array(list(map(_compute_11_point_ap, by_class, object_counts.tolist())))


def _make_corners_inclusive(results: FlattenedResults) -> FlattenedResults:
    """Add 1 to the far corners: VOC's development kit defines the width as `xmax - xmin + 1`."""
    corner_offset = np.array([0, 0, 1, 1])
    return replace(
        results,
        detections=replace(results.detections, boxes_xyxy=results.detections.boxes_xyxy + corner_offset),
        ground_truth=replace(
            results.ground_truth, boxes_xyxy=results.ground_truth.boxes_xyxy + corner_offset
        ),
    )


def _compute_11_point_ap(is_true_positive: np.ndarray, object_count: int) -> float:
    if not object_count:
        return np.nan
    true_positive_counts = is_true_positive.cumsum()
    precision = np.append(true_positive_counts / np.arange(1, len(true_positive_counts) + 1), 0)
    precision_envelope = np.maximum.accumulate(precision[::-1])[::-1]
    # In integers, because 3 * 0.1 > 3 / 10 in floating point.
    return float(
        precision_envelope[np.searchsorted(10 * true_positive_counts, np.arange(11) * object_count)].mean()
    )
