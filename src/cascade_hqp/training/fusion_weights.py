"""The weights with which the nano branch is fused with the kernel head, chosen on held-out images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.model.fusion import ScoredBoxes, compute_logits, fuse_boxes
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.structures.tiling import Tile
from cascade_hqp.training.scoring import estimate_ap_noise, get_scalar_metrics

_WEIGHTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
# The means and the standard deviation of the weights' priors. A few images alone choose worse than a constant.
# A higher weight of the score costs AP with SAM wherever the nano network is much weaker than the kernel head.
_SCORE_WEIGHT_PRIOR, _BOX_WEIGHT_PRIOR, _PRIOR_DEVIATION = 0.15, 0.35, 0.18
# Two fusions are scored on the same objects, so their difference varies less than either's AP.
_PAIRED_NOISE_FACTOR = 0.4


@dataclass(frozen=True)
class FusionSample:
    """Both networks' predictions for a view that neither was trained on."""

    kernel: ScoredBoxes
    kernel_without_sam: ScoredBoxes
    nano: ScoredBoxes
    tile: Tile
    ground_truth: GroundTruth


@dataclass(frozen=True)
class FusionWeights:
    """The weights of the nano branch, from 0 to 1, in a box's `score` and in its edges."""

    score: float
    box: float


class FusionScorer:
    """Scores any weights on `samples`, without running a network again."""

    def __init__(
        self, samples: Sequence[FusionSample], processor: CascadeHqpImageProcessor, class_names: Sequence[str]
    ) -> None:
        self._samples = samples
        self._processor = processor
        self._class_names = class_names
        self.ground_truths = [sample.ground_truth for sample in samples]

    def detect_objects(self, weights: FusionWeights, *, use_sam: bool) -> list[Detections]:
        score_weights = torch.full((len(self._class_names),), weights.score)
        box_weights = torch.full_like(score_weights, weights.box)
        detections = []
        for sample in self._samples:
            kernel = sample.kernel if use_sam else sample.kernel_without_sam
            fused = fuse_boxes(kernel, sample.nano, score_weights, box_weights)
            outputs = {"logits": compute_logits(fused.scores), "pred_boxes": fused.boxes}
            candidates = self._processor.select_candidates(outputs, [sample.tile], 100)
            detections.append(self._processor.merge_candidates(candidates))
        return detections

    def compute_scores(self, weights: FusionWeights, *, use_sam: bool) -> dict[str, float]:
        detections = self.detect_objects(weights, use_sam=use_sam)
        return get_scalar_metrics(score_detections(detections, self.ground_truths, self._class_names))

    def choose_weights(self) -> FusionWeights:
        """Return the posterior mean of the score's weight, and then of the edges'."""
        score = self._estimate_weight(lambda x: FusionWeights(x, _BOX_WEIGHT_PRIOR), _SCORE_WEIGHT_PRIOR)
        return FusionWeights(
            score, self._estimate_weight(lambda x: FusionWeights(score, x), _BOX_WEIGHT_PRIOR)
        )

    def _estimate_weight(self, create_weights: Callable[[float], FusionWeights], prior: float) -> float:
        # One checkpoint serves with SAM and without.
        aps = torch.tensor(
            [
                [self.compute_scores(create_weights(x), use_sam=use_sam)["ap"] for use_sam in (True, False)]
                for x in _WEIGHTS
            ]
        ).mean(1)
        weights = torch.tensor(_WEIGHTS)
        noise = _PAIRED_NOISE_FACTOR * estimate_ap_noise(self.ground_truths)
        posterior = (aps / noise - ((weights - prior) / _PRIOR_DEVIATION) ** 2 / 2).softmax(0)
        return round(float(posterior @ weights), 2)
