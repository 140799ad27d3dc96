"""A finished run on disk: the checkpoint, a model card, curves and the log."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import ModelCard

from cascade_hqp.io.cards import CARD_NAME, create_model_card_data, escape_markdown, format_public_model_name
from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.training.settings import Schedule

SUMMARY_NAME = "training.json"

TrainingHistory = Sequence[Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class FusionSummary:
    """How the nano branch is fused with the kernel head.

    Attributes:
        score_weight: The nano branch's weight in a score. `box_weight` is that in a box's edges.
        uses_sam: False if SAM added nothing, so that the checkpoint does not run it.
        scored_images: How many held-out images chose these settings and gave the scores, or 0 without scores.
        kernel_scores: The scores on those images without the branch.
    """

    score_weight: float
    box_weight: float
    uses_sam: bool
    score_threshold: float
    scored_images: int = 0
    kernel_scores: dict[str, float] | None = None
    scores: dict[str, float] | None = None
    scores_without_sam: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """How a model was made, and how well it does.

    Attributes:
        method: Whether only its kernel head was `solved`, or its network `fine-tuned` first, or all of it `trained`.
            A nano model is `distilled`.
        tuned_backbone: Whether a `fine-tuned` network has another backbone than its starting checkpoint.
        validation_images: How many images the scores come from, or None if they are cross-validated.
        model_labelled_images: How many of the `train_images` have labels that a model made.
        scored_images: How many held-out images count in the scores.
        score_note: Why there are no scores, if so.
        horizontal_flip: Whether mirror images keep their labels, or None if that was not established.
        retained_classes: The starting checkpoint's classes that the data lacks. The scores exclude them.
        scores: COCO's figures, `voc07_map50` and `score_threshold`. Only the last if `scored_images` is 0.
        scores_without_sam: The same with the model's own proposals alone, where that was measured.
        fusion: The nano branch's weights and scores. The other scores are those of the model without that branch.
        teacher_scores: A nano model's teacher on the same images. Both it and `scores` have an image's `seconds`.
        unlabelled_images: How many images the teacher labelled.
        epoch: The epoch that the weights are from, or 0 without a `schedule`.
        history: Trainer's log.
    """

    method: Literal["solved", "fine-tuned", "trained", "distilled"]
    tuned_backbone: bool = False
    train_images: int
    validation_images: int | None = None
    model_labelled: bool = False
    model_labelled_images: int = 0
    scored_images: int = 0
    score_note: str | None = None
    horizontal_flip: bool | None = None
    retained_classes: Sequence[str] = ()
    scores: dict[str, float]
    scores_without_sam: dict[str, float] | None = None
    fusion: FusionSummary | None = None
    teacher_scores: dict[str, float] | None = None
    unlabelled_images: int = 0
    schedule: Schedule | None = None
    epoch: int = 0
    history: TrainingHistory = ()


def save_checkpoint(
    directory: Path,
    model: Any,
    processor: CascadeHqpImageProcessor,
    summary: TrainingSummary,
    record: TrainingRecord,
) -> None:
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    record.save(directory)
    (directory / SUMMARY_NAME).write_text(json.dumps(asdict(summary), indent=1), encoding="utf-8")
    if summary.history:
        _plot_curves(summary.history, directory / "curves.png")
    card = ModelCard.from_template(
        create_model_card_data(),
        template_path=str(Path(__file__).with_name("card.md")),
        classes=", ".join(map(escape_markdown, model.config.id2label.values())),
        backbone=format_public_model_name(model.config.backbone_name),
        sam=format_public_model_name(processor.proposal_settings.model) if processor.use_sam else None,
        frozen=summary.method != "distilled" and model.config.freeze_backbone and not summary.tuned_backbone,
        zoom=processor.zoom,
        retained=", ".join(map(escape_markdown, summary.retained_classes)),
        **vars(summary),
    )
    card.save(directory / CARD_NAME)


def _plot_curves(history: TrainingHistory, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    logged = sorted({name for entry in history for name in entry})
    panels = {
        "Training loss": [name for name in logged if name.startswith("loss")],
        "Validation": [name for name in logged if name in ("eval_ap50", "eval_ap75", "eval_ap")],
    }
    panels = {title: names for title, names in panels.items() if names}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for number, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number)
        for name in names:
            points = [(entry["epoch"], entry[name]) for entry in history if name in entry]
            axes.plot(*zip(*points, strict=True), marker=".", label=name.removeprefix("eval_"))
        axes.set(title=title, xlabel="Epoch", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
