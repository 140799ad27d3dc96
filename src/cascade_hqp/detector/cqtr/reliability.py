"""The two corrections of an extra view's scores."""

from dataclasses import replace

import torch
from torch import Tensor

from cascade_hqp.detector.cqtr.trajectories import ViewCandidates
from cascade_hqp.structures.boxes import compute_box_iou
from cascade_hqp.structures.detections import Detections


def reweight_by_evidence(candidates: ViewCandidates, *, strength: float) -> Detections:
    """Multiply each score's odds by its evidence over the median, to the power `strength`.

    Scaling the scores themselves would push the confident ones past 1, and clipping would tie them.
    """
    relative_evidence = candidates.evidence.clamp(min=1e-6) / max(candidates.median_evidence, 1e-6)
    scores = (candidates.detections.scores.logit() + strength * relative_evidence.log()).sigmoid()
    return replace(candidates.detections, scores=scores)


def compute_conflict(extra: Detections, native: Detections) -> Tensor:
    """Return, for each of `extra`, its largest IoU times score among native boxes of another class.

    A sigmoid model may assign several classes to one box. The native score for the detection's own class is
    subtracted, so a view that agrees with the native one has no conflict.
    """
    if not len(native):
        return torch.zeros(len(extra))
    overlaps = compute_box_iou(extra.boxes_xyxy[:, None], native.boxes_xyxy) * native.scores
    same_class = extra.labels[:, None] == native.labels
    return (overlaps.masked_fill(same_class, 0).amax(1) - (overlaps * same_class).amax(1)).clamp(min=0)


def suppress_conflicts(extra: Detections, native: Detections, *, strength: float, floor: float) -> Detections:
    """Multiply each score by `max(floor, 1 - strength * conflict)`."""
    factors = torch.clamp(1 - strength * compute_conflict(extra, native), min=floor)
    return replace(extra, scores=extra.scores * factors)
