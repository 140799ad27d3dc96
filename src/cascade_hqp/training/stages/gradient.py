"""Training of Cascade HQP-DETR by gradient descent on a dataset's rows."""

import logging
from collections.abc import Mapping
from typing import Any

from datasets import Dataset
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.training.checkpoint import TrainingHistory, TrainingSummary
from cascade_hqp.training.dataset import TrainingDataset
from cascade_hqp.training.inheritance import freeze_retained_classes
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.scoring import DetectionMetrics, estimate_ap_noise
from cascade_hqp.training.settings import Schedule, create_schedule
from cascade_hqp.training.trainer_runner import run_trainer

logger = logging.getLogger(__name__)


def train_network(state: TrainingState) -> None:
    """Train the whole network without a kernel head, and keep the epoch that validates best, or the last."""
    model, data = state.model, state.data
    assert data.validation is not None
    if state.inherited.retained_classes and model.model.kernel_head is not None:
        raise InputError(
            "This preset removes the kernel head, which scores the classes of --init that the data lacks. "
            "Leave out --preset, or add --no-keep-classes."
        )
    schedule = create_schedule(
        state.settings, len(data.train), pretrained=False, horizontal_flip=state.uses_flips
    )
    logger.info(
        f"Training on {len(data.train):,} images for {schedule.epochs} epochs, "
        f"validating on {len(data.validation):,}."
    )
    model.drop_kernel_head()  # Its centers are features of the backbone, which may change.
    history = train_on_rows(state, "all", model, schedule, data.train, data.validation)
    entry = _select_log_entry(state, history, data.validation)
    if not state.inherited.retained_classes:
        model.config.score_threshold = entry["eval_score_threshold"]
    scores = {
        name.removeprefix("eval_"): value
        for name, value in entry.items()
        if data.is_validation_scored and name.startswith(("eval_ap", "eval_ar", "eval_voc"))
    }
    state.summary = TrainingSummary(
        method="trained",
        train_images=len(data.train),
        validation_images=len(data.validation),
        scored_images=len(data.validation) if data.is_validation_scored else 0,
        scores=scores | {"score_threshold": model.config.score_threshold},
        schedule=schedule,
        epoch=round(entry["epoch"]),
        history=history,
    )


def train_on_rows(
    state: TrainingState,
    run_name: str,
    model: Model,
    schedule: Schedule,
    train: Dataset,
    validation: Dataset | None = None,
) -> TrainingHistory:
    """Train `model` in place on augmented views of `train`, leaving the retained classes unchanged."""
    settings, processor = state.settings, state.processor
    # On a GPU the backbone is cheap, and new views in every epoch are worth more than cached ones.
    is_cached = (
        model.device.type == "cpu" and model.config.freeze_backbone and "height" in dict(processor.size)
    )
    cache = state.views.cache if is_cached else None
    examples = TrainingDataset(
        train,
        processor,
        augmentation=schedule.augmentation,
        view_count=schedule.cached_views if is_cached else None,
        cache=cache,
        seed=settings.seed,
    )
    options: dict[str, Any] = {}
    if validation is not None:
        options = {
            "eval_dataset": TrainingDataset(validation, processor, cache=cache),
            "compute_metrics": DetectionMetrics(processor, list(model.config.id2label.values())),
            "prints_scores": state.data.is_validation_scored,
            "callbacks": [EarlyStoppingCallback(settings.patience)] if settings.patience else [],
        }
    retained_count = len(state.inherited.retained_classes)
    with freeze_retained_classes(
        model, retained_count, trains_proposals=bool(settings.model.get("proposal_head"))
    ):
        # A backbone has weights that its features don't use, such as DINOv2's mask token.
        has_unused_parameters = not model.config.freeze_backbone
        history = run_trainer(
            state, run_name, model, examples, schedule, has_unused_parameters=has_unused_parameters, **options
        )
        if validation is not None:  # Trainer has saved both the best weights and the last.
            step = _select_log_entry(state, history, validation)["step"]
            weights_file = state.work_directory / run_name / f"checkpoint-{step}" / "model.safetensors"
            model.load_state_dict(load_file(weights_file))
    return history


def _select_log_entry(
    state: TrainingState, history: TrainingHistory, validation: Dataset
) -> Mapping[str, float]:
    """Return the log entry of the weights to keep.

    Only the last weights have had the whole schedule, so earlier ones must score better by more than noise.
    """
    entries = [entry for entry in history if "eval_ap" in entry]
    best, last = max(entries, key=lambda entry: entry["eval_ap"]), entries[-1]
    is_better = best["eval_ap"] > last["eval_ap"] + estimate_ap_noise(get_ground_truths(validation))
    return best if is_better and state.settings.keep == "best" else last
