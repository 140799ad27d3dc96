"""All reported detection metrics, from one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.metrics.coco import AREA_RANGES, IOU_50, IOU_75, CocoCurves, compute_coco_curves
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.voc import compute_voc07_ap

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections, GroundTruth

MAX_DETECTIONS = 100


def score_detections(
    detections: Sequence[Detections],
    ground_truths: Sequence[GroundTruth],
    names: Sequence[str],
    *,
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, Any]:
    """Return COCO's 12 metrics, `voc07_map50` and `per_class`, as fractions.

    A metric without objects, such as `ap_small` without small objects, is `None`, and classes without
    objects are excluded from means. Difficult objects and the detections that match them are ignored.

    Args:
        detections: One for each image, with no score threshold applied.
        ground_truths: One for each image, in the same order.
        names: The classes that both kinds of `labels` index.
        max_detections: COCO's limit for each class in each image, and the number in the key `ar100`.
            `detections_over_limit` counts the dropped detections. The VOC metric has no limit.
    """
    results = FlattenedResults.from_images(detections, ground_truths)
    scores, _ = compute_scores_and_curves(results, names, max_detections)
    return scores


def compute_scores_and_curves(
    results: FlattenedResults, names: Sequence[str], max_detections: int
) -> tuple[dict[str, Any], CocoCurves]:
    """Return the result of `score_detections`, and the curves that it averages."""
    _validate_inputs(results, names, max_detections)
    curves = compute_coco_curves(results, len(names), max_detections)
    voc_ap = compute_voc07_ap(results, len(names))
    ap = curves.precision.mean(axis=1)  # (thresholds, classes, sizes)
    object_counts = np.bincount(
        results.ground_truth.labels[results.ground_truth.is_evaluated], minlength=len(names)
    ).tolist()
    group_sizes = np.unique_counts(
        results.detections.labels * results.image_count + results.detection_image_indices
    ).counts
    area_ranges = list(enumerate(AREA_RANGES))[1:]
    scores = {
        **_summarize_ap(ap),
        **{f"ap_{size}": _compute_mean(ap[..., i]) for i, size in area_ranges},
        **{
            f"ar{limit}": _compute_mean(curves.recall[..., 0, i])
            for i, limit in enumerate((1, 10, max_detections))
        },
        **{f"ar_{size}": _compute_mean(curves.recall[..., i, -1]) for i, size in area_ranges},
        "voc07_map50": _compute_mean(voc_ap),
        "max_detections": max_detections,
        "detections_over_limit": int((group_sizes - max_detections).clip(min=0).sum()),
        "per_class": {
            name: {
                "objects": object_counts[i],
                **_summarize_ap(ap[:, i]),
                "voc07_ap50": _compute_mean(voc_ap[i]),
            }
            for i, name in enumerate(names)
        },
    }
    return scores, curves


def _summarize_ap(ap: np.ndarray) -> dict[str, float | None]:
    all_areas_ap = ap[..., 0]
    return {
        "ap": _compute_mean(all_areas_ap),
        "ap50": _compute_mean(all_areas_ap[IOU_50]),
        "ap75": _compute_mean(all_areas_ap[IOU_75]),
    }


def _compute_mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _validate_inputs(results: FlattenedResults, names: Sequence[str], max_detections: int) -> None:
    if max_detections < 10:
        raise InputError(f"max_detections must be 10 or more, got {max_detections}.")
    if not names or len(set(names)) < len(names):
        raise InputError("Scoring needs at least one class, and a different name for each.")
    labels = np.concatenate([results.detections.labels, results.ground_truth.labels])
    invalid_labels = labels[(labels < 0) | (labels >= len(names))]
    if len(invalid_labels):
        raise InputError(f"Expected labels from 0 to {len(names) - 1}, got {int(invalid_labels[0])}.")
