"""The last stage of every preset."""

from dataclasses import replace

from cascade_hqp.training.folds import explain_missing_scores
from cascade_hqp.training.pipeline import TrainingState


def complete_summary(state: TrainingState) -> None:
    """Add the facts that no training method decides, and remove any score that must not be reported."""
    summary = state.summary
    images = state.images
    if "ap" not in summary.scores:
        history = [
            {name: value for name, value in entry.items() if not name.startswith("eval_")}
            for entry in summary.history
        ]
        score_note = explain_missing_scores(images, state.inherited.record)
        summary = replace(summary, history=history, score_note=score_note)
    model_labelled_count = sum(image.is_model_labelled for image in images)
    state.summary = replace(
        summary,
        model_labelled=model_labelled_count > 0,
        model_labelled_images=model_labelled_count,
        horizontal_flip=state.is_flip_safe,
        retained_classes=state.inherited.retained_classes,
    )
