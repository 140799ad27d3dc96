"""COCO AP under resampling of the images. Boxes are matched once; a resample only weights the matches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from cascade_hqp.metrics.coco import match_with_coco
from cascade_hqp.metrics.flattened import FlattenedResults

RESAMPLE_COUNT = 1000
CONFIDENCE = 0.95
_RECALL_LEVELS = np.linspace(0, 1, 101)
ALL_AREAS = (0, 1e10)


def sample_image_weights(image_count: int, seed: int = 0) -> np.ndarray:
    """Return `(images, RESAMPLE_COUNT)`: how often each bootstrap resample draws each image."""
    probabilities = np.full(image_count, 1 / image_count)
    draws = np.random.default_rng(seed).multinomial(image_count, probabilities, RESAMPLE_COUNT)
    return np.ascontiguousarray(draws.T, dtype=np.float64)


def compute_weighted_ap(
    results: FlattenedResults,
    class_count: int,
    max_detections: int,
    weights: np.ndarray,
    area_range: tuple[float, float] = ALL_AREAS,
) -> np.ndarray:
    """Return COCO AP for each column of the `(images, resamples)` `weights`; NaN for one without objects.

    Args:
        area_range: The bounds of one of COCO's four area ranges, in square pixels.
    """
    matches_by_class = defaultdict(list)
    for match in match_with_coco(results, class_count, max_detections).eval_imgs:
        if match and tuple(match["aRng"]) == area_range:
            matches_by_class[match["category_id"]].append(match)
    class_aps = np.ma.masked_invalid(
        [_compute_class_ap(group, weights) for group in matches_by_class.values()]
    )
    return class_aps.mean(axis=0).filled(np.nan)


def compute_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the percentile interval that holds `CONFIDENCE` of the `samples` that are not NaN."""
    low, high = np.nanquantile(samples, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def _compute_class_ap(matches: Sequence[Mapping[str, Any]], weights: np.ndarray) -> np.ndarray:
    """Return one class's AP in each resample, from COCO's per-image match records."""
    matches = sorted(matches, key=lambda match: match["image_id"])
    image_object_counts = [len(match["gtIgnore"]) - sum(match["gtIgnore"]) for match in matches]
    object_counts = np.array(image_object_counts) @ weights[[match["image_id"] for match in matches]]
    ap = np.zeros(weights.shape[1])
    matches = [match for match in matches if len(match["dtScores"])]
    if matches:
        order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), kind="stable")
        image_indices = np.concatenate([[match["image_id"]] * len(match["dtScores"]) for match in matches])[
            order
        ]
        is_matched = np.hstack([match["dtMatches"] for match in matches])[:, order] > 0
        is_counted = np.hstack([match["dtIgnore"] for match in matches])[:, order] == 0
        for is_true_positive, keep in zip(is_matched, is_counted, strict=True):  # One IoU threshold each.
            ap += _integrate_curve(image_indices[keep], is_true_positive[keep], weights, object_counts) / len(
                is_matched
            )
    return np.where(object_counts > 0, ap, np.nan)


def _integrate_curve(
    image_indices: np.ndarray, is_true_positive: np.ndarray, weights: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Return the 101-point AP of a ranking in each resample, given each detection's image."""
    # Precision has local maxima only at true positives, so sum the detections in runs that end with one.
    run_indices = is_true_positive.cumsum() - is_true_positive
    shape = is_true_positive.sum() + 1, len(weights)
    run_sizes = (
        sparse.csr_array((np.ones(len(image_indices)), (run_indices, image_indices)), shape=shape) @ weights
    )
    true_positives = weights[image_indices[is_true_positive]].cumsum(axis=0)
    precision = true_positives / np.maximum(run_sizes[:-1].cumsum(axis=0), 1)
    envelope = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    levels_reached = np.searchsorted(
        _RECALL_LEVELS, true_positives / np.maximum(object_counts, 1), side="right"
    )
    return (envelope * np.diff(levels_reached, axis=0, prepend=0)).sum(axis=0) / len(_RECALL_LEVELS)
