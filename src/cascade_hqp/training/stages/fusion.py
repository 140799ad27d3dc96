"""The stage that trains a nano network, and joins it to Cascade HQP-DETR as a branch."""

import copy
import logging
import math
from dataclasses import replace
from functools import partial

import torch
from accelerate.utils import broadcast_object_list

from cascade_hqp.data.schema import class_names, get_image_sizes
from cascade_hqp.detector import Detector
from cascade_hqp.model.fusion import NanoBranch, ScoredBoxes
from cascade_hqp.training.checkpoint import FusionSummary
from cascade_hqp.training.fusion_weights import FusionSample, FusionScorer, FusionWeights
from cascade_hqp.training.holdout_split import select_held_out_predictions
from cascade_hqp.training.inheritance import InheritedState
from cascade_hqp.training.initialization import initialize_detector
from cascade_hqp.training.kernel_head.calibration import ViewPrediction, compute_logit, find_robust_threshold
from cascade_hqp.training.nano.branch import create_branch, extract_nano_model, match_host_scale
from cascade_hqp.training.nano.initialization import adapt_nano_model
from cascade_hqp.training.pipeline import TrainingState, run_stages
from cascade_hqp.training.settings import TrainingSettings, create_nano_schedule, get_default_epochs
from cascade_hqp.training.stages import distillation

logger = logging.getLogger(__name__)

# A nano network whose held-out AP is under this fraction of the kernel head's has nothing to add.
_MIN_RELATIVE_AP = 0.15
# SAM takes most of the time of a prediction, so it must add this much AP.
MIN_SAM_GAIN = 0.005
# The fraction of SAM's gain for the kernel head alone that is expected to remain after the fusion.
_REMAINING_SAM_GAIN = 0.3


def train_nano_branch(state: TrainingState) -> None:
    """Train a nano network without some images, choose its weights on those, and then train it on all."""
    if not state.settings.nano or state.inherited.retained_classes:
        return
    student, input_size = _create_student_state(state)
    run_stages((distillation.collect_unlabelled, distillation.hold_out_images), student)
    predictions = [x for _, x in select_held_out_predictions(state, student.distillation.split)]
    if not any(prediction.get_ground_truth().is_evaluated.any() for prediction in predictions):
        logger.warning("Skipping the nano network, because no held-out image could validate it.")
        return
    _train_trial(state, student)

    # The two networks' scores are averaged, so their thresholds must be equal.
    thresholds = state.kernel_fit.score_threshold, student.model.config.score_threshold
    create_calibrated_branch = partial(
        create_branch,
        student.model,
        host_processor=state.processor,
        input_size=input_size,
        logit_offset=compute_logit(thresholds[0]) - compute_logit(thresholds[1]),
    )
    trial_branch = create_calibrated_branch(copy.deepcopy(state.model.config))
    samples = [_create_sample(state, prediction, trial_branch) for prediction in predictions]
    scorer = FusionScorer(samples, state.processor, class_names(state.data.train))
    # Rounding must not give the processes different decisions.
    (fusion,) = broadcast_object_list([_choose_fusion(state, student, scorer)])
    state.model.drop_nano_branch()
    if fusion is None:
        logger.info("The nano network adds nothing on the held-out images, so the model leaves it out.")
        return

    run_stages((distillation.train_on_all_images,), student)
    branch = create_calibrated_branch(state.model.config)
    branch.score_weights.fill_(fusion.score_weight)
    branch.box_weights.fill_(fusion.box_weight)
    state.model.model.nano = branch
    state.model.config.score_threshold = fusion.score_threshold
    state.processor = state.processor.with_settings(use_sam=fusion.uses_sam)
    state.inherited = replace(state.inherited, record=student.inherited.record)
    _update_summary(state, student, fusion)


def _create_student_state(state: TrainingState) -> tuple[TrainingState, int]:
    """Return the state of the nano network's own run, and its input size as a branch of the model."""
    settings, train = state.settings, state.data.train
    student_settings = TrainingSettings(
        preset="nano",
        keep_classes=False,
        unlabelled=settings.unlabelled,
        teacher=settings.teacher,
        proposals=settings.proposals,
        sam_model=settings.sam_model,
        flip=state.uses_flips,
        seed=settings.seed,
        report_to=settings.report_to,
    )
    if state.model.model.nano is None:
        model, processor = initialize_detector(student_settings, train, state.model.device)
    else:
        model = extract_nano_model(state.model)
        processor = adapt_nano_model(model, student_settings, train)
    processor, input_size = match_host_scale(processor, state.processor, get_image_sizes(train))
    student = TrainingState(student_settings, model, processor, state.on_progress)
    student.data = state.data
    student.work_directory = state.work_directory / "nano"
    student.feature_directory = state.feature_directory
    student.is_flip_safe = state.uses_flips
    record = state.inherited.record.merge(InheritedState.from_model(model, model.config.num_labels).record)
    student.inherited = replace(state.inherited, record=record)
    return student, input_size


