"""Partition of an annotator's boxes into labels, ignore regions and background.

Scores are lower on out-of-domain images: OWL-ViT gives a person 0.6 and a distant footballer 0.1. Each
class's threshold is therefore scaled by its peak score over the dataset. The constants were chosen on
training splits; docs/benchmarks.md has the measurements.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torchvision import ops

from cascade_hqp.data.rows import Row, create_objects_cell
from cascade_hqp.structures.boxes import apply_classwise_nms, compute_intersection_area, to_box_tensor
from cascade_hqp.structures.detections import Detections

_VERIFIER_WEIGHT = 0.7
# The verifier has an image-independent bias for each phrase, so this fraction of its mean logit is subtracted.
# Subtracting the whole mean would penalize classes that are frequent in the dataset.
_BIAS_FRACTION = 0.75
# The verifier chooses among the classes within this margin of the annotator's maximum logit. It classifies
# the whole crop, so without the margin it would label a rider as a horse.
_SHORTLIST_MARGIN = 3.0
_SAME_CLASS_IOU = 0.5

_PEAK_BOX_COUNT = 5
IN_DOMAIN_PEAK_SCORE = 0.8  # The score of an annotator's top boxes on in-domain images.
# A class's threshold follows its own peak once that is below the highest peak divided by this ratio.
_MAX_PEAK_RATIO = 1.6
_MIN_PEAK_FRACTION = (
    0.25  # A class whose peak is below this fraction of the annotator's threshold is undetected.
)
_MIN_VERIFIER_LOGIT = -5.0  # The mean logit of its top boxes above which a low-scoring class is confirmed.

_IGNORE_SCORE_FRACTION = 0.5  # A box above this fraction of its class's threshold is an ignore region.
_MIN_CONTAINMENT = 0.7  # The intersection, as a fraction of the smaller box's area.


@dataclass(frozen=True)
class LabelCandidates:
    """An image's detections by descending score, with both models' class scores for the verified prefix.

    Attributes:
        class_scores: `(verified, classes)` from the annotator, and 0 for a class that it was not asked for.
        verifier_logits: `(verified, classes)`.
    """

    detections: Detections
    class_scores: Tensor
    verifier_logits: Tensor

    def to_cell(self) -> Row:
        return {
            "boxes_xyxy": self.detections.boxes_xyxy.tolist(),
            "scores": self.detections.scores.tolist(),
            "labels": self.detections.labels.tolist(),
            "class_scores": self.class_scores.tolist(),
            "verifier_logits": self.verifier_logits.tolist(),
        }

    @classmethod
    def from_cell(cls, cell: Row) -> Self:
        labels = torch.tensor(cell["labels"], dtype=torch.long)
        detections = Detections(to_box_tensor(cell["boxes_xyxy"]), torch.tensor(cell["scores"]), labels)
        return cls(detections, torch.tensor(cell["class_scores"]), torch.tensor(cell["verifier_logits"]))

    def fuse_scores(self, bias: Tensor) -> Detections:
        """Assign each verified box the class with the highest fused probability, and scale its score by it."""
        verified_count = len(self.class_scores)
        if not verified_count:
            return self.detections
        annotator_logits = self.class_scores.clamp(max=1 - 1e-6).logit()
        max_logits = annotator_logits.amax(dim=1, keepdim=True)
        annotator_logits = annotator_logits.masked_fill(
            annotator_logits < max_logits - _SHORTLIST_MARGIN, -torch.inf
        )
        fused_logits = annotator_logits + _VERIFIER_WEIGHT * (self.verifier_logits - bias)
        confidence, labels = fused_logits.softmax(1).max(1)
        scores = self.detections.scores
        return replace(
            self.detections,
            scores=torch.cat([scores[:verified_count] * confidence, scores[verified_count:]]),
            labels=torch.cat([labels, self.detections.labels[verified_count:]]),
        )


@dataclass(frozen=True)
class LabelCalibration:
    """Per-class parameters fitted on the whole dataset, stored as JSON.

    Attributes:
        thresholds: The minimum score of a label.
        faint: The classes with no box at or above the annotator's default threshold.
        bias: The offsets subtracted from the verifier's logits.
        doubtful_from: The minimum score of an ignore region, as a fraction of its class's threshold.
    """

    thresholds: list[float]
    faint: list[int]
    bias: list[float]
    doubtful_from: float

    def label_row(self, row: Row) -> Row:
        """Return `row` with `objects` in place of its `candidates`."""
        candidates = LabelCandidates.from_cell(row["candidates"])
        detections = candidates.fuse_scores(torch.tensor(self.bias))
        # Only the verifier's class changes can create duplicates.
        iou = _SAME_CLASS_IOU if len(candidates.class_scores) else 1.0
        keep = apply_classwise_nms(detections.boxes_xyxy, detections.scores, detections.labels, iou)
        detections = detections[keep]
        annotator_scores = candidates.detections.scores[keep]

        thresholds = torch.tensor(self.thresholds)[detections.labels]
        is_label = detections.scores >= thresholds
        uncertain = detections[~is_label & (annotator_scores >= self.doubtful_from * thresholds)]
        labels = detections[is_label]
        objects = Detections.concatenate([labels, uncertain[~_find_redundant_boxes(labels, uncertain)]])
        is_ignore_region = torch.arange(len(objects)) >= len(labels)
        other_columns = {name: cell for name, cell in row.items() if name != "candidates"}
        return {
            **other_columns,
            "objects": create_objects_cell(
                objects.boxes_xyxy, objects.labels, objects.scores, is_ignore_region
            ),
        }


@dataclass(frozen=True)
class ThresholdSelector:
    """Chooses a threshold for each of `class_count` classes, at most the annotator's own `threshold`.

    Attributes:
        fixed: Use `threshold` for every class, and create no ignore regions.
        in_domain_peak_score: Where the best boxes score less than this, thresholds fall in proportion.
    """

    class_count: int
    threshold: float
    fixed: bool = False
    in_domain_peak_score: float = IN_DOMAIN_PEAK_SCORE

    @property
    def min_score(self) -> float:
        """The score below which a box can be neither a label nor an ignore region."""
        return (
            self.threshold
            if self.fixed
            else self._scale_threshold(_MIN_PEAK_FRACTION * self.threshold) * _IGNORE_SCORE_FRACTION
        )

    def calibrate_thresholds(self, iterate_rows: Callable[[], Iterable[Row]]) -> LabelCalibration:
        """Fit the bias and then the thresholds, in two passes over the rows and in constant memory."""
        if self.fixed:
            return LabelCalibration([self.threshold] * self.class_count, faint=[], bias=[], doubtful_from=1.0)
        logit_sum = torch.zeros(self.class_count, dtype=torch.float64)
        count = 0
        for row in iterate_rows():
            logits = LabelCandidates.from_cell(row["candidates"]).verifier_logits.view(-1, self.class_count)
            logit_sum += logits.sum(dim=0)
            count += len(logits)
        bias = (_BIAS_FRACTION * logit_sum / max(count, 1)).float()

        peaks = [_PeakTracker() for _ in range(self.class_count)]
        for row in iterate_rows():
            candidates = LabelCandidates.from_cell(row["candidates"])
            detections = candidates.fuse_scores(bias)
            logits = row["candidates"]["verifier_logits"]
            for index, (label, score) in enumerate(
                zip(detections.labels.tolist(), detections.scores.tolist(), strict=True)
            ):
                peaks[label].add_box(score, logits[index][label] if index < len(logits) else None)

        max_peak_score = max(peak.score for peak in peaks)
        low_score_labels = [
            label for label, peak in enumerate(peaks) if not peak.has_score_at_least(self.threshold)
        ]
        # An undetected class keeps the annotator's default threshold, which none of its boxes reaches.
        thresholds = [
            self._scale_threshold(min(max_peak_score, _MAX_PEAK_RATIO * peak.score))
            if peak.has_score_at_least(self.threshold) or peak.is_confirmed(self.threshold)
            else self.threshold
            for peak in peaks
        ]
        return LabelCalibration(thresholds, low_score_labels, bias.tolist(), _IGNORE_SCORE_FRACTION)

    def _scale_threshold(self, peak: float) -> float:
        return self.threshold * min(peak / self.in_domain_peak_score, 1)


class _PeakTracker:
    """Tracks the `_PEAK_BOX_COUNT` highest scores of one class."""

    def __init__(self) -> None:
        self._scores: list[float] = []
        self._verified: list[tuple[float, float]] = []

    def add_box(self, score: float, verifier_logit: float | None) -> None:
        self._scores = heapq.nlargest(_PEAK_BOX_COUNT, [*self._scores, score])
        if verifier_logit is not None:
            self._verified = heapq.nlargest(_PEAK_BOX_COUNT, [*self._verified, (score, verifier_logit)])

    @property
    def score(self) -> float:
        """The score-weighted mean score, so that low scores do not dilute a class with a single object."""
        return sum(score**2 for score in self._scores) / (sum(self._scores) or 1)

    def has_score_at_least(self, threshold: float) -> bool:
        return any(score >= threshold for score in self._scores)

    def is_confirmed(self, threshold: float) -> bool:
        """Return whether the verifier confirms the top boxes and `score` is near enough to `threshold`."""
        logit_margin = sum(logit - _MIN_VERIFIER_LOGIT for _, logit in self._verified)
        return logit_margin > 0 and self.score >= _MIN_PEAK_FRACTION * threshold


def _find_redundant_boxes(labels: Detections, others: Detections) -> Tensor:
    """Return a mask of the duplicates, parts and groups of labelled objects, which train as background."""
    intersections = compute_intersection_area(others.boxes_xyxy[:, None], labels.boxes_xyxy)
    min_areas = ops.box_area(others.boxes_xyxy)[:, None].minimum(ops.box_area(labels.boxes_xyxy))
    is_nested = (intersections >= _MIN_CONTAINMENT * min_areas) & (others.labels[:, None] == labels.labels)
    return (is_nested | (ops.box_iou(others.boxes_xyxy, labels.boxes_xyxy) > _SAME_CLASS_IOU)).any(dim=1)
