"""Finds probable label errors by comparing the ground truth with the held-out detections of any model.

A disagreement is a label issue only if the model seldom makes the same mistake in the other images. So a weak model
flags little, and an image's own errors never affect how it is judged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cascade_hqp.metrics.matching import MATCH_IOU
from cascade_hqp.metrics.swapped_labels import SwappedLabels, find_swapped_labels
from cascade_hqp.structures.box_arrays import (
    DetectionArrays,
    GroundTruthArrays,
    compute_containment,
    compute_iou,
)

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections, GroundTruth

# Scores and margins are in multiples of the model's score threshold, which is capped so that they stay attainable.
_MAX_SCORE_UNIT = 0.5
_MIN_MARGIN = 0.75
_MIN_SCORE_RATIO = 2.0
_MIN_MISSING_SCORE = 1.5
_SIMILAR_FRACTION = 0.5
_MAX_CONFUSION_RATE = 0.2
_MIN_MISSING_PRECISION = 0.85
_MIN_RECOGNIZED_IMAGES = 2
_MIN_RECOGNIZED_FRACTION = 0.3
_NEAR_IOU = 0.4


@dataclass(frozen=True)
class ImageIssues:
    """The probable label errors of one image.

    Attributes:
        swapped: For the index of each box whose class is probably wrong, the class that was detected there.
        missing: The indices of the detections that are probably objects without a box.
    """

    swapped: dict[int, int] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.swapped or self.missing)


@dataclass(frozen=True)
class LabelCheck:
    """The issues of each image, and the classes that the model recognises too seldom to find their errors."""

    images: list[ImageIssues]
    unjudgeable_classes: list[int]


@dataclass(frozen=True)
class _ImageEvidence:
    """One image's comparison. Scores are divided by the score threshold.

    Attributes:
        box_indices: The indices of the boxes that are neither crowds nor difficult. `labels` has their classes.
        class_scores: `(boxes, classes)`, the best score of each class on each of those boxes.
        is_hit: Whether each detection is on a box of its class.
        is_unlabeled: Whether each detection is on no box at all.
    """

    box_indices: np.ndarray
    labels: np.ndarray
    class_scores: np.ndarray
    detections: DetectionArrays
    is_hit: np.ndarray
    is_unlabeled: np.ndarray


class _LabeledBoxes(NamedTuple):
    """The evaluated boxes of all images, end to end."""

    image_indices: np.ndarray
    box_indices: np.ndarray
    labels: np.ndarray


def find_label_issues(
    detections: Sequence[Detections | DetectionArrays],
    ground_truths: Sequence[GroundTruth | GroundTruthArrays],
    *,
    class_count: int,
    score_threshold: float,
    box_embeddings: Sequence[np.ndarray] | None = None,
) -> LabelCheck:
    """Return the probable swapped classes and missing boxes.

    Args:
        detections: For each image, all detections, however low their scores, of a model that was not trained on it.
        ground_truths: The complete labels of the same images.
        score_threshold: The score from which that model's detections are worth showing.
        box_embeddings: For each image, `pack_box_embeddings` of its labelled boxes. With them, the classes are
            checked by a classifier of the boxes, which finds far more swaps than the detections do.
    """
    images = [
        _compare_image(image_detections, ground_truth, class_count, score_threshold)
        for image_detections, ground_truth in zip(detections, ground_truths, strict=True)
    ]
    issues = [ImageIssues() for _ in images]
    if not any(len(image.labels) for image in images):
        return LabelCheck(issues, list(range(class_count)))
    boxes = _LabeledBoxes(
        np.repeat(np.arange(len(images)), [len(image.labels) for image in images]),
        np.concatenate([image.box_indices for image in images]),
        np.concatenate([image.labels for image in images]),
    )
    if box_embeddings is None:
        scores = np.concatenate([image.class_scores for image in images])
        swaps = _check_detected_classes(scores, boxes.labels, boxes.image_indices)
    else:
        pairs = zip(box_embeddings, images, strict=True)
        embeddings = np.concatenate([rows[image.box_indices] for rows, image in pairs if len(image.labels)])
        swaps = find_swapped_labels(embeddings, boxes.labels, boxes.image_indices, class_count)
    for row, label in swaps.classes_by_row.items():
        issues[boxes.image_indices[row]].swapped[int(boxes.box_indices[row])] = label
    _find_missing_boxes(images, issues)
    return LabelCheck(issues, swaps.unjudgeable_classes)


def _compare_image(
    image_detections: Detections | DetectionArrays,
    image_ground_truth: GroundTruth | GroundTruthArrays,
    class_count: int,
    score_threshold: float,
) -> _ImageEvidence:
    unscaled = DetectionArrays.concatenate([image_detections])
    scores = unscaled.scores / np.clip(score_threshold, 1e-6, _MAX_SCORE_UNIT)
    detections = DetectionArrays(unscaled.boxes_xyxy, scores, unscaled.labels)
    ground_truth = GroundTruthArrays.concatenate([image_ground_truth])
    boxes = ground_truth.boxes_xyxy[:, None]
    iou = compute_iou(boxes, detections.boxes_xyxy)
    is_same_class = ground_truth.labels[:, None] == detections.labels
    is_hit = (is_same_class & (iou >= MATCH_IOU)).any(0)

    # Classes may overlap, as a vest does its wearer, so a detection that has its own box disputes no other.
    rows, columns = ((iou >= _NEAR_IOU) & (is_same_class | ~is_hit)).nonzero()
    class_scores = np.zeros((len(ground_truth), class_count))
    np.maximum.at(class_scores, (rows, detections.labels[columns]), scores[columns])

    # A part of a labelled object, a group of them and a member of a crowd are not missing objects.
    is_inside = compute_containment(detections.boxes_xyxy, boxes) >= MATCH_IOU
    is_around = compute_containment(boxes, detections.boxes_xyxy) >= MATCH_IOU
    is_covered = (is_same_class & (is_inside | is_around)) | (ground_truth.iscrowd[:, None] & is_inside)
    is_disputing = (iou >= _NEAR_IOU) & ~(is_same_class & (iou >= MATCH_IOU) & (scores >= 1)).any(1)[:, None]
    is_unlabeled = ~(is_covered | is_disputing).any(0)

    box_indices = np.flatnonzero(ground_truth.is_evaluated)
    labels = ground_truth.labels[box_indices]
    return _ImageEvidence(box_indices, labels, class_scores[box_indices], detections, is_hit, is_unlabeled)


def _check_detected_classes(
    scores: np.ndarray, labels: np.ndarray, image_indices: np.ndarray
) -> SwappedLabels:
    """Check each box's label against its row of `scores`, the best detection of each class on it."""
    label_scores = scores[np.arange(len(labels)), labels]
    predicted_labels = scores.argmax(1)
    margins = scores.max(1) - label_scores
    is_recognized = (margins == 0) & (label_scores >= _MIN_MARGIN)

    classes_by_row = {}
    for row in np.flatnonzero((margins >= _MIN_MARGIN) & (scores.max(1) >= _MIN_SCORE_RATIO * label_scores)):
        predicted_label = predicted_labels[row]
        is_elsewhere = image_indices != image_indices[row]
        is_peer = is_elsewhere & (labels == labels[row])
        is_confused = scores[:, predicted_label] - label_scores >= _SIMILAR_FRACTION * margins[row]
        peer_count = len(np.unique(image_indices[is_peer]))
        confused_count = len(np.unique(image_indices[is_peer & is_confused]))
        is_label_known = (is_peer & is_recognized).any()
        is_prediction_known = (is_elsewhere & is_recognized & (labels == predicted_label)).any()
        if is_label_known and is_prediction_known and confused_count <= _MAX_CONFUSION_RATE * peer_count:
            classes_by_row[int(row)] = int(predicted_label)

    unjudgeable_classes = []
    for label in range(scores.shape[1]):
        is_member = labels == label
        image_count = len(np.unique(image_indices[is_member & is_recognized]))
        if image_count < _MIN_RECOGNIZED_IMAGES or is_recognized[is_member].mean() < _MIN_RECOGNIZED_FRACTION:
            unjudgeable_classes.append(label)
    return SwappedLabels(classes_by_row, unjudgeable_classes)


def _find_missing_boxes(images: Sequence[_ImageEvidence], issues: Sequence[ImageIssues]) -> None:
    """Add to `issues` each unlabelled detection at whose score its class is precise in the other images."""
    counts = [len(image.detections) for image in images]
    image_indices = np.repeat(np.arange(len(images)), counts)
    detection_indices = np.concatenate([np.arange(count) for count in counts])
    detections = DetectionArrays.concatenate(image.detections for image in images)
    is_hit = np.concatenate([image.is_hit for image in images])
    is_unlabeled = np.concatenate([image.is_unlabeled for image in images])
    for row in np.flatnonzero(is_unlabeled & (detections.scores >= _MIN_MISSING_SCORE)):
        is_peer = (image_indices != image_indices[row]) & (detections.labels == detections.labels[row])
        is_peer &= detections.scores >= max(_SIMILAR_FRACTION * detections.scores[row], 1)
        hit_count = (is_peer & is_hit).sum()
        error_count = (is_peer & is_unlabeled).sum()
        if hit_count / (hit_count + error_count + 1) >= _MIN_MISSING_PRECISION:
            issues[int(image_indices[row])].missing.append(int(detection_indices[row]))
