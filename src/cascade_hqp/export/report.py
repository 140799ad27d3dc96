"""What an exported file scores beside its checkpoint."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector
from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.io.provenance import read_checkpoint_file

if TYPE_CHECKING:
    from datasets import DatasetDict

MAX_SCORED_IMAGES = 100


@dataclass(frozen=True)
class ExportReport:
    """`agreement` is the result of `compute_mean_agreement`, and `messages` are sentences for the user."""

    agreement: float
    messages: list[str]


def compare_scores(checkpoint: AnyPath, export_directory: Path, splits: DatasetDict) -> str:
    """Score the exported file and the unmodified checkpoint on the same images, and describe both APs.

    Raises:
        InputError: If `splits` has no true labels of the model's classes.
    """
    # This imports `datasets`, which takes seconds.
    from cascade_hqp.evaluation.inference import evaluate_detector

    exported = Detector.from_pretrained(export_directory, "cpu")
    options: dict[str, Any] = {"limit": MAX_SCORED_IMAGES}
    try:
        evaluation = evaluate_detector(exported, splits, **options)
    except InputError:  # If the cause is not that all are training images, the second call raises it again.
        options["include_training_images"] = True
        evaluation = evaluate_detector(exported, splits, **options)
    reference = Detector.from_pretrained(checkpoint)
    reference_ap = evaluate_detector(reference, splits, **options).scores["ap"]
    images = f"{len(evaluation.dataset):,} labelled images"
    if "include_training_images" in options:
        images += " that the model was trained on, which inflates both scores"
    reference_name = "the checkpoint with SAM" if reference.proposal_settings else "the checkpoint"
    return f"On {images}, the file scores {_format_ap_change(evaluation.scores['ap'], reference_ap, reference_name)}."


def describe_sam_cost(checkpoint: AnyPath) -> str:
    """Describe the held-out AP that `train` measured with and without SAM, for a checkpoint that uses SAM."""
    try:
        summary = json.loads(read_checkpoint_file(checkpoint, "training.json"))
        summary = summary.get("fusion") or summary
        change = _format_ap_change(summary["scores_without_sam"]["ap"], summary["scores"]["ap"], "with SAM")
    except (AttributeError, KeyError, TypeError, ValueError):
        return (
            "The file does not run SAM, which the checkpoint does, so it can score several AP less. "
            "To measure that, pass a labelled dataset to --check-on."
        )
    return f"The file does not run SAM. On the held-out images of `train`, the model without SAM scored {change}."


def _format_ap_change(ap: float, reference_ap: float, reference_name: str) -> str:
    return f"{100 * ap:.1f} AP ({reference_name}: {100 * reference_ap:.1f}; {100 * (ap - reference_ap):+.1f})"
