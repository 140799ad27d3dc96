"""Kernel ridge regression from box embeddings to class scores and box deltas, with cheap cross-validation.

A bounded set of centers approximates all rows (the Nyström method), so time is linear in the row count. The normal
equations are sums over rows, so excluding a fold is a subtraction.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.linear import apply_linear
from cascade_hqp.model.loss.criterion import sample_jittered_anchors
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.heads import compute_box_deltas
from cascade_hqp.model.network.kernel import BoxEmbedder, compute_gaussian_kernel
from cascade_hqp.structures.boxes import xyxy_to_cxcywh
from cascade_hqp.training.kernel_head.views import DecodedView, EncodedCrop

RIDGE_PENALTY = 0.4
_IOU_EXPONENT = 2
_BACKGROUND_IOU = 0.25
_MIN_BOX_REGRESSION_IOU = 0.35
_JITTERED_BOX_COUNT = 64
_DIAGONAL_JITTER = 1e-3
_ROWS_PER_BATCH = 4096
_MIN_OBJECT_SIMILARITY = 0.35


@dataclass(frozen=True)
class RegressionRows:
    """Training rows, one for each box: `embeddings`, `(rows, classes + 4)` `targets`, and `weights`."""

    embeddings: Tensor
    targets: Tensor
    weights: Tensor

    @classmethod
    def from_view(
        cls, view: DecodedView, box_embedder: BoxEmbedder, count: int, *, is_complete: bool = True
    ) -> Self:
        """Sample `count` rows from a view's decoded boxes, its ground truth and jittered copies of that.

        The sampling weight grows with a box's IoU with an object and with the rank of its network logit.

        Args:
            is_complete: False if the image may have more objects than are labelled.
        """
        crop = view.crop
        class_count = view.logits.shape[1]
        generator = torch.Generator().manual_seed(len(view.boxes))
        boxes = torch.cat([view.boxes, *_sample_ground_truth_boxes(crop, class_count, generator)])
        iou = crop.compute_class_ious(boxes, class_count)
        logit_ranks = view.logits.amax(1).argsort().argsort() / len(view.boxes)
        objectness = F.pad(logit_ranks, (0, len(boxes) - len(view.boxes)))
        priority = (0.5 + 2 * iou.amax(1) + objectness**2) * ~crop.is_ignored(boxes)
        if not is_complete:
            priority = priority * ((iou.amax(1) > 0.05) | ~_find_similar_boxes(crop, boxes, box_embedder))
        count = min(count, int(priority.count_nonzero()))
        if not count:
            return cls(torch.empty(0, box_embedder.size), torch.empty(0, class_count + 4), torch.empty(0))

        indices = torch.multinomial(priority, count, generator=generator)
        boxes = boxes[indices]
        iou = iou[indices]
        box_deltas, weights = _compute_box_targets(crop, boxes)
        targets = torch.cat([iou**_IOU_EXPONENT * (iou > _BACKGROUND_IOU), box_deltas], dim=1)
        return cls(box_embedder(crop.features, boxes[None])[0].half(), targets, weights)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            torch.cat([part.embeddings for part in parts]),
            torch.cat([part.targets for part in parts]),
            torch.cat([part.weights for part in parts]),
        )


class KernelRidge:
    """The regression on `rows`, which are pairs of a fold index and some rows of that fold."""

    def __init__(self, rows: Sequence[tuple[int | None, RegressionRows]], center_count: int) -> None:
        self.centers = _sample_centers([part for _, part in rows], center_count)
        # In the basis that whitens the centers' kernel, the normal equations are well conditioned in float32.
        identity = torch.eye(len(self.centers))
        center_kernel = compute_gaussian_kernel(self.centers, self.centers) + _DIAGONAL_JITTER * identity
        self._whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(center_kernel), identity, upper=False
        )
        parts_by_fold = defaultdict(list)
        for fold, part in rows:
            parts_by_fold[fold].append(part)
        self._fold_equations = {
            fold: self._compute_normal_equations(parts) for fold, parts in parts_by_fold.items()
        }
        self._total_equations = torch.stack(list(self._fold_equations.values())).sum(0)

    def solve_weights(self, excluded_folds: Collection[int | None] = ()) -> Tensor:
        """Return the `(classes + 4, centers)` weights, fitted to all rows outside `excluded_folds`."""
        excluded_equations = sum(self._fold_equations.get(fold, 0) for fold in excluded_folds)
        equations = self._total_equations - excluded_equations
        center_count = len(self.centers)
        factor = torch.linalg.cholesky(equations[:center_count] + RIDGE_PENALTY * torch.eye(center_count))
        return torch.cholesky_solve(equations[center_count:].T, factor).T @ self._whitening

    def _compute_normal_equations(self, parts: Sequence[RegressionRows]) -> Tensor:
        """Return the Gram matrix with the right-hand sides below it."""
        rows = RegressionRows.concatenate(parts)
        equations = torch.zeros(len(self.centers) + rows.targets.shape[1], len(self.centers))
        batches = (column.split(_ROWS_PER_BATCH) for column in (rows.embeddings, rows.targets, rows.weights))
        for embeddings, targets, weights in zip(*batches, strict=True):
            kernel = compute_gaussian_kernel(embeddings.float(), self.centers)
            basis = apply_linear(self._whitening, kernel)
            equations += apply_linear(torch.cat([basis, targets.T]), basis * weights)
        return equations


def _compute_box_targets(crop: EncodedCrop, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each box's deltas to its nearest object and that object's weight, or 0 and 1 if none is near."""
    box_deltas = torch.zeros(len(boxes), 4)
    weights = torch.ones(len(boxes))
    if len(crop.ground_truth):
        best_iou, object_indices = crop.compute_ious(boxes).max(1)
        is_near = best_iou > _MIN_BOX_REGRESSION_IOU
        object_boxes = xyxy_to_cxcywh(crop.normalized_ground_truth_boxes)[object_indices]
        box_deltas[is_near] = compute_box_deltas(boxes, object_boxes)[is_near]
        weights[is_near] = crop.weights[object_indices[is_near]]
    return box_deltas, weights


