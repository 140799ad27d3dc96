"""The starting checkpoint's kernel head, as the prior mean of a new regression."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from cascade_hqp.model.network.kernel import compute_gaussian_kernel
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.kernel_head.ridge import RegressionRows

_MIN_REPLAY_SCORE = 0.1
_JITTER = 1e-3
_PRUNING_BLOCK_SIZE = 32
_RETAINED_IMPORTANCE = 4.0
_BOX_IMPORTANCE = 0.1


class KernelPrior:
    """What `model` predicts before the regression, which fits only the residuals.

    Args:
        retained_count: How many of the model's last classes are unlabelled in the new images.
        can_calibrate: Whether there are held-out images that the model was not trained on.

    Attributes:
        is_retained: `(classes,)` flags of the classes whose outputs must not change.
        is_known: `(classes,)` flags of the classes that are retained or that the kernel head predicts.
        is_calibrated: `(classes,)` flags of the classes that keep their calibration and `score_threshold`.
    """

    def __init__(self, model: Model, retained_count: int = 0, *, can_calibrate: bool = True) -> None:
        head = model.model.kernel_head
        class_count = model.config.num_labels
        self.head = copy.deepcopy(head).cpu() if head else None
        self.score_threshold = float(model.config.score_threshold)
        self.is_retained = torch.arange(class_count) >= class_count - retained_count
        self.is_known = self.is_retained
        if self.head is not None:
            self.is_known = self.is_retained | self.head.regression.class_weights.any(1)
        self.is_calibrated = self.is_retained if can_calibrate else self.is_known

    def predict_outputs(self, embeddings: Tensor) -> Tensor | float:
        return 0.0 if self.head is None else self.head.regression(embeddings.float())

    def compute_residuals(self, rows: RegressionRows) -> RegressionRows:
        """Subtract the prior from the targets. Unlabelled objects of retained classes are not background."""
        residuals = rows.targets - self.predict_outputs(rows.embeddings)
        if self.is_retained.any():
            residuals[:, :-4] *= ~self.is_retained
            residuals[:, -4:] *= rows.targets[:, -4:].any(1, keepdim=True)
        return replace(rows, targets=residuals)

    def create_replay_rows(self) -> list[RegressionRows]:
        """Return the centers on retained objects with residuals of 0. They are negatives for the new classes."""
        if self.head is None or not self.is_retained.any():
            return []
        centers = self.head.regression.centres.float()
        outputs = self.head.regression(centers)
        scores = outputs[:, :-4][:, self.is_retained].amax(1)
        is_replayed = scores > _MIN_REPLAY_SCORE
        residuals = torch.zeros_like(outputs[is_replayed])
        return [RegressionRows(centers[is_replayed].half(), residuals, scores[is_replayed].clamp(max=1))]

    def add_regression(
        self, centers: Tensor, weights: Tensor, *, max_count: int, max_growth: int
    ) -> tuple[Tensor, Tensor]:
        """Return the centers and the `(classes + 4, centers)` weights of the prior plus a residual regression.

        Args:
            max_count: The limit on the centers, unless the prior has more already.
            max_growth: The limit on the centers in excess_count of the prior's.
        """
        if self.head is None:
            return centers, weights
        prior = self.head.regression
        count = max(len(prior.centres), min(len(prior.centres) + max_growth, max_count))
        class_importance = torch.where(self.is_retained, _RETAINED_IMPORTANCE, 1.0)
        return prune_centers(
            torch.cat([prior.centres.float(), centers]),
            torch.cat([prior.weights, weights], dim=1),
            count,
            torch.cat([class_importance, torch.full((4,), _BOX_IMPORTANCE)]),
        )


def prune_centers(centers: Tensor, weights: Tensor, count: int, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate a kernel expansion with at most `count` of its centers (optimal brain surgeon).

    Each step removes the centers that change the function least in the kernel's norm, and projects their weights
    onto the others.

    Args:
        weights: `(outputs, centers)`.
        importance: `(outputs,)`, the weight of each output's squared error.
    """
    centers, unique_indices = centers.unique(dim=0, return_inverse=True)
    weights = weights.new_zeros(len(weights), len(centers)).index_add_(1, unique_indices, weights)
    if len(centers) <= count:
        return centers, weights
    kernel = compute_gaussian_kernel(centers, centers).double()
    kernel.diagonal().add_(_JITTER)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    weights = weights.double()
    is_kept = torch.ones(len(centers), dtype=torch.bool)
    for excess_count in range(len(centers) - count, 0, -_PRUNING_BLOCK_SIZE):
        errors = importance.double() @ weights.square() / inverse.diagonal()
        errors[~is_kept] = torch.inf
        removed = errors.topk(min(excess_count, _PRUNING_BLOCK_SIZE), largest=False).indices
        rows = inverse[removed]
        projection = torch.linalg.solve(rows[:, removed], rows)
        weights -= weights[:, removed] @ projection
        # The Schur complement is the inverse kernel of the remaining centers.
        inverse.addmm_(rows.T, projection, alpha=-1)
        is_kept[removed] = False
    return centers[is_kept], weights[:, is_kept].float()
