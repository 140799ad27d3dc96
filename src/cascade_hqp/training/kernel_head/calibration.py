"""Calibration of the kernel head's scores, box deltas and threshold on held-out predictions."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import Tensor

from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import match_detections
from cascade_hqp.model.network.kernel import KernelCalibration
from cascade_hqp.model.network.queries import Anchors, QueryPredictions
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.postprocessing import CONFLICTING_CLASS_MAX_SCORE
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.training.kernel_head.prior import KernelPrior
from cascade_hqp.training.kernel_head.views import DecodedView
from cascade_hqp.training.scoring import estimate_ap_noise

_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
_SECONDARY_GAIN = 0.8
# The prior for the score at `LogitWeights.threshold`, and the lower bound of its fitted value.
_DEFAULT_THRESHOLD, _MIN_THRESHOLD = 0.22, 0.15
_THRESHOLD_DEVIATION = 0.6  # In logits.
_PRIOR_STRENGTH = 50.0, 2.0  # The L2 penalties of the scale and of the bias, about their priors.


@dataclass(frozen=True)
class LogitWeights:
    """The fixed weights of a logit's two sources. Fitting them to a few images ranked boxes worse.

    Attributes:
        regression: The weight of the regression's score.
        network: The weight of the network's logit.
        threshold: The weighted logit that is the default decision boundary.
        trusts_decoder: Whether decoded boxes may get a higher gain than SAM's.
    """

    regression: float
    network: float
    threshold: float
    trusts_decoder: bool


PRETRAINED_LOGIT_WEIGHTS = LogitWeights(10, 0.35, 1.15, trusts_decoder=False)
FINE_TUNED_LOGIT_WEIGHTS = LogitWeights(6, 0.7, 0.85, trusts_decoder=True)


@dataclass(frozen=True)
class ViewPrediction:
    """The regression's `(queries, classes + 4)` `outputs` for a view, and flags of the classes it was fitted to."""

    view: DecodedView
    outputs: Tensor
    trained_classes: Tensor

    def get_input_proposals(self) -> Anchors | None:
        proposal_count = self.view.input_proposal_count
        return (
            Anchors.from_proposals(self.view.boxes[None, :proposal_count], None) if proposal_count else None
        )

    def compute_boxes(self, calibration: KernelCalibration, query_indices: Tensor) -> Tensor:
        """Return the adjusted boxes of some queries, without voting."""
        outputs = self.outputs[None, query_indices]
        boxes = self.view.boxes[None, query_indices]
        is_decoded = self.view.is_decoded[query_indices]
        return calibration.adjust_boxes(outputs, boxes, is_decoded, self.get_input_proposals())[0]

    def apply_calibration(
        self, calibration: KernelCalibration, *, with_voting: bool, use_sam: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the `(queries, classes)` logits and the boxes that the kernel head computes from `outputs`."""
        # SAM's boxes come first, twice: unrefined, then decoded.
        queries = slice(0 if use_sam else 2 * self.view.input_proposal_count, None)
        boxes = self.view.boxes[None, None, queries]
        valid = torch.ones_like(boxes[:, 0, :, 0], dtype=torch.bool)
        calibrated = calibration(
            self.outputs[None, queries],
            QueryPredictions(self.view.logits[None, None, queries], boxes, boxes, valid),
            self.view.is_decoded[queries],
            self.get_input_proposals() if use_sam else None,
            with_voting=with_voting,
        )
        return calibrated.logits[0, -1], calibrated.boxes[0, -1]

    def get_ground_truth(self) -> GroundTruth:
        """Return the objects in the image's pixels.

        Objects that are assigned to other tiles, or whose class occurs only in this fold, become ignore regions.
        """
        crop = self.view.crop
        assert crop.tile is not None
        boxes = crop.view.denormalize_boxes(crop.normalized_ground_truth_boxes)
        is_ignored = ~crop.tile.is_assigned(boxes) | ~self.trained_classes[crop.ground_truth.labels]
        return replace(crop.ground_truth, boxes_xyxy=boxes, iscrowd=crop.ground_truth.iscrowd | is_ignored)


def fit_calibration(
    held_out: Sequence[ViewPrediction], class_count: int, logit_weights: LogitWeights
) -> tuple[KernelCalibration, float]:
    """Make a score the probability that its box is a true positive, averaged over AP's IoU thresholds.

    This is Platt scaling with one bias for all classes. Per-class biases would favor frequent classes.

    Returns:
        The calibration, and the score of `logit_weights.threshold` under it.
    """
    calibration = KernelCalibration(class_count)
    calibration.damping.fill_(1 - logit_weights.network)
    with_objects = [prediction for prediction in held_out if len(prediction.view.crop.ground_truth)]
    proposal_quality, decoder_quality = _fit_box_fractions(calibration, with_objects)
    # The regression cannot tell which of two nearly equal boxes is tighter, so the better source gets the higher gain.
    prefers_decoder = logit_weights.trusts_decoder and decoder_quality > proposal_quality
    gains = [_SECONDARY_GAIN, 1] if prefers_decoder else [1, _SECONDARY_GAIN]
    calibration.gains.copy_(logit_weights.regression * torch.tensor(gains))
    sample_logits = [torch.empty(0)]
    sample_targets = [torch.empty(0)]
    for prediction in held_out:
        crop = prediction.view.crop
        logits, boxes = prediction.apply_calibration(calibration, with_voting=False)
        iou = crop.compute_class_ious(boxes, class_count)
        is_evaluated = ~crop.is_ignored(boxes) & (iou * ~prediction.trained_classes < 0.3).all(1)
        is_sample = (prediction.outputs[:, :-4] > 0.05) & is_evaluated[:, None] & prediction.trained_classes
        sample_logits.append(logits[is_sample] - logit_weights.threshold)
        sample_targets.append(_compute_soft_iou_targets(iou[is_sample]))
    scale, bias = _fit_platt_scaling(torch.cat(sample_logits), torch.cat(sample_targets))
    calibration.gains.mul_(scale)
    calibration.damping.fill_(1 - scale * logit_weights.network)
    calibration.biases.fill_(bias - scale * logit_weights.threshold)
    return calibration, float(expit(bias))


def inherit_calibration(prior: KernelPrior, logit_weights: LogitWeights) -> KernelCalibration:
    """Return the prior's calibration, in which new classes score `prior.score_threshold` at their threshold."""
    if prior.head is None:
        calibration = KernelCalibration(len(prior.is_calibrated))
        calibration.gains.copy_(logit_weights.regression * torch.tensor([1, _SECONDARY_GAIN]))
    else:
        calibration = copy.deepcopy(prior.head.calibration)
    scale = float(calibration.gains.max()) / logit_weights.regression
    calibration.damping[~prior.is_calibrated] = 1 - scale * logit_weights.network
    calibration.biases[~prior.is_calibrated] = (
        compute_logit(prior.score_threshold) - scale * logit_weights.threshold
    )
    return calibration


def compute_logit(score: float) -> float:
    return float(torch.tensor(score).logit(eps=1e-3))


def compute_calibrated_detections(
    predictions: Sequence[ViewPrediction],
    calibration: KernelCalibration,
    processor: CascadeHqpImageProcessor,
    *,
    use_sam: bool = True,
) -> Detections:
    """Return what the calibrated model detects in these tiles of one image."""
    candidates = []
    for prediction in predictions:
        tile = prediction.view.crop.tile
        assert tile is not None
        logits, boxes = prediction.apply_calibration(calibration, with_voting=True, use_sam=use_sam)
        candidates += processor.select_candidates(
            {"logits": logits[None], "pred_boxes": boxes[None]}, [tile], 100
        )
    return processor.merge_candidates(candidates)


def find_robust_threshold(
    detections: Sequence[Detections], ground_truths: Sequence[GroundTruth], default_threshold: float
) -> float:
    """Return the posterior mean of the best-F1 threshold, under a prior centered on `default_threshold`.

    With few images, the argmax of F1 is too noisy.
    """
    results = FlattenedResults.from_images(detections, ground_truths)
    matches = match_detections(results)
    scores = torch.from_numpy(results.detections.scores[matches.ranking])
    is_true_positive = torch.from_numpy(matches.object_indices[matches.ranking] >= 0)
    if not is_true_positive.any():
        return default_threshold
    thresholds = torch.linspace(CONFLICTING_CLASS_MAX_SCORE, 0.9, 161)
    is_above = scores > thresholds[:, None]
    f1 = (
        2
        * (is_above & is_true_positive).sum(1)
        / (is_above.sum(1) + int(results.ground_truth.is_evaluated.sum()))
    )
    distance = (thresholds.logit() - torch.tensor(default_threshold).logit()) / _THRESHOLD_DEVIATION
    mean_logit = (
        (f1 / estimate_ap_noise(ground_truths) - distance**2 / 2).softmax(0) * thresholds.logit()
    ).sum()
    return round(float(mean_logit.sigmoid()), 3)


def _compute_soft_iou_targets(iou: Tensor) -> Tensor:
    """Return approximately the fraction of AP's thresholds, 0.5 to 0.95, that each IoU passes."""
    return ((iou - 0.45) / 0.5).clamp(0, 1)


def _fit_box_fractions(
    calibration: KernelCalibration, held_out: Sequence[ViewPrediction]
) -> tuple[float, float]:
    """Set `move_shares` and `snap_share` to maximize the IoU quality of each object's best-scoring box.

    Returns:
        The quality of SAM's boxes, and that of the decoder's before snapping.
    """
    if not held_out:
        return 0.0, 0.0
    # AP weights classes equally, but rare classes are noisy, so the weights are 1 / sqrt(object count).
    weights = (
        torch.cat([prediction.view.crop.ground_truth.labels for prediction in held_out]).bincount() ** -0.5
    )

    def fit_fraction(fraction: Tensor, *, decoded: bool) -> float:
        qualities = torch.zeros(len(_FRACTIONS))
        for prediction in held_out:
            view, crop = prediction.view, prediction.view.crop
            overlaps_object = (crop.compute_ious(view.boxes) > 0.35) & (view.is_decoded == decoded)[:, None]
            best_queries = (
                prediction.outputs[:, crop.ground_truth.labels].clamp(min=1e-6) * overlaps_object
            ).argmax(0)
            candidate_boxes = []
            for value in _FRACTIONS:
                fraction.fill_(value)
                candidate_boxes.append(prediction.compute_boxes(calibration, best_queries))
            iou = compute_box_iou(
                cxcywh_to_xyxy(torch.stack(candidate_boxes)), crop.normalized_ground_truth_boxes
            )
            qualities += _compute_soft_iou_targets(iou) @ (
                weights[crop.ground_truth.labels] * overlaps_object.any(0)
            )
        fraction.fill_(_FRACTIONS[int(qualities.argmax())])
        return float(qualities.max())

    proposal_quality = fit_fraction(calibration.move_shares[0], decoded=False)
    decoder_quality = fit_fraction(calibration.move_shares[1], decoded=True)
    fit_fraction(calibration.snap_share, decoded=True)
    return proposal_quality, decoder_quality


def _fit_platt_scaling(logits: Tensor, targets: Tensor) -> tuple[float, float]:
    """Return the scale and the bias of an L2-regularized logistic regression of `targets` on `logits`."""
    inputs = torch.stack([logits, torch.ones_like(logits)], dim=1).double().numpy()
    soft_labels = targets.double().numpy()
    prior = np.array([1, logit(_DEFAULT_THRESHOLD)])
    strength = np.array(_PRIOR_STRENGTH)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_logits = inputs @ weights
        cross_entropy = np.logaddexp(0, scaled_logits) - soft_labels * scaled_logits
        loss = cross_entropy.sum() + strength @ (weights - prior) ** 2 / 2
        return loss, (expit(scaled_logits) - soft_labels) @ inputs + strength * (weights - prior)

    scale, bias = minimize(compute_loss_and_gradient, prior, jac=True, method="BFGS").x
    # With a few dissimilar images nearly every held-out box is wrong, so the bounds keep the scores from collapsing.
    return max(float(scale), 0.8), max(float(bias), float(logit(_MIN_THRESHOLD)))