def _sample_centers(parts: Sequence[RegressionRows], count: int) -> Tensor:
    """Sample the embeddings of at most `count` rows, preferring rows on objects, especially of rare classes."""
    class_targets = torch.cat([part.targets[:, :-4] for part in parts]).abs()
    row_count = len(class_targets)
    balanced_targets = class_targets / class_targets.sum(0).clamp(min=1).sqrt()
    priority = 1 / row_count + 1.5 * balanced_targets.sum(1) / balanced_targets.sum().clamp(min=1e-6)
    indices = torch.multinomial(priority, min(count, row_count), generator=torch.Generator().manual_seed(0))
    is_center = torch.zeros(row_count, dtype=torch.bool)
    is_center[indices] = True
    masks = is_center.split([len(part.targets) for part in parts])
    return torch.cat([part.embeddings[mask] for part, mask in zip(parts, masks, strict=True)]).float()


def _sample_ground_truth_boxes(
    crop: EncodedCrop, class_count: int, generator: torch.Generator
) -> list[Tensor]:
    """Return the ground-truth boxes and jittered copies of them, or an empty list if there are only crowds."""
    if crop.ground_truth.iscrowd.all():
        return []
    targets = Targets.from_labels(crop.inputs["labels"], class_count)
    jittered = sample_jittered_anchors(targets, _JITTERED_BOX_COUNT, generator)
    return [targets.boxes[targets.valid], jittered.boxes[0]]


def _find_similar_boxes(crop: EncodedCrop, boxes: Tensor, box_embedder: BoxEmbedder) -> Tensor:
    """Return a mask of the `boxes` that resemble the crop's labelled objects, and so may be unlabelled objects."""
    if not len(crop.ground_truth):
        return torch.ones(len(boxes), dtype=torch.bool)
    centered = box_embedder.center_features(crop.features)
    object_boxes = xyxy_to_cxcywh(crop.normalized_ground_truth_boxes)
    object_features = box_embedder.pool_core_features(centered, object_boxes[None])[0]
    box_features = box_embedder.pool_core_features(centered, boxes[None])[0]
    return (box_features @ object_features.T).amax(1) > _MIN_OBJECT_SIMILARITY
