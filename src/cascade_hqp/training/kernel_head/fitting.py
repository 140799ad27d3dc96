"""Fitting and calibration of a kernel head on decoded views."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.model.network.kernel import (
    KernelCalibration,
    KernelHead,
    compute_gaussian_kernel,
)
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.training.checkpoint import TrainingHistory, TrainingSummary
from cascade_hqp.training.folds import FoldAssignment
from cascade_hqp.training.initialization import Model, copy_model
from cascade_hqp.training.kernel_head.calibration import (
    PRETRAINED_LOGIT_WEIGHTS,
    LogitWeights,
    ViewPrediction,
    compute_calibrated_detections,
    compute_logit,
    find_robust_threshold,
    fit_calibration,
    inherit_calibration,
)
from cascade_hqp.training.kernel_head.embeddings import ViewEmbedder
from cascade_hqp.training.kernel_head.prior import KernelPrior
from cascade_hqp.training.kernel_head.ridge import KernelRidge, RegressionRows
from cascade_hqp.training.kernel_head.views import DecodedView
from cascade_hqp.training.scoring import get_scalar_metrics
from cascade_hqp.training.settings import Schedule

_MAX_ROWS = 96_000
_ROWS_PER_VIEW = range(12, 257)
SAMPLE_VIEWS = 48  # Enough for the means and covariances of their cells.
_MAX_HELD_OUT_VIEWS = 200


@dataclass(frozen=True)
class ViewAssignment(FoldAssignment):
    """The use of one image's views in the kernel head fit.

    Attributes:
        is_training: Whether regression rows are sampled from them.
        is_complete: False if the image may have more objects than are labelled.
        image_index: The index of the image.
        is_seen: Whether the starting checkpoint was trained on it.
    """

    is_training: bool = True
    is_complete: bool = True
    image_index: int = 0
    is_seen: bool = False


HeldOutPredictions = list[tuple[ViewAssignment, ViewPrediction]]


class CrossValidatedRegression:
    """The ridge regression on a model's views, which are streamed: only rows and some held-out views are kept.

    It fits the residuals of `prior`.

    Args:
        view_count: The approximate number of `views`.
    """

    def __init__(
        self,
        prior: KernelPrior,
        view_embedder: ViewEmbedder,
        views: Iterable[tuple[ViewAssignment, DecodedView]],
        view_count: int,
        max_centers: int,
    ) -> None:
        self.prior = prior
        self._view_embedder = view_embedder
        self._max_centers = max_centers
        rows_per_view = min(max(_MAX_ROWS // view_count, _ROWS_PER_VIEW[0]), _ROWS_PER_VIEW[-1])
        rows: list[tuple[int | None, RegressionRows]] = []
        self._unseen_row_count = 0
        self.held_out_views: list[tuple[ViewAssignment, DecodedView]] = []
        self._object_counts: dict[int | None, Tensor] = defaultdict(lambda: torch.zeros(len(prior.is_known)))
        for assignment, view in views:
            if assignment.is_training:
                row_batch = view_embedder.sample_rows(view, rows_per_view, is_complete=assignment.is_complete)
                self._object_counts[assignment.fold] += row_batch.targets[:, :-4].sum(0)
                self._unseen_row_count += 0 if assignment.is_seen else len(row_batch.targets)
                rows.append((assignment.fold, prior.compute_residuals(row_batch)))
            if assignment.is_held_out and view.crop.tile and len(self.held_out_views) < _MAX_HELD_OUT_VIEWS:
                self.held_out_views.append((assignment, view))
        rows += [(None, row_batch) for row_batch in prior.create_replay_rows()]
        self._ridge = KernelRidge(rows, max_centers)
        self.weights = functools.cache(self._ridge.solve_weights)

    def predict_view(self, view: DecodedView, without: tuple[int | None, ...] = ()) -> ViewPrediction:
        """Return the prediction for the boxes of `view`, from a regression that excludes the folds in `without`."""
        embeddings = self._view_embedder.embed_view(view)
        outputs = compute_gaussian_kernel(embeddings, self._ridge.centers) @ self.weights(without).T
        fold_counts = [counts * (fold not in without) for fold, counts in self._object_counts.items()]
        object_counts = torch.stack(fold_counts).sum(0)
        return ViewPrediction(view, outputs + self.prior.predict_outputs(embeddings), object_counts > 0.5)

    def predict_held_out(
        self, views: Iterable[tuple[ViewAssignment, DecodedView]] | None = None, without: tuple[int, ...] = ()
    ) -> HeldOutPredictions:
        """Predict `views` (default: `held_out_views`), excluding the folds in `without` or else each view's fold."""
        views = self.held_out_views if views is None else views
        predictions = []
        for assignment, view in views:
            view_folds = (assignment.fold,) if assignment.is_training else ()
            predictions.append((assignment, self.predict_view(view, without or view_folds)))
        return predictions

    def install_head(self, model: Model, calibration: KernelCalibration) -> None:
        """Build the kernel head and attach it to `model`."""
        # Images that the prior was fitted to need no further centers, unless they have new classes.
        max_growth = self._unseen_row_count if self.prior.is_known.all() else self._max_centers
        centers, weights = self.prior.add_regression(
            self._ridge.centers, self.weights(()), max_count=self._max_centers, max_growth=max_growth
        )
        config = model.config
        box_embedder = self._view_embedder.box_embedder
        config.kernel_centres = len(centers)
        config.kernel_edges = box_embedder.with_edges
        config.box_voting = True
        head = KernelHead(config, len(box_embedder.feature_mean))
        head.regression.load_state_dict(
            {"centres": centers, "class_weights": weights[:-4], "box_weights": weights[-4:]}
        )
        head.describer.load_state_dict(box_embedder.state_dict())
        head.calibration.load_state_dict(calibration.state_dict())
        model.model.kernel_head = head.to(model.device)