def _train_trial(state: TrainingState, student: TrainingState) -> None:
    run = student.distillation
    if state.settings.epochs is not None:  # It scales both networks' schedules alike.
        image_count = len(student.data.train) + len(run.unlabelled_images)
        _, example_count = create_nano_schedule(student.settings, image_count)
        factor = state.settings.epochs / get_default_epochs(len(state.data.train))
        epochs = math.ceil(factor * example_count / image_count)
        student.settings = replace(student.settings, epochs=epochs)
    run.sam = state.processor.proposal_settings
    run.final_teacher = Detector(state.model, state.processor)
    run_stages(
        (
            *distillation.get_labelling_stages(student),
            distillation.cut_out_objects,
            distillation.train_student,
            distillation.calibrate_student,
        ),
        student,
    )


@torch.no_grad()
def _create_sample(state: TrainingState, prediction: ViewPrediction, branch: NanoBranch) -> FusionSample:
    def get_kernel_boxes(*, use_sam: bool) -> ScoredBoxes:
        logits, boxes = prediction.apply_calibration(
            state.kernel_fit.calibration, with_voting=True, use_sam=use_sam
        )
        return ScoredBoxes(logits[None].sigmoid(), boxes[None])

    crop = prediction.view.crop
    assert crop.tile is not None
    nano = branch(crop.inputs["pixel_values"].to(state.model.device, torch.float32))
    return FusionSample(
        get_kernel_boxes(use_sam=True),
        get_kernel_boxes(use_sam=state.kernel_fit.scores_without_sam is None),
        ScoredBoxes(nano.scores.cpu(), nano.boxes.cpu()),
        crop.tile,
        prediction.get_ground_truth(),
    )


def _choose_fusion(
    state: TrainingState, student: TrainingState, scorer: FusionScorer
) -> FusionSummary | None:
    """Return the weights, the threshold and whether to run SAM, or None to leave the nano network out."""
    fit = state.kernel_fit
    kernel_scores = scorer.compute_scores(FusionWeights(0, 0), use_sam=True)
    nano_ap = scorer.compute_scores(FusionWeights(1, 1), use_sam=False)["ap"]
    if nano_ap <= _MIN_RELATIVE_AP * kernel_scores["ap"]:
        return None
    weights = scorer.choose_weights()
    scores, scores_without_sam = (scorer.compute_scores(weights, use_sam=x) for x in (True, False))
    uses_sam = state.processor.use_sam
    if fit.scores and fit.scores_without_sam:
        # The kernel head's gain is measured on more images than the fusion's, so the estimate uses both.
        expected_gain = _REMAINING_SAM_GAIN * (fit.scores["ap"] - fit.scores_without_sam["ap"])
        measured_gain = max(scores["ap"], kernel_scores["ap"]) - scores_without_sam["ap"]
        uses_sam = (expected_gain + measured_gain) / 2 > MIN_SAM_GAIN
    detections = scorer.detect_objects(weights, use_sam=uses_sam)
    split = student.distillation.split
    fusion = FusionSummary(
        score_weight=weights.score,
        box_weight=weights.box,
        uses_sam=uses_sam,
        score_threshold=find_robust_threshold(detections, scorer.ground_truths, fit.score_threshold),
    )
    if not (split.is_validation_scored and fit.reported_scores):
        return fusion
    return replace(
        fusion,
        scored_images=len(split.validation or ()),
        kernel_scores=kernel_scores,
        scores=scores if uses_sam else scores_without_sam,
        scores_without_sam=scores_without_sam if uses_sam and fit.scores_without_sam else None,
    )


def _update_summary(state: TrainingState, student: TrainingState, fusion: FusionSummary) -> None:
    summary = state.summary
    state.summary = replace(
        summary,
        scores=summary.scores | {"score_threshold": fusion.score_threshold},
        fusion=fusion,
        unlabelled_images=student.summary.unlabelled_images,
    )
