"""Scores and error analysis for the output of any detector."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset, DatasetDict

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.crowds import require_objects
from cascade_hqp.data.formats.results import (
    SavedResults,
    is_generated_results_file,
    read_results,
    to_coco_results,
)
from cascade_hqp.data.formats.results_images import WrongSplitError
from cascade_hqp.data.formats.results_paths import find_results, read_model_name
from cascade_hqp.data.pairing import ClassMapping
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.schema import (
    class_names,
    get_coco_category_ids,
    get_column,
    get_ground_truth_arrays,
    get_image_ids,
)
from cascade_hqp.evaluation.selection import ImageSelection, find_training_rows, rank_splits, select_images
from cascade_hqp.io.atomic import write_file
from cascade_hqp.metrics.coco import CocoCurves
from cascade_hqp.metrics.error_analysis import ErrorAnalysis, analyze_errors
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.scores import MAX_DETECTIONS, compute_scores_and_curves
from cascade_hqp.metrics.threshold import find_best_threshold
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections

MISS_CAUSES = {
    "no_proposal": "SAM proposed no box for it, and the model has none either",
    "wrong_class": "it was given another class",
    "low_score": "it scored below the threshold",
    "no_box": "no box of its class fits it",
}

# A minimum score above this suggests that the detections were already filtered by a threshold.
_MAX_UNFILTERED_MIN_SCORE = 0.1


@dataclass(frozen=True)
class Evaluation:
    """A detector's result on a dataset.

    Attributes:
        scores: Those of `score_detections`, and `split`, `images`, `training_images`,
            `model_labelled_images`, `at_threshold`, `unmatched_classes` and, for saved results, `class_id_note`.
        dataset: The images that were scored.
        rows: Their indices in the split.
    """

    scores: dict[str, Any]
    dataset: Dataset
    rows: list[int]
    flattened: FlattenedResults
    curves: CocoCurves
    errors: ErrorAnalysis

    @cached_property
    def detections(self) -> list[Detections]:
        """One for each image, labelled with the dataset's classes."""
        import torch

        from cascade_hqp.structures.detections import Detections

        return [
            Detections(
                torch.tensor(part.boxes_xyxy).float(),
                torch.tensor(part.scores).float(),
                torch.tensor(part.labels),
            )
            for part in self._split_detections()
        ]

    def _split_detections(self) -> list[DetectionArrays]:
        return self.flattened.detections.split(
            np.bincount(self.flattened.detection_image_indices, minlength=self.flattened.image_count)
        )

    @property
    def notes(self) -> list[str]:
        """Caveats to show with the scores."""
        return [*_describe_inputs(self.scores), *self._describe_classes(), *self._describe_detections()]

    def _describe_classes(self) -> list[str]:
        """Return the notes on classes that are unmatched or never detected."""
        unmatched = self.scores["unmatched_classes"]
        detected_labels = set(np.unique(self.flattened.detections.labels).tolist())
        undetected = [
            name
            for label, (name, row) in enumerate(self.scores["per_class"].items())
            if row["objects"] and label not in detected_labels
        ]
        names_by_heading = {
            "Not scored, because the model has no class of that name (see --class-map)": unmatched["dataset"],
            "Ignored, because the dataset has no class of that name": unmatched["model"],
            "Never detected, so scored 0": undetected,
        }
        return [
            f"{heading}: {format_truncated_list(names, limit=10)}."
            for heading, names in names_by_heading.items()
            if names
        ]

    def _describe_detections(self) -> list[str]:
        """Return the notes on detections that are absent, or were dropped by a limit or a threshold."""
        results = self.flattened
        limit = self.scores["max_detections"]
        notes = []
        empty_image_count = results.image_count - len(np.unique(results.detection_image_indices))
        if empty_image_count:
            notes.append(
                f"No detections at all in {empty_image_count:,} of {self.scores['images']:,} images."
            )
        if self.scores["detections_over_limit"]:
            notes.append(
                f"COCO's figures leave out {self.scores['detections_over_limit']:,} detections beyond "
                f"{limit} for one class in one image. Raise --max-detections."
            )
        max_object_count = int(np.bincount(results.ground_truth_image_indices).max())
        if max_object_count > limit:
            notes.append(
                f"One image has {max_object_count} objects, more than the limit of {limit} detections. "
                "Raise --max-detections."
            )
        min_score = float(results.detections.scores.min()) if len(results.detections) else 0.0
        if min_score > _MAX_UNFILTERED_MIN_SCORE:
            notes.append(f"The lowest score is {min_score:.2f}. If a threshold cut the rest, AP is too low.")
        return notes

    def save_scores(self, path: Path) -> None:
        """Write `scores` as JSON."""
        write_file(path, json.dumps(self.scores, indent=2, ensure_ascii=False) + "\n")

    def save_results(self, path: Path) -> None:
        """Write `detections` as COCO results with the dataset's own ids."""
        names = class_names(self.dataset)
        category_ids = get_coco_category_ids(self.dataset)
        image_ids = get_image_ids(self.dataset)
        file_names = get_column(self.dataset, "file_name")
        results: list[Any] = []
        for image_id, file_name, detections in zip(
            image_ids, file_names, self._split_detections(), strict=True
        ):
            results.extend(
                map(json.dumps, to_coco_results(image_id, file_name, detections, names, category_ids))
            )
        write_file(path, "[\n" + ",\n".join(results) + "\n]\n")


