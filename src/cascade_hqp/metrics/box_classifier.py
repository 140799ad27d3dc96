"""Classifies each labelled box from the other boxes.

Unlike a detector, this has an answer for every box, however small or crowded its object is. It averages the
log-probabilities of three classifiers whose errors differ: kernel ridge regression on the backbone's features and the
box's shape, the same on colors, and linear discriminant analysis on the backbone's features.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

_CLASSIFIER_WEIGHTS = np.array([4, 2, 3]) / 9  # In the order of the module's docstring.
_MIN_LOG_PROBABILITY = -11.0  # No classifier can overrule the others alone.

_FOLD_COUNT = 20
_MAX_CENTERS = 768
_RIDGE_PENALTY = 0.04
_MIN_EIGENVALUE = 1e-4
_SHAPE_WEIGHTS = np.array([0.15, 0.1])
_MIN_SHAPE_VARIANCE = 1e-3

_MAX_COMPONENTS = 48
_PSEUDO_COUNT = 0.5

_ERRORS_PER_IMAGE = 0.125
_MAX_ERROR_RATE = 0.1


class _CalibrationPrior(NamedTuple):
    """A Gaussian prior on the weights of a class's score and of its log frequency."""

    mean: tuple[float, float]
    precision: tuple[float, float]


_RIDGE_PRIOR = _CalibrationPrior(mean=(6, 0), precision=(0.1, 16))
_DISCRIMINANT_PRIOR = _CalibrationPrior(mean=(0.3, 0.5), precision=(5, 5))


class ClassLogProbabilities(NamedTuple):
    """`(boxes, classes)` arrays, from classifiers that were fitted without the box or without its whole image."""

    without_box: np.ndarray
    without_image: np.ndarray


def pack_box_embeddings(features: np.ndarray, colors: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Return a structured array with a record for each box.

    Args:
        features: `(boxes, size)` from a backbone, of any scale.
        colors: `(boxes, size)`, of any scale.
        shapes: `(boxes, 2)`, the logarithms of the box's size relative to its image and of its aspect ratio.
    """
    columns = {"features": features, "colors": colors, "shapes": shapes}
    dtype = np.dtype([(name, np.float16, column.shape[1:]) for name, column in columns.items()])
    embeddings = np.empty(len(features), dtype)
    for name, column in columns.items():
        embeddings[name] = column
    return embeddings


def cross_validate_classes(
    embeddings: np.ndarray, labels: np.ndarray, image_indices: np.ndarray
) -> ClassLogProbabilities:
    """Classify the `embeddings` of `pack_box_embeddings`. `labels` must use each index from 0 to at least 1."""
    targets = np.eye(labels.max() + 1)[labels]
    features = _normalize_vectors(embeddings["features"])
    shapes = embeddings["shapes"].astype(np.float32)
    shapes *= np.sqrt(_SHAPE_WEIGHTS / (shapes.var(0) + _MIN_SHAPE_VARIANCE))
    ridge_scores = [
        cross_validate_ridge(vectors, targets, image_indices)
        for vectors in (np.hstack([features, shapes]), _normalize_vectors(embeddings["colors"]))
    ]
    discriminant_scores = cross_validate_discriminant(_project_components(features), targets, image_indices)
    discriminant = _calibrate_scores(discriminant_scores, targets, image_indices, _DISCRIMINANT_PRIOR)

    results = []
    for scores_by_kernel in zip(*ridge_scores, strict=True):
        members = [_calibrate_scores(x, targets, image_indices, _RIDGE_PRIOR) for x in scores_by_kernel]
        log_probabilities = np.stack([*members, discriminant], axis=-1).clip(min=_MIN_LOG_PROBABILITY)
        results.append(log_softmax(log_probabilities @ _CLASSIFIER_WEIGHTS, axis=1))
    return ClassLogProbabilities(*results)


def cross_validate_ridge(
    vectors: np.ndarray, targets: np.ndarray, image_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gaussian process's predictions of `targets`, without each box and without each fold of images.

    Each is divided by its relative standard deviation, so a box that resembles no other has no confident class.
    """
    basis = _compute_kernel_basis(vectors)
    gram = basis.T @ basis + _RIDGE_PENALTY * np.eye(basis.shape[1])
    moments = basis.T @ targets
    solved_basis = np.linalg.solve(gram, basis.T).T
    leverages = (solved_basis * basis).sum(1, keepdims=True)
    without_box = (solved_basis @ moments - leverages * targets) / (1 - leverages)
    box_variances = 1 / (1 - leverages)

    without_fold = np.zeros_like(targets)
    fold_variances = np.zeros_like(leverages)
    folds = image_indices % _FOLD_COUNT
    for fold in np.unique(folds):
        rows = folds == fold
        held_out = basis[rows]
        solved_basis = np.linalg.solve(gram - held_out.T @ held_out, held_out.T).T
        without_fold[rows] = solved_basis @ (moments - held_out.T @ targets[rows])
        fold_variances[rows] = 1 + (solved_basis * held_out).sum(1, keepdims=True)
    return (
        without_box * np.sqrt(box_variances.mean() / box_variances),
        without_fold * np.sqrt(fold_variances.mean() / fold_variances),
    )


def cross_validate_discriminant(
    vectors: np.ndarray, targets: np.ndarray, image_indices: np.ndarray
) -> np.ndarray:
    """Return each class's Gaussian log-likelihood, with a pooled covariance and a mean from the other images."""
    class_counts = targets.sum(0)
    residuals = vectors - (targets / class_counts) @ (targets.T @ vectors)
    covariance = residuals.T @ residuals / len(vectors) + np.eye(vectors.shape[1])
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), vectors.T).T
    class_sums = targets.T @ whitened
    scores = np.zeros_like(targets)
    for image_index in np.unique(image_indices):
        rows = image_indices == image_index
        counts = class_counts - targets[rows].sum(0) + _PSEUDO_COUNT
        means = (class_sums - targets[rows].T @ whitened[rows]) / counts[:, None]
        # The mean of a rare class is uncertain, which widens its distribution.
        scores[rows] = -cdist(whitened[rows], means, "sqeuclidean") / (2 + 2 / counts)
    return scores


