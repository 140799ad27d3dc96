"""Several detectors on the same images and classes, with an interval for each difference in AP."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.evaluation.scoring import Evaluation
from cascade_hqp.io.atomic import write_file
from cascade_hqp.metrics.bootstrap import compute_interval, compute_weighted_ap, sample_image_weights
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.scores import compute_scores_and_curves

_MIN_IMAGES_FOR_INTERVAL = 2
_MIN_IMAGES_FOR_COVERAGE = 30


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_evaluations`.

    Attributes:
        scores: `differences` (for each model after the first, `ap` minus the first's and its 95% `interval`),
            `models` (the result of `score_detections` for each), `split`, `images` and `classes`.
        notes: Caveats to show with the scores.
    """

    scores: dict[str, Any]
    notes: list[str]

    def save_scores(self, path: Path) -> None:
        """Write `scores` as JSON."""
        write_file(path, json.dumps(self.scores, indent=2, ensure_ascii=False) + "\n")


def compare_evaluations(evaluations: Mapping[str, Evaluation]) -> Comparison:
    """Score named evaluations of one split again, on the images and classes that all of them scored.

    The intervals come from a paired bootstrap: every model is scored on the same resamples of the images.

    Raises:
        InputError: If the evaluations are of different data, or have no object in common.
    """
    settings = {
        (
            evaluation.scores["split"],
            tuple(evaluation.scores["per_class"]),
            evaluation.scores["max_detections"],
        )
        for evaluation in evaluations.values()
    }
    if len(evaluations) < 2 or len(settings) > 1:
        raise InputError("Expected two evaluations or more, with the same split, classes and max_detections.")
    ((split, names, max_detections),) = settings
    rows = sorted(set.intersection(*(set(evaluation.rows) for evaluation in evaluations.values())))
    excluded_classes = sorted(
        {
            name
            for evaluation in evaluations.values()
            for name in evaluation.scores["unmatched_classes"]["dataset"]
        }
    )
    labels = [label for label, name in enumerate(names) if name not in excluded_classes]
    results_by_model = {
        name: _filter_results(evaluation, rows, labels) for name, evaluation in evaluations.items()
    }
    first_results = next(iter(results_by_model.values()))
    labelled_image_count = len(
        np.unique(first_results.ground_truth_image_indices[first_results.ground_truth.is_evaluated])
    )
    if not labelled_image_count:
        raise InputError(
            "No labelled object is of a class that every model has, in an image that none was trained on. "
            "Check --class-map, --split and --limit."
        )
    models = {
        name: compute_scores_and_curves(results, names, max_detections)[0]
        for name, results in results_by_model.items()
    }
    has_interval = labelled_image_count >= _MIN_IMAGES_FOR_INTERVAL
    intervals = _estimate_intervals(results_by_model, len(names), max_detections) if has_interval else {}
    baseline = next(iter(models.values()))
    others = list(models.items())[1:]
    scores = {
        "differences": {
            name: {"ap": model["ap"] - baseline["ap"], "interval": intervals.get(name)}
            for name, model in others
        },
        "split": split,
        "images": len(rows),
        "classes": [name for name, row in baseline["per_class"].items() if row["objects"]],
        "models": models,
    }
    return Comparison(scores, _collect_notes(evaluations, excluded_classes, labelled_image_count))


def _filter_results(evaluation: Evaluation, rows: list[int], labels: list[int]) -> FlattenedResults:
    """Return the results of `evaluation` for the dataset's `rows`, renumbered from 0, and `labels`."""
    results = evaluation.flattened
    is_shared = np.isin(evaluation.rows, rows)
    new_indices = is_shared.cumsum() - 1
    detection_mask = is_shared[results.detection_image_indices] & np.isin(results.detections.labels, labels)
    ground_truth_mask = is_shared[results.ground_truth_image_indices] & np.isin(
        results.ground_truth.labels, labels
    )
    return FlattenedResults(
        results.detections[detection_mask],
        new_indices[results.detection_image_indices[detection_mask]],
        results.ground_truth[ground_truth_mask],
        new_indices[results.ground_truth_image_indices[ground_truth_mask]],
        len(rows),
    )


def _estimate_intervals(
    results_by_model: Mapping[str, FlattenedResults], class_count: int, max_detections: int
) -> dict[str, list[float]]:
    """Return, for each model after the first, the interval of its AP minus the first's."""
    weights = sample_image_weights(next(iter(results_by_model.values())).image_count)
    aps = {
        name: compute_weighted_ap(results, class_count, max_detections, weights)
        for name, results in results_by_model.items()
    }
    baseline = aps.pop(next(iter(aps)))
    return {name: list(compute_interval(ap - baseline)) for name, ap in aps.items()}


def _collect_notes(
    evaluations: Mapping[str, Evaluation], excluded_classes: list[str], labelled_image_count: int
) -> list[str]:
    notes = [f"{name}: {note}" for name, evaluation in evaluations.items() for note in evaluation.notes]
    if excluded_classes:
        notes.append(
            f"Not compared, because a model lacks the class: {format_truncated_list(excluded_classes, limit=10)}."
        )
    if len({tuple(evaluation.rows) for evaluation in evaluations.values()}) > 1:
        notes.append("An image that is left out for one model is left out for all.")
    if _MIN_IMAGES_FOR_INTERVAL <= labelled_image_count < _MIN_IMAGES_FOR_COVERAGE:
        notes.append(f"Only {labelled_image_count} images have objects, so the interval may be too narrow.")
    return notes