def _describe_inputs(scores: Mapping[str, Any]) -> list[str]:
    """Return the notes on which images were scored and on how class ids were read."""
    training = scores["training_images"]
    model_labelled = scores["model_labelled_images"]
    notes = []
    if training["scored"]:
        notes.append(
            f"The model was trained on {training['scored']:,} of these images, so its scores are too high."
        )
    if training["left_out"]:
        notes.append(f"Left out {training['left_out']:,} images that the model was trained on.")
    if model_labelled["scored"]:
        notes.append(
            f"{model_labelled['scored']:,} of these images are model-labelled: "
            "the scores measure agreement, not accuracy."
        )
    if model_labelled["left_out"]:
        notes.append(f"Left out {model_labelled['left_out']:,} model-labelled images.")
    if scores.get("class_id_note"):
        notes.append(scores["class_id_note"])
    if scores["split"] == "train" and not scores["knows_training_images"]:
        notes.append(
            "This is the train split, and no list of the model's training images was found. "
            "If it was trained on these, the scores are too high."
        )
    return notes


def is_evaluation_file(path: Path) -> bool:
    """Return whether `path` is a generated report, scores or results file, which may be overwritten."""
    with path.open("rb") as file:
        is_scores = file.read(32).split()[:2] in ([b"{", b'"ap":'], [b"{", b'"differences":'])
    return path.suffix == ".html" or is_scores or is_generated_results_file(path)


def evaluate_results(
    path: str | PathLike[str],
    dataset: Dataset | DatasetDict,
    *,
    class_map: Mapping[str, str] | None = None,
    threshold: float | None = None,
    max_detections: int = MAX_DETECTIONS,
    limit: int | None = None,
    include_training_images: bool = False,
    include_model_labels: bool = False,
) -> Evaluation:
    """Score a file or directory of saved detections like `evaluate_detector`.

    Of several splits it takes the first that holds the images of the results.
    """
    path = find_results(Path(path)) or Path(path)
    split, dataset, saved_results = _read_results_for_best_split(path, dataset)
    names = class_names(dataset)
    model_name = read_model_name(path)
    class_mapping = ClassMapping(saved_results.names, names, class_map)
    selection = select_images(
        dataset,
        find_training_rows(model_name, dataset),
        limit=limit,
        include_training_images=include_training_images,
        include_model_labels=include_model_labels,
    )
    detections = [class_mapping.remap_labels(saved_results.detections[row]) for row in selection.rows]
    dataset = dataset.select(selection.rows, keep_in_memory=True)
    ground_truths, unscored_classes = get_scorable_ground_truths(
        dataset, class_mapping.matched if saved_results.has_all_classes else range(len(names))
    )
    metadata = collect_score_metadata(split, selection, unscored_classes, class_mapping)
    metadata["class_id_note"] = saved_results.numbering_note
    return build_evaluation(
        dataset, selection.rows, detections, ground_truths, metadata, threshold, max_detections, []
    )


