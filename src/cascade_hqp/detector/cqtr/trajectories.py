"""Each query's predictions across decoder layers, and measures of their stability."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cascade_hqp.structures.boxes import compute_box_iou
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.views import View

TRAJECTORY_LAYER_COUNT = 4
_MIN_CANDIDATES = 100


@dataclass(frozen=True)
class ViewCandidates:
    """One view's `detections`, each with its `evidence`, and the median evidence of the view's queries."""

    detections: Detections
    evidence: Tensor
    median_evidence: float


@dataclass(frozen=True)
class Trajectories:
    """The last decoder layers' predictions for one view, ending with the model's own output.

    Attributes:
        boxes_xyxy: `(layers, queries, 4)` in pixels of the image.
        scores: `(layers, queries, classes)` probabilities, without a "no object" class.
    """

    boxes_xyxy: Tensor
    scores: Tensor

    def compute_convergence(self) -> Tensor:
        """Return `(queries,)`: the mean IoU of each box with its predecessor."""
        if len(self.boxes_xyxy) == 1:
            return torch.ones(self.boxes_xyxy.shape[1])
        return compute_box_iou(self.boxes_xyxy[:-1], self.boxes_xyxy[1:]).mean(0)

    def compute_persistence(self) -> Tensor:
        """Return `(queries, classes)`: each final score over the query's best of any layer and class."""
        return self.scores[-1] / self.scores.amax((0, 2)).clamp(min=1e-12)[:, None]

    def compute_evidence(self) -> Tensor:
        """Return `(queries, classes)`: the geometric mean of convergence and persistence."""
        return (self.compute_convergence()[:, None] * self.compute_persistence()).sqrt()

    def compute_occupancy(self) -> float:
        """Return the fraction of queries with a final score above 0.5, counting at least `_MIN_CANDIDATES`."""
        final_scores = self.scores[-1].amax(1)
        return int((final_scores > 0.5).sum()) / max(len(final_scores), _MIN_CANDIDATES)

    def select_top_detections(self) -> Detections:
        """Return the top (query, class) pairs by descending score, about as many as there are queries."""
        final_scores = self.scores[-1]
        scores, flat_indices = final_scores.flatten().topk(
            min(max(len(final_scores), _MIN_CANDIDATES), final_scores.numel())
        )
        return Detections(
            self.boxes_xyxy[-1, flat_indices // final_scores.shape[1]],
            scores,
            flat_indices % final_scores.shape[1],
        )

    def attach_evidence(self, detections: Detections) -> ViewCandidates:
        """Attach to each of this view's detections the evidence of the query that it came from."""
        if not len(detections):
            return ViewCandidates(detections, torch.zeros(0), 1.0)
        evidence = self.compute_evidence()
        # Post-processing drops the query index but only clips boxes, so the highest IoU recovers it.
        queries = compute_box_iou(detections.boxes_xyxy[:, None], self.boxes_xyxy[-1]).argmax(1)
        median = float(evidence.gather(1, self.scores[-1].argmax(1, keepdim=True)).median())
        return ViewCandidates(detections, evidence[queries, detections.labels], median)


class ViewTrace(NamedTuple):
    """One `view`, its queries' `trajectories`, and the `detections` that the plain detector makes of them."""

    view: View
    trajectories: Trajectories
    detections: Detections
