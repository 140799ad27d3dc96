"""Stages that set `TrainingState.held_out`, if the run has scores that may be reported."""

from cascade_hqp.detector import Detector
from cascade_hqp.prediction.dataset_inference import predict_dataset
from cascade_hqp.training.held_out import evaluate_held_out
from cascade_hqp.training.kernel_head.sources import DatasetViewSource
from cascade_hqp.training.pipeline import TrainingState


def evaluate_kernel_fit(state: TrainingState) -> None:
    """Analyze the predictions from which the fit's reported scores come, without running the model again."""
    fit = state.kernel_fit
    assert isinstance(state.views, DatasetViewSource)
    if not fit.reported_scores:
        return
    assignments = [assignment for assignment, _ in fit.held_out]
    indices = [index for index, assignment in enumerate(assignments) if assignment.is_scored]
    state.held_out = evaluate_held_out(
        state.views.train if state.data.validation is None else state.data.validation,
        [fit.detections[index] for index in indices],
        fit.score_threshold,
        rows=[assignments[index].image_index for index in indices],
        ground_truths=[fit.ground_truths[index] for index in indices],
    )


def evaluate_network(state: TrainingState) -> None:
    """Run the trained model on the validation images, and analyze its predictions."""
    validation = state.data.validation
    if validation is None or not state.data.is_validation_scored:
        return
    detections = predict_dataset(Detector(state.model, state.processor), validation)
    state.held_out = evaluate_held_out(validation, detections, state.model.config.score_threshold)
