"""Finds the boxes whose label disagrees with a classifier of the other boxes."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from cascade_hqp.metrics.box_classifier import cross_validate_classes

# These were tuned so that about 3.5% of the images without an error are flagged.
_MIN_LOG_ODDS = 0.8
_IMAGE_COUNT_WEIGHT = 0.6
_IMAGE_COUNT_RANGE = 12, 60
_BOX_COUNT_WEIGHT = 0.75
_CONFUSION_WEIGHT = 0.3
_CONFUSION_PSEUDO_COUNTS = 0.3, 0.6

_MAX_BOXES_PER_IMAGE = 30  # Keeps `_MIN_LOG_ODDS` attainable in crowded images.
_MIN_PEER_IMAGES = 2
_MIN_ACCURACY = 0.5


class SwappedLabels(NamedTuple):
    """The likelier class of each disputed box by its row, and the classes whose errors cannot be found."""

    classes_by_row: dict[int, int]
    unjudgeable_classes: list[int]


def find_swapped_labels(
    embeddings: np.ndarray, labels: np.ndarray, image_indices: np.ndarray, class_count: int
) -> SwappedLabels:
    """Check boxes, of which there must be at least one. `embeddings` come from `pack_box_embeddings`."""
    classes, dense_labels = np.unique(labels, return_inverse=True)
    image_counts = np.array([len(np.unique(image_indices[labels == label])) for label in classes])
    has_peers = image_counts > _MIN_PEER_IMAGES
    is_correct = np.ones(len(labels), dtype=bool)
    classes_by_row: dict[int, int] = {}
    if len(classes) > 1:
        predictions = cross_validate_classes(embeddings, dense_labels, image_indices)
        is_correct = predictions.without_box.argmax(1) == dense_labels
        min_log_odds = _compute_min_log_odds(len(np.unique(image_indices)))
        # The image's other boxes are the best evidence against one error, but they hide a repeated one.
        for log_probabilities in (predictions.without_image, predictions.without_box):
            log_odds = _compute_error_log_odds(log_probabilities, dense_labels, image_indices)
            predicted_labels = log_probabilities.argmax(1)
            is_disputed = (log_odds > min_log_odds) & (predicted_labels != dense_labels)
            for row in np.flatnonzero(is_disputed & has_peers[dense_labels]):
                classes_by_row[int(row)] = int(classes[predicted_labels[row]])
    accuracies = np.bincount(dense_labels, is_correct) / np.bincount(dense_labels)
    judgeable_classes = classes[has_peers & (accuracies >= _MIN_ACCURACY)]
    return SwappedLabels(classes_by_row, np.setdiff1d(np.arange(class_count), judgeable_classes).tolist())


def _compute_min_log_odds(image_count: int) -> float:
    """More images make the classifier more confident, so a constant threshold would flag more right labels."""
    growth = np.clip(image_count, *_IMAGE_COUNT_RANGE) / _IMAGE_COUNT_RANGE[0]
    return _MIN_LOG_ODDS + _IMAGE_COUNT_WEIGHT * float(np.log(growth))


def _compute_error_log_odds(
    log_probabilities: np.ndarray, labels: np.ndarray, image_indices: np.ndarray
) -> np.ndarray:
    """Return the log-odds that each label is wrong, up to a constant.

    They are lowered if the same two classes are confused in other images too, and in an image with many boxes,
    each of which is a chance of a false positive.
    """
    rows = np.arange(len(labels))
    targets = np.eye(log_probabilities.shape[1])[labels]
    alternatives = np.where(targets, -np.inf, log_probabilities)
    log_odds = logsumexp(alternatives, axis=1, b=1 / (targets.shape[1] - 1)) - log_probabilities[rows, labels]

    probabilities = np.exp(log_probabilities)
    confusion_matrix = targets.T @ probabilities
    peer_sums = np.zeros_like(probabilities)
    for image_index in np.unique(image_indices):
        is_in_image = image_indices == image_index
        without_image = confusion_matrix - targets[is_in_image].T @ probabilities[is_in_image]
        peer_sums[is_in_image] = without_image[labels[is_in_image]]
    confused_counts = peer_sums[rows, alternatives.argmax(1)] + _CONFUSION_PSEUDO_COUNTS[0]
    correct_counts = peer_sums[rows, labels] + _CONFUSION_PSEUDO_COUNTS[1]
    log_odds -= _CONFUSION_WEIGHT * np.log(confused_counts / correct_counts)

    box_counts = np.bincount(image_indices)[image_indices]
    return log_odds - _BOX_COUNT_WEIGHT * np.log(np.minimum(box_counts, _MAX_BOXES_PER_IMAGE))
