"""Whether a horizontal flip preserves the labels, decided on held-out images.

A kernel classifier is fitted to the unflipped objects of the other folds. If it recognises a class's held-out objects
but not their flipped copies, the class depends on left and right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.model.network.kernel import BoxEmbedder, compute_gaussian_kernel
from cascade_hqp.structures.boxes import xyxy_to_cxcywh
from cascade_hqp.training.kernel_head.ridge import RIDGE_PENALTY
from cascade_hqp.training.kernel_head.views import EncodedCrop

_OBJECTS_PER_CLASS = 3
_NEGATIVES_PER_IMAGE = 3
_NEGATIVE_CANDIDATES = 48
_MAX_NEGATIVE_IOU = 0.1
# A class depends on left and right if a flip lowers its mean margin by all three of these.
_MIN_DROP = 0.15
_MIN_RELATIVE_DROP = 0.7
_MIN_STANDARD_ERRORS = 1.5


@dataclass(frozen=True)
class FlipSample:
    """The `original` and `flipped` embeddings of some boxes of one view. Background has the label -1."""

    labels: Tensor
    original: Tensor
    flipped: Tensor

    @classmethod
    def from_crops(
        cls, original: EncodedCrop, flipped: EncodedCrop, box_embedder: BoxEmbedder, *, is_complete: bool
    ) -> Self:
        """Embed some objects of each class, and the background proposals that most resemble them."""
        indices = original.ground_truth.is_evaluated.nonzero()[:, 0]
        is_same_class = original.ground_truth.labels[indices, None] == original.ground_truth.labels[indices]
        indices = indices[is_same_class.tril().sum(1) <= _OBJECTS_PER_CLASS]
        labels = original.ground_truth.labels[indices]
        if not len(labels):
            return cls(labels, torch.empty(0, box_embedder.size), torch.empty(0, box_embedder.size))

        boxes = xyxy_to_cxcywh(original.normalized_ground_truth_boxes[indices])
        if is_complete and "proposal_boxes" in original.inputs:
            proposals = original.inputs["proposal_boxes"][0, original.inputs["proposal_mask"][0] == 1]
            is_background = (original.compute_ious(proposals) < _MAX_NEGATIVE_IOU).all(1)
            boxes = torch.cat([boxes, proposals[is_background & ~original.is_ignored(proposals)]])
            boxes = boxes[: len(labels) + _NEGATIVE_CANDIDATES]
        flipped_boxes = torch.cat([1 - boxes[:, :1], boxes[:, 1:]], dim=1)
        embeddings = torch.stack(
            [
                box_embedder(original.features, boxes[None])[0],
                box_embedder(flipped.features, flipped_boxes[None])[0],
            ]
        )
        objects, candidates = embeddings[:, : len(labels)], embeddings[:, len(labels) :]
        similarities = compute_gaussian_kernel(candidates[0], objects.flatten(0, 1)).amax(1)
        negatives = candidates[:, similarities.argsort(descending=True)[:_NEGATIVES_PER_IMAGE]]
        labels = F.pad(labels, (0, negatives.shape[1]), value=-1)
        original_embeddings, flipped_embeddings = torch.cat([objects, negatives], dim=1)
        return cls(labels, original_embeddings, flipped_embeddings)


def is_flip_safe(samples: Sequence[FlipSample], folds: Sequence[int | None]) -> bool | None:
    """Return whether every class is invariant to a flip, or None if no class has two held-out objects."""
    if not samples:
        return None
    labels, margins = _compute_held_out_margins(samples, folds)
    is_safe = None
    for label in labels[labels >= 0].unique():
        original, flipped = margins[:, labels == label]
        if len(original) < 2:
            continue
        drops = original - flipped
        standard_error = float(drops.std()) / len(drops) ** 0.5
        relative_limit = _MIN_RELATIVE_DROP * float(original.mean())
        if drops.mean() > max(_MIN_DROP, relative_limit, _MIN_STANDARD_ERRORS * standard_error):
            return False
        is_safe = True
    return is_safe


def resolve_flip(is_safe: bool | None, class_count: int) -> bool:
    """Return whether to flip. If `is_safe` is None, flip only a single class, whose label cannot change."""
    return class_count == 1 if is_safe is None else is_safe


def _compute_held_out_margins(
    samples: Sequence[FlipSample], folds: Sequence[int | None]
) -> tuple[Tensor, Tensor]:
    """Return the held-out labels, and `(2, boxes)` margins over the best other class: original, then flipped."""
    labels = torch.cat([sample.labels for sample in samples])
    original = torch.cat([sample.original for sample in samples])
    flipped = torch.cat([sample.flipped for sample in samples])
    box_counts = torch.tensor([len(sample.labels) for sample in samples])
    box_folds = torch.tensor([-1 if fold is None else fold for fold in folds]).repeat_interleave(box_counts)
    margins = torch.zeros(2, len(labels))
    is_predicted = torch.zeros(len(labels), dtype=torch.bool)
    if not len(labels):
        return labels, margins

    targets = F.one_hot(labels + 1, int(labels.max()) + 2).float()
    kernels = torch.stack(
        [compute_gaussian_kernel(original, original), compute_gaussian_kernel(flipped, original)]
    )
    for fold in box_folds[box_folds >= 0].unique():
        is_training = box_folds != fold
        is_held_out = ~is_training & torch.isin(labels, labels[is_training])
        gram = kernels[0][is_training][:, is_training] + RIDGE_PENALTY * torch.eye(int(is_training.sum()))
        scores = kernels[:, is_held_out][:, :, is_training] @ torch.linalg.solve(gram, targets[is_training])
        is_true_class = targets[is_held_out]
        margins[:, is_held_out] = (scores * is_true_class).sum(-1) - (scores * (1 - is_true_class)).amax(-1)
        is_predicted |= is_held_out
    return labels[is_predicted], margins[:, is_predicted]
