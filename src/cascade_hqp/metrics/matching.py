"""Matching of detections to ground truth objects by the PASCAL VOC rule."""

from dataclasses import dataclass

import numpy as np

from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.structures.box_arrays import compute_containment, compute_iou

MATCH_IOU = 0.5
_MAX_PAIRS_PER_ITERATION = 200_000


@dataclass(frozen=True)
class DetectionMatches:
    """The match of each detection of a `FlattenedResults`.

    Attributes:
        object_indices: The index of the matched object for each true positive, otherwise -1.
        ranking: The indices of the true and false positives, by descending score. Detections on a
            difficult object or inside a crowd are excluded.
    """

    object_indices: np.ndarray
    ranking: np.ndarray


def match_detections(results: FlattenedResults) -> DetectionMatches:
    """Match each detection to the object of its class with the highest IoU. Duplicates are false positives."""
    best_objects, is_ignored = _find_best_objects(results)
    order = np.argsort(-results.detections.scores, kind="stable")
    matched = order[best_objects[order] >= 0]
    is_counted = results.ground_truth.is_evaluated[best_objects[matched]]
    is_ignored[matched[~is_counted]] = True

    matched = matched[is_counted]
    true_positives = matched[_find_first_occurrences(best_objects[matched])]
    object_indices = np.full_like(best_objects, -1)
    object_indices[true_positives] = best_objects[true_positives]
    return DetectionMatches(object_indices, order[((object_indices >= 0) | ~is_ignored)[order]])


def _find_best_objects(results: FlattenedResults) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's best object at `MATCH_IOU` or more (else -1), and whether a crowd covers it."""
    detection_indices, object_indices = _find_candidate_pairs(results)
    boxes = results.detections.boxes_xyxy[detection_indices]
    true_boxes = results.ground_truth.boxes_xyxy[object_indices]
    is_crowd = results.ground_truth.iscrowd[object_indices]
    is_covered = np.zeros(len(results.detections), dtype=bool)
    is_covered[
        detection_indices[is_crowd][compute_containment(boxes[is_crowd], true_boxes[is_crowd]) >= MATCH_IOU]
    ] = True

    iou = np.where(is_crowd, 0, compute_iou(boxes, true_boxes))
    overlapping_pairs = np.flatnonzero(iou >= MATCH_IOU)
    overlapping_pairs = overlapping_pairs[np.argsort(-iou[overlapping_pairs], kind="stable")]
    best_pairs = overlapping_pairs[_find_first_occurrences(detection_indices[overlapping_pairs])]
    best_objects = np.full(len(results.detections), -1)
    best_objects[detection_indices[best_pairs]] = object_indices[best_pairs]
    return best_objects, is_covered


def _find_candidate_pairs(results: FlattenedResults) -> np.ndarray:
    """Return `(2, pairs)` indices: a detection, and an object of its image and class that contains its center.

    A box whose center is outside another has under half of its area inside, so no other pair can match.
    """
    keys = results.ground_truth.labels * results.image_count + results.ground_truth_image_indices
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    detection_keys = results.detections.labels * results.image_count + results.detection_image_indices
    cursor = np.searchsorted(keys, detection_keys)
    end = np.searchsorted(keys, detection_keys, side="right")
    x, y = results.detections.boxes_xyxy.reshape(-1, 2, 2).mean(axis=1).T[..., None]
    x0, y0, x1, y1 = np.ascontiguousarray(results.ground_truth.boxes_xyxy[order].T)

    # Each iteration tests `chunk_size` objects per detection, which bounds memory in crowded images.
    pairs = [np.zeros((2, 0), dtype=np.int64)]
    active = np.flatnonzero(cursor < end)
    while len(active):
        chunk_size = min(max(_MAX_PAIRS_PER_ITERATION // len(active), 1), int((end - cursor)[active].max()))
        candidates = cursor[active, None] + np.arange(chunk_size)
        exists = candidates < end[active, None]
        candidates = np.minimum(candidates, len(keys) - 1)
        contains_x = (x0[candidates] <= x[active]) & (x[active] <= x1[candidates])
        contains_y = (y0[candidates] <= y[active]) & (y[active] <= y1[candidates])
        rows, columns = np.nonzero(exists & contains_x & contains_y)
        pairs.append(np.stack([active[rows], order[candidates[rows, columns]]]))
        cursor[active] += chunk_size
        active = active[cursor[active] < end[active]]
    return np.concatenate(pairs, axis=1)


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_index=True)[1]