def _calibrate_scores(
    scores: np.ndarray, targets: np.ndarray, image_indices: np.ndarray, prior: _CalibrationPrior
) -> np.ndarray:
    """Return log-probabilities by temperature scaling, under a likelihood in which some labels are wrong."""
    log_counts = np.log(targets.sum(0) - targets + _PSEUDO_COUNT)
    inputs = np.stack([scores, log_counts], axis=-1)
    box_counts = np.bincount(image_indices)[image_indices, None]
    error_rates = np.minimum(_ERRORS_PER_IMAGE / box_counts, _MAX_ERROR_RATE)
    label_likelihoods = np.where(targets, 1 - error_rates, error_rates / (targets.shape[1] - 1))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = np.exp(log_softmax(inputs @ weights, axis=1))
        joint = probabilities * label_likelihoods
        evidence = joint.sum(1, keepdims=True)
        offsets = weights - prior.mean
        loss = offsets**2 @ prior.precision / 2 - np.log(evidence).sum()
        return loss, offsets * prior.precision + np.tensordot(probabilities - joint / evidence, inputs)

    bounds = [(0, None), (None, None)]
    weights = minimize(compute_loss_and_gradient, prior.mean, jac=True, bounds=bounds).x
    return log_softmax(inputs @ weights, axis=1)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` centered, and then scaled to unit length."""
    centered = vectors - vectors.mean(0, dtype=np.float32)
    return centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-6)


def _select_center_indices(row_count: int) -> np.ndarray:
    center_count = min(row_count, _MAX_CENTERS)
    return np.arange(center_count) * row_count // center_count


def _whiten_kernel(kernel: np.ndarray, center_indices: np.ndarray) -> np.ndarray:
    """Return features whose dot products approximate a `(rows, centers)` kernel, by ascending variance (Nyström)."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel[center_indices])
    is_kept = eigenvalues > _MIN_EIGENVALUE
    return kernel @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))


def _compute_kernel_basis(vectors: np.ndarray) -> np.ndarray:
    center_indices = _select_center_indices(len(vectors))
    half_norms = (vectors**2).sum(1) / 2
    exponents = vectors @ vectors[center_indices].T - half_norms[:, None] - half_norms[center_indices]
    return _whiten_kernel(np.exp(exponents, dtype=np.float64), center_indices)


def _project_components(vectors: np.ndarray) -> np.ndarray:
    """Return the leading principal components of `vectors`, with a mean square of 1."""
    center_indices = _select_center_indices(len(vectors))
    components = _whiten_kernel((vectors @ vectors[center_indices].T).astype(np.float64), center_indices)
    components = components[:, -min(_MAX_COMPONENTS, len(vectors) // 2 + 2) :]
    return components / np.sqrt((components**2).mean()) if components.size else components
