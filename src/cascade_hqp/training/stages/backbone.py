"""The stages that fine-tune the backbone too, and keep that network if it validates better."""

import copy
import logging
from dataclasses import replace

from cascade_hqp.training.backbone_tuning import train_with_backbone
from cascade_hqp.training.holdout_split import select_held_out_predictions, split_held_out_images
from cascade_hqp.training.kernel_head.calibration import FINE_TUNED_LOGIT_WEIGHTS
from cascade_hqp.training.nano.sources import read_annotated_images
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.settings import create_backbone_schedule
from cascade_hqp.training.stages.fine_tuning import is_improvement
from cascade_hqp.training.stages.fusion import MIN_SAM_GAIN
from cascade_hqp.training.stages.kernel_head import fit_assigned_views
from cascade_hqp.training.stages.preparation import create_view_source

logger = logging.getLogger(__name__)

# Fewer images overfit the backbone. On a CPU it takes hours, which only more images repay.
_MIN_GPU_IMAGES, _MIN_CPU_IMAGES = 50, 300


def fine_tune_backbone(state: TrainingState) -> None:
    """Replace `kernel_fit` by one on a fine-tuned backbone, unless that does worse on the held-out images.

    Gradient descent leaves out the images that the nano network's trial does. The kernel head is fitted to all.
    """
    if not _should_fine_tune(state):
        return
    split = split_held_out_images(state.data, state.inherited.record, state.settings.seed)
    baseline = replace(state.kernel_fit, held_out=select_held_out_predictions(state, split))
    if not baseline.scores:
        logger.warning("Keeping the backbone frozen, because no held-out image could validate another.")
        return
    held_out = {assignment for assignment, _ in baseline.held_out}
    folds = {
        assignment.fold for assignment in held_out if assignment.is_training and assignment.fold is not None
    }
    schedule, example_count = create_backbone_schedule(
        state.settings, len(state.data.train), state.model.device
    )
    logger.info(f"Fine-tuning the backbone on {len(split.train):,} images. --no-tune-backbone skips this.")
    tuned = copy.copy(state)
    tuned.model, history = train_with_backbone(
        state,
        state.views.networks.create_network(folds),
        read_annotated_images(split.train),
        schedule,
        example_count,
    )

    tuned.feature_directory = state.work_directory / "features"  # No other run has this backbone.
    create_view_source(tuned)
    tuned.views.fits_probe = False
    tuned.views.assignments = [
        assignment if assignment in held_out else replace(assignment, is_held_out=False, is_scored=False)
        for assignment in state.views.assignments
    ]
    fit = fit_assigned_views(tuned, logit_weights=FINE_TUNED_LOGIT_WEIGHTS)
    if is_improvement(state, fit, baseline, "with a fine-tuned backbone"):
        state.views = tuned.views
        state.kernel_fit = replace(fit, schedule=schedule, history=history, has_tuned_backbone=True)


def drop_unneeded_sam(state: TrainingState) -> None:
    """Save a fine-tuned backbone's checkpoint without SAM if that adds nothing. A nano branch decides by itself."""
    summary = state.summary
    if not summary.tuned_backbone or summary.fusion or not summary.scores_without_sam:
        return
    if summary.scores["ap"] - summary.scores_without_sam["ap"] <= MIN_SAM_GAIN:
        logger.info("SAM adds nothing to this model, so the checkpoint does not run it.")
        state.processor, state.sam_seconds = state.processor.with_settings(use_sam=False), None
        state.summary = replace(summary, scores=summary.scores | summary.scores_without_sam)


def can_fine_tune_backbone(state: TrainingState) -> bool:
    """Retained classes need the old backbone, and mosaics have no proposals but those of a proposal head."""
    return not state.inherited.retained_classes and state.model.config.proposal_head


def _should_fine_tune(state: TrainingState) -> bool:
    if not can_fine_tune_backbone(state):
        return False
    if state.settings.tune_backbone is not None:
        return state.settings.tune_backbone
    min_count = _MIN_CPU_IMAGES if state.model.device.type == "cpu" else _MIN_GPU_IMAGES
    return len(state.data.train) >= min_count