def list_scorable_splits(data: Dataset | DatasetDict) -> list[tuple[str | None, Dataset]]:
    """Return the names and rows of the splits that may be scored, best first."""
    return [(None, data)] if isinstance(data, Dataset) else [(name, data[name]) for name in rank_splits(data)]


def _read_results_for_best_split(
    path: Path, data: Dataset | DatasetDict
) -> tuple[str | None, Dataset, SavedResults]:
    errors = []
    for split, dataset in list_scorable_splits(data):
        try:
            return split, dataset, read_results(path, dataset)
        except WrongSplitError as error:
            errors.append(error)
    raise errors[0]


def collect_score_metadata(
    split: str | None, selection: ImageSelection, unscored_classes: list[str], class_mapping: ClassMapping
) -> dict[str, Any]:
    """Return the entries of `Evaluation.scores` that identify the scored images and classes."""
    return {
        "split": split,
        "knows_training_images": selection.knows_training_images,
        "training_images": selection.training_images,
        "model_labelled_images": selection.model_labelled_images,
        "unmatched_classes": {"dataset": unscored_classes, "model": class_mapping.only_in_model},
    }


def get_scorable_ground_truths(
    dataset: Dataset, known_labels: Collection[int]
) -> tuple[list[GroundTruthArrays], list[str]]:
    """Return the ground truth for `known_labels`, and the names of the other classes that have objects."""
    require_objects(dataset, "The data to score")
    names = class_names(dataset)
    is_known = np.array([label in known_labels for label in range(len(names))])
    all_ground_truths = get_ground_truth_arrays(dataset)
    ground_truths = (
        all_ground_truths
        if is_known.all()
        else [ground_truth[is_known[ground_truth.labels]] for ground_truth in all_ground_truths]
    )
    if not any(ground_truth.is_evaluated.any() for ground_truth in ground_truths):
        raise InputError(
            "These images have no labelled object of the model's classes, so there is nothing to score. "
            "Check --split and --class-map."
        )
    present_labels = np.unique(
        np.concatenate([ground_truth.labels for ground_truth in all_ground_truths])
    ).tolist()
    return ground_truths, [names[label] for label in present_labels if label not in known_labels]


def build_evaluation(
    dataset: Dataset,
    rows: list[int],
    detections: Sequence[DetectionArrays],
    ground_truths: Sequence[GroundTruthArrays],
    metadata: dict[str, Any],
    threshold: float | None,
    max_detections: int,
    proposal_overlaps: list[np.ndarray],
) -> Evaluation:
    """Score `detections`, and count errors at `threshold`, which defaults to the one with the best F1."""
    names = class_names(dataset)
    results = FlattenedResults.from_images(detections, ground_truths)
    scores, curves = compute_scores_and_curves(results, names, max_detections)
    score_threshold = find_best_threshold(results) if threshold is None else threshold
    errors = analyze_errors(
        results, len(names), score_threshold, np.concatenate(proposal_overlaps) if proposal_overlaps else None
    )
    true_positive_count = int(errors.true_positives.sum())
    false_positive_count = int(errors.false_positives.sum())
    false_negative_count = int(errors.false_negatives.sum())
    detection_count = true_positive_count + false_positive_count
    at_threshold = {
        "threshold": score_threshold,
        "chosen_on_this_data": threshold is None,
        "precision": true_positive_count / detection_count if detection_count else None,
        "recall": true_positive_count / (true_positive_count + false_negative_count),
        "right": true_positive_count,
        "wrong": false_positive_count,
        "missed": false_negative_count,
        "miss_causes": errors.miss_causes,
    }
    scores |= {"images": len(dataset), "at_threshold": at_threshold, **metadata}
    return Evaluation(scores, dataset, rows, results, curves, errors)