@dataclass
class KernelHeadFit:
    """A network and a regression, calibrated on `held_out` views. A fine-tuned network has a `schedule`."""

    network: Model
    processor: CascadeHqpImageProcessor
    regression: CrossValidatedRegression
    calibration: KernelCalibration
    held_out: HeldOutPredictions
    score_threshold: float
    schedule: Schedule | None = None
    history: TrainingHistory = ()
    has_tuned_backbone: bool = False

    @classmethod
    def from_regression(
        cls,
        network: Model,
        processor: CascadeHqpImageProcessor,
        regression: CrossValidatedRegression,
        held_out: HeldOutPredictions | None = None,
        logit_weights: LogitWeights = PRETRAINED_LOGIT_WEIGHTS,
    ) -> Self:
        """Calibrate on `held_out` views, by default the regression's own."""
        held_out = regression.predict_held_out() if held_out is None else held_out
        prior = regression.prior
        if prior.is_calibrated.any():
            calibration, threshold = inherit_calibration(prior, logit_weights), prior.score_threshold
        else:
            predictions = [prediction for _, prediction in held_out]
            calibration, threshold = fit_calibration(predictions, network.config.num_labels, logit_weights)
        head_fit = cls(network, processor, regression, calibration, held_out, round(threshold, 3))
        best_threshold = head_fit._find_best_threshold()
        if not prior.is_calibrated.any():
            head_fit.score_threshold = best_threshold
            return head_fit
        # The calibrated classes keep their threshold, so the biases of the others move instead.
        calibration.biases[~prior.is_calibrated] += compute_logit(threshold) - compute_logit(best_threshold)
        return replace(head_fit)  # A copy has no cached detections.

    @functools.cached_property
    def detections(self) -> list[Detections]:
        """The detections of each held-out view."""
        return [self._detect_data_classes([prediction]) for _, prediction in self.held_out]

    @functools.cached_property
    def ground_truths(self) -> list[GroundTruth]:
        return [prediction.get_ground_truth() for _, prediction in self.held_out]

    @property
    def scored_image_count(self) -> int:
        """How many images `scores` come from, or 0 if they serve model selection only and must not be reported."""
        return len({assignment for assignment, _ in self.held_out if assignment.is_scored})

    @functools.cached_property
    def scores(self) -> dict[str, Any] | None:
        return self._compute_scores(self.detections)

    @functools.cached_property
    def scores_without_sam(self) -> dict[str, Any] | None:
        if not (self.network.config.join_head_proposals and self.processor.use_sam):
            return None
        return self._compute_scores(
            [self._detect_data_classes([prediction], use_sam=False) for _, prediction in self.held_out]
        )

    @property
    def reported_scores(self) -> dict[str, Any] | None:
        """`scores`, if they come from human labels of images that were never trained on."""
        return self.scores if self.scored_image_count else None

    def detect(self, views: Sequence[DecodedView], excluded_fold: int | None = None) -> Detections:
        """Return the detections for one image's `views`, from a regression without `excluded_fold`, if given."""
        excluded_folds = () if excluded_fold is None else (excluded_fold,)
        predictions = [self.regression.predict_view(view, excluded_folds) for view in views]
        return self._detect_data_classes(predictions)

    def build_model(self) -> Model:
        model = copy_model(self.network)
        self.regression.install_head(model, self.calibration)
        model.config.score_threshold = self.score_threshold
        return model

    def create_summary(self, *, train_images: int, validation_images: int | None) -> TrainingSummary:
        scores = self.reported_scores
        without_sam = self.scores_without_sam if scores else None
        return TrainingSummary(
            method="fine-tuned" if self.schedule else "solved",
            tuned_backbone=self.has_tuned_backbone,
            train_images=train_images,
            validation_images=validation_images,
            schedule=self.schedule,
            epoch=self.schedule.epochs if self.schedule else 0,
            history=self.history,
            scored_images=self.scored_image_count if scores else 0,
            scores=get_scalar_metrics(scores or {}) | {"score_threshold": self.score_threshold},
            scores_without_sam=get_scalar_metrics(without_sam) if without_sam else without_sam,
        )

    def _detect_data_classes(
        self, predictions: Sequence[ViewPrediction], *, use_sam: bool = True
    ) -> Detections:
        """Return the detections without the retained classes, for which the images have no labels."""
        detections = compute_calibrated_detections(
            predictions, self.calibration, self.processor, use_sam=use_sam
        )
        return detections[~self.regression.prior.is_retained[detections.labels]]

    def _find_best_threshold(self) -> float:
        """Choose the threshold for the classes that the prior has not calibrated."""
        is_uncalibrated = ~self.regression.prior.is_calibrated
        ground_truths = [
            ground_truth[is_uncalibrated[ground_truth.labels]] for ground_truth in self.ground_truths
        ]
        if not any(ground_truth.is_evaluated.any() for ground_truth in ground_truths):
            return self.score_threshold
        detections = [
            view_detections[is_uncalibrated[view_detections.labels]] for view_detections in self.detections
        ]
        return find_robust_threshold(detections, ground_truths, self.score_threshold)

    def _compute_scores(self, detections: Sequence[Detections]) -> dict[str, Any] | None:
        """Score the views that may be reported or, if there are none, all held-out views."""
        indices = [index for index, (assignment, _) in enumerate(self.held_out) if assignment.is_scored]
        indices = indices or list(range(len(self.held_out)))
        ground_truths = [self.ground_truths[index] for index in indices]
        if not any(ground_truth.is_evaluated.any() for ground_truth in ground_truths):
            return None
        names = list(self.network.config.id2label.values())
        return score_detections([detections[index] for index in indices], ground_truths, names)
