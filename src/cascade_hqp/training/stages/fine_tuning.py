"""The stage that fine-tunes the network under a fitted kernel head, and keeps it if it validates better."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from accelerate.utils import broadcast_object_list

from cascade_hqp.core.errors import InputError
from cascade_hqp.training.checkpoint import TrainingHistory
from cascade_hqp.training.data import HELD_OUT_IMAGES
from cascade_hqp.training.dataset import count_examples_per_image
from cascade_hqp.training.folds import FOLD_COUNT
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.kernel_head.calibration import FINE_TUNED_LOGIT_WEIGHTS
from cascade_hqp.training.kernel_head.fitting import KernelHeadFit, ViewAssignment
from cascade_hqp.training.kernel_head.sources import DatasetViewSource
from cascade_hqp.training.kernel_head.views import DecodedView, decode_crop
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.scoring import estimate_ap_noise
from cascade_hqp.training.settings import Schedule, create_schedule
from cascade_hqp.training.stages.gradient import train_on_rows

logger = logging.getLogger(__name__)

# Fractions of the schedule: for all trials together, and for the run on all images that follows them.
_TRIALS_FRACTION, _FINAL_FRACTION = 0.6, 0.5


def supports_fine_tuning(model: Model) -> bool:
    """Whether the kernel head stays valid: it needs a frozen backbone, and queries that depend only on their box."""
    return model.config.freeze_backbone and not model.config.self_attention


def fine_tune_network(state: TrainingState) -> None:
    """Replace `kernel_fit` by one with a fine-tuned network, unless that does worse on the held-out images."""
    if not state.model.config.freeze_backbone:
        raise InputError(
            "The base preset needs freeze_backbone=true. To train the backbone, use --preset small."
        )
    if not state.kernel_fit.scores:
        logger.warning("Skipping fine-tuning, because no held-out image could validate it.")
        return
    example_count = len(state.data.train) * count_examples_per_image(state.data.train, state.processor)
    schedule = create_schedule(
        state.settings, example_count, pretrained=True, horizontal_flip=state.uses_flips
    )
    fine_tune = _fine_tune_after_trials if state.data.validation is None else _fine_tune_with_validation
    result = fine_tune(state, schedule)
    if result is not None:
        fit, history = result
        state.kernel_fit = replace(fit, schedule=schedule, history=history)


def _fine_tune_with_validation(
    state: TrainingState, schedule: Schedule
) -> tuple[KernelHeadFit, TrainingHistory] | None:
    assert isinstance(state.views, DatasetViewSource)
    network, regression = state.views.networks.create_network(), state.kernel_fit.regression
    logger.info(f"Fine-tuning for {schedule.epochs} epochs.")
    validation = state.data.validation if state.settings.patience else None
    history = train_on_rows(state, "all", network, schedule, state.views.train, validation)
    held_out = regression.predict_held_out(_decode_held_out_views(state, network, [0]))
    fit = KernelHeadFit.from_regression(
        network, state.processor, regression, held_out, FINE_TUNED_LOGIT_WEIGHTS
    )
    return (fit, history) if is_improvement(state, fit, state.kernel_fit, "fine-tuned") else None


def _fine_tune_after_trials(
    state: TrainingState, schedule: Schedule
) -> tuple[KernelHeadFit, TrainingHistory] | None:
    """Predict each held-out image by a trial that excluded it, and then continue from the trials' mean weights.

    With many images, one trial excludes all that are held out. Otherwise two trials exclude half each.
    """
    views, regression = state.views, state.kernel_fit.regression
    assert isinstance(views, DatasetViewSource)
    logger.info("Fine-tuning without the held-out images.")
    network = views.networks.create_network()
    unfolded_count = sum(assignment.fold is None for assignment in views.assignments)
    trial_count = 1 if unfolded_count >= HELD_OUT_IMAGES[-1] else 2
    trial_weights, trial_views, baseline_predictions, trial_predictions = [], [], [], []
    for trial_index in range(trial_count):
        folds = tuple(range(trial_index, FOLD_COUNT, trial_count))
        trial = views.networks.create_network(folds)
        rows = views.train.select([x.image_index for x in views.assignments if x.fold not in folds])
        fraction = _TRIALS_FRACTION / trial_count * len(views.train) / len(rows)
        train_on_rows(state, f"trial-{trial_index}", trial, _shorten_schedule(schedule, fraction), rows)
        trial_weights.append(trial.state_dict())
        decoded_views = list(_decode_held_out_views(state, trial, folds))
        trial_views += decoded_views
        # Exclude the same folds from the ridge baseline as from the trial.
        baseline_views = [pair for pair in regression.held_out_views if pair[0].fold in folds]
        baseline_predictions += regression.predict_held_out(baseline_views, folds)
        trial_predictions += regression.predict_held_out(decoded_views, folds)

    calibrate_fit = partial(KernelHeadFit.from_regression, network, state.processor, regression)
    tuned, baseline = (
        calibrate_fit(trial_predictions, FINE_TUNED_LOGIT_WEIGHTS),
        calibrate_fit(baseline_predictions),
    )
    if not _compute_mean_ap(baseline):  # Half of the folds are too few to learn the other half's classes.
        tuned = calibrate_fit(regression.predict_held_out(trial_views), FINE_TUNED_LOGIT_WEIGHTS)
        baseline = state.kernel_fit
    # The trials are short, so they must lose by more than noise to rule out the full run.
    if not is_improvement(
        state, tuned, baseline, "fine-tuned", estimate_ap_noise(state.kernel_fit.ground_truths)
    ):
        return None
    logger.info("Fine-tuning on all images.")
    network.load_state_dict(
        {name: torch.stack([x[name].float() for x in trial_weights]).mean(0) for name in trial_weights[0]}
    )
    history = train_on_rows(state, "all", network, _shorten_schedule(schedule, _FINAL_FRACTION), views.train)
    return calibrate_fit(regression.predict_held_out(trial_views), FINE_TUNED_LOGIT_WEIGHTS), history


def is_improvement(
    state: TrainingState, tuned: KernelHeadFit, baseline: KernelHeadFit, description: str, margin: float = 0
) -> bool:
    """Return whether to keep `tuned`, which the log names by `description`."""
    baseline_ap, tuned_ap = _compute_mean_ap(baseline), _compute_mean_ap(tuned)
    if baseline.reported_scores and (baseline_ap or tuned_ap):
        logger.info(
            f"Held-out AP, with and without SAM: {baseline_ap:.1%} before, {tuned_ap:.1%} {description}."
        )
    # Every process makes the same comparison, but rounding must not give them different decisions.
    return broadcast_object_list([state.settings.keep == "last" or tuned_ap + margin > baseline_ap])[0]


def _decode_held_out_views(
    state: TrainingState, network: Model, folds: Sequence[int]
) -> Iterator[tuple[ViewAssignment, DecodedView]]:
    """Decode the regression's held-out views of `folds` again, with another `network`."""
    held_out_views = state.kernel_fit.regression.held_out_views
    for assignment in dict.fromkeys(x for x, _ in held_out_views if x.fold in folds):
        for crop in state.views.generate_crops(assignment):
            yield assignment, decode_crop(network, crop)


def _compute_mean_ap(fit: KernelHeadFit) -> float:
    """Average the AP with SAM and without, since `export` and `--no-sam` use the same checkpoint."""
    return fmean([scores["ap"] for scores in (fit.scores, fit.scores_without_sam) if scores] or [0])


def _shorten_schedule(schedule: Schedule, fraction: float) -> Schedule:
    """Return a schedule of fewer epochs, which cycles through the same cached views."""
    return replace(schedule, epochs=max(round(fraction * schedule.epochs), 1))
